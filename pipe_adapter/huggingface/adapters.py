"""Give each micro-batch its own rows of the values that peft hands to its layers through hooks.

For the length of a call, peft puts a hook on each layer that passes it ``adapter_names`` or
activated LoRA's offsets, with an item for each row of the whole batch. So the rows' numbers travel
with the batch, and a hook of ours, after peft's, picks the items of the rows that are running.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import nn

from pipe_adapter._utils.undo import Undo, undoing

ROW_NUMBERS = "pipe_adapter_row_numbers"
"""The keyword under which they travel."""

_KEYWORDS = ("adapter_names", "alora_offsets")

RowValues = dict[nn.Module, dict[str, Sequence[Any]]]
"""For each layer, the keywords that peft passes it."""


class _Rows(NamedTuple):
    values: RowValues
    numbers: Sequence[int]
    total: int


_running: ContextVar[_Rows | None] = ContextVar("pipe_adapter_rows", default=None)


def find_row_values(model: nn.Module) -> RowValues:
    """What peft's hooks pass to the layers of ``model`` just now."""
    found: RowValues = {}
    for module in model.modules() if "peft_config" in vars(model) else ():
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, functools.partial) and hook.func.__module__.startswith("peft."):
                for name in filter(hook.keywords.get, _KEYWORDS):
                    found.setdefault(module, {})[name] = hook.keywords[name]
    return found


def add_hooks(undo: Undo, layers: Iterable[nn.Module]) -> None:
    for layer in layers:
        if _pick_rows not in layer._forward_pre_hooks.values():
            undo.later(layer.register_forward_pre_hook(_pick_rows, with_kwargs=True).remove)


class WithRowNumbers:
    """``function`` with one more keyword, which says which of ``total`` rows it is given."""

    def __init__(self, function: Callable[..., Any], values: RowValues, total: int) -> None:
        self.__wrapped__, self._values, self._total = function, values, total

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        rows = _Rows(self._values, kwargs.pop(ROW_NUMBERS), self._total)
        return undoing(_run, rows, self.__wrapped__, args, kwargs)


def on_these_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    """A block's forward that still knows its rows when it is recomputed."""
    if (rows := _running.get()) is None:
        return function
    return lambda *args, **kwargs: undoing(_run, rows, function, args, kwargs)


def _run(undo: Undo, rows: _Rows, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    undo.later(_running.reset, _running.set(rows))
    return function(*args, **kwargs)


def _pick_rows(layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    if (rows := _running.get()) is not None:
        for name, items in rows.values[layer].items():
            beams, rest = divmod(len(items), rows.total)
            picked = [items[row * beams + beam] for row in rows.numbers for beam in range(beams)]
            kwargs[name] = items if rest else picked
    return args, kwargs
