"""Make a micro-batch's mean over labels divide by the whole batch's count.

The first backward starts before the last micro-batch has reached the loss, so that count is needed
ahead. A function mode notes the operators that lead from the batch to the labels that a loss gets,
and runs them on the other micro-batches' labels too.
"""

import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal, NamedTuple, Protocol, cast

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import torch_losses, tree
from pipe_adapter.batch.loss import NeedsWholeBatch
from pipe_adapter.batch.torch_losses import LOSSES

Recipe = Callable[[int, torch.device], Tensor]
"""Makes a tensor as the micro-batch with that index will have it, on that device."""

_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "ravel"}
_CASTS = {"to", "cpu", "cuda", "type", "type_as", "long", "int", "bool", "float", "double", "half"}
_FACTORIES = {"full", "zeros", "ones", "arange"}
_ON_LABELS = {
    *("getitem", "setitem", "pad", "roll", "narrow", "cat", "stack", "squeeze", "unsqueeze", "t"),
    *("transpose", "permute", "expand_as", "flip", "contiguous", "clone", "detach", "eq", "ne"),
    *("lt", "le", "gt", "ge", "and", "or", "xor", "invert", "logical_and", "logical_or"),
    *("logical_not", "bitwise_and", "bitwise_or", "bitwise_not", "isnan", "isfinite", "where"),
    *("masked_fill", "masked_select", "clamp", "clamp_min", "clamp_max", "clip", "abs", "add"),
    *("sub", "rsub", "mul", "neg", "sum", "count_nonzero", "argmax", "zeros_like", "ones_like"),
    *("full_like", "new_zeros", "new_ones", "new_full"),
}
_DIVISIONS = {"div", "truediv", "true_divide"}
_ALIASES = {"radd": "add", "rmul": "mul", "iadd": "add", "isub": "sub", "imul": "mul"}
_ALIASES |= {"itruediv": "div"}


class Counts(Protocol):
    """Adds up a count over the micro-batches, once for all of them."""

    size: int
    """The number of micro-batches."""
    is_ragged: bool
    label_shapes: dict[Hashable, torch.Size]
    """The shape of the labels that were counted ahead, for each mean and micro-batch."""
    on_replace: Callable[[Tensor], None]
    """Is told of each mean that got the batch's count."""

    def divide(
        self, key: Hashable, index: int, summed: Tensor, total: Callable[[], Tensor]
    ) -> Tensor:
        """What stands for the mean whose sum in micro-batch ``index`` is ``summed``."""


class _Label(NamedTuple):
    """What is known of a tensor that was made from the batch alone."""

    recipe: Recipe
    is_total: bool = False
    """Whether it is a count. Its recipe then ignores the index, and gives the whole batch's."""
    is_constant: bool = False
    """Whether it comes from none of the batch's tensors, as a contrastive loss's labels do."""


