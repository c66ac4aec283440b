"""A step that cuts in the graph would get wrong takes one backward, through the whole graph."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from pipe_adapter import NotSplitWarning, explain
from tests.support import (
    Do,
    assert_all_split,
    assert_same_gradients,
    layouts,
    modes,
    needs_torch,
    pair,
)

sees_derivatives = needs_torch(2, 0)  # Before that, autograd.grad calls no hook on its inputs.


def slope(energy, by):
    return torch.autograd.grad(energy.sum(), by, create_graph=True)[0]


def force_field(*rest):
    features = Do(lambda pos: (pos.sin(), pos))
    return nn.Sequential(nn.Linear(4, 4), features, *rest)


@layouts
@modes
@pytest.mark.filterwarnings("ignore:Stage . keeps its activations.*takes a derivative")
@pytest.mark.parametrize("between", [0, 1])
@pytest.mark.parametrize("exact", [False, True])
@sees_derivatives
def test_a_derivative_through_an_earlier_stage(exact, between, checkpoint, devices):
    model = force_field(*[nn.Identity()] * between, Do(lambda v: slope(v[0] * v[1], v[1])))
    options = {"devices": devices, "chunks": 2, "checkpoint": checkpoint, "exact": exact}
    pipe, plain = pair(model, [2, *[1] * between, 1], **options)
    x = torch.randn(4, 4)
    with pytest.warns(NotSplitWarning, match="takes a derivative"):
        pipe.train_step(x, target=x, loss_fn=mse_loss)
    assert explain(pipe).holds_all
    mse_loss(plain(x), x).backward()
    assert_same_gradients(pipe, plain)
    for module in (pipe, plain):
        mse_loss(module(x), x).backward()
    assert_same_gradients(pipe, plain)


@layouts
@pytest.mark.parametrize("chunks", [1, 2])
@needs_torch(2, 10)
def test_a_derivative_in_the_loss(chunks, devices):
    def loss_fn(output, _):
        return slope(output[0] * output[1], output[1]).sum()

    x = torch.randn(4, 4)
    pipe, plain = pair(force_field(nn.Identity()), [2, 1], devices=devices, chunks=chunks)
    with pytest.warns(NotSplitWarning, match="takes a derivative"):
        pipe.train_step(x, target=x, loss_fn=loss_fn)
    loss_fn(plain(x), x).backward()
    assert_same_gradients(pipe, plain)


@layouts
@pytest.mark.parametrize("chunks", [1, 2])
@pytest.mark.filterwarnings("ignore:Stage . keeps its activations.*takes a derivative")
@sees_derivatives
def test_a_derivative_by_a_keyword(chunks, devices):
    class Force(nn.Module):
        def forward(self, h, pos):
            return slope(h * pos, pos)

    class Embed(nn.Linear):
        def forward(self, x, pos):
            return super().forward(x + pos)

    x, pos = torch.randn(4, 4), torch.randn(4, 4, requires_grad=True)
    pipe, plain = pair(nn.Sequential(Embed(4, 4), Force()), [1, 1], devices=devices, chunks=chunks)
    with pytest.warns(NotSplitWarning, match="takes a derivative"):
        pipe.train_step(x, pos=pos, target=x, loss_fn=mse_loss)
    mse_loss(plain[1](plain[0](x, pos), pos), x).backward()
    assert_same_gradients(pipe, plain)


@layouts
@modes
def test_a_derivative_that_stays_within_a_stage_is_right(checkpoint, devices):
    model = force_field(Do(lambda v: slope(v[0].square() * v[1], v[0])), nn.Linear(4, 4))
    pipe, plain = pair(model, [2, 1, 1], devices=devices, chunks=2, checkpoint=checkpoint)
    x = torch.randn(4, 4)
    pipe.train_step(x, target=x, loss_fn=mse_loss)
    assert_all_split(pipe)
    mse_loss(plain(x), x).backward()
    assert_same_gradients(pipe, plain)
