"""Weigh the micro-batches' losses so that they add up to the loss of the whole batch."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter.batch import cutting, torch_losses, tree
from pipe_adapter.batch.joining import JoinRule
from pipe_adapter.batch.loss import Fetch, LossOptions, LossRule, check_options, nothing_to_train
from pipe_adapter.batch.means import CountedMeans, ReductionReader
from pipe_adapter.batch.microbatch import Split, with_dims

Number = float | Tensor
"""A tensor where reading it would make the host wait."""

LossCheck = Callable[[Any, Any, int, int, int | None], LossRule]
"""Finds the rule of a loss from a micro-batch's output, target, rows, batch_dim and ragged dim."""

_UNKNOWN_REDUCTION = (
    "The model's own loss is not seen to be a mean or a sum over the batch, so the micro-batches' "
    "losses may not add up to the whole batch's.\nPass loss_reduction='sum' if they do, "
    "loss_reduction='mean' or loss_weight to average them, or return the outputs and compute the "
    "loss in loss_fn, which may be any function."
)


@dataclass
class ReplicaGroup:
    """The last ranks of a data-parallel pipe's replicas."""

    size: int
    device: torch.device
    all_reduce: Callable[[Tensor], Any]
    """Sums a tensor over them, in place."""

    def average(self, count: Number) -> Tensor:
        return self._exchange(count, 1)[0] / self.size

    def leave(self) -> None:
        """Answer the others until they are done too. Their losses may take more counts."""
        while self._exchange(0, 0)[1]:
            pass

    def _exchange(self, *values: Number) -> Tensor:
        message = torch.zeros(len(values), dtype=torch.float64, device=self.device)
        for slot, value in zip(message, values, strict=True):
            slot.add_(value)
        self.all_reduce(message)
        return message


