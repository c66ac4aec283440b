"""Weigh the micro-batches' losses so that they add up to the loss of the whole batch."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter.batch.loss import LossFn, LossWeight, loss_shares, scalar_loss
from pipe_adapter.batch.microbatch import Split


class BatchLoss:
    """The loss of one ``train_step``. Each piece of ``batch`` is ``(inputs, kwargs, target)``."""

    def __init__(
        self,
        batch: Split,
        checks: DeviceChecks,
        loss_fn: LossFn | None = None,
        loss_weight: LossWeight | None = None,
        loss_reduction: str | None = None,
        loss_scale: Any = 1.0,
    ) -> None:
        if loss_fn is None or loss_reduction is not None:
            raise NotImplementedError("train_step needs a loss_fn, and takes no loss_reduction.")
        targets = [target for _, _, target in batch.pieces]
        self._shares = loss_shares(loss_fn, loss_weight, targets, batch.rows)
        self._loss_fn = loss_fn
        self._scale = loss_scale
        self._losses: dict[int, Tensor] = {}

    def watching(self, index: int, inputs: Any) -> AbstractContextManager[Any]:
        """The context for the last stage's forward, which gets ``inputs``: ``(args, kwargs)``."""
        return nullcontext()

    def root(self, index: int, output: Any, target: Any) -> tuple[Tensor, Tensor] | None:
        """The scalar to run backward from, and its gradient; None if it adds nothing."""
        if not self._shares[index]:
            return None
        loss = scalar_loss(self._loss_fn(output, target))
        self._losses[index] = loss.detach()
        return loss, torch.full_like(loss, self._shares[index] * self._scale)

    def total(self, device: torch.device) -> Tensor:
        """The loss of the whole batch, detached."""
        parts = [loss * self._shares[index] for index, loss in sorted(self._losses.items())]
        return torch.stack(parts).sum().to(device) if parts else torch.zeros((), device=device)
