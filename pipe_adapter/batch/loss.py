"""Read what ``train_step`` is told about its loss, and what the loss returns."""

import math
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat

LossFn = Callable[[Any, Any], Tensor]
LossWeight = Callable[[Any], Any]
LossScale = Any
"""A number, a tensor of one element or a ``GradScaler``."""
Fetch = Callable[[Tensor, torch.device], Tensor]
"""Puts one of the batch's tensors on a device, without making the host wait."""


class LossOptions(NamedTuple):
    """The arguments of ``train_step`` that are about its loss."""

    loss_fn: LossFn | None = None
    loss_weight: LossWeight | None = None
    loss_reduction: str | None = None
    loss_scale: LossScale = 1.0

    @property
    def has_weights(self) -> bool:
        """Whether the caller has said how the micro-batches' losses add up."""
        return self.loss_weight is not None or self.loss_reduction is not None

    def loss_of(self, output: Any, target: Any) -> Tensor:
        if self.loss_fn is None:
            return own_loss(output)
        return checked_loss(self.loss_fn(output, target))

    def scaled(self, gradient: Tensor, fetch: Fetch = Tensor.to) -> Tensor:
        """``gradient`` times ``loss_scale``."""
        scale = self.loss_scale
        if isinstance(scale, Tensor):
            return gradient * fetch(scale.detach(), gradient.device).reshape(())
        if hasattr(scale, "scale"):
            return scale.scale(gradient).reshape(gradient.shape)
        return gradient if scale == 1 else gradient * scale


class LossRule(NamedTuple):
    """How the micro-batches' losses add up to the batch's."""

    reduction: Literal["mean", "sum"] = "mean"
    """A mean weighs each micro-batch by its rows."""
    counts_in_model: bool = False
    counts_in_loss: bool = False
    """Whether the model, or ``loss_fn``, divides by a count, which :class:`CountedMeans` finds."""
    by_elements: bool = False
    """Whether a mean weighs each micro-batch by the size of its target instead."""


class NeedsWholeBatch(RuntimeError):
    """A step cannot run a backward for each micro-batch.

    Args:
        reason: Why, to follow "because". None takes the first sentence of ``message``.
        is_certain: False if that may hold for this batch alone.
    """

    def __init__(self, message: str, reason: str | None = None, *, is_certain: bool = True) -> None:
        super().__init__(message)
        self.reason = reason or message[0].lower() + message[1:].partition(". ")[0].rstrip(".")
        self.is_certain = is_certain


def backward_whole(options: LossOptions, output: Any, target: Any) -> Tensor:
    """Run one backward from the loss of the whole batch, and return that loss, detached."""
    loss = options.loss_of(output, target).reshape(())
    if not loss.requires_grad:
        raise nothing_to_train()
    one = torch.ones_like(loss, dtype=torch.promote_types(loss.dtype, torch.float32))
    with torch_compat.without_autocast():
        loss.backward(options.scaled(one).to(loss.dtype))
    return loss.detach()


def nothing_to_train() -> RuntimeError:
    return RuntimeError(
        "The loss does not require grad, so there is nothing to train.\nLeave some "
        "parameter unfrozen, and do not detach the output or the loss."
    )


def check_options(options: LossOptions, *, has_target: bool) -> None:
    loss_fn, loss_weight, reduction, scale = options
    if reduction is None and loss_weight is not None:
        reduction = "sum" if getattr(loss_fn, "reduction", None) == "sum" else None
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
