"""Weigh the micro-batches' losses so that they add up to the loss of the whole batch."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter.batch import lineage, microbatch, reading, shares, sources, torch_losses, tree
from pipe_adapter.batch.audit import Audit
from pipe_adapter.batch.lineage import Node, Term
from pipe_adapter.batch.loss import (
    LossFn,
    LossScale,
    LossWeight,
    check_options,
    checked_loss,
    own_loss,
)
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.reading import Mean, Reading
from pipe_adapter.batch.record import Record
from pipe_adapter.batch.recorder import SEES_COMPILED_CODE, LossRecorder
from pipe_adapter.batch.shares import Number, at_least_one
from pipe_adapter.batch.shares import ReplicaGroup as ReplicaGroup

_Totals = dict[Hashable, Number]
"""The batch's total of each count, by its key in a reading; under None, that of the weights."""


class BatchLoss:
    """The loss of one call. Each piece of ``batch`` is ``(inputs, keywords, target)``.

    Args:
        fetch: Puts a tensor of any micro-batch on the loss's device.
        replicas: With these, the replicas' gradients average to that of all their batches.
    """

    def __init__(
        self,
        batch: Split,
        checks: DeviceChecks,
        loss_fn: LossFn | None = None,
        loss_weight: LossWeight | None = None,
        loss_reduction: str | None = None,
        loss_scale: LossScale = 1.0,
        *,
        fetch: Callable[[Tensor], Tensor] | None = None,
        replicas: ReplicaGroup | None = None,
    ) -> None:
        _, keywords, target = batch.pieces[0]
        self._declared = torch_losses.declared(loss_fn)
        reduction = loss_reduction
        if reduction is None and loss_weight is not None:
            reduction = "sum" if self._declared.reduction == "sum" else None
        check_options(loss_fn, loss_weight, reduction, loss_scale, has_target=target is not None)
        self._batch = batch
        self._checks = checks
        self._loss_fn = loss_fn
        self._reduction = loss_reduction
        self._scale = loss_scale
        self.fetch = fetch
        self._replicas = replicas
        self._targets = [kw.get("labels") if loss_fn is None else t for _, kw, t in batch.pieces]
        self._rows = _rows(batch, self._targets)
        self._weights: Sequence[float] | Tensor = self._rows
        self._has_own_weights = False
        if loss_weight is not None:
            self._weigh_by(list(map(loss_weight, self._targets)))
        # transformers' losses divide their sums by this.
        self._constants = [n for n in [keywords.get("num_items_in_batch")] if isinstance(n, int)]
        is_all = len(batch.pieces) == 1 and replicas is None
        self._is_watched = not (
            is_all or loss_reduction == "sum" or self._has_host_weights() or self._is_known()
        )
        self._lock = threading.Lock()
        self._recorders: dict[int, LossRecorder] = {}
        self._counts: dict[Hashable, Tensor | None] = {}
        self._totals: _Totals = {}
        self._shared_totals: _Totals | None = None
        self._audit = self._new_audit()
        self._parts: dict[int, tuple[Tensor, Tensor]] = {}
        self._without_gradient = 0

    def watching(self, index: int, inputs: Any) -> AbstractContextManager[Any]:
        """The context for the forward that gets ``inputs``, ``(args, kwargs)``, and makes the loss.

        It may be left and entered again.
        """
        if self._loss_fn is not None or not self._is_watched:
            return nullcontext()
        record = self._new_record(index)
        args, kwargs = inputs
        for slot, value in [(sources.INPUTS, args), *kwargs.items()]:
            sources.follow(record, self._batch, index, slot, value)
        recorder = self._recorders[index] = LossRecorder(record)
        return recorder

    def root(self, index: int, output: Any, target: Any) -> tuple[Tensor, Tensor] | None:
        """The scalar to run backward from, and its gradient; None if it adds nothing."""
        if not isinstance(self._weights, Tensor) and not self._weights[index]:
            return self._root_of_nothing(output)
        loss, record = self._compute(index, output, target)
        found = self._read(index, record, loss, output, self._audit)
        if not isinstance(self._weights, Tensor) and not self._weights[index]:
            return self._root_of_nothing(output)
        root, factor = self._weighed(index, loss, found, self._totals)
        value = root.detach()
        if isinstance(self._weights, Tensor):
            value = _silence_if(self._weights[index] == 0, value, output)
        self._parts[index] = value, factor
        if self._replicas is not None:
            size = self._replicas.size
            estimated = {key: total * size for key, total in list(self._totals.items())}
            totals = estimated | (self._shared_totals or {})
            root, factor = self._weighed(index, loss, found, totals)
            factor = factor * size
        if not root.requires_grad:
            self._note_no_gradient()
            return None
        return root, self._scaled(factor).to(root.dtype)

    def total(self, device: torch.device) -> Tensor:
        """The loss of the whole batch, detached. It warns if that may not be the plain model's."""
        self._audit.report(self._counts)
        if not self._parts:
            return torch.zeros((), device=device)
        return _weighted_sum([part for _, part in sorted(self._parts.items())]).to(device)

    def combine(self, scalars: Sequence[Tensor]) -> Tensor:
        """The whole batch's value of a scalar that each watched forward made, with its graph."""
        if len(scalars) == 1:
            return scalars[0]
        audit, parts = self._new_audit(), []
        self._counts, self._totals = {}, {}
        for index, scalar in enumerate(scalars):
            if self._rows[index]:
                recorder = self._recorders.get(index)
                found = self._read(index, recorder and recorder.read(), scalar, None, audit)
                parts.append(self._weighed(index, scalar, found, self._totals))
        audit.report(self._counts)
        return _weighted_sum(parts)

    def abandon(self) -> None:
        """After a failure: tell the other replicas, if they still wait to hear from this one."""
        with self._lock:
            self._share_totals()

    def _is_known(self) -> bool:
        """Whether the loss is torch's own and its shares are plain, which saves watching it."""
        loss, targets = self._declared, self._targets
        if not loss.is_stock or self._has_own_weights or loss.reduction == "batchmean":
            return False
        if loss.reduction == "sum" or (loss.weight is None and not loss.over_classes):
            return True
        if loss.weight is not None or self._replicas is not None or not _are_labels(targets):
            return False
        if any(target.device.type != "cpu" for target in targets):
            return False
        counts = [int(torch_losses.count_labels(t, loss.ignore_index, None)) for t in targets]
        if all(counts):
            self._weigh_by(counts)
        return all(counts)

    # Computing and reading a micro-batch's loss.

    def _compute(self, index: int, output: Any, target: Any) -> tuple[Tensor, Record | None]:
        if self._loss_fn is None:
            recorder = self._recorders.pop(index, None)
            return own_loss(output), recorder and recorder.read()
        if not self._is_watched:
            return checked_loss(self._loss_fn(output, target)), None
        record = self._new_record(index)
        if isinstance(output, PackedSequence) and isinstance(target, PackedSequence):
            record.select(output.data, target.data)
        elif not isinstance(output, Tensor):  # Layers may hand on labels that came as inputs.
            sources.follow(record, self._batch, index, sources.INPUTS, output)
        sources.follow(record, self._batch, index, sources.TARGET, target)
        recorder = LossRecorder(record)
        is_opaque = not SEES_COMPILED_CODE and self._declared.is_compiled
        with nullcontext() if is_opaque else recorder:
            loss = self._loss_fn(output, target)
        return checked_loss(loss), recorder.read()

    def _read(
        self, index: int, record: Record | None, loss: Tensor, output: Any, audit: Audit
    ) -> Reading:
        """Read the loss, and count what it divides by over the whole batch."""
        found = Reading()
        if record is not None and not self._has_own_weights:
            is_penalty = functools.partial(_is_penalty, None if self._loss_fn is None else output)
            found = reading.read(record, loss, self._constants, is_penalty)
        with self._lock:
            is_first = None not in self._totals
            if is_first and record is not None and not self._has_own_weights:
                self._count_declared_labels(found, record)
            if is_first:
                self._count_weights(loss.device)
            for key, mean in found.means.items():
                if key not in self._counts:
                    self._count(key, mean, loss.device)
            self._share_totals()
            if self._shared_totals is not None and len(self._shared_totals) < len(self._totals):
                audit.missed_by_replicas = True
            if record is not None and not self._has_own_weights:
                audit.add(index, found, record, is_sum=self._adds_up(found))
        return found

    def _count(self, key: Hashable, mean: Mean, device: torch.device) -> None:
        counts = sources.counts(self._batch, mean.count, functools.partial(self._fetched, device))
        self._counts[key] = stacked = None if counts is None else torch.stack(counts)
        if stacked is not None:
            self._totals[key] = stacked.sum()

    def _count_weights(self, device: torch.device | None) -> None:
        if isinstance(self._weights, Tensor):
            self._weights = self._fetched(device or self._weights.device, self._weights)
            self._totals[None] = self._weights.sum()
        else:
            self._totals[None] = float(sum(self._weights))

    def _count_declared_labels(self, found: Reading, record: Record) -> None:
        """A cross entropy whose mean could not be seen is taken to be over its target's labels."""
        settings = self._declared
        if (
            settings.over_classes
            and settings.reduction == "mean"
            and not (found.means or found.by_rows or found.sums or found.divides_by_rows)
            and not record.has_shifted_labels
            and _are_labels(self._targets)
        ):
            weight, ignored = settings.weight, settings.ignore_index
            targets = self._targets
            if weight is not None:
                targets = [self._fetched(weight.device, target) for target in targets]
            self._weigh_by([torch_losses.count_labels(t, ignored, weight) for t in targets])

    def _share_totals(self) -> None:
        if self._replicas is not None and self._shared_totals is None:
            self._shared_totals = self._replicas.add_up(self._totals)

    # Weighing it.

    def _weighed(
        self, index: int, loss: Tensor, found: Reading, totals: _Totals
    ) -> tuple[Tensor, Tensor]:
        """A scalar and a factor, whose product is this micro-batch's part of the batch's loss."""
        share: Number = 1.0
        own: dict[Node, Number] = {}
        if not self._adds_up(found):
            share = _near(loss, self._weights[index] / at_least_one(totals[None]))
            own = dict.fromkeys(found.sums if self._reduction is None else (), 1.0)
            for key, mean in found.means.items():
                if key in totals:
                    own[mean.node] = _share_of(mean, totals[key], loss)
        if len(own) == 1 and found.nodes[-1] in own:
            share = own.popitem()[1]
        changes = [
            change
            for mean in (found.means.values() if found.may_hold_nan else ())
            for change in mean.without_nan().items()
        ]
        changes += [(node, functools.partial(torch.mul, other=own[node] / share)) for node in own]
        if changes:
            loss = lineage.replay(found.nodes, changes)
        precise = _precise(loss)
        if isinstance(share, Tensor):
            return _scalar(loss), share.to(precise)
        return _scalar(loss), torch.full((), share, dtype=precise, device=loss.device)

    def _adds_up(self, found: Reading) -> bool:
        if self._reduction is not None:
            return self._reduction == "sum"
        return self._declared.reduction == "sum" and not (found.means or found.divides_by_rows)

    def _scaled(self, factor: Tensor) -> Tensor:
        scale = self._scale
        if isinstance(scale, Tensor):
            return factor * self._fetched(factor.device, scale.detach()).reshape(())
        if hasattr(scale, "scale"):
            return scale.scale(factor).reshape(())
        return factor if scale == 1 else factor * scale

    def _root_of_nothing(self, output: Any) -> tuple[Tensor, Tensor] | None:
        """Its loss may be NaN. Yet a weight that only it reaches has a gradient: 0, not None."""
        with self._lock:
            if self._replicas is not None and self._has_own_weights:
                self._count_weights(None)
                self._share_totals()
        reached = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
        if len(reached) != 1 or self._loss_fn is None:  # The loss may leave some of them out.
            return None
        root = reached[0].sum().real
        return root, torch.zeros_like(root)

    def _note_no_gradient(self) -> None:
        with self._lock:
            self._without_gradient += 1
            if self._without_gradient == len(self._rows):
                raise RuntimeError(
                    "The loss does not require grad, so there is nothing to train.\nLeave some "
                    "parameter unfrozen, and do not detach the output or the loss."
                )

    # Helpers.

    def _weigh_by(self, weights: list[Any]) -> None:
        self._weights = shares.read_weights(weights, self._checks)
        self._has_own_weights = True

    def _has_host_weights(self) -> bool:
        return self._has_own_weights and not isinstance(self._weights, Tensor)

    def _new_record(self, index: int) -> Record:
        return Record(max(self._rows[index], 1), self._batch.batch_dim)

    def _new_audit(self) -> Audit:
        return Audit(
            self._checks,
            self._rows,
            self._targets,
            is_own_loss=self._loss_fn is None,
            is_told=self._reduction is not None,
            is_ragged=self._batch.pre_chunked,
        )

    def _fetched(self, device: torch.device, tensor: Tensor) -> Tensor:
        if self.fetch is not None:
            return self.fetch(tensor).to(device)
        if tensor.device.type == "cpu" and accelerator.has_streams(device):
            return tensor.pin_memory().to(device, non_blocking=True)
        return tensor.to(device)


