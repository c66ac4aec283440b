"""Predicted memory against each simulated GPU's own peak, under every schedule."""

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, plan
from pipe_adapter.schedules import SCHEDULES, SPLIT_BACKWARD
from tests import simgpu

WIDTH = 64


def block():
    wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), *wide)


def peaks(planned):
    by_device = dict(zip(planned.devices, planned.stages, strict=True))
    return [stage.memory.peak for stage in by_device.values()]


def real_peaks(build, step):
    """What ``build()`` and two rounds of ``step(built)`` add to each device at the most."""
    before = [torch.accelerator.memory_allocated(index) for index in range(4)]
    built = build()
    for index in range(4):
        torch.accelerator.reset_peak_memory_stats(index)
    for _ in range(2):
        step(built)
        built.zero_grad()
    return [torch.accelerator.max_memory_allocated(index) - before[index] for index in range(4)]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_peaks_of_a_pipe(schedule):
    model = nn.Sequential(*(block() for _ in range(8)))
    x, y = torch.randn(1024, WIDTH), torch.randint(WIDTH, (1024,))
    options = {"stages": 4, "chunks": 4, "schedule": schedule, "optimizer": "sgd"}
    p = plan(model, x, **options)
    if schedule not in SPLIT_BACKWARD:
        p = plan(model, x, memory_limit=[peaks(p)[0] * 0.9, *["1GiB"] * 3], **options)
        assert p.checkpoint

    def build():
        devices = [simgpu.DEVICES[index] for index in p.devices]
        chosen = {"chunks": p.chunks, "checkpoint": p.checkpoint, "schedule": p.schedule}
        return Pipe(model, p.balance, devices=devices, **chosen)

    def step(pipe):
        inputs, loss_fn = x.to("sim:0"), nn.CrossEntropyLoss()
        if schedule == "gpipe":
            output = pipe(inputs)
            loss_fn(output, y.to(output.device)).backward()
        else:
            pipe.train_step(inputs, target=y, loss_fn=loss_fn)

    assert peaks(p) == pytest.approx(real_peaks(build, step), rel=0.1)
