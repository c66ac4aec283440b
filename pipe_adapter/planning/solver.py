"""Cut a row of costs into consecutive runs, so that the dearest run is as cheap as can be."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise

from pipe_adapter.model.balance import whole_number


def partition(costs: Sequence[float], stages: int) -> list[int]:
    """Return the balance with the least maximum cost. Every stage gets at least one layer.

    The answer is exact. Where several are as good, the other stages are kept near an even share.
    """
    check_stages(stages, len(costs))
    sums = list(accumulate(as_integers(costs), initial=0))
    low, high = 0, sums[-1]
    while low < high:
        middle = (low + high) // 2
        if _earliest_starts(sums, stages, middle)[0] == 0:
            high = middle
        else:
            low = middle + 1
    return [stop - start for start, stop in pairwise(_even_cuts(sums, stages, low))]


def check_stages(stages: int, layers: int) -> None:
    """Raise unless ``layers`` layers can fill ``stages`` stages."""
    if whole_number(stages) is None:
        raise TypeError(f"stages must be a whole number, such as stages=2, but it is {stages!r}.")
    if not 1 <= stages <= layers:
        raise ValueError(
            f"cannot cut {layers} layer(s) into {stages} stage(s): each stage needs a layer.\n"
            f"Use between 1 and {layers} stages, or a model made of more, smaller layers."
        )


def as_integers(costs: Sequence[float]) -> list[int]:
    """Scale ``costs`` to whole numbers, whose sums are free of rounding."""
    for index, cost in enumerate(costs):
        if not 0 <= cost < math.inf:
            raise ValueError(f"a cost must be finite and 0 or more, but cost {index} is {cost}.")
    exact = [Fraction(cost if isinstance(cost, int) else float(cost)) for cost in costs]
    scale = math.lcm(*(cost.denominator for cost in exact))
    return [int(cost * scale) for cost in exact]


def _earliest_starts(sums: list[int], stages: int, limit: int) -> list[int]:
    """For each stage, the first layer from which the rest still fits under ``limit``."""
    starts = [len(sums) - 1]
    for _ in range(stages):
        starts.append(bisect_left(sums, sums[starts[-1]] - limit))
    return starts[::-1]


def _even_cuts(sums: list[int], stages: int, limit: int) -> list[int]:
    layers = len(sums) - 1
    earliest = _earliest_starts(sums, stages, limit)
    cuts = [0]
    for stage in range(1, stages):
        start, left = cuts[-1], stages - stage + 1
        first = max(start + 1, earliest[stage])
        last = min(layers - left + 1, bisect_right(sums, sums[start] + limit) - 1)
        # How far each cut is from an even share of what remains: in cost, and then in layers.
        misses = {
            stop: (
                abs((sums[stop] - sums[start]) * left - (sums[-1] - sums[start])),
                abs((stop - start) * left - (layers - start)),
            )
            for stop in range(first, last + 1)
        }
        cuts.append(min(misses, key=misses.__getitem__))
    return [*cuts, layers]
