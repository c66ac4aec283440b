"""Carry a saved optimizer's state across a change of keys.

It is saved by each parameter's position, and the two models order and chunk theirs differently.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import Tensor

from pipe_adapter.fairseq import keys
from pipe_adapter.fairseq.keys import Origin

_BUFFERS = (".version", "._float_tensor")

State = dict[str, Any]  # One parameter's.


class OptimizerError(ValueError):
    """The state cannot be carried over. The message says why."""


def parameter_names(names: Collection[str], tied: Collection[str]) -> list[str]:
    """The keys that stand for the model's parameters. ``tied`` tables repeat an earlier one."""
    tables = keys.plain_names(names)
    repeats = {key for table in tied for key in tables.get(table, ())}
    repeats -= {k for table in tables.keys() - set(tied) for k in tables[table]}
    return [name for name in names if name not in repeats and not name.endswith(_BUFFERS)]


def with_fused_copies(names: Sequence[str]) -> list[str]:
    """The ordinary model's parameters as fairseq 0.12.2 lists them."""
    listed = []
    for name in names:
        layer, first, _ = name.partition("self_attn.k_proj.weight")
        if first and layer.startswith("encoder."):
            listed += [layer + copy for copy in keys.FUSED_COPIES]
        listed.append(name)
    return listed


def convert_optimizer(
    saved: Mapping[str, Any],
    old: Mapping[str, Tensor],
    new: Mapping[str, Origin | None],
    criterion_has_parameters: bool = False,
) -> dict[str, Any]:
    """Return ``saved``, which is for the parameters ``old``, for the parameters ``new``."""
    groups = saved.get("param_groups") if isinstance(saved, Mapping) else None
    if groups is None or len(groups) != 1 or not isinstance(saved.get("state"), Mapping):
        raise OptimizerError("it is sharded or has several parameter groups")
    states = [saved["state"].get(number, {}) for number in groups[0]["params"]]
    if len(states) == 1 < len(old):
        states = _unflattened(states[0], list(old.values()))
    elif len(states) == len(listed := with_fused_copies(list(old))):
        # Converted for fairseq 0.12.2, whose optimizer has places for copies that the file lacks.
        states = [state for name, state in zip(listed, states, strict=True) if name in old]
    if len(states) < len(old) or (len(states) > len(old) and not criterion_has_parameters):
        raise OptimizerError(f"it is for {len(states)} parameters, and the model has {len(old)}")

    by_name = dict(zip(old, states, strict=False))
    converted = [_taken(origin, by_name, old) if origin else {} for origin in new.values()]
    converted += states[len(old) :]
    return {
        **saved,
        "state": {number: state for number, state in enumerate(converted) if state},
        "param_groups": [{**groups[0], "params": list(range(len(converted)))}],
    }


def _unflattened(state: State, parameters: Sequence[Tensor]) -> list[State]:
    """``--fp16`` optimizes one vector that holds all the parameters end to end."""
    sizes = [parameter.numel() for parameter in parameters]
    states: list[State] = [{} for _ in parameters]
    for name, value in state.items():
        if not _is_array(value):
            values = [_copied(value) for _ in parameters]
        elif value.shape == (sum(sizes),):
            pieces = zip(value.split(sizes), parameters, strict=True)
            values = [piece.view(parameter.shape) for piece, parameter in pieces]
        else:
            raise OptimizerError(f"its flattened {name} does not have the model's size")
        for own, piece in zip(states, values, strict=True):
            own[name] = piece
    return states


def _taken(origin: Origin, states: Mapping[str, State], old: Mapping[str, Tensor]) -> State:
    if len(origin.keys) == origin.pieces:
        return states[origin.keys[origin.piece]]
    taken = {}
    for name, value in states[origin.keys[0]].items():
        if not _is_array(value):
            taken[name] = _copied(value)
        elif value.shape == old[origin.keys[0]].shape:
            taken[name] = origin.take([states[key][name] for key in origin.keys])
        else:
            raise OptimizerError(f"its {name} cannot be cut or joined as the embedding chunks are")
    return taken


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0


def _copied(value: Any) -> Any:
    # An optimizer adds to its step count in place, so no two parameters may share one.
    return value.clone() if isinstance(value, Tensor) else value
