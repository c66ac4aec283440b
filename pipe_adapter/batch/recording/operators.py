"""The operators through which labels and losses are followed. All are cheap, and none is random."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from pipe_adapter.batch.recording.lineage import Node, Step


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("view reshape view_as reshape_as flatten ravel")
CASTS = _names("to cpu cuda type type_as long int bool float double half bfloat16 contiguous clone")
LINEAR = RESHAPES | CASTS | _names("add sub rsub neg mul div sum mean stack cat getitem")
LINEAR |= _names("squeeze unsqueeze where nan_to_num")
NONLINEAR = _names("sqrt rsqrt exp log log1p log2 log10 pow square reciprocal rdiv")
FOR_SCALARS = LINEAR | NONLINEAR
SHIFTS = _names("getitem setitem pad roll narrow cat")
READ_SIZES = _names("len size shape numel nelement item tolist as_int as_float")
_PARTS = _names("unbind chunk split tensor_split select narrow")
_FOR_LABELS = _names(
    """eq ne lt le gt ge and or xor invert logical_and logical_or logical_not isin isnan isfinite
    masked_fill masked_select clamp clamp_min clamp_max clip max maximum abs argmax any all
    count_nonzero t T transpose permute expand expand_as repeat repeat_interleave detach flip
    zeros_like ones_like full_like new_zeros new_full softmax log_softmax"""
)
_SPELLINGS = {
    "div": ["__truediv__", "__itruediv__", "true_divide", "divide"],
    "rdiv": ["__rtruediv__"],
    "mul": ["__rmul__", "multiply"],
    "add": ["__radd__"],
    "and": ["bitwise_and"],
    "or": ["bitwise_or"],
    "invert": ["bitwise_not"],
    "as_int": ["__int__"],
    "as_float": ["__float__"],
}


def _table() -> dict[Any, tuple[str, bool]]:
    table: dict[Any, tuple[str, bool]] = {}
    for name in LINEAR | NONLINEAR | SHIFTS | READ_SIZES | _PARTS | _FOR_LABELS:
        writing = [f"{name}_", f"__i{name}__", "__itruediv__", "__setitem__"]
        own = [] if name in ("int", "float") else [f"__{name}__"]
        for spelling in (name, *own, *writing[:2], *_SPELLINGS.get(name, ())):
            for owner in (Tensor, torch, functional, torch._C._nn):
                found: Any = getattr(owner, spelling, None)
                if spelling in ("shape", "T") and found is not None:
                    found = found.__get__
                if callable(found) and not isinstance(found, type):
                    table[found] = name, spelling in writing
    return table


OPERATORS = _table()
"""Each one's name, and whether it writes to its first argument."""


def on_a_copy(function: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """What ``function``, which writes to ``tensor``, would leave there."""
    copy = tensor.clone()
    function(copy, *args, **kwargs)
    return copy


def label_step(step: Step, given: Any, result: Tensor, item: int | None) -> Step:
    """Make ``step`` fit a micro-batch of any size and device, and say where its batch is."""
    first: Any = step.args[0] if step.args else None
    if isinstance(first, Node) and step.name in RESHAPES | CASTS:
        if step.name in CASTS:
            function = partial(Tensor.to, dtype=result.dtype)
        else:
            keeps_rows = result.dim() > 1 and result.shape[:1] == given.shape[:1]
            function = partial(_reshape, rest=result.shape[1:], keeps_rows=keeps_rows)
        step = Step(step.value, step.name, function, (first,), {})
    elif item is not None:
        step.function = partial(_one_result, step.function, item)
    lead = next((node for node in step.operands if node.sources), None)
    if lead is not None and lead.dim is not None and result.dim():
        step.dim = _batch_dim(step, lead.dim, given, result) if first is lead else lead.dim
    if isinstance(first, Node) and first.dim is not None:
        step.some_rows |= _takes_some_rows(step, first.dim, given)
    return step


def _reshape(tensor: Tensor, rest: torch.Size, keeps_rows: bool) -> Tensor:
    if not keeps_rows:
        return tensor.reshape(-1, *rest)
    return tensor.reshape(len(tensor), *rest[:-1], -1)


def _one_result(function: Callable[..., Any], item: int, *args: Any, **kwargs: Any) -> Tensor:
    return function(*args, **kwargs)[item]


def _batch_dim(step: Step, dim: int, given: Tensor, result: Tensor) -> int | None:
    if step.name in ("t", "T"):
        return given.dim() - 1 - dim
    if step.name == "transpose" and len(step.args) == 3:
        one, other = (number % given.dim() for number in step.args[1:])
        return {one: other, other: one}.get(dim, dim)
    if step.name == "permute" and len(step.args) > 1:
        order = step.args[1:] if isinstance(step.args[1], int) else step.args[1]
        return [number % given.dim() for number in order].index(dim)
    if result.shape[: dim + 1] == given.shape[: dim + 1] or dim == 0:
        return dim
    if step.name in RESHAPES:
        return 0  # It was merged with what came before it.
    return dim if result.dim() == given.dim() else None


def _takes_some_rows(step: Step, dim: int, given: Tensor) -> bool:
    if step.name in _PARTS:
        position = 1 if step.name in ("unbind", "select", "narrow") else 2
        chosen = step.args[position] if position < len(step.args) else step.kwargs.get("dim", 0)
        return chosen % given.dim() == dim
    if step.name != "getitem":
        return False
    index = step.args[1] if isinstance(step.args[1], tuple) else (step.args[1],)
    parts = [part for part in index if part is not None]
    if (at := next((i for i, part in enumerate(parts) if part is Ellipsis), None)) is not None:
        parts[at : at + 1] = [slice(None)] * (given.dim() - len(parts) + 1)
    part = parts[dim] if dim < len(parts) else slice(None)
    if isinstance(part, slice):
        return part.indices(given.size(dim)) != (0, given.size(dim), 1)
    return isinstance(part, int)
