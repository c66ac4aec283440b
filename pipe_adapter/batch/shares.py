"""What each micro-batch counts for: by its rows, by ``loss_weight``, or by a count in its loss."""

import math
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.checks import DeviceChecks

Number = float | Tensor
"""A tensor where reading it would make the host wait."""

Totals = dict[Hashable, Number]
"""The batch's total of each count, by its key in a reading; under None, that of the weights."""

_SLOTS = 16


@dataclass
class ReplicaGroup:
    """The last ranks of a data-parallel pipe's replicas."""

    size: int
    device: torch.device
    all_reduce: Callable[[Tensor], Any]
    """Sums a tensor over them, in place."""

    def add_up(self, totals: Totals) -> Totals:
        """Each total over all replicas. The message has one size, whatever their losses do."""
        message = torch.zeros(_SLOTS, dtype=torch.float64, device=self.device)
        for slot, total in zip(message, totals.values(), strict=False):
            slot.add_(total)
        self.all_reduce(message)
        return dict(zip(totals, message, strict=False))


class Shares:
    """One batch's weights and counts. Whoever changes them holds ``lock``."""

    def __init__(self, rows: list[int], replicas: ReplicaGroup | None) -> None:
        self.lock = threading.Lock()
        self.weights: Sequence[float] | Tensor = rows
        self.are_given = False
        """Whether the weights stand for the whole loss, so that its parts get no others."""
        self.counts: dict[Hashable, Tensor | None] = {}
        """For each mean, what it will divide by in every micro-batch; None if that is unknown."""
        self.totals: Totals = {}
        self.replicas = replicas
        self._shared: Totals | None = None

    def give(self, weights: Sequence[Any], checks: DeviceChecks) -> None:
        self.weights, self.are_given = _read_weights(weights, checks), True

    @property
    def are_on_device(self) -> bool:
        return isinstance(self.weights, Tensor)

    def is_nothing(self, index: int) -> bool:
        """Whether the host knows that this micro-batch has no weight."""
        return not self.are_on_device and not self.weights[index]

    def add_up_weights(self, fetch: Callable[[Tensor], Tensor]) -> None:
        if isinstance(self.weights, Tensor):
            self.weights = fetch(self.weights)
            self.totals[None] = self.weights.sum()
        else:
            self.totals[None] = math.fsum(self.weights)

    def add_counts(self, key: Hashable, counts: list[Tensor] | None) -> None:
        self.counts[key] = stacked = None if counts is None else torch.stack(counts)
        if stacked is not None:
            self.totals[key] = stacked.sum()

    def tell_replicas(self) -> bool:
        """Exchange the totals, once. False if there are now some that the others lack."""
        if self.replicas is not None and self._shared is None:
            self._shared = self.replicas.add_up(self.totals)
        return self._shared is None or len(self._shared) == len(self.totals)

    def totals_of_a_replica(self, size: int) -> Totals:
        """The average replica's. Dividing by these makes the average gradient the right one."""
        return self.totals | {key: total / size for key, total in (self._shared or {}).items()}


def _read_weights(weights: Sequence[Any], checks: DeviceChecks) -> Sequence[float] | Tensor:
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
