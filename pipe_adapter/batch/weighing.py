"""Weigh the micro-batches' losses so that they add up to the loss of the whole batch."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter.batch import cutting, torch_losses, tree
from pipe_adapter.batch.audit import Audit
from pipe_adapter.batch.loss import (
    LossFn,
    LossScale,
    LossWeight,
    check_options,
    checked_loss,
    own_loss,
)
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.recording import reading, sources
from pipe_adapter.batch.recording.lineage import Node
from pipe_adapter.batch.recording.reading import Reading
from pipe_adapter.batch.recording.record import Record
from pipe_adapter.batch.recording.recorder import LossRecorder
from pipe_adapter.batch.shares import Number, Shares, Totals, at_least_one
from pipe_adapter.batch.shares import ReplicaGroup as ReplicaGroup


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
        self._targets = [kw.get("labels") if loss_fn is None else t for _, kw, t in batch.pieces]
        self._rows = _rows(batch, self._targets)
        self._shares = shares = Shares(self._rows, replicas)
        if loss_weight is not None:
            shares.give(list(map(loss_weight, self._targets)), checks)
        # transformers' losses divide their sums by this.
        self._constants = [n for n in [keywords.get("num_items_in_batch")] if isinstance(n, int)]
        self._is_watched = self._needs_watching()
        self._recorders: dict[int, LossRecorder] = {}
        self._audit = self._new_audit()
        self._parts: dict[int, tuple[Tensor, Tensor]] = {}
        self._without_gradient: set[int] = set()

    @property
    def is_builtin(self) -> bool:
        """Whether it runs only torch's own code, and so uses nothing but output and target."""
        return self._declared.is_builtin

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
        shares = self._shares
        if not shares.is_nothing(index):
            loss, record = self._compute(index, output, target)
            found = self._read(index, record, loss, output, self._audit)
        if shares.is_nothing(index):  # Reading the first loss may have shown that.
            return self._root_of_nothing(output)
        root, factor = self._weighed(index, loss, found, shares.totals)
        value = root.detach()
        if shares.are_on_device:
            value = _silence_if(_near(value, shares.weights[index] == 0), value, output)
        self._parts[index] = value, factor
        if shares.replicas is not None:
            totals = shares.totals_of_a_replica(shares.replicas.size)
            root, factor = self._weighed(index, loss, found, totals, shares.replicas.size)
        if root.requires_grad:
            return root, self._scaled(factor).to(root.dtype)
        self._without_gradient.add(index)
        if len(self._without_gradient) == len(self._rows):
            raise RuntimeError(
                "The loss does not require grad, so there is nothing to train.\nLeave some "
                "parameter unfrozen, and do not detach the output or the loss."
            )
        return None

    def total(self, device: torch.device) -> Tensor:
        """The loss of the whole batch, detached. It warns if that may not be the plain model's."""
        self._audit.report(self._shares.counts)
        if not self._parts:
            return torch.zeros((), device=device)
        return _weighted_sum([part for _, part in sorted(self._parts.items())]).to(device)

    def combine(self, scalars: Sequence[Tensor]) -> Tensor:
        """The whole batch's value of a scalar that each watched forward made, with its graph."""
        if len(scalars) == 1:
            return scalars[0]
        audit, parts = self._new_audit(), []
        self._shares = Shares(self._rows, None)
        for index, scalar in enumerate(scalars):
            if self._rows[index]:
                recorder = self._recorders.get(index)
                found = self._read(
                    index, recorder.read() if recorder else None, scalar, None, audit
                )
                parts.append(self._weighed(index, scalar, found, self._shares.totals))
        audit.report(self._shares.counts)
        return _weighted_sum(parts)

    def abandon(self) -> None:
        """After a failure: tell the other replicas, if they still wait to hear from this one."""
        with self._shares.lock:
            self._shares.tell_replicas()

    # Computing and reading a micro-batch's loss.

    def _needs_watching(self) -> bool:
        loss, shares, targets = self._declared, self._shares, self._targets
        is_alone = shares.replicas is None
        if self._reduction == "sum" or (is_alone and len(targets) == 1):
            return False
        if shares.are_given:
            return shares.are_on_device  # Then one of weight 0 is computed, and must not be NaN.
        # Torch's own losses can mostly do without, which saves time.
        if not loss.is_builtin or loss.reduction == "batchmean":
            return True
        if loss.reduction == "sum" or (loss.weight is None and not loss.over_classes):
            return False
        is_plain = loss.weight is None and is_alone and _are_labels(targets)
        if is_plain and all(target.device.type == "cpu" for target in targets):
            counts = [int(torch_losses.count_labels(t, loss.ignore_index, None)) for t in targets]
            if all(counts):
                shares.give(counts, self._checks)
        return not shares.are_given

    def _compute(self, index: int, output: Any, target: Any) -> tuple[Tensor, Record | None]:
        if self._loss_fn is None:
            recorder = self._recorders.pop(index, None)
            return own_loss(output), recorder.read() if recorder else None
        if not self._is_watched:
            return checked_loss(self._loss_fn(output, target)), None
        record = self._new_record(index)
        if isinstance(output, PackedSequence) and isinstance(target, PackedSequence):
            record.select(output.data, target.data)
        elif not isinstance(output, Tensor):  # Layers may hand on labels that came as inputs.
            sources.follow(record, self._batch, index, sources.INPUTS, output)
        sources.follow(record, self._batch, index, sources.TARGET, target)
        recorder = LossRecorder(record)
        is_opaque = not torch_compat.SKIPS_FRAMES and self._declared.is_compiled
        with nullcontext() if is_opaque else recorder:
            loss = self._loss_fn(output, target)
        return checked_loss(loss), recorder.read()

    def _read(
        self, index: int, record: Record | None, loss: Tensor, output: Any, audit: Audit
    ) -> Reading:
        """Read the loss, and count what it divides by over the whole batch."""
        shares, found = self._shares, Reading()
        fetch = functools.partial(self._fetched, loss.device)
        if record is not None and not shares.are_given:
            made_from = None if self._loss_fn is None else output
            found = reading.read(record, loss, made_from, self._constants)
        with shares.lock:
            if None not in shares.totals:
                if record is not None and not shares.are_given:
                    self._count_declared_labels(found, record)
                shares.add_up_weights(fetch)
            for key, mean in found.means.items():
                if key not in shares.counts:
                    shares.add_counts(key, sources.counts(self._batch, mean.count, fetch))
            audit.missed_by_replicas |= not shares.tell_replicas()
            if record is not None and not shares.are_given and not self._adds_up(found):
                audit.add(index, found, record)
        return found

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
            counts = [torch_losses.count_labels(target, ignored, weight) for target in targets]
            self._shares.give(counts, self._checks)

    # Weighing it.

    def _weighed(
        self, index: int, loss: Tensor, found: Reading, totals: Totals, full: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """A scalar and a factor, whose product is this micro-batch's part of the batch's loss.

        A sum counts ``full`` times.
        """
        precise = torch.promote_types(loss.dtype, torch.float32)
        share: Number = full
        own: dict[Node, Number] = {}
        if not self._adds_up(found):
            share = _near(loss, self._shares.weights[index] / at_least_one(totals[None]))
            own = dict.fromkeys(found.sums if self._reduction is None else (), full)
            for key, mean in found.means.items():
                if key in totals:
                    own[mean.node] = mean.share_of(totals[key], precise).to(loss.device)
        loss, share = found.reweighed(loss, share, own)
        if not isinstance(share, Tensor):
            share = torch.full((), share, dtype=precise, device=loss.device)
        return loss.reshape(()) if loss.dim() else loss, share.to(precise)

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
        with self._shares.lock:
            if self._shares.are_given:  # All may be nothing, and the other replicas wait.
                self._shares.add_up_weights(lambda weights: weights)
                self._shares.tell_replicas()
        reached = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
        if len(reached) != 1 or self._loss_fn is None:  # The loss may leave some of them out.
            return None
        root = reached[0].sum().real
        return root, torch.zeros_like(root)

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
        own = [cutting.count_rows(target, batch.batch_dim, batch.dims) for target in targets]
        rows = rows if None in own else own
    return rows if any(rows) else [1] * len(rows)


def _are_labels(targets: Sequence[Any]) -> bool:
    return all(isinstance(t, Tensor) and not t.is_floating_point() for t in targets)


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
