"""The cuts and the recomputation, on made-up costs, against brute force."""

import math
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from pipe_adapter.planning.costs import BackwardPeak, Given, Holding, LayerCost, Taken
from pipe_adapter.planning.memory import OPTIMIZERS, Training
from pipe_adapter.planning.problem import Problem
from tests.planning.test_solver import every_balance


def layer(weights, inner, inputs, outputs, time, keeps=(True, False)):
    peak = BackwardPeak(inner + inputs + 2 * outputs, inner + inputs)
    return LayerCost(
        holdings=(Holding("parameter", weights), Holding("gradient", weights)),
        takes=(Taken(1, 0, inputs, True, keeps[0]),),
        gives=(Given(1, outputs, outputs, True, keeps[1], False),),
        inner=inner,
        cache=0,
        forward_peak=inner + outputs,
        backward=peak,
        first_backward=BackwardPeak(peak.whole + weights, peak.bare + weights),
        saves_anything=True,
        writes_input=False,
        scripted=False,
        flops=3 * time,
        forward_time=time,
        backward_time=2 * time,
    )


@st.composite
def problems(draw):
    """A problem, and limits about those at which recomputation matters."""
    rng = random.Random(draw(st.integers(0, 10**9)))
    count = rng.randint(2, 8)
    sizes = [rng.randint(1, 12) for _ in range(count + 2)]
    costs = [
        layer(
            rng.randint(0, 15),
            rng.randint(0, 100),
            *sizes[index : index + 2],
            rng.randint(1, 30),
            (rng.random() < 0.7, rng.random() < 0.3),
        )
        for index in range(count)
    ]
    costs.append(layer(0, sizes[count], sizes[count], 1, 1))
    schedule, chunks = rng.choice(["1f1b", "gpipe"]), rng.randint(1, 6)
    problem = Problem(costs, Training(schedule, chunks, OPTIMIZERS["adam"], False), batch=5)
    stages = rng.randint(1, min(count, 4))
    free = problem.outcomes(problem.best_balance([math.inf] * stages), [math.inf] * stages)
    most = max(outcome.memory.peak for outcome in free) * rng.uniform(0.5, 1)
    return problem, [int(most * rng.choice([1, 1, 0.8, 1.3])) for _ in range(stages)]


def step(problem, balance, limits):
    times = [outcome.time for outcome in problem.outcomes(balance, limits)]
    return sum(times) + (problem.training.chunks - 1) * max(times)


def fitting(problem, limits):
    balances = every_balance(problem.layers, len(limits))
    return [balance for balance in balances if problem.excess(balance, limits) <= 0]


@settings(max_examples=200)
@given(problems())
def test_the_cuts_match_brute_force(case):
    problem, limits = case
    balance, others = problem.best_balance(limits), fitting(problem, limits)
    if others:
        assert balance in others
        assert step(problem, balance, limits) == min(step(problem, b, limits) for b in others)
    else:
        every = every_balance(problem.layers, len(limits))
        excess = problem.excess(balance, limits)
        assert excess == min(problem.excess(b, limits) for b in every)
        assert fitting(problem, [limit + excess for limit in limits])


@given(problems())
def test_the_stage_count_matches_brute_force(case):
    problem, limits = case
    counts = range(len(limits) + 1, problem.layers + 1)
    expected = next((n for n in counts if fitting(problem, [limits[0]] * n)), None)
    assert problem.stages_that_fit(limits[0], more_than=len(limits)) == expected


@settings(max_examples=200)
@given(problems())
def test_no_recomputed_layer_could_be_kept(case):
    problem, limits = case
    for depth in (1, 3):
        outcome = problem.outcome(depth, 0, problem.layers, limits[0] * len(limits))
        stage = problem.stage(depth, 0, problem.layers)
        assert stage.memory(outcome.recomputed) == outcome.memory
        if outcome.memory.peak <= limits[0] * len(limits):
            for index in outcome.recomputed:
                assert stage.memory(outcome.recomputed - {index}).peak > limits[0] * len(limits)
