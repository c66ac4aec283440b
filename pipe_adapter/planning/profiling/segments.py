"""One run of a model's forward, as a row of segments: its blocks, and its own code between them.

A tensor that a later segment uses, such as a mask, counts as passing through all before that one.
Equal blocks then have equal costs, and each cut shows what crosses it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.planning.costs import BackwardPeak, LayerCost, LayerInput, LayerOutput
from pipe_adapter.planning.profiling.observe import summarise
from pipe_adapter.planning.profiling.tracker import Allocation, MemoryTracker, Recording


@dataclass
class _Segment:
    block: int
    """The block with whose stage it goes."""
    cost: LayerCost | None = None
    """That of a block, which has been profiled on its own."""
    forward: Recording = field(default_factory=Recording)
    backward: Recording = field(default_factory=Recording)
    copied: set[Allocation] = field(default_factory=set)
    """What recomputing it would copy."""


class SegmentRecorder:
    """Follows the model's own code with ``tracker``, and is told of each block.

    Backward must be asked for the gradient of ``anchor``, which stands for the blocks' weights.
    """

    def __init__(self, tracker: MemoryTracker, batch: Any, anchor: Tensor) -> None:
        self._tracker = tracker
        self._batch = list(map(tracker.allocation, tree.tensors(batch)))
        self._anchor = anchor
        self._last_own = _Segment(0)
        self._segments = [self._last_own]
        self._forward_is_over = False
        tracker.recording = self._last_own.forward

    def add_block(self, block: int, cost: LayerCost, call: tuple[Any, Any], output: Any) -> Any:
        """Note a block's ``call``, and return a copy of its ``output`` that is in the graph."""
        tracker, before = self._tracker, self._segments[-1]
        if self._forward_is_over:
            raise ValueError("The model recomputes its blocks by itself. Plan it without that.")
        if block < before.block:  # A forward never goes back to an earlier stage.
            block, cost = before.block, replace(cost, recomputable=False)
        segment, self._last_own = _Segment(block, cost), before
        # A block that does not run, such as one for images, still needs a place for its weights.
        self._segments += [*map(_Segment, range(before.block + 1, block)), segment, _Segment(block)]
        tracker.recording = segment.forward
        inputs, results = tree.tensors(call), tree.tensors(output)

        def begin_backward() -> None:
            tracker.recording = before.backward

        # What a block hands on as it came, such as T5's position bias, stays one tensor.
        copies = {
            id(result): inputs[given.storage]
            for result, given in zip(results, cost.outputs, strict=True)
            if given.storage < len(inputs) and not cost.writes_input
            if _form(result) == _form(inputs[given.storage])
        }
        new = [result for result in results if id(result) not in copies]
        made = _BlockInGraph.apply(self._anchor, begin_backward, new, *inputs)
        copies.update(zip(map(id, new), made, strict=True))

        tensors = [*inputs, *(copies[id(result)] for result in results)]
        ends: list[LayerInput | LayerOutput] = [*cost.inputs, *cost.outputs]
        kept = (tensor for tensor, end in zip(tensors, ends, strict=True) if end.kept)
        segment.forward.saved.update(map(tracker.allocation, kept))
        segment.forward.used.update(map(tracker.allocation, inputs))
        segment.copied.update(map(tracker.allocation, tree.tensors(call[0]) or inputs[:1]))
        tracker.recording = self._segments[-1].forward
        return tree.map_tensors(lambda result: copies[id(result)], output, fresh=True)

    def end_forward(self) -> None:
        """The last block was the loss, so nothing comes after it."""
        self._segments.pop()
        self._forward_is_over = True
        self._saved = set(+self._tracker.saves)
        self._tracker.recording = self._last_own.backward

    def costs(self) -> Iterator[tuple[int, LayerCost]]:
        """Each segment's block and cost. Call it once the graph is gone."""
        ran = {segment.block for segment in self._segments if segment.cost}
        segments = [s for s in self._segments if s.cost or s.forward.made or s.block not in ran]
        last_use = {a: i for i, segment in enumerate(segments) for a in segment.forward.used}
        before = [allocation for allocation in self._batch if allocation in last_use]
        for index, segment in enumerate(segments):
            after = [a for a in before + segment.forward.made if last_use.get(a, -1) > index]
            cost = segment.cost or self._own_cost(segment, after)
            yield segment.block, _connected(cost, segment, before, after)
            before = after

    def _own_cost(self, segment: _Segment, outputs: list[Allocation]) -> LayerCost:
        made = set(segment.forward.made)
        cache = (made & self._tracker.alive).difference(outputs)
        kept = (made & segment.forward.saved & self._saved) - cache
        seeds = segment.backward.made[: sum(output.needs_gradient for output in outputs)]
        inner, edge = kept.difference(outputs), {*outputs, *seeds}
        return summarise(segment.forward, segment.backward, inner, kept, cache, edge)


def _connected(
    cost: LayerCost, segment: _Segment, before: Sequence[Allocation], after: Sequence[Allocation]
) -> LayerCost:
    """``cost`` with all that is alive ``before`` it as inputs, and all ``after`` it as outputs."""
    saved = segment.forward.saved
    storages = {a: number for number, a in enumerate(dict.fromkeys([*before, *after]))}
    unused = [a for a in segment.forward.made if segment.cost and a in saved and a not in after]
    passing = sum(a.size for a in before if a in after and a.needs_gradient)
    return replace(
        cost,
        inputs=tuple(
            LayerInput(1, slot, a.size, a.needs_gradient, a in saved, a in segment.copied)
            for slot, a in enumerate(before)
        ),
        outputs=tuple(
            LayerOutput(storages[a], a.size, a.size, a.needs_gradient, a in saved, stashed=False)
            for a in after
        ),
        inner=cost.inner + sum(allocation.size for allocation in unused),
        backward=BackwardPeak(cost.backward.whole + passing, cost.backward.bare),
        first_backward=BackwardPeak(cost.first_backward.whole + passing, cost.first_backward.bare),
    )


def _form(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype


class _BlockInGraph(torch.autograd.Function):
    """Takes a block's place in the model's graph, and tells when backward has passed it."""

    @staticmethod
    def forward(
        ctx: Any, anchor: Tensor, passed: Any, results: list[Tensor], *inputs: Tensor
    ) -> Any:
        ctx.passed = passed
        ctx.forms = [(t.shape, t.dtype, t.device) if t.requires_grad else None for t in inputs]
        ctx.set_materialize_grads(False)
        copies = tuple(result.detach().clone() for result in results)
        pairs = zip(copies, results, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, result in pairs if not result.requires_grad))
        return copies

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.passed()
        made = (form and torch.ones(form[0], dtype=form[1], device=form[2]) for form in ctx.forms)
        return None, None, None, *made
