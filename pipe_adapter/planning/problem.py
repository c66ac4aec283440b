"""Judge any balance of a model whose costs are known, for one workload."""

from collections.abc import Collection, Hashable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.footprint import StageModel, StagePosition
from pipe_adapter.planning.memory import DeviceModel, Memory
from pipe_adapter.planning.recomputation import choose
from pipe_adapter.planning.workload import Moment, PipelineWorkload, stage_devices
from pipe_adapter.schedules import Simulation, StageTimes, simulate


class StageSpan(NamedTuple):
    """Layers ``start:stop``, at a ``depth``: how many stages there are from this one to the end."""

    depth: int
    start: int
    stop: int


class StageOutcome(NamedTuple):
    times: StageTimes
    recomputed: list[int]
    """Layers, counted from the stage's first."""


class DeviceOutcome(NamedTuple):
    stages: list[StageOutcome]
    time: float
    memory: Memory
    parameter_count: int


class Problem:
    """``costs`` has a row for each layer; the last ends with the loss. ``batch`` is in bytes."""

    def __init__(
        self, costs: Sequence[Sequence[LayerCost]], workload: PipelineWorkload, batch: int
    ) -> None:
        self.costs, self.workload, self.batch = costs, workload, batch
        self.layers = len(costs)
        self._flat = [cost for row in costs for cost in row]
        self._layer_of = [layer for layer, row in enumerate(costs) for _ in row]
        self._starts = list(accumulate(map(len, costs), initial=0))
        kinds: dict[Hashable, int] = {}
        self._kinds = tuple(
            kinds.setdefault((cost, index == 0), len(kinds))
            for row in costs
            for index, cost in enumerate(row)
        )
        self._outcomes: dict[Hashable, DeviceOutcome] = {}
        self._skips = [
            (self._layer_of[index - taken.age], self._layer_of[index], taken.size)
            for index, cost in enumerate(self._flat[:-1])
            for taken in cost.inputs
            if taken.age > 1 and taken.needs_gradient and workload.is_train_step
        ]
        self.times = [sum(cost.time for cost in row) for row in costs]
        self._time_sums = list(accumulate(self.times, initial=0))
        least = [_least_memory(cost, workload) for cost in self._flat[:-1]] + [(0, 0, 0)]
        self._least_sums = [list(accumulate(kind, initial=0)) for kind in zip(*least, strict=True)]

    def spans(self, balance: Sequence[int], devices: int) -> list[list[StageSpan]]:
        """The stages of each device."""
        found: list[list[StageSpan]] = [[] for _ in range(devices)]
        bounds = pairwise(accumulate(balance, initial=0))
        for stage, device in enumerate(stage_devices(self.workload.schedule, devices)):
            found[device].append(StageSpan(len(balance) - stage, *next(bounds)))
        return found

    def device(self, spans: Sequence[StageSpan], moments: Collection[Moment]) -> DeviceModel:
        stages = [
            StageModel(self._flat[self._slice(span)], self.workload, self._position(span))
            for span in spans
        ]
        return DeviceModel(stages, moments, self.workload)

    def outcome(
        self, spans: Sequence[StageSpan], moments: frozenset[Moment], limit: float
    ) -> DeviceOutcome:
        """A device with the recomputation that fits, or else that comes nearest."""
        kinds = [self._kinds[self._slice(span)] for span in spans]
        key = (*kinds, *map(self._position, spans), moments, limit)
        if key not in self._outcomes:
            device = self.device(spans, moments)
            recomputed, memory = choose(device, sum(kinds, ()), limit)
            stages = list(map(self._stage_outcome, spans, device.by_stage(recomputed)))
            time = sum(sum(stage.times) for stage in stages)
            self._outcomes[key] = DeviceOutcome(stages, time, memory, device.parameter_count)
        return self._outcomes[key]

    def outcome_alone(self, depth: int, start: int, stop: int, limit: float) -> DeviceOutcome:
        """A device with one stage, under a schedule that goes by depth."""
        return self.outcome([StageSpan(depth, start, stop)], self.workload.moments_at(depth), limit)

    def outcomes(self, balance: Sequence[int], limits: Sequence[float]) -> list[DeviceOutcome]:
        """For each device. ``limits`` has one for each."""
        spans, moments = self.spans(balance, len(limits)), self.workload.moments(len(limits))
        return list(map(self.outcome, spans, moments, limits))

    def excess(self, balance: Sequence[int], limits: Sequence[float]) -> float:
        """How far the fullest device is over its limit; 0 or less if all fit."""
        pairs = zip(self.outcomes(balance, limits), limits, strict=True)
        return max(outcome.memory.peak - limit for outcome, limit in pairs)

    def simulation(self, balance: Sequence[int], limits: Sequence[float]) -> Simulation:
        outcomes, count = self.outcomes(balance, limits), len(limits)
        devices = stage_devices(self.workload.schedule, count)
        times = [outcomes[d].stages[stage // count].times for stage, d in enumerate(devices)]
        return simulate(self.workload.actions(count), devices, times)

    def time(self, start: int, stop: int) -> int:
        """That of these layers on one micro-batch, with no recomputation."""
        return self._time_sums[stop] - self._time_sums[start]

    def memory_floor(self, depth: int, start: int, stop: int) -> int:
        """A quick lower bound on the peak of :meth:`outcome_alone`."""
        start, stop = self._starts[start], self._starts[stop]
        fixed, gradients, held = (sums[stop] - sums[start] for sums in self._least_sums)
        in_flight = self.workload.in_flight(depth)
        still_flying = min(in_flight, self.workload.chunks - 1)
        fixed += self.workload.workspaces
        return fixed + max(in_flight * held, gradients + still_flying * held)

    def _slice(self, span: StageSpan) -> slice:
        return slice(self._starts[span.start], self._starts[span.stop])

    def _stage_outcome(self, span: StageSpan, recomputed: list[int]) -> StageOutcome:
        costs, layers = self._flat[self._slice(span)], self._layer_of[self._slice(span)]
        *later, early = [costs[index].forward_time for index in recomputed] or [0]
        backward = sum(cost.backward_time for cost in costs) + sum(later)
        if not self.workload.recomputes_early:
            backward, early = backward + early, 0
        weights = sum(cost.weights_time for cost in costs)
        if self.workload.splits_backward and not any(i.needs_gradient for i in costs[0].inputs):
            weights = backward
        forward = sum(cost.forward_time for cost in costs)
        return StageOutcome(
            StageTimes(forward, backward - weights, weights, early),
            sorted({layers[index] - span.start for index in recomputed}),
        )

    def _position(self, span: StageSpan) -> StagePosition:
        depth, start, stop = span
        chunks, lingering = self.workload.chunks, 0
        for maker, taker, size in self._skips:
            if maker < start <= taker < stop:
                # A skipped value and its gradient stay until the stage that stashed it gets to
                # that backward. The earlier cuts are not known here, so guess that they are even.
                between = self.time(maker + 1, start) * depth // self.time(start, self.layers)
                hops = min(start - maker, 1 + between)
                lingering += 2 * size * min(hops // 2, chunks - 1)
        batch = 0 if start else self.batch
        return StagePosition(min(depth, chunks), stop == self.layers, batch, lingering)


def _least_memory(cost: LayerCost, workload: PipelineWorkload) -> tuple[int, int, int]:
    """What a layer adds to any stage at the least: for good, as gradients, and per micro-batch."""
    own = [tensor for tensor in cost.persistent if tensor.tie is None]
    gradients = sum(tensor.size for tensor in own if tensor.kind == "gradient") * workload.trains
    fixed = sum(tensor.size for tensor in own if tensor.kind != "gradient")
    may_drop = cost.recomputable and workload.trains
    held = min(cost.inner, cost.input_size) if may_drop else cost.inner
    return fixed + workload.optimizer.states * gradients, gradients, held
