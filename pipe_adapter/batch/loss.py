"""Read what ``train_step`` is told about its loss, and what the loss returns."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipe_adapter._utils.errors import warn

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


# For the engines that do not use BatchLoss yet.

_IGNORE_INDEX = -100  # torch's default, and the usual label for padding.
_SETTINGS = ("reduction", "ignore_index", "weight", "label_smoothing")
_OVER_CLASSES = (nn.CrossEntropyLoss, nn.NLLLoss, functional.cross_entropy, functional.nll_loss)


def loss_shares(
    loss_fn: LossFn, loss_weight: LossWeight | None, targets: Sequence[Any], rows: Sequence[int]
) -> list[float]:
    """The factor for each micro-batch's loss. One of 0 must be left out, as it may be NaN."""
    return shares_and_weight(loss_fn, loss_weight, targets, rows)[0]


def shares_and_weight(
    loss_fn: LossFn, loss_weight: LossWeight | None, targets: Sequence[Any], rows: Sequence[int]
) -> tuple[list[float], float | None]:
    """Also what the whole batch counts for beside others; None if the loss is a sum."""
    if not callable(loss_fn):
        raise TypeError(f"loss_fn must be a function of (output, target), but it is {loss_fn!r}.")
    settings = _torch_settings(loss_fn)
    reduction = (settings or {}).get("reduction", "mean")
    if reduction == "sum" and loss_weight is None:
        return [1.0] * len(targets), None
    if reduction not in ("mean", "batchmean"):
        raise ValueError(
            f"train_step cannot combine losses with reduction={reduction!r}"
            f"{' and a loss_weight' if loss_weight else ''}.\n"
            "Use reduction='mean', or reduction='sum' with no loss_weight."
        )
    if loss_weight is not None:
        weights = [_checked(loss_weight(target)) for target in targets]
        return _normalised(weights), math.fsum(weights)
    by_rows = _normalised(rows if any(rows) else [1] * len(rows))
    if settings is None:
        _warn_if_padded(targets, rows)
    elif settings["over_classes"] and all(map(_holds_classes, targets)):
        weights = [_class_weight(target, settings) for target in targets]
        # With no weight at all, every micro-batch gives NaN, as the whole batch does.
        return _normalised(weights) if any(weights) else by_rows, math.fsum(weights)
    return by_rows, sum(rows)


def scalar_loss(loss: Any) -> Tensor:
    """Check what ``loss_fn`` returned."""
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        found = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
        raise ValueError(
            f"loss_fn must return a tensor of one element, but it returned {found}.\n"
            "Return the mean over the micro-batch."
        )
    return loss.reshape(())


def _torch_settings(loss_fn: Any) -> dict[str, Any] | None:
    """How one of torch's own losses reduces; None for any other function."""
    given: dict[str, Any] = {}
    while isinstance(loss_fn, functools.partial):
        given, loss_fn = loss_fn.keywords | given, loss_fn.func
    if isinstance(loss_fn, nn.Module):
        bases = [b for b in type(loss_fn).__mro__ if b.__module__ == nn.MSELoss.__module__]
        if not bases:
            return None
        given = {name: getattr(loss_fn, name) for name in _SETTINGS if hasattr(loss_fn, name)}
        return given | {"over_classes": any(base in _OVER_CLASSES for base in bases)}
    if getattr(functional, getattr(loss_fn, "__name__", ""), None) is not loss_fn:
        return None
    if given.get("size_average") is not None or given.get("reduce") is not None:
        raise ValueError("train_step does not read size_average or reduce. Use reduction=...")
    return given | {"over_classes": loss_fn in _OVER_CLASSES}


def _holds_classes(target: Any) -> bool:
    return isinstance(target, Tensor) and not target.is_floating_point()


def _class_weight(target: Tensor, settings: dict[str, Any]) -> float:
    """What cross entropy divides by: the class weights of the targets that are not ignored."""
    counted = target != settings.get("ignore_index", _IGNORE_INDEX)
    weight = settings.get("weight")
    if weight is None:
        return float(counted.sum())
    total = float(weight.detach().cpu().double()[target[counted].cpu().long()].sum())
    if not total and counted.any() and settings.get("label_smoothing"):
        raise ValueError(
            "A micro-batch holds only classes of weight 0, so its mean loss is undefined, yet with "
            "label_smoothing it adds to the batch's.\nGive those classes a small weight, or mark "
            "them with ignore_index."
        )
    return total


def _warn_if_padded(targets: Sequence[Any], rows: Sequence[int]) -> None:
    if not all(_holds_classes(t) and t.dtype == torch.long and t.numel() for t in targets):
        return
    if len({int((t == _IGNORE_INDEX).sum()) / n for t, n in zip(targets, rows, strict=True)}) > 1:
        warn(
            f"The micro-batches hold different shares of the padding label {_IGNORE_INDEX}, but "
            "count by their rows, since loss_fn is not one of torch's own losses. If it averages "
            f"over unpadded targets, pass loss_weight=lambda t: (t != {_IGNORE_INDEX}).sum()."
        )


def _checked(weight: Any) -> float:
    value = float(weight)
    if not math.isfinite(value) or value < 0:
        raise ValueError(f"loss_weight must return a finite number of 0 or more, not {value}.")
    return value


def _normalised(weights: Sequence[float]) -> list[float]:
    total = math.fsum(weights)
    return [weight / total if weight else 0.0 for weight in weights]
