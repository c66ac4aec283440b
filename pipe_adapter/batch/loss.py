"""Read what ``train_step`` is told about its loss, and what the loss returns."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from torch import Tensor

LossFn = Callable[[Any, Any], Tensor]
LossWeight = Callable[[Any], Any]
LossScale = Any
"""A number, a tensor of one element or a ``GradScaler``."""


def check_options(
    loss_fn: Any, loss_weight: Any, reduction: Any, scale: Any, *, has_target: bool
) -> None:
    if not callable(loss_fn) and (loss_fn is not None or has_target):
        raise TypeError(
            f"loss_fn must be a function of (output, target), but it is {loss_fn!r}.\nFor a model "
            "that computes its own loss, leave out both loss_fn and target, and pass labels=."
        )
    if loss_weight is not None and not callable(loss_weight):
        raise TypeError(
            f"loss_weight must be a function of a micro-batch's target, but it is {loss_weight!r}."
            "\nTo multiply the gradients by a number, use loss_scale."
        )
    if reduction not in (None, "mean", "sum"):
        raise ValueError(f"loss_reduction must be 'mean', 'sum' or None, but it is {reduction!r}.")
    if reduction == "sum" and loss_weight is not None:
        raise ValueError(
            "train_step cannot add up losses that have reduction='sum' and also weigh them.\n"
            "Use a mean, or the sum with no loss_weight."
        )
    if isinstance(scale, Real):
        if not math.isfinite(scale):
            raise ValueError(f"loss_scale must be finite, but it is {scale}.")
    elif not (scale.numel() == 1 if isinstance(scale, Tensor) else hasattr(scale, "scale")):
        raise TypeError(f"loss_scale must be a number or a GradScaler, but it is {scale!r}.")


def checked_loss(loss: Any) -> Tensor:
    """Check what ``loss_fn`` returned."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            f"loss_fn must return a tensor of one element, but it returned {_described(loss)}.\n"
            "Return the mean over the micro-batch, as torch's losses do with reduction='mean'."
        )
    return loss


def own_loss(output: Any) -> Tensor:
    """The loss in a model's output: itself, its ``loss`` field, or a tuple's first item."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    if type(loss) is tuple and loss:
        loss = loss[0]
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ValueError(
            "With no loss_fn, the model must return its loss, as a scalar or in a field named "
            f"loss, but it returned {_described(output)}.\nPass loss_fn and target, or what the "
            "model needs to compute its loss, such as labels=."
        )
    return loss


def _described(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
