"""Find where to cut a :class:`Problem`. ``limits`` has each device's memory."""

import math
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import count

from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.search import CutSearch
from pipe_adapter.planning.solver import partition
from pipe_adapter.planning.workload import stage_devices

_MOST_DEVICES = 64
_TAKERS = 3  # How many of the least burdened devices a layer may move to.


def best_balance(problem: Problem, limits: Sequence[float], *, quick: bool = False) -> list[int]:
    """The balance with the shortest step that fits, or else the one that comes nearest.

    With ``quick``, even stages will do where the devices together have too little memory.
    """
    stages = len(stage_devices(problem.workload.schedule, len(limits)))
    even = partition(problem.times, stages)
    if quick and problem.memory_floor(1, 0, problem.layers) > sum(limits):
        return even
    if not problem.workload.goes_by_depth:
        least = problem.outcomes(even, [0] * len(limits)) if quick else []
        is_hopeless = sum(outcome.memory.peak for outcome in least) > sum(limits)
        return even if is_hopeless else _improved(problem, even, limits)
    if problem.excess(even, limits) <= 0:
        if not any(outcome.stages[0].recomputed for outcome in problem.outcomes(even, limits)):
            return even
    elif problem.excess(nearest := _smallest(problem, limits), limits) > 0:
        return nearest
    return _fastest(problem, limits)


def fewest_devices(problem: Problem, limit: float, more_than: int = 0) -> int | None:
    """The fewest devices above ``more_than`` that hold the model under ``limit``, if any do."""
    if problem.workload.goes_by_depth:
        return _fewest_stages(problem, limit, more_than)
    if any(problem.memory_floor(1, i, i + 1) > limit for i in range(problem.layers)):
        return None
    each = len(stage_devices(problem.workload.schedule, 1))
    most = min(problem.layers // each, _MOST_DEVICES)
    least = max(more_than + 1, math.ceil(problem.memory_floor(1, 0, problem.layers) / limit))
    for devices in range(least, most + 1):
        limits = [limit] * devices
        if problem.excess(best_balance(problem, limits, quick=True), limits) <= 0:
            return devices
    return None


# Exact searches, for schedules under which a stage's cost depends only on its layers and depth.


def _fewest_stages(problem: Problem, limit: float, more_than: int) -> int | None:
    stops = {problem.layers}
    for depth in count(1):
        starts: set[int] = set()
        for stop in stops:
            for start in reversed(range(stop)):
                if problem.memory_floor(depth, start, stop) > limit:
                    break
                if start in starts:
                    continue
                if problem.outcome_alone(depth, start, stop, limit).memory.peak <= limit:
                    starts.add(start)
        if not starts or (0 in starts and depth > more_than):
            break
        stops = starts
    return depth if starts else None


def _fastest(problem: Problem, limits: Sequence[float]) -> list[int]:
    stages = len(limits)

    @cache
    def cost(stage: int, start: int, stop: int) -> float:
        outcome = problem.outcome_alone(stages - stage, start, stop, limits[stage])
        return outcome.time if outcome.memory.peak <= limits[stage] else math.inf

    def floor(stage: int, start: int, stop: int) -> float:
        if problem.memory_floor(stages - stage, start, stop) > limits[stage]:
            return math.inf
        return problem.time(start, stop)

    search = CutSearch(problem.layers, stages, cost, floor)
    return search.shortest_step(problem.workload.chunks, problem.time(0, problem.layers))


def _smallest(problem: Problem, limits: Sequence[float]) -> list[int]:
    """The balance whose fullest stage is least over its limit, with all recomputed."""
    stages = len(limits)
    handicaps = [max(limits) - limit for limit in limits]

    @cache
    def cost(stage: int, start: int, stop: int) -> float:
        return problem.outcome_alone(stages - stage, start, stop, 0).memory.peak + handicaps[stage]

    def floor(stage: int, start: int, stop: int) -> float:
        return problem.memory_floor(stages - stage, start, stop) + handicaps[stage]

    return CutSearch(problem.layers, stages, cost, floor).least_maximum()


# A local search, for the others: there two stages far apart may share one device's memory and time.


def _improved(problem: Problem, balance: list[int], limits: Sequence[float]) -> list[int]:
    """Move layers off the fullest or slowest device, one at a time, for as long as that helps."""
    devices = stage_devices(problem.workload.schedule, len(limits))

    def burdens(balance: list[int]) -> list[tuple[float, float]]:
        pairs = zip(problem.outcomes(balance, limits), limits, strict=True)
        return [(max(0, outcome.memory.peak - limit), outcome.time) for outcome, limit in pairs]

    def rank(balance: list[int]) -> tuple[list[tuple[float, float]], int]:
        return sorted(burdens(balance), reverse=True), sum(size**2 for size in balance)

    def moves(balance: list[int]) -> Iterator[list[int]]:
        *others, worst = sorted(range(len(limits)), key=burdens(balance).__getitem__)
        takers = [s for s, device in enumerate(devices) if device in (*others[:_TAKERS], worst)]
        for giver in (s for s, size in enumerate(balance) if devices[s] == worst and size > 1):
            for taker in (s for s in takers if s != giver):
                yield [size - (s == giver) + (s == taker) for s, size in enumerate(balance)]

    tried = [balance]
    while (better := min([tried[-1], *moves(tried[-1])], key=rank)) is not tried[-1]:
        tried.append(better)
    # Even devices can still hide uneven stages, so the simulation has the last word.
    fitting = [balance for balance in tried if problem.excess(balance, limits) <= 0]
    if not fitting:
        return tried[-1]
    return min(fitting[0], fitting[-1], key=lambda b: problem.simulation(b, limits).step)
