"""Load a state dict into a pipe, whichever library saved it and with whatever balance.

Each layout (see ``slots.py``) gives one or more *readings* of the keys: maps from their paths to
the plain model's. The reading that places the most keys wins. If two that disagree do equally
well, it is an error, or a warning if one takes the keys as the pipe's own or the plain model's.
"""

import warnings
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from torch import nn

from pipe_adapter.keys.renaming import (
    Moves,
    match_deferred_sums,
    metadata_of,
    moved,
    renamed,
    some,
    under,
    with_metadata,
)
from pipe_adapter.keys.slots import PARTITIONS, Slots, looks_staged


class LayerKey(NamedTuple):
    name: str  # The layer's path in the plain model.
    prefix: str  # Its path in the pipe, with no trailing dot.


def is_pipe(module: object) -> TypeGuard[Any]:
    # The pipes import this file, and torch.compile's wrapper forwards every attribute.
    return hasattr(type(module), "_layer_keys")


class Outline:
    """The names in a pipe, which are all that it takes to read keys. It holds no tensor."""

    def __init__(self, module: nn.Module, layers: Sequence[LayerKey]) -> None:
        self.to_plain = {layer.prefix: layer.name for layer in layers}
        self.to_own = {layer.name: layer.prefix for layer in layers}
        self.own_keys = set(module.state_dict(keep_vars=True))
        self.plain_keys = {name for key in self.own_keys if (name := moved(key, self.to_plain))}
        self.names = list(dict.fromkeys(layer.name.partition(".")[0] for layer in layers))
        self.flat_names: list[str] = []  # torch's Pipe opens each layer that is a Sequential.
        self.inner_pipes: dict[str, str] = {}  # Where a layer's keys may be those of a pipe.
        for name, prefix in layers:
            layer = module.get_submodule(prefix)
            if isinstance(layer, nn.Sequential) and "." not in name:
                self.flat_names += [f"{name}.{child}" for child, _ in layer.named_children()]
            else:
                self.flat_names.append(name)
            for path, inner in layer.named_modules(prefix=name):
                if is_pipe(inner):
                    self.inner_pipes[path] = path
                elif isinstance(inner, nn.Sequential):
                    self.inner_pipes[f"{path}.partitions"] = path

    def read(
        self, keys: Collection[str], modules: Collection[str], balance: list[int] | None = None
    ) -> Moves:
        """Map the paths in ``keys`` to the plain model's. ``modules`` are those in the metadata."""
        if set(keys) == self.own_keys:
            return self.to_plain
        direct: list[Moves] = [{name: name for name in self.names}]
        if balance is None and self._may_be_own(modules):
            direct.insert(0, self.to_plain)
        readings = [*direct, *self._staged_readings(keys, modules, balance)]
        placed = [self._placed(keys, reading) for reading in readings]
        most = max(map(len, placed))
        best = [i for i, places in enumerate(placed) if len(places) == most]
        dispute = next(filter(None, (_dispute(placed[best[0]], placed[i]) for i in best)), None)
        if best[0] < len(direct):
            # Part of a pipe's own state dict must load as it always has, but not silently.
            if dispute:
                warnings.warn(f"Taking the first meaning, but {dispute}", stacklevel=2)
            return readings[best[0]]
        if dispute:
            raise ValueError(dispute)
        return {
            path: name
            for path, name in readings[best[0]].items()
            if all(moved(path, readings[other]) == name for other in best)
        }

    def adopt(self, state_dict: Mapping[str, Any], prefix: str = "") -> OrderedDict[str, Any]:
        """Return ``state_dict`` with the keys under ``prefix`` in the pipe's own layout."""
        metadata = metadata_of(state_dict)
        reading = self.read(under(state_dict, prefix), under(metadata, prefix))

        def own(path: str) -> str | None:
            plain = moved(path, reading)
            return None if plain is None else moved(plain, self.to_own)

        def own_or_stray(key: str) -> str:
            # torch reports a stray key by name, provided that it cannot pass for another layer's.
            return own(key) or (f"(no such layer) {key}" if moved(key, self.to_plain) else key)

        entries = renamed(state_dict, prefix, own_or_stray)
        match_deferred_sums(entries, {prefix + key for key in self.own_keys})
        return with_metadata(entries, renamed(metadata, prefix, own))

    def expects(self, plain_key: str | None) -> bool:
        # A pipe within a layer reads its own keys when its turn comes, so any may be right.
        return plain_key is not None and (
            plain_key in self.plain_keys or moved(plain_key, self.inner_pipes) is not None
        )

    def _may_be_own(self, modules: Collection[str]) -> bool:
        """Whether the metadata, if there is any, lists just the slots that this pipe has."""

        def stages(paths: Collection[str]) -> list[dict[int, list[str]]]:
            return [Slots.find(root, (), paths).stages for root in (PARTITIONS, "")]

        return not modules or stages(modules) == stages(self.to_plain)

    def _placed(self, keys: Collection[str], reading: Moves) -> dict[str, str | None]:
        return {key: plain for key in keys if self.expects(plain := moved(key, reading))}

    def _staged_readings(
        self, keys: Collection[str], modules: Collection[str], balance: list[int] | None
    ) -> Iterator[Moves]:
        slots = Slots.find(PARTITIONS, keys, modules, balance)
        if slots.may_be_named():
            yield slots.by_name()
        yield from self._counted_readings(slots, keys, self.names)
        if self.flat_names != self.names:
            yield from self._counted_readings(slots, keys, self.flat_names)
        if looks_staged(keys):
            slots = Slots.find("", keys, modules, balance)
            yield from self._counted_readings(slots, keys, self.names)

    def _counted_readings(
        self, slots: Slots, keys: Collection[str], names: Sequence[str]
    ) -> Iterator[Moves]:
        if not slots.stages or not slots.may_be_counted():
            return
        tails: dict[str, list[str]] = {slot: [] for slot in slots.by_name()}
        for key in keys:
            slot = ".".join(key.split(".")[: slots.root.count(".") + 2])
            tails.get(slot, []).append(key[len(slot) :])

        # Shapes are left out: a layer that was resized must be reported, not placed elsewhere.
        def score(slot: str, name: str) -> int:
            return sum(self.expects(name + tail) for tail in tails[slot])

        for starts in slots.best_starts(names, score):
            yield slots.by_position(starts, names)


