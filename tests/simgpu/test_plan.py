"""Predicted memory against each simulated GPU's own peak, under every schedule."""

from itertools import chain

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, plan
from pipe_adapter.schedules import SCHEDULES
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


@pytest.mark.parametrize("share", [1, 0.8])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_peaks_of_a_pipe(schedule, share):
    model = nn.Sequential(*(block() for _ in range(16)))
    x, y = torch.randn(1024, WIDTH), torch.randint(WIDTH, (1024,))
    options = {"stages": 4, "chunks": 8, "schedule": schedule, "optimizer": "sgd"}
    free = peaks(plan(model, x, **options))
    limits = [free[0] * share, *[max(free)] * 3] if "zero" not in schedule else max(free)
    p = plan(model, x, memory_limit=limits, **options)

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

    real = real_peaks(build, step)
    print(schedule, share, p.balance, len(p.checkpoint), [round(a / b, 3) for a, b in zip(peaks(p), real)])
