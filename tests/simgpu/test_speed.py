"""How long a step takes. The clock is virtual, so nothing here depends on the machine."""

import pytest

from pipe_adapter.schedules import SCHEDULES
from tests.simgpu.figures import ROWS, fairscale_step, peak_microbatches, scheduled
from tests.simgpu.steps import CALLS, CHUNKS, Training

calls = pytest.mark.parametrize("call", CALLS)


@pytest.fixture(scope="module")
def fairscale():
    pytest.importorskip("fairscale")
    report = fairscale_step()
    assert report.side_copies  # It took the simulator for CUDA, and ran as it does there.
    return report.makespan


@calls
@pytest.mark.parametrize("name", ROWS)
def test_a_step_is_within_3_percent_of_the_ideal(name, call):
    ideal = ROWS[name].ideal[CALLS.index(call)]
    assert ideal <= ROWS[name].measure(call).makespan <= 1.03 * ideal


@calls
def test_copies_run_on_side_streams(call):
    assert Training().measure(call).side_copies == 2 * 3 * CHUNKS


@pytest.mark.parametrize(
    ("call", "options", "ratio"),
    [("pipe(x)", {}, 1.05), ("train_step", {"checkpoint": "never"}, 1.28)],
)
def test_against_fairscales_default(fairscale, call, options, ratio):
    assert fairscale / Training(**options).measure(call).makespan >= ratio


def test_zero_bubble_v_closes_the_bubble(fairscale):
    v, usual = (scheduled(name).measure("train_step") for name in ("zero_bubble_v", "1f1b"))
    assert fairscale / v.makespan >= 1.6
    assert usual.makespan / v.makespan >= 1.2


def test_zero_bubble_v_holds_no_more_than_the_first_stage_of_1f1b():
    assert peak_microbatches(scheduled("1f1b")) == [4, 3, 2, 1]
    assert max(peak_microbatches(scheduled("zero_bubble_v"))) <= 4


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule_gives_the_plain_numbers_with_no_wait_or_race(schedule, checkpoint):
    training = scheduled(schedule, checkpoint=checkpoint)
    report = training.measure("train_step")
    assert (report.syncs, report.races) == ([], [])
    training.assert_plain_numbers()