class CountedMeans(TorchFunctionMode):
    """The mode for micro-batch ``index``. Give it the batch's tensors with :meth:`follow`."""

    def __init__(self, counts: Counts, index: int) -> None:
        super().__init__()
        self.replaced = 0
        """The number of means so far that got the batch's count."""
        self._counts, self._index = counts, index
        self._grad = torch.is_grad_enabled()
        self._labels: _ByTensor = _ByTensor()

    def follow(self, tensor: Tensor, recipe: Recipe) -> None:
        self._labels.set(tensor, _Label(recipe))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch_compat.is_compiling():
            return func(*args, **kwargs or {})
        return self._call(func, _name_of(func), args, kwargs or {})

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if func in LOSSES:
            kwargs = torch_losses.restore_weight(kwargs) if name == "l1_loss" else kwargs
            mean = self._loss(func, dict(zip(LOSSES[func][1], args, strict=False)) | kwargs)
            return func(*args, **kwargs) if mean is None else mean
        if name in _DIVISIONS and len(args) == 2 and (mean := self._ratio(*args)) is not None:
            return args[0].copy_(mean) if _writes(func) else mean
        label = self._label_after(func, name, args, kwargs)
        result = func(*args, **kwargs)
        made = args[0] if name == "setitem" else result
        if label is not None and isinstance(made, Tensor) and not made.requires_grad:
            self._labels.set(made, label(made))
        return result

    # Following labels.

    def _label_after(
        self, func: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> Callable[[Tensor], _Label] | None:
        """What describes the result of an operator, if that is made from the batch alone."""
        if name in _RESHAPES or name in _CASTS:
            given = self._labels.get(args[0]) if args else None
            return None if given is None else partial(_recast, given, args[0].shape[:1])
        if (name not in _ON_LABELS and name not in _FACTORIES) or "out" in kwargs:
            return None
        tensors = tree.tensors((args, kwargs), objects=False)
        labels = [label for t in tensors if (label := self._labels.get(t)) is not None]
        if len(labels) < len(tensors) or len({label.is_total for label in labels}) > 1:
            return None
        if (name == "getitem" and _takes_one_row(args[1])) or torch_compat.is_in_compiled_code():
            return None
        recipes = dict(zip(map(id, tensors), (label.recipe for label in labels), strict=True))
        template = tree.map_tensors(lambda t: _Slot(recipes[id(t)]), (args, kwargs), objects=False)
        recipe = partial(_apply, func, template)
        if labels and labels[0].is_total:
            return lambda _: _Label(recipe, is_total=True)
        if all(label.is_constant for label in labels):
            return lambda _: _Label(recipe, is_constant=True)
        is_sum = name in ("sum", "count_nonzero")
        total = _Label(partial(_add_up, recipe, self._counts.size), is_total=True)
        return lambda made: total if is_sum and not made.dim() else _Label(recipe)

    # Replacing means.

    def _loss(self, func: Any, given: dict[str, Any]) -> Tensor | None:
        """One of torch's losses with the batch's count; None if it is to be left as it is."""
        name, target = LOSSES[func][0], given.get("target")
        if torch_losses.reduction_of(given) != "mean" or name not in torch_losses.OVER_ELEMENTS:
            return None
        is_weighted = name in torch_losses.OVER_WEIGHTS and given.get("weight") is not None
        if not (torch_losses.counts_labels(name, target) or is_weighted or self._counts.is_ragged):
            return None
        varying = ("target", "weight") if is_weighted else ("target",)
        labels = {key: self._labels.get(given[key]) for key in varying}
        recipes = {
            key: label.recipe for key, label in labels.items() if label and not label.is_constant
        }
        if len(recipes) < len(varying) or not self._may_replace():
            return None
        prediction, number = given[LOSSES[func][1][0]], self.replaced
        shapes = self._counts.label_shapes

        def count(index: int, device: torch.device) -> Tensor:
            made = {key: recipe(index, device) for key, recipe in recipes.items()}
            shapes[number, index] = made["target"].shape
            return torch_losses.divisor(name, given | made)

        legacy = {key: None for key in ("size_average", "reduce") if key in given}
        # A sum of many losses overflows in float16, and has few digits in bfloat16.
        summing = "none" if prediction.element_size() < 4 else "sum"
        with _beside(partial(func, **given)):
            values = func(**given | legacy | {"reduction": summing})
            total = partial(_add_up, count, self._counts.size, 0, values.device)
            summed = torch_losses.precise_sum(values) if values.dim() else values
            mean = self._divide(summed, total).to(values.dtype)
        if shapes.get((number, self._index)) != given["target"].shape:
            raise NeedsWholeBatch(
                "The micro-batches' labels take different ways to the loss, so they cannot be "
                "counted ahead.\nPass loss_weight, or use loss_fn(pipe(x), target).backward()."
            )
        self._counts.on_replace(mean)
        return mean

    def _ratio(self, summed: Any, count: Any) -> Tensor | None:
        """A mean by hand, such as ``(losses * mask).sum() / mask.sum()``."""
        label = self._labels.get(count)
        if label is None or not label.is_total or not isinstance(summed, Tensor) or summed.dim():
            return None
        if not summed.is_floating_point() or not self._may_replace():
            return None
        with _beside(partial(torch.div, summed, count)):
            mean = self._divide(summed, partial(label.recipe, 0, summed.device)).to(summed.dtype)
        self._counts.on_replace(mean)
        return mean

    def _may_replace(self) -> bool:
        # With gradients off, this may be an autograd function, whose backward we cannot follow.
        return torch.is_grad_enabled() == self._grad and not torch_compat.is_in_compiled_code()

    def _divide(self, summed: Tensor, total: Callable[[], Tensor]) -> Tensor:
        self.replaced += 1
        return self._counts.divide(self.replaced, self._index, summed, total)


Reduction = Literal["mean", "sum", "scaled sum"]


class ReductionReader(CountedMeans):
    """Also reads how each scalar reduces its rows, for a model's own loss that is not checked."""

    def __init__(self, counts: Counts, index: int) -> None:
        super().__init__(counts, index)
        self._reductions: _ByTensor = _ByTensor()
        self._has_selected = False

    def reduction_of(self, scalar: Any) -> Reduction | None:
        """None if it is no weighted sum of means, nor of sums."""
        return self._reductions.get(scalar)

    def _call(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        replaced, operands = self.replaced, list(map(self.reduction_of, args))
        result = super()._call(func, name, args, kwargs)
        if name in ("getitem", "masked_select") and len(args) == 2:
            masks = tree.tensors(args[1], objects=False)
            self._has_selected |= any(mask.dtype == torch.bool for mask in masks)
        if isinstance(result, Tensor) and result.numel() == 1 and result.is_floating_point():
            found = "mean" if self.replaced > replaced else self._read(func, name, args, kwargs)
            self._reductions.set(result, found or _combine(name, operands))
        return result

    def _read(self, func: Any, name: str, args: Any, kwargs: Any) -> Reduction | None:
        if func in LOSSES:
            given = dict(zip(LOSSES[func][1], args, strict=False)) | kwargs
            name, is_counted = torch_losses.reduction_of(given), torch_losses.counts_labels
            if name != "sum" and is_counted(LOSSES[func][0], given.get("target")):
                return None
        elif name in ("sum", "mean") and self.reduction_of(args[0]) is not None:
            return None
        if name in ("mean", "batchmean"):
            return None if self._has_selected or self._counts.is_ragged else "mean"
        return "sum" if name == "sum" else None


# It is traced as part of compiled code, but not compiled on its own after a graph break.
torch_compat.skip_frames_of(CountedMeans.__torch_function__)


def _combine(name: str, operands: list[Reduction | None]) -> Reduction | None:
    known = {operand for operand in operands if operand is not None}
    if name in ("add", "sub"):
        if known == {"mean"} or (len(known) == 1 and None not in operands):
            return known.pop()
        return None
    if name == "mul" or (name in _DIVISIONS and operands[1:] == [None]):
        is_scaled = len(known) == 1 and None in operands
        return None if not is_scaled else "mean" if known == {"mean"} else "scaled sum"
    is_same = name in _RESHAPES | _CASTS | {"neg", "squeeze", "clone", "detach", "sum", "mean"}
    return operands[0] if is_same and operands else None


class _ByTensor:
    """A table whose entries hold while their tensor lives and is not written to."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Any], int, Any]] = {}

    def set(self, tensor: Tensor, value: Any) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), torch_compat.version(tensor), value

    def get(self, tensor: Any) -> Any:
        entry = self._entries.get(id(tensor))
        if entry is None or entry[0]() is not tensor:
            return None
        return entry[2] if entry[1] == torch_compat.version(cast(Tensor, tensor)) else None


class _Slot:
    """Stands for a tensor among an operator's arguments."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


def _apply(func: Any, template: Any, index: int, device: torch.device) -> Tensor:
    def fill(leaf: Any) -> Any:
        return leaf.recipe(index, device) if isinstance(leaf, _Slot) else leaf

    args, kwargs = tree.map_leaves(fill, template, objects=False)
    if "device" in kwargs or _name_of(func) in _FACTORIES:
        kwargs = kwargs | {"device": device}
    if not _writes(func):
        return func(*args, **kwargs)
    written = args[0].clone()
    func(written, *args[1:], **kwargs)
    return written


def _recast(given: _Label, leading: torch.Size, made: Tensor) -> _Label:
    """A cast or reshape is repeated by its effect, as its arguments name a device or sizes."""
    shape, dtype = made.shape, made.dtype

    def recipe(index: int, device: torch.device) -> Tensor:
        tensor = given.recipe(index, device).to(dtype)
        if len(shape) > 1 and shape[:1] == leading:
            return tensor.reshape(len(tensor), -1, *shape[2:])
        return tensor.reshape(-1, *shape[1:]) if shape else tensor

    return given._replace(recipe=recipe)


def _add_up(recipe: Recipe, size: int, _: int, device: torch.device) -> Tensor:
    return torch.stack([recipe(index, device) for index in range(size)]).sum()


def _beside(original: Callable[[], Any]) -> AbstractContextManager[Any]:
    """The context for what replaces ``original``.

    A recomputation has no mode and runs the original. So that must save the same tensors now, and
    the replacement must keep its own.
    """
    if not torch_compat.has_saved_tensors_hooks():
        return nullcontext()
    original()
    return saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _name_of(func: Any) -> str:
    name = getattr(func, "__name__", "").strip("_")
    return _ALIASES.get(name, name)


def _writes(func: Any) -> bool:
    name = func.__name__
    return name in ("__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__") or (
        name.endswith("_") and not name.endswith("__")
    )


def _takes_one_row(index: Any) -> bool:
    return isinstance(index[0] if isinstance(index, tuple) and index else index, int)
