import ast
import re
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pipe_adapter.schedules import (
    SCHEDULES,
    SPLIT_BACKWARD,
    Action,
    StageTimes,
    check,
    forward_only,
    layout,
    simulate,
    training,
)


def devices_for(name, width, stages_each):
    return tuple(layout(name, range(width), 2 if name == "zero_bubble_v" else stages_each))


def simulated(name, width, stages_each, count, copy=0):
    """Each device's forward, and either half of its backward, take 1 for a micro-batch."""
    devices = devices_for(name, width, stages_each)
    share = width / len(devices)
    times = [StageTimes(share, share, share)] * len(devices)
    return simulate(training(name, devices, count), devices, times, copy)


def assert_valid(schedule, kinds, stages, count):
    done = set()
    for action in schedule:
        assert action.needs in done or action.needs.stage in (-1, stages)
        assert action.kind == "forward" or Action("forward", *action[1:]) in done
        # Gradients then add up in one order under every schedule.
        assert not action.microbatch or action._replace(microbatch=action.microbatch - 1) in done
        done.add(action)
    assert len(done) == len(schedule)
    assert done == {Action(k, s, i) for k in kinds for s in range(stages) for i in range(count)}


@given(st.sampled_from(SCHEDULES), st.integers(1, 6), st.integers(1, 4), st.integers(1, 20))
def test_every_action_comes_once_and_after_what_it_needs(name, width, stages_each, count):
    devices = devices_for(name, width, stages_each)
    kinds = ["forward", "backward"] + ["weights"] * (name in SPLIT_BACKWARD)
    assert_valid(training(name, devices, count), kinds, len(devices), count)
    assert_valid(forward_only(len(devices), count), ["forward"], len(devices), count)


@given(st.integers(1, 9), st.integers(1, 20))
def test_1f1b_bounds_what_a_stage_holds_and_is_an_ideal_pipeline(stages, count):
    schedule = training("1f1b", tuple(range(stages)), count)
    for stage in range(stages):
        steps = [1 if a.kind == "forward" else -1 for a in schedule if a.stage == stage]
        assert max(accumulate(steps)) == min(stages - stage, count)
    result = simulated("1f1b", stages, 1, count)
    assert result.step == 3 * (count + stages - 1)
    assert result.peak == {stage: min(stages - stage, count) for stage in range(stages)}


@given(st.integers(2, 5), st.sampled_from([1, 2, 4]), st.integers(2, 4))
def test_bubbles_are_the_published_ones(width, stages_each, rounds):
    count = rounds * width
    bubbles = {
        ("gpipe", 1): 3,
        ("interleaved", stages_each): 3 / stages_each,
        ("zero_bubble", stages_each): 1 / stages_each,
        ("zero_bubble_v", 2): 1 / 2,
    }
    for (name, each), bubble in bubbles.items():
        result = simulated(name, width, each, count)
        assert result.step == 3 * count + bubble * (width - 1)
        assert max(result.peak.values()) == (count if name == "gpipe" else width * each)


@pytest.mark.parametrize("copy", [0, 0.02])
def test_the_v_closes_the_bubble_in_the_memory_of_1f1b(copy):
    v, plain = simulated("zero_bubble_v", 4, 2, 8, copy), simulated("1f1b", 4, 1, 8, copy)
    assert v.idle < 0.07 < 0.27 < plain.idle
    assert plain.step / v.step > 1.28
    assert max(v.peak.values()) / 2 == plain.peak[0]


def test_recomputation_fills_the_wait_for_a_gradient():
    times = [StageTimes(1, 1, 1, recompute=1), StageTimes(1, 1, 1)]
    result = simulate(training("1f1b", (0, 1), 1), (0, 1), times, copy=0.25)
    assert (result.step, result.busy) == (6.5, {0: 4, 1: 3})


@given(st.sampled_from(SCHEDULES), st.lists(st.integers(0, 3), min_size=1, max_size=8))
def test_devices_either_run_or_the_error_shows_some_that_do(name, devices):
    try:
        schedule = training(name, tuple(devices), 3)
    except ValueError as error:
        assert name not in ("gpipe", "1f1b") and len(set(devices)) > 1
        shown = ast.literal_eval(re.search(r"devices=(\[.*?\])", str(error))[1])
        assert set(shown) == set(devices)
        check(name, shown)
    else:
        assert_valid(schedule, {action.kind for action in schedule}, len(devices), 3)


def test_errors_name_the_fix():
    with pytest.raises(ValueError, match=r"one of 'gpipe', .*'zero_bubble_v', not 'zb'"):
        check("zb", [0, 1])
    with pytest.raises(ValueError, match=r"\['cpu:0', 'cpu:1', 'cpu:1', 'cpu:0'\] and .* 4 stages"):
        check("zero_bubble_v", [torch.device("cpu", 0), torch.device("cpu", 1)])
    with pytest.raises(ValueError, match=r"devices=\[0, 1, 0, 1\], or .* or 'zero_bubble_v'"):
        check("interleaved", [0, 1, 1, 0])
