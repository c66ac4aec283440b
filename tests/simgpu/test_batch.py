"""Weighing losses on GPUs: the plain model's numbers, and no wait after the first step."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close

from pipe_adapter import NotSplitWarning, Pipe, explain
from tests import simgpu
from tests.support import assert_same_gradients

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

FIRST, LAST = simgpu.DEVICES[0], simgpu.DEVICES[-1]
WEIGHTS = torch.tensor([0.5, 1.0, 0.0, 4.0])


def shifted(output, labels, **options):
    return F.cross_entropy(output[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), **options)


def by_hand(output, labels):
    return (output.square().sum(-1) * (labels >= 0)).sum() / (labels >= 0).sum()


def opaque(output, labels):
    return (output.square().sum(-1) * (labels >= 0)).sum() / (labels >= 0).sum().sqrt().square()


def batch():
    x, labels = torch.randn(15, 3, 4), torch.randint(4, (15, 3))
    labels[:2] = labels[5, 1:] = -100
    return x, labels


def layers():
    return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(4, 4), simgpu.Cost(1, 2))))


@pytest.mark.parametrize("home", ["cpu", FIRST, LAST])
@pytest.mark.parametrize(
    ("loss_fn", "options"),
    [
        (lambda o, t, w: o.square().mean(), {}),
        (lambda o, t, w: shifted(o, t), {}),
        (lambda o, t, w: shifted(o, t, weight=w) + o.mean(), {}),
        (lambda o, t, w: shifted(o, t, reduction="sum"), {}),
        (lambda o, t, w: by_hand(o, t), {}),
        (lambda o, t, w: opaque(o, t), {"loss_weight": lambda t: (t >= 0).sum()}),
    ],
)
def test_a_step_does_not_wait(loss_fn, options, home):
    model = layers()
    plain, (x, labels) = copy.deepcopy(model), batch()
    pipe = Pipe(model, [2] * 4, devices=simgpu.DEVICES, chunks=8, checkpoint="never")
    given, target, weights = x.to(FIRST), labels.to(home), WEIGHTS.to(LAST)

    def step():
        pipe.zero_grad()
        return pipe.train_step(
            given, target=target, loss_fn=lambda o, t: loss_fn(o, t, weights), **options
        )

    step()
    with simgpu.measure() as report:
        loss = step()
    assert not report.syncs
    assert not report.races
    assert report.makespan == 33
    (expected := loss_fn(plain(x), labels, WEIGHTS)).backward()
    assert_close(loss.cpu(), expected)
    assert_same_gradients(pipe, plain)


def test_a_scaler_and_clipping_do_not_wait():
    model = layers()
    plain, (x, labels) = copy.deepcopy(model), batch()
    pipe = Pipe(model, [2] * 4, devices=simgpu.DEVICES, chunks=8, checkpoint="never")
    scaler, given, target = torch.amp.GradScaler("sim", 4.0), x.to(FIRST), labels.to(LAST)
    pipe.train_step(given, target=target, loss_fn=shifted, loss_scale=scaler)
    pipe.zero_grad()
    with simgpu.measure() as report:
        pipe.train_step(given, target=target, loss_fn=shifted, loss_scale=scaler)
        norm = pipe.clip_grad_norm_(0.1)
    assert not report.syncs
    assert not report.races
    (shifted(plain(x), labels) * 4).backward()
    assert_close(norm.cpu(), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    assert_same_gradients(pipe, plain)


def test_a_count_that_cannot_be_worked_out_ahead_is_taken_from_the_whole_batch():
    def loss_fn(output, target):
        return shifted(output, target.sign(), ignore_index=-1)  # sign() is not followed.

    model = layers()
    plain, (x, labels) = copy.deepcopy(model), batch()
    pipe = Pipe(model, [2] * 4, devices=simgpu.DEVICES, chunks=8, checkpoint="never")
    given, target = x.to(FIRST), labels.to(LAST)
    with pytest.warns(NotSplitWarning, match="holds the activations"):
        pipe.train_step(given, target=target.clamp(min=0), loss_fn=loss_fn)  # With no padding.
    pipe.zero_grad()
    with simgpu.measure() as report:
        loss = pipe.train_step(given, target=target, loss_fn=loss_fn)
    assert (report.syncs, report.races, report.makespan) == ([], [], 33)
    assert explain(pipe).split == [""]
    (expected := loss_fn(plain(x), labels)).backward()
    assert_close(loss.cpu(), expected)
    assert_same_gradients(pipe, plain)


def test_a_packed_sequence_keeps_its_sizes_on_the_cpu():
    model = nn.Sequential(nn.Identity(), nn.GRU(2, 3, batch_first=True))
    x = pack_sequence([torch.randn(n, 2) for n in (2, 5, 1, 4)], enforce_sorted=False)
    expected = model(x)
    output = Pipe(model, [1, 1], devices=simgpu.DEVICES, chunks=2)(x)
    assert output[0].batch_sizes.device.type == "cpu"
    assert_close(output, expected, check_device=False)
