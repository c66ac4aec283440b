"""Four layers under each front end, beside the same layers run whole."""

import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import NotSplitWarning, Pipe, apply_pipeline, explain, train_step
from tests.support import WORKER_EACH, Do, gradients

ROWS, WIDTH, CHUNKS = 8, 5, 4


class Chain(nn.Module):
    """A model that is no nn.Sequential."""

    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


def as_pipe(layers, **options):
    half = len(layers) // 2
    options = {"devices": WORKER_EACH[:2], "chunks": CHUNKS} | options
    return Pipe(nn.Sequential(*layers), [half, len(layers) - half], **options)


def as_model(layers, **options):
    return pipelined(Chain(*layers), **options)


def pipelined(model, **options):
    half = len(model.layers) // 2
    options = {"devices": WORKER_EACH[:2], "chunks": CHUNKS, "blocks": "layers"} | options
    return apply_pipeline(model, [half, len(model.layers) - half], **options)


front_ends = pytest.mark.parametrize("wrap", [as_pipe, as_model])
uses = pytest.mark.parametrize("use", ["call", "train_step"])


def dense():
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh()).double()


def around(layer, position=1):
    """Four layers, of which ``layer`` is one. A function is made a layer."""
    layers = [dense() for _ in range(3)]
    layers.insert(position, layer.double() if isinstance(layer, nn.Module) else Do(layer))
    return layers


def batch(step=0):
    generator = torch.Generator().manual_seed(step)
    return torch.randn(2, ROWS, WIDTH, generator=generator, dtype=torch.float64).unbind()


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotSplitWarning)
        yield


def compare(make, wrap, use, loss_fn=F.mse_loss, batches=batch, before=lambda model, step: None):
    """Train ``make()`` plain and wrapped, with gradients that add up. Says what was split."""
    torch.manual_seed(0)
    plain = Chain(*make())
    torch.manual_seed(0)
    piped = wrap(make())
    for step in range(2):
        before(plain, step), before(piped, step)
        x, y = batches(step)
        expected = loss_fn(output := plain(x), y)
        expected.backward()
        with quietly():
            if use == "call":
                assert_close(found := piped(x), output)
                (loss := loss_fn(found, y)).backward()
            else:
                loss = train_step(piped, x, target=y, loss_fn=loss_fn)
        assert_close(loss, expected)
        assert_close(gradients(piped), gradients(plain))
        assert_close(list(piped.buffers()), list(plain.buffers()))
    return explain(piped)


def is_split(explanation):
    return (explanation.chunks, explanation.split, explanation.reason) == (CHUNKS, [""], None)
