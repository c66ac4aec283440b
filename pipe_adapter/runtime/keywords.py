"""Hand each keyword to the layers whose ``forward`` takes it."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch.microbatch import with_dims
from pipe_adapter.model.layers import Pipeline, is_plain_sequential
from pipe_adapter.runtime.skip import Skippable
from pipe_adapter.runtime.task import current
from pipe_adapter.runtime.traits import BuiltinContainer

_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_NAMEABLE = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def taken(layer: nn.Module, names: Collection[str], positional: int = 1) -> set[str]:
    """Those of ``names`` that ``layer`` takes when it is called with ``positional`` arguments."""
    if isinstance(layer, Skippable):
        return taken(layer.module, names, positional)
    if (inner := torch_compat.wrapped_by(layer)) is not None:
        return taken(inner, names, positional)
    if isinstance(layer, Pipeline | BuiltinContainer) or is_plain_sequential(layer):
        return taken_by_any(layer, names, positional)  # type: ignore[arg-type]
    forward: Any = layer.forward
    if isinstance(layer, torch.jit.ScriptModule):
        declared = [argument.name for argument in forward.schema.arguments]
        return set(names).intersection(declared[1 + positional :])
    function = getattr(forward, "__func__", None)
    if function is None:
        filled, named, open_ended = _parameters(forward, positional)
    else:
        filled, named, open_ended = _method_parameters(function, positional + 1)
    return {name for name in names if name in named or (open_ended and name not in filled)}


def taken_by_any(layers: Iterable[nn.Module], names: Collection[str], positional: int) -> set[str]:
    """Like :func:`taken`, for layers in a row: all but the first get one positional argument."""
    found: set[str] = set()
    for layer in layers:
        found |= taken(layer, names, positional)
        positional = 1
    return found


def _parameters(function: Callable[..., Any], positional: int) -> tuple[set[str], set[str], bool]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except ValueError:  # A builtin that declares nothing.
        return set(), set(), False
    filled = set([p.name for p in parameters if p.kind in _POSITIONAL][:positional])
    named = {p.name for p in parameters if p.kind in _NAMEABLE} - filled
    return filled, named, any(p.kind is p.VAR_KEYWORD for p in parameters)


_method_parameters = functools.lru_cache(maxsize=1024)(_parameters)


def check_all_taken(names: Collection[str], found: set[str]) -> None:
    if left := [name for name in names if name not in found]:
        raise TypeError(
            f"No layer takes the keyword {', '.join(map(repr, left))}.\nA keyword goes to each "
            "layer whose forward names it or takes **kwargs, so check its spelling. The first "
            "layer's input is passed by position."
        )


def route(
    layer: nn.Module, kwargs: dict[str, Any], positional: int
) -> tuple[nn.Module, dict[str, Any]]:
    """The module to call in the place of ``layer``, and the keywords to call it with."""
    names = taken(layer, kwargs, positional)
    if not names:
        return layer, {}
    chosen = {name: value for name, value in kwargs.items() if name in names}
    if isinstance(layer, Pipeline) and current.task is not None:
        dims = current.task.stage.keyword_dims
        chosen = {name: with_dims(value, dims.get(name, ())) for name, value in chosen.items()}
    return _accepting_keywords(layer), chosen


class _Router(BuiltinContainer):
    """Stands in for a nested ``nn.Sequential``, whose own forward takes no keywords."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        for layer in self:
            target, chosen = route(layer, kwargs, len(args))
            args = (target(*args, **chosen),)
        return args[0]


# Wrapping anew for every micro-batch would make `torch.compile` start over each time.
_rewrapped: WeakKeyDictionary[nn.Module, nn.Module] = WeakKeyDictionary()


def _accepting_keywords(layer: nn.Module) -> nn.Module:
    if is_plain_sequential(layer):
        return torch_compat.twin(layer, _Router)
    inner = torch_compat.wrapped_by(layer)
    if inner is None or (accepting := _accepting_keywords(inner)) is inner:
        return layer
    if layer not in _rewrapped:
        _rewrapped[layer] = torch_compat.rewrap(layer, accepting)
    return _rewrapped[layer]
