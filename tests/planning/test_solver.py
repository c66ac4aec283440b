from fractions import Fraction
from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipe_adapter.model.balance import cut
from pipe_adapter.planning.solver import partition


def every_balance(layers, stages):
    for cuts in combinations(range(1, layers), stages - 1):
        yield [stop - start for start, stop in pairwise([0, *cuts, layers])]


def dearest(costs, balance):
    return max(sum(map(Fraction, run)) for run in cut(costs, balance))


@given(st.lists(st.integers(0, 9) | st.floats(0, 1e6), min_size=1, max_size=9), st.data())
def test_matches_brute_force(costs, data):
    stages = data.draw(st.integers(1, len(costs)))
    balances = list(every_balance(len(costs), stages))
    balance = partition(costs, stages)
    assert balance in balances
    assert dearest(costs, balance) == min(dearest(costs, other) for other in balances)


def test_ties_go_to_the_even_split():
    assert partition([0] * 6, 3) == [2, 2, 2]
    assert partition([100, 1, 1, 1, 1], 3) == [1, 2, 2]


@pytest.mark.parametrize(
    ("costs", "stages", "error", "message"),
    [
        ([1, 2], 3, ValueError, "between 1 and 2 stages"),
        ([1, 2], 0, ValueError, "between 1 and 2 stages"),
        ([1, 2], 2.0, TypeError, "whole number"),
        ([1, -2], 1, ValueError, "cost 1 is -2"),
        ([float("nan")], 1, ValueError, "cost 0 is nan"),
    ],
)
def test_bad_input(costs, stages, error, message):
    with pytest.raises(error, match=message):
        partition(costs, stages)
