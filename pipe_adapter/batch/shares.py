"""What each micro-batch counts for: by its rows, by ``loss_weight``, or by a count in its loss."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.checks import DeviceChecks

Number = float | Tensor
"""A tensor where reading it would make the host wait."""

_SLOTS = 16


@dataclass
class ReplicaGroup:
    """The last ranks of a data-parallel pipe's replicas."""

    size: int
    device: torch.device
    all_reduce: Callable[[Tensor], Any]
    """Sums a tensor over them, in place."""

    def add_up(self, totals: dict[Hashable, Number]) -> dict[Hashable, Number]:
        """Each total over all replicas. The message has one size, whatever their losses do."""
        message = torch.zeros(_SLOTS, dtype=torch.float64, device=self.device)
        for slot, total in zip(message, totals.values(), strict=False):
            slot.add_(total)
        self.all_reduce(message)
        return dict(zip(totals, message, strict=False))


def read_weights(weights: Sequence[Any], checks: DeviceChecks) -> Sequence[float] | Tensor:
    """Check what ``loss_weight`` returned. Weights that are on a GPU stay there."""
    if all(isinstance(w, Tensor) and accelerator.has_streams(w.device) for w in weights):
        stacked = torch.stack([weight.detach().reshape(()) for weight in weights])
        stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
        if not checks.is_prompt("loss_weight", stacked.device):
            checks.expect_later((stacked.isfinite() & (stacked >= 0)).all(), _refuse_weight)
            return stacked
        weights = stacked.tolist()
    values = [float(weight) for weight in weights]
    for value in values:
        if not math.isfinite(value) or value < 0:
            _refuse_weight(value)
    return values


def _refuse_weight(value: Any = "what it returned in an earlier step") -> None:
    raise ValueError(f"loss_weight must return a finite number of 0 or more, not {value}.")


def at_least_one(count: Any) -> Any:
    """``count``, or 1 in place of 0."""
    return count + (count == 0)


def are_proportional(counts: Tensor, weights: Sequence[float] | Tensor) -> Tensor:
    """Whether ``counts`` give the same shares as ``weights``. It copies nothing to the device."""
    counts = counts.float()
    if not isinstance(weights, Tensor):
        weights = torch.stack([counts.new_full((), weight) for weight in weights])
    weights = weights.float()
    return torch.isclose(counts * weights.sum(), weights * counts.sum(), rtol=1e-4).all()
