"""Small models, and the comparison of a distributed pipe with the plain model."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v"]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, value):
        return self.function(value)


class With(nn.Module):
    """Calls ``function(linear, value)``."""

    def __init__(self, function):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.function = function

    def forward(self, value):
        return self.function(self.linear, value)


def mlp(blocks=4):
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(blocks)))


def language_model():
    """Four layers; the first and the last share a weight."""
    model = nn.Sequential(nn.Embedding(11, 4), *mlp(2), nn.Linear(4, 11))
    model[3].weight = model[0].weight
    return model


def token_loss(logits, target):
    return F.cross_entropy(logits.flatten(0, 1), target.flatten())


def batch(rows=8, *inner):
    return torch.randn(rows, *inner, 4), torch.randn(rows, *inner, 4)


def tokens(rows=8, length=3):
    return torch.randint(11, (rows, length)), torch.randint(11, (rows, length))


def two_rank_balance(schedule):
    """For four layers."""
    return [2, 2] if schedule in ("gpipe", "1f1b") else [1, 1, 1, 1]


def both(model, balance, **options):
    """A pipe of ``model``, and a plain copy."""
    plain = copy.deepcopy(model)
    return DistributedPipe(model, balance, **options), plain


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def assert_same_gradients(pipe, plain, **tolerances):
    for name, parameter in pipe.named_parameters():
        expected = plain.get_parameter(name).grad
        pair = [
            g.coalesce() if g is not None and g.is_sparse else g for g in (parameter.grad, expected)
        ]
        assert_close(*({name: whole(gradient)} for gradient in pair), **tolerances)


def assert_same_state(pipe, plain):
    expected = plain.state_dict()
    found = {key: whole(value) for key, value in pipe.state_dict().items()}
    assert_close(found, {key: expected[key] for key in found})


def check_step(pipe, plain, x, y, loss_fn=F.mse_loss):
    expected = loss_fn(plain(x), y)
    expected.backward()
    assert_close(pipe.train_step(x, target=y, loss_fn=loss_fn), expected.detach())
    assert_same_gradients(pipe, plain)


def check_replicated_step(pipe, plain, x, y, loss_fn=F.mse_loss, first=4):
    """Replica 0 takes the ``first`` rows, and replica 1 the rest."""
    rows = slice(first, None) if pipe.replica else slice(first)
    loss_fn(plain(x), y).backward()
    loss = pipe.train_step(x[rows], target=y[rows], loss_fn=loss_fn)
    assert_close(loss, loss_fn(plain(x[rows]), y[rows]).detach(), equal_nan=True)
    assert_same_gradients(pipe, plain)
