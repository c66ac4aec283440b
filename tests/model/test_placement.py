"""Placement on two real devices: the CPU and ``lazy:0``, or a GPU where there is one."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe, convert_to_balance
from tests.support import (
    Do,
    Scale,
    assert_same_gradients,
    assert_trains_alike,
    mlp,
    modes,
    pair,
)

CPU = torch.device("cpu")


@pytest.fixture(params=["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def other(request):
    return request.getfixturevalue("lazy") if request.param == "lazy" else torch.device("cuda:0")


def test_each_stage_is_moved(other):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Tanh())
    stages = convert_to_balance(model, [1, 1, 1], ["cpu", other, other])
    assert {t.device for t in model[0].state_dict().values()} == {CPU}
    assert {t.device for t in model[1].state_dict().values()} == {other}
    assert Pipe(stages).devices == [CPU, other, other]


def test_without_a_balance_the_layers_stay_where_they_are(other):
    model = nn.Sequential(nn.Tanh(), *mlp(), nn.Linear(4, 4))
    plain = copy.deepcopy(model)
    model[3].to(other)
    pipe = Pipe(model, chunks=2, exact=False)
    assert (pipe.balance, pipe.devices) == ([3, 2, 1], [CPU, other, CPU])
    assert_trains_alike(pipe, plain, torch.randn(4, 4))
    with pytest.raises(ValueError, match="several devices"):
        Pipe(nn.Sequential(model))


@modes
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_inputs_keywords_and_tied_weights_reach_their_stages(other, checkpoint, fused, order):
    model = nn.Sequential(nn.Embedding(5, 4), Scale(), nn.Tanh(), Scale(), nn.Linear(4, 5))
    model[4].weight = model[0].weight
    devices = [CPU, other][::order]
    pipe, plain = pair(model, [2, 3], devices=devices, chunks=3, checkpoint=checkpoint, exact=False)
    assert model[4].weight is model[0].weight
    assert (model[0].weight.device, model[4].bias.device) == tuple(devices)

    x, y = torch.randint(5, (2, 7))
    scale, loss_fn = torch.randn(4, requires_grad=True), nn.CrossEntropyLoss()
    expected = loss_fn(plain[4]((plain[0](x) * scale).tanh() * scale), y)
    wanted = torch.autograd.grad(expected, scale, retain_graph=True)[0]
    expected.backward()
    scale.grad = None
    if fused:  # The lazy backend gives a count of labels the wrong dtype, so pass the weights.
        loss = pipe.train_step(x, scale=NoChunk(scale), target=y, loss_fn=loss_fn, loss_weight=len)
    else:
        loss = loss_fn(pipe(x, scale=NoChunk(scale)), y.to(devices[1]))
        loss.backward()
    assert loss.device == devices[1]
    assert_close((loss.cpu(), scale.grad), (expected, wanted))
    assert_same_gradients(pipe, plain)
    assert isinstance(model[4].weight, nn.Parameter)


@modes
def test_integer_and_unused_tensors_cross_a_cut(other, checkpoint):
    class Fork(nn.Module):
        def __init__(self):
            super().__init__()
            self.used, self.unused = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, x):
            return self.used(x), self.unused(x), (x > 0).long()

    model = nn.Sequential(Fork(), Do(lambda v: v[0] * v[2]))
    pipe, plain = pair(
        model, [1, 1], devices=["cpu", other], chunks=2, checkpoint=checkpoint, exact=False
    )
    assert_trains_alike(pipe, plain, torch.randn(4, 4))
    assert model[0].unused.weight.grad is None


@modes
def test_a_module_that_is_part_of_several_stages(other, checkpoint):
    class Rotary(nn.Linear):
        def __init__(self):
            super().__init__(4, 4)
            self.register_buffer("angles", torch.randn(4))

        def forward(self, x):
            return super().forward(x) * self.angles.cos()

    shared = Rotary()
    model = nn.Sequential(shared, nn.Sequential(shared, nn.Tanh()), shared)
    pipe, plain = pair(model, [1, 1, 1], devices=["cpu", other, "cpu:1"], chunks=3, exact=False)
    pipe.checkpoint = checkpoint
    assert_trains_alike(pipe, plain, torch.randn(6, 4))
    assert pipe[1][0] is pipe[2] is shared


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
def test_layers_after_a_coupled_one_start_on_their_own_device(other):
    model = nn.Sequential(Do(lambda x: x - x.mean(0)), *mlp())
    pipe, plain = pair(model, [1, 2, 2], devices=["cpu", other, "cpu"], chunks=2)
    assert_trains_alike(pipe, plain, torch.randn(4, 4))


def test_a_nested_pipe_keeps_its_own_placement(other):
    inner, plain = pair(mlp(), [2, 2], devices=["cpu", other], chunks=2)
    assert_trains_alike(Pipe(nn.Sequential(inner), [1], devices=["cpu"]), plain, torch.randn(4, 4))
    assert inner[2].weight.device == other


def test_backward_hands_over_a_microbatch_before_it_starts_on_the_next(lazy):
    events = []

    def note(x):
        index = len(watched)
        watched.append(x)
        x.grad_fn.register_prehook(lambda _: events.append((index, "handed over")))
        y = x * 1
        y.grad_fn.register_prehook(lambda _: events.append((index, "started")))
        return y

    watched = []
    # The sender makes fewer nodes, so one that it made for a transfer would wait for all others.
    model = nn.Sequential(Do(lambda x: x * 2), Do(note), *(nn.Linear(2, 2) for _ in range(20)))
    pipe = Pipe(model, [1, 21], devices=[lazy, "cpu"], chunks=3, checkpoint="never", exact=False)
    pipe(torch.ones(3, 2, requires_grad=True)).sum().backward()
    assert events == [(i, step) for i in (2, 1, 0) for step in ("started", "handed over")]
