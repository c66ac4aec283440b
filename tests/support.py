"""Small layers, and the plain model as an oracle."""

import copy
import traceback

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe, explain
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.skip import pop, skippable, stash

ONE_WORKER = ["cpu"] * 8
WORKER_EACH = [f"cpu:{index}" for index in range(8)]
MODES = ["always", "except_last", "never"]
PATIENCE = 60  # Seconds until a barrier that should open gives up. Nothing is timed.

layouts = pytest.mark.parametrize("devices", [ONE_WORKER, WORKER_EACH], ids=["one", "each"])
modes = pytest.mark.parametrize("checkpoint", MODES)


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH_VERSION, reason=f"needs torch {version}")


class Do(nn.Module):
    """A layer made from a function."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


class Watch(nn.Module):
    """Calls ``function(x)`` and passes ``x`` on."""

    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        self.function(x)
        return x


class Scale(nn.Module):
    def forward(self, x, scale=None):
        return x if scale is None else x * scale


@skippable(stash=["skip"])
class Stash(nn.Module):
    def forward(self, x):
        yield stash("skip", x.tanh())
        return x


@skippable(pop=["skip"])
class Pop(nn.Module):
    def forward(self, x):
        return x * (yield pop("skip"))


def mlp(width=4):
    return nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())


def pair(model, balance, **options):
    """A pipe of ``model``, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return Pipe(model, balance, **options), plain


def on_microbatches(plain, x, chunks):
    return torch.cat([plain(piece.clone()) for piece in x.chunk(chunks)])


def gradients(model):
    return [None if p.grad is None else p.grad.cpu() for p in model.parameters()]


def assert_same_gradients(pipe, plain, **tolerances):
    assert any(gradient is not None for gradient in gradients(plain))
    assert_close(gradients(pipe), gradients(plain), **tolerances)


def assert_same_bits(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def assert_all_split(pipe):
    explanation = explain(pipe)
    assert (explanation.split, explanation.reason) == ([""], None), str(explanation)


def assert_trains_alike(pipe, plain, x):
    """Compare with the whole batch, or under ``exact=False`` with one micro-batch at a time."""
    output, expected = pipe(x.clone()), on_microbatches(plain, x, 1 if pipe.exact else pipe.chunks)
    output.square().sum().backward()
    expected.square().sum().backward()
    assert_close(output.cpu(), expected)
    assert_same_gradients(pipe, plain)
    assert_close(list(pipe.buffers()), list(plain.buffers()), check_device=False)


def printed(caught):
    """What a user sees of an exception from ``pytest.raises``, less the stack."""
    lines = traceback.format_exception(caught.value)
    return "".join(line for line in lines if not line.startswith("  File"))
