"""Find the best cuts when a stage's cost depends on which stage it is and on what it holds.

Recomputation makes a stage dearer than the sum of its layers, by an amount that depends on its
memory. So the cuts come from a dynamic programme, which a cap on the dearest stage keeps small.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

StageCost = Callable[[int, int, int], float]  # From (stage, start, stop); inf rules it out.


class _Prefix(NamedTuple):
    """The first few stages. Among equals, the least ``squares`` marks the most even."""

    dearest: float
    total: float
    squares: float
    balance: tuple[int, ...]

    def extended(self, layers: int, cost: float) -> "_Prefix":
        dearest, total, squares, balance = self
        return _Prefix(max(dearest, cost), total + cost, squares + cost**2, (*balance, layers))


@dataclass(frozen=True)
class CutSearch:
    """Exact searches over every balance. At least one must have a finite cost.

    ``floor`` is a quick lower bound on ``cost``, and never falls when a stage gains a layer.
    """

    layers: int
    stages: int
    cost: StageCost
    floor: StageCost

    def least_maximum(self) -> list[int]:
        """The balance whose dearest stage is cheapest."""
        return list(self._first_found()[0][0].balance)

    def shortest_step(self, chunks: int, least_total: float) -> list[int]:
        """The balance with the least ``sum + (chunks - 1) * max`` of its stages' costs.

        No balance may have a sum below ``least_total``.
        """

        def step(split: _Prefix) -> float:
            return split.total + (chunks - 1) * split.dearest

        splits, tried = self._first_found()
        found = min(map(step, splits))
        # A dearer stage can pay for itself by lowering the sum, but only up to this.
        cap = found if chunks == 1 else (found - least_total) // (chunks - 1)
        if cap > tried:
            splits += self._under(cap, tried)
        return list(min(splits, key=step).balance)

    def _first_found(self) -> tuple[list[_Prefix], int]:
        """Raise the cap until some splits come under it. Returns them and the cap."""
        failed, cap = 0, 1
        while not (splits := self._under(cap, failed)):
            failed, cap = cap, math.ceil(cap * 1.1)
        return splits, cap

    def _under(self, cap: float, above: float) -> list[_Prefix]:
        """The splits with no stage over ``cap`` that no other beats on both maximum and sum.

        A maximum counts as ``above`` at least, which leaves far fewer to tell apart.
        """
        earliest = self._earliest_starts(cap)
        ending_at = {0: [_Prefix(above, 0, 0, ())]} if earliest[0] == 0 else {}
        for stage in range(self.stages):
            last = self.layers - (self.stages - 1 - stage)
            reached: dict[int, list[_Prefix]] = {}
            for start, splits in ending_at.items():
                for stop in range(max(start + 1, earliest[stage + 1]), last + 1):
                    if self.floor(stage, start, stop) > cap:
                        break
                    if (cost := self.cost(stage, start, stop)) <= cap:
                        longer = (split.extended(stop - start, cost) for split in splits)
                        reached.setdefault(stop, []).extend(longer)
            ending_at = {stop: _unbeaten(splits) for stop, splits in reached.items()}
        return ending_at.get(self.layers, [])

    def _earliest_starts(self, cap: float) -> list[int]:
        """For each stage, a layer before which it cannot start if the rest is to fit."""
        starts = [0] * self.stages + [self.layers]
        for stage in reversed(range(self.stages)):
            starts[stage] = self._earliest_start(stage, starts[stage + 1], cap)
        return starts

    def _earliest_start(self, stage: int, stop: int, cap: float) -> int:
        return bisect_left(range(stop), True, key=lambda at: self.floor(stage, at, stop) <= cap)


def _unbeaten(splits: list[_Prefix]) -> list[_Prefix]:
    front: list[_Prefix] = []
    for split in sorted(splits):
        if not front or split.total < front[-1].total:
            front.append(split)
    return front