class BatchLoss:
    """The loss of one call. Each piece of ``batch`` is ``(inputs, keywords, target)``.

    Args:
        rule: How the losses add up, if the check has found that out and ``options`` do not say.
            A function is asked at the first loss. None reads the model's own loss as it is made.
        is_strict: Whether an own loss that cannot be read is an error, and not a mean over rows.
        replicas: With these, the replicas' gradients average to that of all their batches.
    """

    def __init__(
        self,
        batch: Split,
        checks: DeviceChecks,
        options: LossOptions = LossOptions(),  # noqa: B008  (It is a tuple.)
        rule: LossRule | LossCheck | None = None,
        *,
        is_strict: bool = True,
        replicas: ReplicaGroup | None = None,
    ) -> None:
        check_options(options, has_target=batch.pieces[0][2] is not None)
        self.options = options
        self._fetch: Fetch = _to_device
        self.size = len(batch.pieces)
        self.is_builtin = torch_losses.is_builtin(options.loss_fn)
        self._batch, self._replicas, self._is_strict = batch, replicas, is_strict
        own = options.loss_fn is None
        targets = [kwargs.get("labels") if own else target for _, kwargs, target in batch.pieces]
        self._targets = batch.pieces if targets[0] is None else targets
        self._ragged_dim = None
        if batch.pre_chunked:
            self._ragged_dim = cutting.ragged_dim(self._targets, batch.batch_dim)
        self.is_ragged = self._ragged_dim is not None
        self.label_shapes: dict[Hashable, torch.Size] = {}
        self.on_replace: Callable[[Tensor], None] = lambda mean: None
        self._weights: Sequence[float] | Tensor = _rows(batch, targets)
        if options.loss_weight is not None:
            self._weights = _read_weights(list(map(options.loss_weight, targets)), checks)
            rule = LossRule("mean")
        elif options.loss_reduction is not None:
            rule = (
                LossRule("sum")
                if options.loss_reduction == "sum"
                else LossRule("mean", own, not own)
            )
        elif self.size == 1 and replicas is None:
            rule = LossRule("sum")
        self._follow(rule)
        self._lock = threading.RLock()
        self._totals: dict[Hashable, tuple[Number, Number]] = {}
        """Each count's total over the batch, and over the average replica's."""
        self._modes: dict[int, CountedMeans] = {}
        self._parts: dict[int, tuple[Tensor, Number]] = {}
        self._without_gradient = 0

    @contextmanager
    def fetching(self, fetch: Fetch) -> Iterator[None]:
        """Get the batch's tensors from a run while it lasts, and leave no cycle after it."""
        self._fetch = fetch
        try:
            yield
        finally:
            self._fetch = _to_device
            self._modes.clear()

    def watching(self, index: int, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        """The context for a forward that gets these arguments, and may make a loss itself.

        It may be left and entered again.
        """
        rule = self._rule
        if rule is not None and not (isinstance(rule, LossRule) and rule.counts_in_model):
            return nullcontext()
        return self._mode(index, [(0, args), *kwargs.items()])

    def forget(self, index: int) -> None:
        """Drop a micro-batch's mode, which refers back to this object."""
        self._modes.pop(index, None)

    def counts_so_far(self) -> int:
        """How many means have got the batch's count, in the micro-batches that are under way."""
        return sum(mode.replaced for mode in self._modes.values())

    def compute(self, index: int, output: Any, target: Any) -> Tensor:
        """A micro-batch's loss, before it is weighed."""
        if callable(self._rule):
            self._check(index, output, target)
        if not (isinstance(self._rule, LossRule) and self._rule.counts_in_loss):
            return self.options.loss_of(output, target)
        # Compiled code would hide its labels from the mode.
        options = self.options._replace(loss_fn=torch_compat.uncompiled(self.options.loss_fn))
        with self._mode(index, [(2, target)]):
            return options.loss_of(output, target)

    def _check(self, index: int, output: Any, target: Any) -> None:
        batch = self._batch
        if not batch.has_lists:
            dims = batch.dims_in(batch.pieces[index][2], batch.batch_dim)
            target = with_dims(target, dims if set(dims) - {batch.batch_dim} else ())
        with self._lock:
            if callable(self._rule):
                rows = int(self._weights[index])
                self._follow(self._rule(output, target, rows, batch.batch_dim, self._ragged_dim))

    def _follow(self, rule: LossRule | LossCheck | None) -> None:
        self._rule = rule
        if isinstance(rule, LossRule) and rule.by_elements and self.is_ragged:
            self._weights = [tree.tensors(target)[0].numel() for target in self._targets]

    def roots(self, index: int, output: Any, target: Any) -> list[tuple[Tensor, Tensor | None]]:
        """Where a micro-batch's backward starts, with the gradients; empty if it adds nothing."""
        if not isinstance(self._weights, Tensor) and not self._weights[index]:
            return self._root_of_nothing(output)
        loss = self.compute(index, output, target)
        share, gradient_share = self._shares(index, self._reduction(index, loss), loss.device)
        self.forget(index)
        loss = loss.reshape(()) if loss.dim() else loss
        value = loss.detach()
        if isinstance(self._weights, Tensor):
            value = _silence_if(self._weights[index].to(value.device) == 0, value, output)
        self._parts[index] = value, share
        if loss.requires_grad:
            gradient = self.options.scaled(_as_tensor(gradient_share, loss), self._fetch)
            return [(loss, gradient.to(loss.dtype))]
        self._without_gradient += 1
        if self._without_gradient == self.size:
            raise nothing_to_train()
        return []

    def total(self, device: torch.device) -> Tensor:
        """The loss of the whole batch, detached, after every micro-batch's :meth:`roots`."""
        if not self._parts:
            return torch.zeros((), device=device)
        return _weighted_sum([part for _, part in sorted(self._parts.items())]).to(device)

    def combine(self, scalars: Sequence[Tensor], rule: JoinRule | None = None) -> Tensor:
        """The whole batch's value of a scalar that each micro-batch made, with its graph."""
        if len(scalars) == 1:
            return scalars[0]
        parts = []
        for index, scalar in enumerate(scalars):
            if self._weights[index]:
                reduction = rule or self._reduction(index, scalar)
                parts.append((scalar, self._shares(index, reduction, scalar.device)[0]))
        return _weighted_sum(parts)

    def leave_replicas(self) -> None:
        """Call this after the step, also after a failure."""
        if self._replicas is not None:
            self._replicas.leave()

    def divide(
        self, key: Hashable, index: int, summed: Tensor, total: Callable[[], Tensor]
    ) -> Tensor:
        """For :class:`CountedMeans`: what comes to ``summed / total()`` once it is weighed."""
        precise = summed.to(torch.promote_types(summed.dtype, torch.float32))
        shares = self._shares(index, "mean", summed.device)
        divisors = self._total(key, total)
        # The mean of a batch with no labels is NaN, as in the plain model.
        value, for_gradient = (
            _as_tensor(n, precise) * s for n, s in zip(divisors, shares, strict=True)
        )
        if self._replicas is None:
            return precise / value
        trained = precise / for_gradient
        return trained + (precise / value - trained).detach()

    def _mode(self, index: int, arrived: list[tuple[Any, Any]]) -> AbstractContextManager[Any]:
        """``arrived`` has parts of the micro-batch, each with its keyword or place in a piece."""
        if index not in self._modes:
            self._modes[index] = (CountedMeans if self._rule else ReductionReader)(self, index)
        mode = self._modes[index]
        for slot, value in arrived:
            own, found = self._tensors(index, slot), tree.tensors(value, objects=False)
            for position, tensor in enumerate(found if len(found) == len(own) else ()):
                # An item of a list is one row's, and has no counterpart in other micro-batches.
                is_item = (
                    self._batch.has_lists and self._batch.dims.get(id(own[position]), 0) is None
                )
                if not (tensor.requires_grad or is_item):
                    mode.follow(tensor, partial(self._source, slot, position))
        return mode

    def _tensors(self, index: int, slot: Any) -> list[Tensor]:
        piece = self._batch.pieces[index]
        part = piece[1].get(slot) if isinstance(slot, str) else piece[slot]
        return tree.tensors(part, objects=False)

    def _source(self, slot: Any, position: int, index: int, device: torch.device) -> Tensor:
        return self._fetch(self._tensors(index, slot)[position], device)

    def _reduction(self, index: int, loss: Tensor) -> JoinRule:
        if isinstance(self._rule, LossRule):
            return self._rule.reduction
        mode = self._modes.get(index)
        found = mode.reduction_of(loss) if isinstance(mode, ReductionReader) else None
        # transformers' losses divide their sums by this, which is the same in every micro-batch.
        has_divisor = self._batch.pieces[0][1].get("num_items_in_batch") is not None
        if found == "sum" or (found == "scaled sum" and has_divisor):
            return "sum"
        if found != "mean" and self._is_strict:
            raise RuntimeError(_UNKNOWN_REDUCTION)
        return "mean"

    def _shares(self, index: int, reduction: JoinRule, device: torch.device) -> list[Number]:
        """What a micro-batch's loss counts for in this batch's loss, and in the gradients."""
        if reduction == "sum":
            return [1.0, 1.0 if self._replicas is None else float(self._replicas.size)]
        totals = self._total(None, partial(self._add_up_weights, device))
        return [self._weights[index] / (total + (total == 0)) for total in totals]

    def _add_up_weights(self, device: torch.device) -> Number:
        if not isinstance(self._weights, Tensor):
            return math.fsum(self._weights)
        self._weights = self._fetch(self._weights, device)
        return self._weights.sum()

    def _total(self, key: Hashable, add_up: Callable[[], Number]) -> tuple[Number, Number]:
        with self._lock:
            if key not in self._totals:
                with torch_compat.unobserved():
                    total = add_up()
                average = total if self._replicas is None else self._replicas.average(total)
                self._totals[key] = total, average
            return self._totals[key]

    def _root_of_nothing(self, output: Any) -> list[tuple[Tensor, Tensor | None]]:
        """Its loss may be NaN. Yet a weight that only it reaches has a gradient: 0, not None."""
        reached = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
        if len(reached) != 1 or self.options.loss_fn is None:  # The loss may leave some out.
            return []
        root = reached[0].sum().real
        return [(root, torch.zeros_like(root))]


def _rows(batch: Split, targets: Sequence[Any]) -> list[int]:
    rows: list[Any] = batch.rows
    if batch.pre_chunked:
        own = [cutting.count_rows(target, batch.batch_dim, batch.dims) for target in targets]
        rows = rows if None in own else own
    return rows if any(rows) else [1] * len(rows)


def _read_weights(weights: Sequence[Any], checks: DeviceChecks) -> Sequence[float] | Tensor:
    """Check what ``loss_weight`` returned. Weights that are on a GPU stay there."""
    if all(isinstance(w, Tensor) and accelerator.has_streams(w.device) for w in weights):
        stacked = torch.stack([weight.detach().reshape(()) for weight in weights])
        stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
        if not checks.is_prompt("loss_weight", stacked.device):
            is_valid = (stacked.isfinite() & (stacked >= 0)).all()
            checks.expect_later(is_valid, _refuse_weight)
            return stacked.masked_fill(~is_valid, math.nan)  # So that this step's loss shows it.
        weights = stacked.tolist()
    values = [float(weight) for weight in weights]
    for value in values:
        if not math.isfinite(value) or value < 0:
            _refuse_weight(value)
    return values


def _refuse_weight(value: Any = "what it returned in the step whose loss was NaN") -> None:
    raise ValueError(f"loss_weight must return a finite number of 0 or more, not {value}.")


def _silence_if(empty: Tensor, loss: Tensor, output: Any) -> Tensor:
    """Keep the NaN of a micro-batch of weight 0 out of the loss and the gradients."""
    for tensor in tree.tensors(output):
        if tensor.grad_fn is not None:
            tensor.register_hook(lambda g: None if g is None else g.masked_fill(empty, 0))
    return loss.masked_fill(empty, 0)


def _as_tensor(number: Number, loss: Tensor) -> Tensor:
    """``number`` beside ``loss``, in at least single precision."""
    precise = torch.promote_types(loss.dtype, torch.float32)
    if isinstance(number, Tensor):
        return number.to(loss.device, precise)
    return torch.full((), number, dtype=precise, device=loss.device)


def _weighted_sum(parts: Sequence[tuple[Tensor, Number]]) -> Tensor:
    last = parts[-1][0]  # A model that drops layers at random may end on any device.
    losses = torch.stack([loss.to(last.device) for loss, _ in parts])
    shares = torch.stack([_as_tensor(share, last) for _, share in parts])
    return (losses.movedim(0, -1) * shares).sum(-1).to(losses.dtype)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.device.type == "cpu" and accelerator.has_streams(device):
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
