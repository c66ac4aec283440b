"""Work out from a record how a micro-batch's loss stands to the whole batch's.

A loss counts by its rows, but for two kinds of part: a mean whose divisor depends on the data
counts by that divisor, and a sum counts in full.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.batch.recording import lineage, operators
from pipe_adapter.batch.recording.lineage import Node, Source, Step, Term
from pipe_adapter.batch.recording.record import Record
from pipe_adapter.batch.shares import Number, at_least_one

# What may be done to a part on its way to the result.
_PER_ROW = "divided by its rows"
_SCALED = "scaled by what may be a count"
_INEXACT = "no longer linear"
_COUNTED = "divided by a count"

SCALED_SUM = (
    "The loss scales one of torch's losses that has reduction='sum' by a number that may or may "
    "not depend on the micro-batch, so the micro-batches' losses were averaged. If they add up to "
    "the batch's, as when the number is a count over the whole batch, pass loss_reduction='sum'; "
    "if not, loss_reduction='mean'."
)
NOT_LINEAR = (
    "The loss is not a weighted sum of torch's losses, so the average of the micro-batches' "
    "losses is not the whole batch's. Use loss_fn(pipe(x), target).backward() for that, or pass "
    "loss_reduction='mean' to accept the average."
)


@dataclass
class Mean:
    """A part of the loss that is divided by ``divisor``, which is made from the sum ``count``."""

    node: Node
    divisor: Node
    count: Node

    def share_of(self, total: Any, dtype: torch.dtype) -> Tensor:
        """With a ``total`` of 0 this is infinite, and the loss NaN, as the plain model's is."""
        divisor: Any = self.divisor.value
        whole = total.to(divisor.device)
        if self.divisor is not self.count:
            whole = lineage.replay(lineage.ancestors(self.divisor), [(self.count, whole.view_as)])
        return at_least_one(divisor).to(dtype) / whole

    def without_nan(self) -> dict[Node, Callable[[Tensor], Tensor]]:
        """What to change, in a replay, to make this 0 if it is a mean of nothing."""
        if isinstance(self.node, Step):
            return {self.divisor: at_least_one}
        count: Any = self.count.value
        return {self.node: lambda mean: mean.masked_fill((count == 0).to(mean.device), 0)}


@dataclass
class Reading:
    nodes: list[Node] = field(default_factory=list)
    """What went into the loss, which is the last. Empty if it could not be followed."""
    means: dict[Hashable, Mean] = field(default_factory=dict)
    """By a key that the same part has in other micro-batches."""
    sums: list[Node] = field(default_factory=list)
    by_rows: list[Term] = field(default_factory=list)
    """The means that divide by a size."""
    doubts: set[str] = field(default_factory=set)
    may_hold_nan: bool = False
    """Whether a mean of nothing was left as it is."""
    has_other_parts: bool = False
    """Whether something was added that came through none of torch's losses."""
    divides_by_rows: bool = False
    """Whether one of torch's sums was made a mean."""

    def reweighed(
        self, loss: Tensor, share: Number, own: dict[Node, Number]
    ) -> tuple[Tensor, Number]:
        """A loss and a share that come to ``loss * share``, but for parts with their ``own``."""
        if len(own) == 1 and self.nodes[-1] in own:
            share, own = own[self.nodes[-1]], {}
        means = self.means.values() if self.may_hold_nan else ()
        changes = [change for mean in means for change in mean.without_nan().items()]
        changes += [(node, partial(torch.mul, other=own[node] / share)) for node in own]
        return lineage.replay(self.nodes, changes) if changes else loss, share


