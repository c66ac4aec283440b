"""A small model in four stages, with what makes a pipeline awkward, and one step of it."""

import copy

import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe
from tests import simgpu
from tests.support import Pop, Stash, assert_same_gradients

CHUNKS, ROWS, WIDTH = 8, 16, 4
COPY_TIME = 0.02  # A stage's forward takes 1, and its backward 2.
LAG = 0.002
CALLS = ["pipe(x)", "train_step"]
FEATURES = ["tie", "mask", "learned keyword", "skip"]


class Block(nn.Module):
    """A layer of the user's own. It reads its weights and its mask before its time passes."""

    def __init__(self, lag=0.0):
        super().__init__()
        self.linear, self.cost = nn.Linear(WIDTH, WIDTH), simgpu.Cost(1, 2, lag)

    def forward(self, x, mask=1, scale=1):
        return self.cost(self.linear(x).tanh() * mask * scale)


def four_stages(*features, extra=None, slow=None):
    """The layers and their balance. ``extra()`` makes one more layer for each stage.

    The host's threads fall behind in stage ``slow``. That changes the order in which they queue
    their work, which must not change how long the GPUs take.
    """
    stages = [[Block(LAG * (s == slow)), *([extra()] if extra else [])] for s in range(4)]
    if "tie" in features:
        stages[-1][0].linear.weight = stages[0][0].linear.weight
    if "skip" in features:
        stages[0].append(Stash())
        stages[-1].insert(0, Pop())
    return nn.Sequential(*(layer for stage in stages for layer in stage)), list(map(len, stages))


class Training:
    """A pipe with a batch on its devices, and the plain model on the CPU."""

    def __init__(self, *features, extra=None, slow=None, layers=None, pipe_class=Pipe, **options):
        model, balance = layers or four_stages(*features, extra=extra, slow=slow)
        self.plain = copy.deepcopy(model)
        options = {"devices": simgpu.DEVICES, "chunks": CHUNKS} | options
        self.pipe = pipe_class(model, balance, **options)
        first, last = self.pipe.devices[0], self.pipe.devices[-1]
        self.x, self.target = torch.randn(ROWS, WIDTH).to(first), torch.randn(ROWS, WIDTH).to(last)
        self.loss_fn, self.keywords = mse_loss, {}
        if "mask" in features:
            self.keywords["mask"] = torch.rand(ROWS, WIDTH).to(first)
        if "learned keyword" in features:
            self.keywords["scale"] = torch.rand(WIDTH).to(first).requires_grad_()

    def forward(self):
        return self.pipe(self.x, **self._marked_keywords())

    def _marked_keywords(self):
        return {k: NoChunk(v) if k == "scale" else v for k, v in self.keywords.items()}

    def step(self, call, **options):
        if call == "train_step":
            options |= {"target": self.target, "loss_fn": self.loss_fn}
            return self.pipe.train_step(self.x, **options, **self._marked_keywords())
        loss = self.loss_fn(self.forward(), self.target)
        loss.backward()
        return loss.detach()

    def zero_grad(self):
        self.pipe.zero_grad()
        for value in self.keywords.values():
            value.grad = None

    def measure(self, call, host_copy_time=0.0, **options):
        """Report on the second step: the first may check what it likes."""
        self.step(call, **options)
        self.zero_grad()
        with simgpu.measure(COPY_TIME, host_copy_time) as report:
            self.loss = self.step(call, **options)
        return report

    def assert_plain_numbers(self):
        x = self.x.cpu()
        keywords = {k: v.detach().cpu().requires_grad_() for k, v in self.keywords.items()}
        for layer in self.plain:
            x = layer(x, **keywords) if isinstance(layer, Block) else layer(x)
        expected = self.loss_fn(x, self.target.cpu())
        expected.backward()
        assert_close(self.loss.cpu(), expected)
        assert_same_gradients(self.pipe, self.plain)
        if "scale" in keywords:
            assert_close(self.keywords["scale"].grad.cpu(), keywords["scale"].grad)
