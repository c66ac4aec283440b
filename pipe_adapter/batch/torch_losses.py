"""What torch's loss functions do: how they reduce, and what their means divide by."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipe_adapter._utils import torch_compat

IGNORE_INDEX = -100  # torch's default, and the usual label for padding.

_OVER_CLASSES = ("cross_entropy", "nll_loss", "linear_cross_entropy")
OVER_WEIGHTS = ("mse_loss", "l1_loss")
"""Given a ``weight``, their means divide by its sum."""
OVER_ELEMENTS = (
    *_OVER_CLASSES,
    *OVER_WEIGHTS,
    *("smooth_l1_loss", "huber_loss", "soft_margin_loss", "poisson_nll_loss", "kl_div"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
)
"""The losses whose mean :func:`divisor` knows."""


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


def counts_labels(name: str, target: Any) -> bool:
    """Whether the mean of this loss divides by the labels that it does not ignore."""
    return name in _OVER_CLASSES and not target.is_floating_point()


def divisor(name: str, arguments: dict[str, Any]) -> Tensor:
    """What the loss ``name`` divides by when it takes a mean, given its other ``arguments``."""
    target, weight = arguments["target"], arguments.get("weight")
    if counts_labels(name, target):
        ignored = arguments.get("ignore_index")
        counted = target != (IGNORE_INDEX if ignored is None else ignored)
        if weight is None:
            return counted.sum()
        classes = target.reshape(-1).long().clamp(0, len(weight) - 1)
        return precise_sum(weight.detach().to(target.device)[classes] * counted.reshape(-1))
    if name in OVER_WEIGHTS and weight is not None:
        return precise_sum(weight)
    size = target.numel() // (target.size(min(1, target.dim() - 1)) if name in _OVER_CLASSES else 1)
    return torch.full((), size, device=target.device)


def precise_sum(tensor: Tensor) -> Tensor:
    return tensor.sum(dtype=torch.promote_types(tensor.dtype, torch.float32))


def is_builtin(loss_fn: Any) -> bool:
    """Whether ``loss_fn`` runs only torch's own code, and so uses nothing but its arguments."""
    if inspect.isfunction(loss_fn):
        return loss_fn in LOSSES
    return (
        type(loss_fn).__module__ == nn.MSELoss.__module__
        and "forward" not in vars(loss_fn)
        and not torch_compat.has_hooks(loss_fn)
    )
