"""Predict a device's peak memory from its layers' costs, as the engine runs them.

Each stage has a footprint for one micro-batch. The schedule says how many micro-batches each stage
holds while one of them works, and the peak is the worst of those moments, or the optimizer's step.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pipe_adapter.planning.costs import each_once, total_size
from pipe_adapter.planning.footprint import Footprint, StageModel
from pipe_adapter.planning.workload import Moment, PipelineWorkload


@dataclass(frozen=True)
class Memory:
    """One device's memory in bytes: the peak, and the most that it holds of each kind."""

    peak: int
    parameters: int
    """With buffers, copies of tied weights, and autocast's copies."""
    gradients: int
    optimizer: int
    activations: int
    """What is kept for backward, or in inference the cache, for all micro-batches in flight."""
    temporaries: int
    """What the peak has beyond the other kinds, with cuBLAS's workspaces."""


class DeviceModel:
    """The stages of one device, and the ``moments`` of the schedule at which it is fullest."""

    def __init__(
        self, stages: Sequence[StageModel], moments: Collection[Moment], workload: PipelineWorkload
    ) -> None:
        self._stages, self._moments = stages, moments
        self.costs = [cost for stage in stages for cost in stage.costs]
        held = each_once(tensor for stage in stages for tensor in stage.persistent)
        self.parameter_count = sum(tensor.elements for tensor in held)
        casts = sum(cost.cache for cost in self.costs)
        self._parameters = total_size(held, "parameter", "buffer") + casts
        self._gradients = sum(stage.gradients for stage in stages)
        self._batch = total_size(held, "keyword") + sum(s.batch + s.joined for s in stages)
        self._workspaces = workload.workspaces
        self._in_transit = sum(stage.in_transit for stage in stages)

        optimizer = workload.optimizer
        trained = [t for t in held if t.kind == "gradient" and t.first and workload.trains]
        owned = sum(tensor.size for tensor in trained)
        self._optimizer = optimizer.states * owned
        self._update = max(
            optimizer.temporaries * max((tensor.size for tensor in trained), default=0),
            owned if workload.foreach and optimizer.temporaries else 0,
            # A tied weight's owner receives the other stages' gradients, and sums them.
            2 * sum(tensor.size for tensor in trained if tensor.tie is not None),
        )

    def by_stage(self, positions: Collection[int]) -> list[list[int]]:
        """Turn ``positions`` in :attr:`costs` into positions in each stage."""
        found, start = [], 0
        for stage in self._stages:
            stop = start + len(stage.costs)
            found.append(sorted(at - start for at in positions if start <= at < stop))
            start = stop
        return found

    def memory(self, recomputed: Collection[int]) -> Memory:
        """The device's memory if the layers at these positions are recomputed."""
        footprints = list(map(StageModel.footprint, self._stages, self.by_stage(recomputed)))
        moments = [self._at(moment, footprints) for moment in self._moments]
        activations, working = map(max, zip(*moments, strict=True))
        phases = (working, activations + self._stages[-1].loss_peak, self._gradients + self._update)
        parameters = self._parameters + sum(footprint.snapshots for footprint in footprints)
        peak = parameters + self._optimizer + self._batch + self._workspaces + max(phases)
        kinds = (parameters, self._gradients, self._optimizer, activations)
        return Memory(peak, *kinds, temporaries=max(self._workspaces, peak - sum(kinds)))

    def _at(self, moment: Moment, footprints: Sequence[Footprint]) -> tuple[int, int]:
        """The activations at ``moment``, and the peak of all that comes and goes in a step."""
        kind, working, loads = moment
        waiting = gradients = 0
        for stage, footprint, load in zip(self._stages, footprints, loads, strict=True):
            waiting += load.held * footprint.held + load.postponed * footprint.postponed
            gradients += stage.gradients * load.has_gradients
        own, is_first = footprints[working], not loads[working].has_gradients
        if kind == "forward":
            return waiting + own.held, waiting + gradients + own.forward
        others = waiting + gradients + self._in_transit
        if kind == "backward":
            return waiting + own.held, others + (own.first_backward if is_first else own.backward)
        return waiting + own.postponed, others + (own.first_weights if is_first else own.weights)