def read(record: Record, loss: Tensor, output: Any, constants: Collection[Any]) -> Reading:
    """``constants`` are the numbers that are known to be the same in every micro-batch."""
    reading = Reading(may_hold_nan=record.may_hold_nan)
    result = record.node(loss)
    if result is None or not result.has_terms:
        return reading
    reading.nodes = lineage.ancestors(result)
    fates: dict[Node, set[str]] = defaultdict(set)
    means, own_sums = [], []
    for node in reversed(reading.nodes):
        fate = fates[node]
        if isinstance(node, Step) and node.has_terms:
            if not fate & {_INEXACT, _COUNTED} and (mean := _ratio(node)):
                means.append(mean)
                fate = fate | {_COUNTED}
            for operand in node.operands:
                fates[operand] |= fate | _effect(node, operand, record, constants)
                is_added = node.name in ("add", "sub", "stack") and _COUNTED not in fate
                reading.has_other_parts |= is_added and not operand.has_terms
        elif (
            not isinstance(node, Term)
            or _COUNTED in fate
            or (node.some_rows and not node.only_sums)
        ):
            continue
        elif _INEXACT in fate:
            reading.doubts.update([NOT_LINEAR] * node.has_torch_loss)
        elif node.count is not None:
            means.append(Mean(node, node.count, node.count))
        elif not node.has_torch_loss:
            reading.has_other_parts = True
            if not node.only_sums:
                reading.by_rows.append(node)
            elif not fate:
                own_sums.append(node)
        elif not node.only_sums:
            reading.by_rows.append(node)
        elif _PER_ROW in fate or (fate and node.some_rows):
            reading.divides_by_rows = True
        elif node is result or not _is_penalty(output, node):
            if fate:
                reading.doubts.add(SCALED_SUM)
            else:
                reading.sums.append(node)
    if reading.sums:  # Beside one of torch's sums, a sum by hand is meant as one too.
        reading.sums += [term for term in own_sums if not _is_penalty(output, term)]
    seen: Counter[Hashable] = Counter()
    for mean in reversed(means):
        seen[mean.count.sources] += 1
        reading.means[mean.count.sources, seen[mean.count.sources]] = mean
    return reading


def _is_penalty(output: Any, term: Term) -> bool:
    """Whether ``term`` is made without the output, so that every micro-batch has all of it."""
    made = {tensor.grad_fn for tensor in tree.tensors(output)} - {None}
    if not made or term.value is None or term.value.grad_fn is None:
        return False
    seen: set[Any] = set()
    waiting: list[Any] = [term.value.grad_fn]
    while waiting and not made & seen:
        seen.update(waiting)
        waiting = list({n for node in waiting for n, _ in node.next_functions if n} - seen)
    return not made & seen


def _ratio(step: Step) -> Mean | None:
    """A mean written by hand, such as ``(losses * mask).sum() / mask.sum().clamp(min=1)``."""
    if step.name != "div" or len(step.args) != 2 or len(step.operands) != 2:
        return None
    dividend, divisor = step.operands
    count = _count_in(divisor)
    if not dividend.only_sums or count is None or divisor.some_rows:
        return None
    return Mean(step, divisor, count)


def _count_in(node: Node) -> Node | None:
    """The sum over the micro-batch that the scalar ``node`` is made from, if there is just one."""
    while node.value is not None and not node.value.dim() and not node.value.requires_grad:
        if isinstance(node, Term):
            return node if node.only_sums and not node.has_torch_loss else None
        if not isinstance(node, Step):
            return node if node.sources else None
        varying = [operand for operand in node.operands if operand.sources or operand.has_terms]
        if len(varying) != 1:
            return None
        if node.name in ("sum", "count_nonzero"):
            return node
        (node,) = varying
    return None


def _effect(step: Step, operand: Node, record: Record, constants: Collection[Any]) -> set[str]:
    """What ``step`` does to ``operand``."""
    if step.name in operators.NONLINEAR:
        return {_INEXACT}
    if step.name == "mean" and operand.value is not None:
        is_a_loop = operand.value.numel() == record.rows and operand.value.dim() > 0
        return {_SCALED} if is_a_loop else set()
    if step.name not in ("mul", "div") or len(step.args) != 2:
        return set()
    is_first, divides = operand is step.args[0], step.name == "div"
    other = step.args[is_first]
    if divides and not is_first:
        return {_INEXACT}
    if isinstance(other, Node):
        if other.has_torch_loss or (other.sources and _count_in(other)):
            return {_INEXACT}
        if any(isinstance(node, Source) for node in lineage.ancestors(other)) and not other.sources:
            return set()  # It came whole with the batch.
        return set() if not divides else {_PER_ROW} if step.after_size else {_SCALED}
    if other in constants or other in (0, -1) or not (divides or step.after_size):
        return set()
    if other == 1 and record.rows > 1:
        return set()
    divisor = abs(other if divides else 1 / other) / record.rows
    is_multiple = math.isfinite(divisor) and math.isclose(divisor, round(divisor))
    return {_PER_ROW} if is_multiple and (step.after_size or divisor == 1) else {_SCALED}
