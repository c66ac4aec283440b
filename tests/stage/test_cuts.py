"""What ``train_step``'s cuts in the graph would lose is an error; all else is the plain result."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss

from pipe_adapter import Pipe
from tests.support import Do, assert_same_gradients, layouts, modes, needs_torch, pair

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
@sees_derivatives
def test_a_derivative_through_an_earlier_stage_is_refused(between, checkpoint, devices):
    model = force_field(*[nn.Identity()] * between, Do(lambda v: slope(v[0] * v[1], v[1])))
    options = {"devices": devices, "chunks": 2, "checkpoint": checkpoint}
    pipe, plain = pair(model, [2, *[1] * between, 1], **options)
    x = torch.randn(4, 4)
    with pytest.raises(RuntimeError, match=r"takes a derivative.*\n.*pipe\(x\)"):
        pipe.train_step(x, target=x, loss_fn=mse_loss)
    for module in (pipe, plain):
        mse_loss(module(x), x).backward()
    assert_same_gradients(pipe, plain)


@layouts
@sees_derivatives
def test_so_is_one_in_the_loss_or_by_a_keyword(devices):
    class Force(nn.Module):
        def forward(self, h, pos):
            return slope(h * pos, pos)

    class Embed(nn.Linear):
        def forward(self, x, pos):
            return super().forward(x + pos)

    x = torch.randn(4, 4)
    pipe = Pipe(force_field(nn.Identity()), [2, 1], devices=devices)
    with pytest.raises(RuntimeError, match="takes a derivative"):
        pipe.train_step(x, target=x, loss_fn=lambda v, _: slope(v[0] * v[1], v[1]).sum())
    pipe = Pipe(nn.Sequential(Embed(4, 4), Force()), [1, 1], devices=devices)
    with pytest.raises(RuntimeError, match="takes a derivative"):
        pipe.train_step(x, pos=x.clone().requires_grad_(), target=x, loss_fn=mse_loss)


@layouts
@modes
def test_a_derivative_that_stays_within_a_stage_is_right(checkpoint, devices):
    model = force_field(Do(lambda v: slope(v[0].square() * v[1], v[0])), nn.Linear(4, 4))
    pipe, plain = pair(model, [2, 1, 1], devices=devices, chunks=2, checkpoint=checkpoint)
    x = torch.randn(4, 4)
    pipe.train_step(x, target=x, loss_fn=mse_loss)
    mse_loss(plain(x), x).backward()
    assert_same_gradients(pipe, plain)
