"""Cut a model whose costs are known, for one number of micro-batches."""

import math
from collections.abc import Hashable, Sequence
from functools import cache
from itertools import accumulate, count, pairwise
from typing import NamedTuple

from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.memory import Memory, Position, StageModel, Training
from pipe_adapter.planning.recomputation import choose
from pipe_adapter.planning.search import Search
from pipe_adapter.planning.solver import partition


class Outcome(NamedTuple):
    """How a run of layers does as one stage."""

    time: int
    recomputed: frozenset[int]
    memory: Memory
    parameter_count: int


class Problem:
    """``costs`` end with the loss, which goes with the last layer. ``batch`` is the input's size.

    A stage is known by its ``depth``: how many stages there are from it to the end.
    """

    def __init__(self, costs: Sequence[LayerCost], training: Training, batch: int) -> None:
        self.costs, self.training, self._batch = costs, training, batch
        self.layers = len(costs) - 1
        kinds: dict[LayerCost, int] = {}
        self._kinds = tuple(kinds.setdefault(cost, len(kinds)) for cost in costs)
        self._outcomes: dict[Hashable, Outcome] = {}

        *layers, loss = costs
        self._skips = [
            (index - taken.age, index, taken.size)
            for index, cost in enumerate(layers)
            for taken in cost.takes
            if taken.age > 1 and taken.needs_gradient and training.schedule == "1f1b"
        ]
        self._times = [cost.time for cost in layers]
        self._times[-1] += loss.time
        self._time_sums = list(accumulate(self._times, initial=0))
        least = [_least_memory(cost, training) for cost in layers]
        self._least_sums = [list(accumulate(kind, initial=0)) for kind in zip(*least, strict=True)]

    def stage(self, depth: int, start: int, stop: int) -> StageModel:
        position = self._position(depth, start, stop)
        return StageModel(self.costs[start : stop + position.last], self.training, position)

    def outcome(self, depth: int, start: int, stop: int, limit: float) -> Outcome:
        """Layers ``start:stop`` with the recomputation that fits, or else that comes nearest."""
        key = (self._kinds[start:stop], self._position(depth, start, stop), limit)
        if key not in self._outcomes:
            costs, stage = self.costs[start:stop], self.stage(depth, start, stop)
            recomputed, memory = choose(stage, costs, self._kinds[start:stop], limit)
            time = self._time(start, stop) + sum(costs[i].forward_time for i in recomputed)
            self._outcomes[key] = Outcome(time, recomputed, memory, stage.parameter_count)
        return self._outcomes[key]

    def outcomes(self, balance: Sequence[int], limits: Sequence[float]) -> list[Outcome]:
        spans = pairwise(accumulate(balance, initial=0))
        return [
            self.outcome(len(balance) - stage, start, stop, limits[stage])
            for stage, (start, stop) in enumerate(spans)
        ]

    def excess(self, balance: Sequence[int], limits: Sequence[float]) -> float:
        """How far the fullest stage is over its limit; 0 or less if all fit."""
        pairs = zip(self.outcomes(balance, limits), limits, strict=True)
        return max(outcome.memory.peak - limit for outcome, limit in pairs)

    def best_balance(self, limits: Sequence[float]) -> list[int]:
        """The balance with the shortest step that fits, or else the one that comes nearest."""
        even = partition(self._times, len(limits))
        if self.excess(even, limits) <= 0:
            if not any(outcome.recomputed for outcome in self.outcomes(even, limits)):
                return even
        elif self.excess(nearest := self._smallest(limits), limits) > 0:
            return nearest
        return self._fastest(limits)

    def stages_that_fit(self, limit: float, more_than: int) -> int | None:
        """The fewest stages above ``more_than`` that hold the model under ``limit``, if any do."""
        stops = {self.layers}
        for depth in count(1):
            starts: set[int] = set()
            for stop in stops:
                for start in reversed(range(stop)):
                    if self._memory_floor(depth, start, stop) > limit:
                        break
                    if start not in starts and self._fits(depth, start, stop, limit):
                        starts.add(start)
            if not starts or (0 in starts and depth > more_than):
                break
            stops = starts
        return depth if starts else None

    def _position(self, depth: int, start: int, stop: int) -> Position:
        chunks, lingering = self.training.chunks, 0
        for maker, taker, size in self._skips:
            if maker < start <= taker < stop:
                # A skipped value and its gradient stay until the stage that stashed it gets to
                # that backward. The earlier cuts are not known here, so guess that they are even.
                between = self._time(maker + 1, start) * depth // self._time(start, self.layers)
                hops = min(start - maker, 1 + between)
                lingering += 2 * size * min(hops // 2, chunks - 1)
        batch = 0 if start else self._batch
        return Position(min(depth, chunks), stop == self.layers, batch, lingering)

    def _fits(self, depth: int, start: int, stop: int, limit: float) -> bool:
        return self.outcome(depth, start, stop, limit).memory.peak <= limit

    def _fastest(self, limits: Sequence[float]) -> list[int]:
        stages = len(limits)

        @cache
        def cost(stage: int, start: int, stop: int) -> float:
            outcome = self.outcome(stages - stage, start, stop, limits[stage])
            return outcome.time if outcome.memory.peak <= limits[stage] else math.inf

        def floor(stage: int, start: int, stop: int) -> float:
            if self._memory_floor(stages - stage, start, stop) > limits[stage]:
                return math.inf
            return self._time(start, stop)

        search = Search(self.layers, stages, cost, floor)
        return search.shortest_step(self.training.chunks, self._time_sums[-1])

    def _smallest(self, limits: Sequence[float]) -> list[int]:
        """The balance whose fullest stage is least over its limit, with all recomputed."""
        stages = len(limits)
        handicaps = [max(limits) - limit for limit in limits]

        @cache
        def cost(stage: int, start: int, stop: int) -> float:
            return self.outcome(stages - stage, start, stop, 0).memory.peak + handicaps[stage]

        def floor(stage: int, start: int, stop: int) -> float:
            return self._memory_floor(stages - stage, start, stop) + handicaps[stage]

        return Search(self.layers, stages, cost, floor).least_maximum()

    def _time(self, start: int, stop: int) -> int:
        return self._time_sums[stop] - self._time_sums[start]

    def _memory_floor(self, depth: int, start: int, stop: int) -> int:
        fixed, gradients, held = (sums[stop] - sums[start] for sums in self._least_sums)
        in_flight = self.training.in_flight(depth)
        still_flying = min(in_flight, self.training.chunks - 1)
        return fixed + max(in_flight * held, gradients + still_flying * held)


def _least_memory(cost: LayerCost, training: Training) -> tuple[int, int, int]:
    """What a layer adds to any stage at the least: for good, as gradients, and per micro-batch."""
    own = [holding for holding in cost.holdings if holding.tie is None]
    gradients = sum(holding.size for holding in own if holding.kind == "gradient")
    fixed = sum(holding.size for holding in own) + (training.optimizer.states - 1) * gradients
    return fixed, gradients, min(cost.inner, cost.input_size)