class _Adopted(OrderedDict[str, Any]):
    """The metadata of a state dict whose keys are already the pipe's own."""


def adopted(
    module: nn.Module, layers: Sequence[LayerKey], state_dict: Mapping[str, Any]
) -> Mapping[str, Any]:
    """Return ``state_dict`` in the module's layout, for its ``load_state_dict`` to pass on.

    torch picks up ``_metadata`` before :func:`adopt_keys` runs, so only this can rename that too.
    """
    if not isinstance(state_dict, Mapping):
        return state_dict  # torch has the error for that.
    result = Outline(module, layers).adopt(state_dict)
    result._metadata = _Adopted(metadata_of(result))  # type: ignore[attr-defined]
    return result


def adopt_keys(
    module: nn.Module, layers: Sequence[LayerKey], state_dict: dict[str, Any], prefix: str
) -> None:
    """Rename the keys under ``prefix`` in place, from whatever layout they have to the module's.

    Keys that fit no layer stay, so that torch reports them.
    """
    if isinstance(getattr(state_dict, "_metadata", None), _Adopted):
        return
    result = Outline(module, layers).adopt(state_dict, prefix)
    if prefix and result.keys() != state_dict.keys():
        _warn_of_lost_versions(module)
    state_dict.clear()
    state_dict.update(result)


def _dispute(one: Mapping[str, str | None], other: Mapping[str, str | None]) -> str | None:
    """Describe how two readings disagree, if they do."""
    disputed = [key for key in {**one, **other} if one.get(key) != other.get(key)]
    if not disputed:
        return None
    key = disputed[0]
    first, second = (f'"{side[key]}"' if key in side else "nothing" for side in (one, other))
    return (
        f'"{key}" could stand for {first} or for {second}. The state dict does not match the model '
        f"key for key, so one cannot tell which layers {some(disputed)} belong to.\n"
        "Convert it first, with pipe_adapter.convert_state_dict(state_dict, from_balance=...) and "
        "the balance that it was saved with."
    )


def _warn_of_lost_versions(module: nn.Module) -> None:
    # torch's own layers recognise their current keys without being told the version.
    versioned = {
        cls.__name__
        for kind in {type(inner) for inner in module.modules()}
        for cls in kind.__mro__
        if "_version" in vars(cls) and not cls.__module__.startswith("torch.")
    }
    if versioned:
        warnings.warn(
            f"{some(sorted(versioned))} will not be told which version saved the state dict, "
            "because torch hides that from a pipe inside another module. Load "
            "pipe_adapter.convert_state_dict(state_dict, model=model, to=...) instead.",
            stacklevel=2,
        )
