"""The one law, over random models: a pipe computes what the plain model computes."""

import copy
import itertools
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from pipe_adapter import Pipe
from pipe_adapter.skip import Namespace
from tests.support import MODES, Do, Pop, Stash, assert_same_bits, gradients, on_microbatches

WIDTH = 4


class Gated(nn.Linear):
    """Takes and returns a dict, which it changes in place."""

    def forward(self, value):
        value["x"] = super().forward(value["x"]) * value["sign"] / value["steps"]
        value["steps"] += 1
        return value


class Drifting(nn.Module):
    """Its output depends on a buffer and an attribute that every forward changes."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(()))
        self.calls = 0

    def forward(self, x):
        self.level.add_(0.1)
        self.calls += 1
        return x * self.level.clone() / self.calls


def frozen():
    return nn.Linear(WIDTH, WIDTH).requires_grad_(False)


def as_dict(x):
    return {"x": x, "sign": (x > 0).long() * 2 - 1, "unused": x.exp(), "steps": 1, "none": None}


PIECES = {
    "linear": lambda: [nn.Linear(WIDTH, WIDTH)],
    "tanh": lambda: [nn.Tanh()],
    "frozen": lambda: [frozen()],
    "norm": lambda: [nn.LayerNorm(WIDTH)],
    "batch norm": lambda: [nn.BatchNorm1d(3)],
    "in place": lambda: [nn.Linear(WIDTH, WIDTH), nn.Identity(), nn.LeakyReLU(0.3, inplace=True)],
    "nested": lambda: [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU())],
    "attention": lambda: [nn.TransformerEncoderLayer(WIDTH, 2, 8, 0.0, batch_first=True)],
    "dict": lambda: [Do(as_dict), Gated(WIDTH, WIDTH), Gated(WIDTH, WIDTH), Do(lambda d: d["x"])],
    "tuple": lambda: [Do(lambda x: (x, x.sin())), nn.Identity(), Do(lambda t: t[0] * t[1])],
    "drifting": lambda: [Drifting()],
}
RANDOM_PIECES = {
    "dropout": lambda: [nn.Dropout(0.3)],
    "noise": lambda: [Do(lambda x: x * torch.rand_like(x) + torch.randn(x.shape) * x)],
    "attention with dropout": lambda: [nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)],
}


@dataclass
class Case:
    pieces: list
    tied: bool
    skips: list
    cuts: list
    workers: list
    chunks: int
    checkpoint: object
    rows: int

    def model(self):
        torch.manual_seed(0)
        groups = [(PIECES | RANDOM_PIECES)[name]() for name in self.pieces]
        for ends in self.skips:
            first, last = sorted(end % len(groups) for end in ends)
            namespace = Namespace()
            groups[first].insert(0, Stash().isolate(namespace))
            groups[last].append(Pop().isolate(namespace))
        ends = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        if self.tied:
            ends[1].weight = ends[2].weight = ends[0].weight
        return nn.Sequential(ends[0], *itertools.chain(*groups), *ends[1:]).double()

    def pipe(self, model, checkpoint=None, exact=False):
        cuts = sorted({0, len(model), *(cut % len(model) for cut in self.cuts)})
        checkpoint = checkpoint or self.checkpoint
        if isinstance(checkpoint, list):
            checkpoint = [str(index % len(model)) for index in checkpoint]
        return Pipe(
            model,
            [stop - start for start, stop in itertools.pairwise(cuts)],
            devices=[f"cpu:{worker}" for worker in self.workers],
            chunks=self.chunks,
            checkpoint=checkpoint,
            exact=exact,
        )

    def data(self):
        return torch.randn(2, self.rows, 3, WIDTH, dtype=torch.float64).unbind()


def cases(names):
    position = st.integers(0, 30)
    return st.builds(
        Case,
        pieces=names,
        tied=st.booleans(),
        skips=st.lists(st.tuples(position, position), max_size=2),
        cuts=st.lists(position, min_size=1, max_size=4),
        workers=st.sampled_from([[0] * 5, [0, 1, 2, 3, 4], [0, 1, 0, 1, 0], [0, 0, 1, 1, 0]]),
        chunks=st.integers(1, 6),
        checkpoint=st.sampled_from(MODES) | st.lists(position, min_size=1, max_size=5),
        rows=st.integers(1, 9),
    )


deterministic = cases(st.lists(st.sampled_from(list(PIECES)), min_size=1, max_size=5))
random = cases(
    st.tuples(
        st.lists(st.sampled_from(list(RANDOM_PIECES)), min_size=1, max_size=3),
        st.lists(st.sampled_from(list(PIECES)), max_size=2),
    ).flatmap(lambda both: st.permutations(both[0] + both[1]))
)


def step(pipe, x, y, fused):
    if fused:
        return pipe.train_step(x, target=y, loss_fn=mse_loss)
    output = pipe(x)
    mse_loss(output, y).backward()
    return output.detach()


@settings(max_examples=200)
@given(deterministic, st.booleans())
def test_unchecked_the_numbers_are_the_plain_models_on_each_microbatch(case, fused):
    compare_with_plain(case, fused, exact=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@settings(max_examples=100)
@given(deterministic, st.booleans())
def test_outputs_gradients_and_buffers_are_the_plain_models(case, fused):
    compare_with_plain(case, fused, exact=True)


def compare_with_plain(case, fused, exact):
    plain = case.model()
    pipe = case.pipe(copy.deepcopy(plain), exact=exact)
    for _ in range(2):  # The second step adds to the first one's gradients.
        x, y = case.data()
        ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
        result = step(pipe, ours, y, fused)
        expected = on_microbatches(plain, theirs, 1 if exact else case.chunks)
        loss = mse_loss(expected, y)
        loss.backward()

        assert_close(result, loss if fused else expected)
        assert_close(ours.grad, theirs.grad)
        assert_close(gradients(pipe), gradients(plain))
        assert_close(dict(pipe.state_dict()), dict(plain.state_dict()))
    assert list(dict(pipe.named_parameters())) == list(dict(plain.named_parameters()))


@settings(max_examples=50)
@given(random, st.booleans())
def test_a_seed_gives_the_same_bits_in_every_checkpoint_mode(case, fused):
    def run(checkpoint):
        pipe = case.pipe(case.model(), checkpoint)
        results = [step(pipe, *case.data(), fused) for _ in range(2)]
        return results, gradients(pipe), torch.rand(1)

    expected = run("never")
    for checkpoint in ("never", "always", case.checkpoint):
        assert_same_bits(run(checkpoint), expected)
