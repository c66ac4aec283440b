"""Watch one run of a layer, and sum up its memory and its work."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.planning.costs import BackwardPeak, LayerCost, LayerInput, LayerOutput
from pipe_adapter.planning.profiling.layer_run import LayerRun
from pipe_adapter.planning.profiling.tracker import (
    Allocation,
    MemoryEvent,
    MemoryTracker,
    Recording,
    peak,
)
from pipe_adapter.planning.units import size_of

Origin = tuple[int, int]
"""The ``age`` and ``slot`` of a :class:`LayerInput`."""


def observe(run: LayerRun, origins: Sequence[Origin], inference: bool) -> tuple[LayerCost, Any]:
    """Return the layer's cost in FLOPs, less its weights, and its (output, stashed values)."""
    tracker = MemoryTracker(run.trained_parameters())
    inputs = tree.tensors((run.args, run.popped))
    versions = list(map(version, inputs))
    with tracker, tracker.watching_saves():
        results, root = run.forward()
    forward, tracker.recording = tracker.recording, Recording()
    made, saved = set(tracker.alive), set(+tracker.saves)
    with tracker:
        run.backward(root)
    backward = tracker.recording

    outputs = tree.tensors(results)
    taken, given = list(map(tracker.allocation, inputs)), list(map(tracker.allocation, outputs))
    in_graph = made & tracker.alive
    del root  # What outlives the graph too is some cache.
    cache = (made & tracker.alive).difference(given)
    if inference:  # Keys and values belong to one micro-batch, unlike autocast's copies.
        cache = {allocation for allocation in cache if allocation.is_weight}
    inner = made.difference(given) - cache
    # Backward begins by making a gradient for the root, and one for each output.
    seeds = backward.made[: 1 + sum(output.requires_grad for output in outputs)]
    cost = replace(
        summarise(forward, backward, inner, inner | (saved & made), cache, {*given, *seeds}),
        inputs=tuple(
            LayerInput(*origin, size_of(tensor), tensor.requires_grad, allocation in saved)
            for tensor, allocation, origin in zip(inputs, taken, origins, strict=True)
        ),
        outputs=_outputs(results, given, taken, saved),
        pinned=sum(allocation.size for allocation in (in_graph & inner) - tracker.alive),
        saves_anything=bool(saved),
        writes_input=versions != list(map(version, inputs)),
        scripted=any(isinstance(module, torch.jit.ScriptModule) for module in run.modules),
        recomputable=True,
    )
    return cost, results


def summarise(
    forward: Recording,
    backward: Recording,
    inner: set[Allocation],
    kept: set[Allocation],
    cache: set[Allocation],
    edge: set[Allocation],
) -> LayerCost:
    """The cost of some code, with no inputs and outputs yet.

    ``kept`` is ``inner`` and the saved outputs. ``edge`` is all outputs and their gradients.
    """

    def backward_peak(events: list[MemoryEvent]) -> BackwardPeak:
        ends = ("freed", "released")  # We hold the outputs for longer than a pipe does.
        return BackwardPeak(peak(events, ends, kept, cache), peak(events, ends, kept, cache | edge))

    return LayerCost(
        persistent=(),
        inputs=(),
        outputs=(),
        inner=sum(allocation.size for allocation in inner),
        cache=sum(allocation.size for allocation in cache),
        forward_peak=peak(forward.events, ["freed"], (), cache),
        backward=backward_peak([event for event in backward.events if event.kind != "gradient"]),
        first_backward=backward_peak(backward.events),
        saves_anything=False,
        writes_input=False,
        scripted=False,
        flops=forward.flops + backward.flops,
        forward_time=max(forward.flops, 1),  # So that no layer, and no recomputation, is free.
        backward_time=backward.flops,
        weights_time=min(forward.weight_flops, backward.flops),
        postponed=forward.weight_results,
        recomputable=False,
    )


def _outputs(
    results: Any, given: list[Allocation], taken: list[Allocation], saved: set[Allocation]
) -> tuple[LayerOutput, ...]:
    storages, stashed = taken + given, set(map(id, tree.tensors(results[1])))

    def describe(tensor: Tensor, storage: Allocation) -> LayerOutput:
        return LayerOutput(
            storage=storages.index(storage),
            storage_size=storage.size,
            size=size_of(tensor),
            needs_gradient=tensor.requires_grad,
            kept=storage in saved,
            stashed=id(tensor) in stashed,
        )

    return tuple(map(describe, tree.tensors(results), given))
