"""Rewrite a state dict's keys for another library or balance, by way of the plain model's."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import COMPILED_CHILD, child_slots
from pipe_adapter.keys.layouts import LayerKey, Outline, is_pipe
from pipe_adapter.keys.renaming import (
    Moves,
    deferred_sums,
    join,
    match_deferred_sums,
    metadata_of,
    moved,
    renamed,
    some,
    tagged,
    under,
    with_metadata,
)
from pipe_adapter.keys.slots import PARTITIONS, PIPE_KEY
from pipe_adapter.model.balance import Balance, cut, parse_balance
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.source import Hints, SourceLayout, read_source

LAYOUTS = ("plain", "fairscale", "torchgpipe", "torch")

_WRAPPERS = ("module.", f"{COMPILED_CHILD}.")

StateDict = OrderedDict[str, Any]


@dataclass(frozen=True)
class Conversion:
    state_dict: StateDict
    sources: dict[str, SourceLayout]  # By the prefix of each pipe, or of the plain model.
    wrapper: str  # What DDP or torch.compile put before every key.
    balance: list[int] | None


def convert_state_dict(
    state_dict: Mapping[str, Any],
    *,
    to: str = "plain",
    balance: Balance | None = None,
    model: nn.Module | None = None,
    from_balance: Balance | None = None,
) -> StateDict:
    """Return a state dict with the same tensors under the keys of another layout.

    Args:
        to: ``"plain"``, ``"fairscale"``, ``"torchgpipe"`` or ``"torch"``.
        balance: The balance to write for. By default it is that of ``model``, if that is a pipe,
            and otherwise the one that the state dict was saved with.
        model: The plain model or its pipe, on any device, which gives the names of the layers.
        from_balance: The balance that the state dict was saved with, for when it has lost its
            ``_metadata`` and there is no ``model``.
    """
    hints = Hints(None if from_balance is None else parse_balance(from_balance))
    return convert(state_dict, to, balance, model, hints).state_dict


def convert(
    state_dict: Mapping[str, Any],
    to: str,
    balance: Balance | None,
    model: nn.Module | None,
    hints: Hints,
) -> Conversion:
    """Do the work of :func:`convert_state_dict`, and tell what was found."""
    _check(state_dict, to, balance)
    names = None if model is None else PlainNames(model)
    wrapper = _wrapper_prefix(state_dict, names)
    state = with_metadata(under(state_dict, wrapper), under(metadata_of(state_dict), wrapper))

    sources: dict[str, SourceLayout] = {}
    while (prefix := _next_pipe(state, names, sources)) is not None:
        keys, modules = under(state, prefix), under(metadata_of(state), prefix)
        source = sources[prefix] = read_source(keys, modules, _outline(names, prefix), hints)
        state = _rekeyed(state, prefix, source.moves, source.names)

    if to == "plain":
        for key in deferred_sums(state).keys() - (names.state_dict() if names else {}).keys():
            del state[key]
        return Conversion(state, sources, wrapper, None)
    state, sizes = _split(state, sources, names, to, balance)
    wrapped = with_metadata(tagged(wrapper, state), tagged(wrapper, metadata_of(state)))
    return Conversion(wrapped, sources, wrapper, sizes)


def _check(state_dict: Any, to: str, balance: Balance | None) -> None:
    if not isinstance(state_dict, Mapping) or not all(isinstance(k, str) for k in state_dict):
        raise TypeError(
            f"expected a state dict, with strings for keys, not this {type(state_dict).__name__}."
        )
    if state_dict and not any(isinstance(value, Tensor) for value in state_dict.values()):
        raise TypeError(
            f"the entries {some(state_dict)} hold no tensor, so this is not a state dict.\n"
            'From a training checkpoint, pass the entry with the weights: checkpoint["model"].'
        )
    if to not in LAYOUTS:
        raise ValueError(f"to must be one of {some(LAYOUTS)}, but it is {to!r}.")
    if to == "plain" and balance is not None:
        raise ValueError(
            "the plain layout has no balance.\n"
            "Leave the balance out, or convert to fairscale, torchgpipe or torch."
        )


def _wrapper_prefix(state_dict: Mapping[str, Any], names: PlainNames | None) -> str:
    prefix = ""
    children = {} if names is None else dict(names.model.named_children())
    while True:
        heads = {"".join(key[len(prefix) :].partition(".")[:2]) for key in state_dict}
        if len(heads) != 1 or (head := heads.pop()) not in _WRAPPERS or head[:-1] in children:
            return prefix
        prefix += head


def _next_pipe(state: StateDict, names: PlainNames | None, done: Collection[str]) -> str | None:
    """Return the prefix of the outermost pipe that is left. With no pipe at all, it is the root.

    A pipe within a pipe comes to light once the outer one's keys are plain.
    """
    known = {} if names is None else names.state_dict()
    found = [match[1] for key in state if key not in known and (match := PIPE_KEY.match(key))]
    found += [path and f"{path}." for path in (names.pipes if names else ())]
    return min((p for p in found if p not in done), key=len, default=None if done else "")


def _outline(names: PlainNames | None, prefix: str) -> Outline | None:
    if names is None:
        return None
    module: Any = names.module(prefix[:-1])
    if is_pipe(module):
        return Outline(module, module._layer_keys())
    if isinstance(module, nn.Sequential):
        return Outline(module, [LayerKey(name, name) for name in child_slots(module)])
    found = "nothing" if module is None else f"a {type(module).__name__}"
    where = f'at "{prefix[:-1]}" in the model' if prefix else "as the model"
    raise TypeError(
        f"expected an nn.Sequential or a pipe_adapter pipe {where}, but found {found}.\n"
        "Pass the model that the state dict was saved from, as it was before it was split."
    )


def _rekeyed(
    state: StateDict, prefix: str, moves: Moves, layers: Sequence[str] | None
) -> StateDict:
    """Apply ``moves`` under ``prefix``. ``layers`` are the paths of all the layers afterwards."""
    entries = renamed(state, prefix, lambda key: moved(key, moves) or key)
    old = metadata_of(state)
    metadata = renamed(old, prefix, lambda path: None)
    # Readers take the metadata for a full list of the layers, so a partial one must not remain.
    for layer in layers or ():
        for path in accumulate(layer.split("."), join):
            metadata.setdefault(prefix + path, {})
    if layers:
        metadata.update(renamed(old, prefix, lambda path: moved(path, moves)))
    return with_metadata(entries, metadata)


def _split(
    state: StateDict,
    sources: Mapping[str, SourceLayout],
    names: PlainNames | None,
    to: str,
    balance: Balance | None,
) -> tuple[StateDict, list[int]]:
    """Give a plain state dict the keys of an old library's pipe."""
    if len(sources) > 1:
        raise ValueError(
            f"the state dict has pipes under {some(sources)}, and one balance cannot describe "
            "them all.\nConvert it to the plain layout, which every pipe_adapter pipe loads."
        )
    ((prefix, source),) = sources.items()
    pipe: Any = None if names is None else names.pipes.get(prefix[:-1])
    if balance is None:
        balance = source.balance if pipe is None else [len(stage) for stage in pipe.partitions]
    if balance is None:
        raise ValueError(f"{to}'s layout needs a balance. Give one, such as [2, 2].")
    total = sum(sizes := parse_balance(balance))
    layers = source.names or _numbered_layers(source, total)
    if outline := _outline(names, prefix):
        if to == "torch" and len(layers) != total == len(outline.flat_names):
            layers = outline.flat_names
        if deferred_sums(outline.plain_keys):
            match_deferred_sums(state, {prefix + key for key in outline.plain_keys})
    slots = {
        name: f"{PARTITIONS}{stage}.{index if to == 'torch' else name}"
        for stage, members in enumerate(cut(layers, parse_balance(sizes, len(layers))))
        for index, name in enumerate(members)
    }
    return _rekeyed(state, prefix, slots, list(slots.values())), sizes


def _numbered_layers(source: SourceLayout, total: int) -> list[str]:
    seen = list(source.moves.values())
    if not all(map(str.isdecimal, seen)):
        raise ValueError(
            f"cannot tell where the layers {some(seen)} stand, since the state dict has lost its "
            "_metadata.\nUse pipe_adapter.convert_state_dict(..., model=...)."
        )
    count = max(
        [total if source.balance is None else sum(source.balance), *(int(n) + 1 for n in seen)]
    )
    return [str(position) for position in range(count)]
