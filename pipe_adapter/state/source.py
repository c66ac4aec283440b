"""Work out which layers the keys of one saved pipe belong to, with or without its model."""

from collections.abc import Collection
from dataclasses import dataclass

from pipe_adapter.keys.layouts import Outline
from pipe_adapter.keys.renaming import Moves, deferred_sums, moved, some
from pipe_adapter.keys.slots import PARTITIONS, PIPE_KEY, Slots, looks_staged


@dataclass(frozen=True)
class SourceLayout:
    layout: str  # "plain", "fairscale" (torchgpipe's is the same), "torch" or "staged".
    moves: Moves  # To the plain model's paths.
    names: list[str] | None  # Every layer in order, if that is known.
    balance: list[int] | None


@dataclass(frozen=True)
class Hints:
    """What the user said about the source, and how an error should ask for more."""

    balance: list[int] | None = None
    layout: str | None = None
    balance_option: str = "from_balance=[...]"
    layout_option: str = "model=..."


def read_source(
    keys: Collection[str], modules: Collection[str], outline: Outline | None, hints: Hints
) -> SourceLayout:
    slots = Slots.find(PARTITIONS, keys, modules, hints.balance)
    if slots.stages and not (slots.may_be_named() or slots.may_be_counted()):
        raise _misfit(Slots.find(PARTITIONS, keys, modules), hints)
    if outline is not None:
        return _with_model(slots, keys, modules, outline)
    if slots.stages:
        return _without_model(slots, hints)
    if hints.balance is not None and looks_staged(keys):
        staged = Slots.find("", keys, modules, hints.balance)
        if staged.may_be_counted():
            return _counted("staged", staged, hints.balance)
    return _plain(keys, modules)


def _with_model(
    slots: Slots, keys: Collection[str], modules: Collection[str], outline: Outline
) -> SourceLayout:
    moves = outline.read(keys, modules, None if slots.complete else slots.balance)
    sums = deferred_sums(keys)

    def has_place(key: str) -> bool:
        plain = moved(key, moves)
        if plain is None:
            return key in outline.own_keys and not PIPE_KEY.match(key)
        return outline.expects(plain) or key in sums

    strays = [key for key in keys if not has_place(key)]
    if strays:
        raise ValueError(
            f"the model has no place for {some(strays)}.\n"
            "Pass the model that the state dict was saved from."
        )
    layout = "plain" if not slots.stages else "fairscale" if moves == slots.by_name() else "torch"
    return SourceLayout(layout, moves, outline.names, slots.balance if slots.stages else None)


def _without_model(slots: Slots, hints: Hints) -> SourceLayout:
    named = slots.may_be_named() and hints.layout != "torch"
    counted = slots.may_be_counted() and hints.layout in (None, "torch")
    if not named and not counted:
        raise ValueError(f"the keys do not have {hints.layout}'s layout.")
    # In the first stage, a layer's position and its number are the same.
    if named and (not counted or list(slots.stages) == [0]):
        names = slots.labels if slots.complete else None
        return SourceLayout("fairscale", slots.by_name(), names, slots.balance)
    if slots.balance is None and list(slots.stages) == [0]:
        return SourceLayout("torch", slots.by_name(), None, None)
    if slots.balance is None:
        whose = "may be" if named else "are"
        raise ValueError(
            f"the keys {whose} in torch's layout, which hides the layers that have no parameters, "
            "and the state dict has lost its _metadata.\n"
            f"Give the balance that it was saved with, as {hints.balance_option}."
        )
    source = _counted("torch", slots, slots.balance)
    if named:
        path = next(path for path, name in slots.by_name().items() if source.moves[path] != name)
        raise ValueError(
            f'with balance {slots.balance}, "{path}" is layer {slots.by_name()[path]} in '
            f"fairscale's layout and layer {source.moves[path]} in torch's, and the keys fit both."
            f"\nSettle it with {hints.layout_option}."
        )
    return source


def _counted(layout: str, slots: Slots, balance: list[int]) -> SourceLayout:
    names = [str(position) for position in range(sum(balance))]
    return SourceLayout(layout, slots.by_position(slots.starts(balance), names), names, balance)


def _plain(keys: Collection[str], modules: Collection[str]) -> SourceLayout:
    seen = [key.partition(".")[0] for key in keys if "." in key]
    listed = list(dict.fromkeys(path.partition(".")[0] for path in modules if path))
    names = listed if listed and set(seen) <= set(listed) else None
    return SourceLayout("plain", {name: name for name in names or seen}, names, None)


def _misfit(slots: Slots, hints: Hints) -> ValueError:
    if hints.balance is None:
        return ValueError(f"the layers {some(slots.labels)} are in no pipe's layout.")
    found = slots.balance or f"the layers {slots.stages} by stage"
    return ValueError(
        f"the state dict was not saved with balance {hints.balance}: it has {found}.\n"
        f"Correct {hints.balance_option}, or leave it out."
    )
