"""Replayed stages on simulated GPUs, one after another in this process."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import rnn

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


class Packing(nn.Module):
    """torch needs the batch sizes of a packed sequence on the CPU."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Linear(4, 4) for _ in range(2))

    def forward(self, x):
        packed = rnn.pack_padded_sequence(self.stem(x), [3, 2], batch_first=True)
        for block in self.blocks:
            packed = packed._replace(data=block(packed.data))
        return rnn.pad_packed_sequence(packed, batch_first=True)[0]


def test_the_dry_run_leaves_cpu_tensors_on_the_cpu():
    model, x = Packing().to(simgpu.DEVICES[0]), torch.randn(2, 3, 4).to(simgpu.DEVICES[0])
    replayed, value = ReplayedModel(model, find_blocks(model), [1, 1]), None
    replayed.prepare([0, 1], (x,), {}, lambda work: [work()])
    for stage in replayed.stages:
        value = stage(value, args=(x,), kwargs={})
    assert_near(value, model(x))
