"""After the first step the host never waits, so it can keep every GPU's queue full."""

import pytest
import torch
from torch import nn

from pipe_adapter import explain
from tests import simgpu
from tests.simgpu.steps import CALLS, FEATURES, ROWS, WIDTH, Block, Training
from tests.support import modes

calls = pytest.mark.parametrize("call", CALLS)


class Table(nn.Module):
    """Reads a large buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(1 << 16, WIDTH))

    def forward(self, x):
        return x + self.table[0]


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
def test_with_own_layers_a_buffer_and_dropout(checkpoint, call):
    def extra():
        return nn.Sequential(Table(), nn.Dropout())

    training = Training(*FEATURES, extra=extra, checkpoint=checkpoint)
    report = training.measure(call)
    assert (report.syncs, report.races, explain(training.pipe).split) == ([], [], [""])


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@calls
@modes
@pytest.mark.parametrize("exact", [True, False], ids=["whole", "in micro-batches"])
def test_with_batch_norm_and_a_buffer_that_changes(exact, checkpoint, call):
    training = Training(*FEATURES, extra=stateful_layers, checkpoint=checkpoint, exact=exact)
    report = training.measure(call)
    assert (report.syncs, report.races) == ([], [])
    assert explain(training.pipe).split == ([] if exact else [""])


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@calls
def test_with_layers_that_are_split_from_a_later_stage_on(call):
    layers = nn.Sequential(Block(), nn.BatchNorm1d(WIDTH), Block(), Block(), Block()), [2, 1, 1, 1]
    training = Training(layers=layers)
    report = training.measure(call)
    assert (report.syncs, report.races, explain(training.pipe).split) == ([], [], ["2", "3", "4"])
    training.assert_plain_numbers()


@calls
def test_with_deferred_batch_norm(call):
    training = Training(extra=lambda: nn.BatchNorm1d(WIDTH), deferred_batch_norm=True)
    report = training.measure(call)
    assert (report.syncs, report.races, explain(training.pipe).split) == ([], [], [""])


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