def _rows(batch: Split, targets: Sequence[Any]) -> list[int]:
    rows: list[Any] = batch.rows
    if batch.pre_chunked:
        own = [microbatch.count_rows(target, batch.batch_dim, batch.dims) for target in targets]
        rows = rows if None in own else own
    return rows if any(rows) else [1] * len(rows)


def _are_labels(targets: Sequence[Any]) -> bool:
    return all(isinstance(t, Tensor) and not t.is_floating_point() for t in targets)


def _share_of(mean: Mean, total: Any, loss: Tensor) -> Tensor:
    """With no count at all this is infinite, and the loss NaN, as the plain model's is."""
    divisor: Any = mean.divisor.value
    total = total.to(divisor.device)
    if mean.divisor is not mean.count:
        total = lineage.replay(lineage.ancestors(mean.divisor), [(mean.count, lambda _: total)])
    return (at_least_one(divisor).to(_precise(loss)) / total).to(loss.device)


def _is_penalty(output: Any, term: Term) -> bool:
    """Whether ``term`` is made without the output, so that every micro-batch has all of it."""
    made = {tensor.grad_fn for tensor in tree.tensors(output)} - {None}
    if not made or term.value is None or term.value.grad_fn is None:
        return False
    seen, waiting = set(), [term.value.grad_fn]
    while waiting and not made & seen:
        seen.update(waiting)
        waiting = list({n for node in waiting for n, _ in node.next_functions if n} - seen)
    return not made & seen


def _silence_if(empty: Tensor, loss: Tensor, output: Any) -> Tensor:
    """Keep the NaN of a micro-batch of weight 0 out of the loss and the gradients."""
    for tensor in tree.tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda g: None if g is None else g.masked_fill(empty, 0))
    return loss.masked_fill(empty, 0)


def _weighted_sum(parts: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    last = parts[-1][0]  # A model that drops layers at random may end on any device.
    losses, factors = (torch.stack([_near(last, t) for t in c]) for c in zip(*parts, strict=True))
    return (losses * factors).sum().to(losses.dtype)


def _near(tensor: Tensor, value: Any) -> Any:
    is_elsewhere = isinstance(value, Tensor) and value.device != tensor.device
    return value.to(tensor.device) if is_elsewhere else value


def _precise(loss: Tensor) -> torch.dtype:
    return torch.promote_types(loss.dtype, torch.float32)


def _scalar(loss: Tensor) -> Tensor:
    return loss.reshape(()) if loss.dim() else loss
