"""After a step, warn if its micro-batches may not have been weighed as the whole batch would."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import tree
from pipe_adapter.batch.recording.reading import SCALED_SUM, Reading
from pipe_adapter.batch.recording.record import Record
from pipe_adapter.batch.shares import are_proportional
from pipe_adapter.batch.torch_losses import IGNORE_INDEX

_USE_LOSS_WEIGHT = (
    "Say what a micro-batch counts for with train_step's loss_weight, a function of its target "
    f"such as lambda t: (t != {IGNORE_INDEX}).sum(), or use loss_fn(pipe(x), target).backward()."
)
_MISCOUNTED = (
    "The loss averages over a number of labels or elements that differs between micro-batches and "
    "could not be worked out from the batch ahead, so the result is not the whole batch's. "
    f"{_USE_LOSS_WEIGHT}"
)
_PADDED = (
    f"The micro-batches hold different shares of the padding label {IGNORE_INDEX}, but count by "
    "their rows, since the loss is not seen to average over the whole micro-batch. That is wrong "
    f"if it averages over unpadded targets. {_USE_LOSS_WEIGHT}"
)
_OWN_LOSS = (
    "The model's loss, or a part of it such as a balancing loss, came through none of torch's "
    "losses. It was computed for each micro-batch and averaged by their rows, which is the whole "
    "batch's value only if it is a mean over rows. train_step's loss_reduction='mean' accepts "
    "that, and loss_reduction='sum' or loss_weight weighs them otherwise."
)


class Audit:
    """Collects what each micro-batch's loss turned out to do.

    Args:
        is_told: Whether the caller gave a ``loss_reduction``.
        is_ragged: Whether sizes need not follow ``rows``.
    """

    def __init__(
        self,
        checks: DeviceChecks,
        rows: Sequence[int],
        targets: Sequence[Any],
        *,
        is_own_loss: bool,
        is_told: bool,
        is_ragged: bool,
    ) -> None:
        self.missed_by_replicas = False
        self._checks = checks
        self._rows = rows
        self._targets = targets
        self._is_own_loss = is_own_loss
        self._is_told = is_told
        self._is_ragged = is_ragged
        self._doubts: set[str] = set()
        self._counts: dict[Hashable, dict[int, Tensor]] = defaultdict(dict)
        self._sizes: dict[int, dict[int, int]] = defaultdict(dict)
        self._sum_verdicts: set[tuple[bool, bool]] = set()
        self._is_understood: list[bool] = []

    def add(self, index: int, found: Reading, record: Record) -> None:
        self._doubts |= found.doubts
        if self._is_own_loss and not found.doubts and (found.has_other_parts or not found.nodes):
            self._doubts.add(_OWN_LOSS)
        for key, mean in found.means.items():
            if mean.count.value is not None:
                self._counts[key][index] = mean.count.value
        for position, term in enumerate(found.by_rows):
            self._sizes[position][index] = term.size
        self._sum_verdicts.add((bool(found.sums), found.divides_by_rows))
        if not found.means:  # What became of these is not known, so they count by rows.
            for position, term in enumerate(record.terms):
                count: Any = term.count and term.count.value
                trains = term.value is not None and term.value.requires_grad
                if count is not None and trains and not (term.some_rows or found.doubts):
                    self._counts[position][index] = count
        self._is_understood.append(
            bool(found.means or found.sums or found.by_rows or found.divides_by_rows)
        )

    def report(self, expected: Mapping[Hashable, Tensor | None]) -> None:
        """``expected`` has each count for all micro-batches, as it was worked out ahead."""
        if {(True, False), (False, True)} <= self._sum_verdicts:
            self._doubts.add(SCALED_SUM)
        if not self._is_told:
            for doubt in sorted(self._doubts - self._checks.failed):
                warn(doubt)
                if doubt is _OWN_LOSS:  # It holds for every step of this model.
                    self._checks.failed.add(doubt)
        if self.missed_by_replicas or not (self._is_ragged or all(map(self._fit, self._sizes))):
            warn(_MISCOUNTED)
        for number, (key, found) in enumerate(self._counts.items()):
            zero = torch.zeros_like(next(iter(found.values())))
            counts = torch.stack(
                [found.get(i, zero).to(zero.device) for i in range(len(self._rows))]
            )
            ahead = expected.get(key)
            if ahead is None:
                holds = are_proportional(counts, self._rows)
            else:
                holds = torch.isclose(counts, ahead.to(counts), rtol=1e-4).all()
            self._checks.expect(("loss count", number), holds, partial(warn, _MISCOUNTED))
        if self._is_understood and not (any(self._is_understood) or self._counts or self._doubts):
            self._check_padding()

    def _fit(self, position: int) -> bool:
        """Whether a mean's size follows the rows, or is fixed, as a penalty on weights is."""
        sizes = self._sizes[position]
        per_row = {size / self._rows[index] for index, size in sizes.items()}
        return len(per_row) == 1 or len(set(sizes.values())) == 1

    def _check_padding(self) -> None:
        columns = zip(*(tree.tensors(t, objects=False) for t in self._targets), strict=False)
        for number, labels in enumerate(columns):
            if all(part.dtype == torch.long and part.dim() for part in labels):
                padding = torch.stack([(part == IGNORE_INDEX).sum() for part in labels])
                holds = are_proportional(padding, self._rows)
                self._checks.expect(("padding", number), holds, partial(warn, _PADDED))
