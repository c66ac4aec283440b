"""Replayed stages on simulated GPUs, one after another in this process."""

import copy

import pytest

from pipe_adapter.blocks.finding import find_blocks
from pipe_adapter.blocks.replay import ReplayedModel
from tests import simgpu
from tests.blocks.models import CASES, assert_near, take_gradients, to


@pytest.mark.parametrize("name", ["llama", "t5"])
def test_all_stages_together_wait_for_the_gpu_as_often_as_the_plain_model(name):
    device = simgpu.DEVICES[1]
    model = CASES[name][0]().to(device)
    plain = copy.deepcopy(model)
    blocks = find_blocks(model)
    replayed = ReplayedModel(model, blocks, [1] * len(blocks))
    batch = to(device, CASES[name][1]())

    def step():
        replayed.prepare(range(len(blocks)), (), batch, lambda work: [work()])
        value = None
        for stage in replayed.stages:
            value = stage(value, args=(), kwargs=batch)
        return value.loss

    step()
    with simgpu.measure() as ours:
        loss = step()
        loss.backward()
    with simgpu.measure() as theirs:
        expected = plain(**batch, use_cache=False).loss
        expected.backward()
    assert len(ours.syncs) == len(theirs.syncs)
    assert ours.touched == theirs.touched
    assert_near(loss, expected)
    assert_near(take_gradients(model), take_gradients(plain))
