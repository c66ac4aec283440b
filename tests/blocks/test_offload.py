"""``offload=True`` with no GPU, where only its schedule is left. tests/simgpu has the rest."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipe_adapter import apply_pipeline, schedules, trace, train_step
from tests.blocks import models
from tests.blocks.offloading import mostly_frozen, offloaded


@pytest.mark.parametrize("devices", [None, ["cpu:0", "cpu:1"]])
def test_a_program_for_gpus_runs_on_the_cpu(devices):
    model, plain = offloaded(mostly_frozen(models.Stack()), devices)
    models.assert_trains_alike(model, plain, models.text_batch())


def test_a_block_takes_all_microbatches_before_the_next():
    model, _ = offloaded(mostly_frozen(models.Stack(blocks=3)), ["cpu"], chunks=2)
    with trace(model) as recorded:
        train_step(model, **models.text_batch())
    assert [span.stage for span in recorded.spans] == [0, 0, 1, 1, 2, 2, 2, 2, 1, 1, 0, 0]


@settings(deadline=None, derandomize=True, max_examples=30)
@given(st.integers(1, 6), st.integers(1, 5))
def test_the_schedule_has_each_action_once_and_after_its_input(stages, microbatches):
    actions = schedules.training(schedules.BREADTH_FIRST, (0,) * stages, microbatches)
    assert sorted(actions) == sorted(schedules.training("gpipe", (0,) * stages, microbatches))
    assert not any(action.needs in actions[index:] for index, action in enumerate(actions))


def test_blocks_with_no_frozen_weights_are_refused():
    model = models.Stack()
    model.embed.requires_grad_(False)
    with pytest.raises(ValueError, match=r"nothing to offload.*\n.*requires_grad_\(False\)"):
        apply_pipeline(model, offload=True)
    with pytest.raises(TypeError, match="offload must be True or False"):
        apply_pipeline(model, offload="cpu")
    apply_pipeline(model)
