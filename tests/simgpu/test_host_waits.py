"""After the first step the host never waits, so it can keep every GPU's queue full."""

import pytest
import torch
from torch import nn

from tests import simgpu
from tests.simgpu.steps import CALLS, FEATURES, ROWS, WIDTH, Training
from tests.support import modes

calls = pytest.mark.parametrize("call", CALLS)


class Table(nn.Module):
    """Reads a large buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(1 << 16, WIDTH))

    def forward(self, x):
        return x + self.table[: len(x)]


class Counter(nn.Module):
    """Writes to a buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1).rsqrt()


def stateful_layers():
    return nn.Sequential(Table(), Counter(), nn.BatchNorm1d(WIDTH), nn.Dropout())


@calls
@modes
def test_with_own_layers_buffers_batch_norm_and_dropout(checkpoint, call):
    report = Training(*FEATURES, extra=stateful_layers, checkpoint=checkpoint).measure(call)
    assert (report.syncs, report.races) == ([], [])


@calls
def test_with_deferred_batch_norm(call):
    report = Training(extra=stateful_layers, deferred_batch_norm=True).measure(call)
    assert (report.syncs, report.races) == ([], [])


@calls
@pytest.mark.parametrize("weight", [None, torch.rand(WIDTH)], ids=["equal", "class weights"])
def test_with_ignore_index(weight, call):
    training = Training()
    labels = torch.randint(WIDTH, (ROWS,))
    labels[:3] = -100  # All of one micro-batch, and half of the next.
    training.target = labels.to(training.target.device)
    training.loss_fn = nn.CrossEntropyLoss(weight).to(training.target.device)
    report = training.measure(call)
    assert (report.syncs, report.races) == ([], [])
    training.loss_fn.cpu()
    training.assert_plain_numbers()


def test_with_autocast_a_scaler_and_clipping():
    training, scaler = Training(*FEATURES), torch.amp.GradScaler("sim")
    with torch.autocast("sim"):
        assert training.measure("train_step", loss_scale=scaler).syncs == []
    with simgpu.measure() as report:
        training.pipe.clip_grad_norm_(1.0)
    assert (report.syncs, report.races) == ([], [])
