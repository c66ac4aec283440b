"""What torch's loss functions do: how they reduce, and what their means divide by."""

import functools
import inspect
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipe_adapter._utils import torch_compat

IGNORE_INDEX = -100  # torch's default, and the usual label for padding.

_OVER_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
_CLASS_MODULES = ("CrossEntropyLoss", "NLLLoss", "LinearCrossEntropyLoss")
_OVER_WEIGHTS = ("mse_loss", "l1_loss")  # Their means divide by the sum of `weight`.
_SETTINGS = ("reduction", "ignore_index", "weight")


def _losses() -> dict[Any, tuple[str, tuple[str, ...]]]:
    found = {}
    for name, function in vars(functional).items():
        if inspect.isfunction(function) and not name.startswith("_"):
            parameters = tuple(inspect.signature(function).parameters)
            if "reduction" in parameters:
                found[function] = name, parameters
    return found


LOSSES = _losses()
"""Each function's name, and its parameters in order."""


def restore_weight(kwargs: dict[str, Any]) -> dict[str, Any]:
    """``l1_loss`` forgets its ``weight`` when it hands a call to a function mode."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code is not functional.l1_loss.__code__:
        frame = frame.f_back
    weight = None if frame is None else frame.f_locals.get("weight")
    return kwargs if weight is None else kwargs | {"weight": weight}


def reduction_of(arguments: dict[str, Any]) -> str:
    size_average, reduce = arguments.get("size_average"), arguments.get("reduce")
    if size_average is None and reduce is None:
        return arguments.get("reduction", "mean")
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def counter(name: str, arguments: dict[str, Any]) -> tuple[Callable[..., Tensor], Any] | None:
    """The function that gives this mean's divisor, and its arguments, if the data decides it."""
    weight = arguments.get("weight")
    if name in _OVER_CLASSES and not arguments["target"].is_floating_point():
        return count_labels, (arguments["target"], arguments.get("ignore_index"), weight)
    if name in _OVER_WEIGHTS and weight is not None and not weight.requires_grad:
        return precise_sum, (weight,)
    return None


def count_labels(
    labels: Tensor, ignored: int | None, weight: Tensor | None, chosen: Tensor | None = None
) -> Tensor:
    """What cross entropy divides by: the class weights of the ``chosen`` labels that count."""
    counted = labels != (IGNORE_INDEX if ignored is None else ignored)
    if chosen is not None:
        counted = counted & chosen.reshape(chosen.shape + (1,) * (labels.dim() - chosen.dim()))
    if weight is None:
        return counted.sum()
    classes = labels.reshape(-1).long().clamp(0, len(weight) - 1)
    return precise_sum(weight.detach()[classes] * counted.reshape(-1))


def precise_sum(tensor: Tensor) -> Tensor:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


@dataclass(frozen=True)
class Declared:
    """What a ``loss_fn`` says of itself, if it is one of torch's losses or derives from one.

    It serves where the loss's work cannot be seen, as in a scripted one, or need not be.
    """

    reduction: str | None = None
    over_classes: bool = False
    ignore_index: int | None = None
    weight: Tensor | None = None
    is_builtin: bool = False
    """Whether it runs torch's code and no other."""
    is_compiled: bool = False


def declared(loss_fn: Any) -> Declared:
    given: dict[str, Any] = {}
    is_compiled, is_builtin = False, True
    while True:
        if isinstance(loss_fn, functools.partial):
            is_builtin &= not loss_fn.args
            given, loss_fn = loss_fn.keywords | given, loss_fn.func
        elif inspect.ismethod(loss_fn) and loss_fn.__name__ == "forward":
            loss_fn = loss_fn.__self__
        elif (inner := _compiled(loss_fn)) is not None:
            loss_fn, is_compiled = inner, True
        else:
            break
    if inspect.isfunction(loss_fn) and loss_fn in LOSSES:
        over_classes = LOSSES[loss_fn][0] in _OVER_CLASSES
    elif names := _torch_bases(loss_fn):
        over_classes = any(name in _CLASS_MODULES for name in names)
        given = {name: getattr(loss_fn, name) for name in _SETTINGS if hasattr(loss_fn, name)}
        is_builtin &= type(loss_fn).__module__ == nn.MSELoss.__module__
        is_builtin &= "forward" not in vars(loss_fn) and not torch_compat.has_hooks(loss_fn)
    else:
        return Declared(is_compiled=is_compiled)
    ignored, weight = given.get("ignore_index"), given.get("weight")
    return Declared(reduction_of(given), over_classes, ignored, weight, is_builtin, is_compiled)


def _torch_bases(loss_fn: Any) -> list[str]:
    if isinstance(loss_fn, torch.jit.ScriptModule):
        name = getattr(loss_fn, "original_name", "")
        return [name] if name.endswith("Loss") and hasattr(nn, name) else []
    return [
        cls.__name__ for cls in type(loss_fn).__mro__ if cls.__module__ == nn.MSELoss.__module__
    ]


def _compiled(loss_fn: Any) -> Any:
    if isinstance(loss_fn, nn.Module):
        return torch_compat.wrapped_by(loss_fn)
    return getattr(loss_fn, "__dict__", {}).get("_torchdynamo_orig_callable")


def zero_if_empty(mean: Tensor, count: Tensor) -> Tensor:
    """0 in place of the NaN that is a mean of nothing. It saves no tensor for backward."""
    empty = (count == 0).to(mean.device)
    if torch_compat.is_compiling():
        return mean.masked_fill(empty, 0)
    mean.detach().masked_fill_(empty, 0)
    return mean
