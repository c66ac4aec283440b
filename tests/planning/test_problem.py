"""The cuts and the recomputation, on made-up costs, against brute force."""

import math
import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from pipe_adapter.planning.costs import (
    BackwardPeak,
    LayerCost,
    LayerInput,
    LayerOutput,
    PersistentTensor,
)
from pipe_adapter.planning.cuts import best_balance, fewest_devices
from pipe_adapter.planning.problem import Problem, StageSpan
from pipe_adapter.planning.solver import partition
from pipe_adapter.planning.workload import OPTIMIZERS, PipelineWorkload, stage_devices
from pipe_adapter.schedules import SCHEDULES, StageTimes, simulate
from tests.planning.test_solver import every_balance


def layer(weights, inner, inputs, outputs, time, keeps=(True, False)):
    peak = BackwardPeak(inner + inputs + 2 * outputs, inner + inputs)
    return LayerCost(
        persistent=(PersistentTensor("parameter", weights), PersistentTensor("gradient", weights)),
        inputs=(LayerInput(1, 0, inputs, True, keeps[0]),),
        outputs=(LayerOutput(1, outputs, outputs, True, keeps[1], False),),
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
        weights_time=time,
        postponed=outputs,
    )


@st.composite
def problems(draw, schedules=("1f1b", "gpipe")):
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
    costs = [[cost] for cost in costs]
    costs[-1].append(replace(layer(0, sizes[count], sizes[count], 1, 1), recomputable=False))
    schedule, chunks = rng.choice(schedules), rng.randint(1, 6)
    problem = Problem(costs, PipelineWorkload(schedule, chunks, OPTIMIZERS["adam"], False), batch=5)
    stages = rng.randint(1, min(count // len(stage_devices(schedule, 1)), 4))
    free = problem.outcomes(best_balance(problem, [math.inf] * stages), [math.inf] * stages)
    most = max(outcome.memory.peak for outcome in free) * rng.uniform(0.5, 1)
    return problem, [int(most * rng.choice([1, 1, 0.8, 1.3])) for _ in range(stages)]


def step(problem, balance, limits):
    times = [outcome.time for outcome in problem.outcomes(balance, limits)]
    return sum(times) + (problem.workload.chunks - 1) * max(times)


def fitting(problem, limits):
    balances = every_balance(problem.layers, len(limits))
    return [balance for balance in balances if problem.excess(balance, limits) <= 0]


@settings(max_examples=200)
@given(problems())
def test_the_cuts_match_brute_force(case):
    problem, limits = case
    balance, others = best_balance(problem, limits), fitting(problem, limits)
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
    assert fewest_devices(problem, limits[0], more_than=len(limits)) == expected


@settings(max_examples=200)
@given(problems())
def test_no_recomputed_layer_could_be_kept(case):
    problem, limits = case
    limit = limits[0] * len(limits)
    for depth in (1, 3):
        outcome = problem.outcome_alone(depth, 0, problem.layers, limit)
        span, recomputed = StageSpan(depth, 0, problem.layers), set(outcome.stages[0].recomputed)
        device = problem.device([span], problem.workload.moments_at(depth))
        assert device.memory(recomputed) == outcome.memory
        if outcome.memory.peak <= limit:
            assert all(device.memory(recomputed - {index}).peak > limit for index in recomputed)


@given(problems(["interleaved", "zero_bubble", "zero_bubble_v"]))
def test_the_local_search_does_no_worse_than_even_stages(case):
    problem, limits = case
    balance = best_balance(problem, limits)
    even = partition(problem.times, len(balance))
    assert sum(balance) == problem.layers and min(balance) >= 1
    assert max(0, problem.excess(balance, limits)) <= max(0, problem.excess(even, limits))
    if problem.excess(even, limits) <= 0:
        assert problem.simulation(balance, limits).step <= problem.simulation(even, limits).step


@given(st.sampled_from(SCHEDULES), st.integers(1, 5), st.integers(1, 12))
def test_the_fullest_moments_hold_what_the_simulation_holds(schedule, count, chunks):
    workload = PipelineWorkload(schedule, chunks, OPTIMIZERS["sgd"], False)
    devices = stage_devices(schedule, count)
    peaks = simulate(workload.actions(count), devices, [StageTimes(1, 1)] * len(devices)).peak
    for device, moments in enumerate(workload.moments(count)):
        waiting = (sum(load.held + load.postponed for load in m.loads) for m in moments)
        assert 1 + max(waiting) == peaks[device]
        assert not workload.goes_by_depth or moments == workload.moments_at(count - device)
