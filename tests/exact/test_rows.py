"""Layers whose rows affect each other run whole, and all others stay split."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import apply_pipeline, explain
from tests.exact import harness
from tests.exact.harness import (
    ROWS,
    WIDTH,
    Chain,
    around,
    as_model,
    as_pipe,
    batch,
    compare,
    dense,
    front_ends,
    is_split,
    quietly,
    uses,
)
from tests.support import WORKER_EACH, Do, Pop, Stash


class Gated(nn.Module):
    """It starts as the identity, so only the gate's gradient shows what ``function`` does."""

    def __init__(self, function):
        super().__init__()
        self.function, self.gate = function, nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        return x + self.gate * self.function(x)


class Centring(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return gradient - gradient.mean(0)


class Experts(nn.Module):
    def __init__(self, capacity=None):
        super().__init__()
        self.router, self.experts = nn.Linear(WIDTH, 3), nn.ModuleList(dense() for _ in range(3))
        self.capacity = capacity

    def forward(self, x):
        score, choice = self.router(x).softmax(-1).max(-1)
        chosen, output = F.one_hot(choice, 3), torch.zeros_like(x)
        if self.capacity is not None:
            score = score * ((chosen.cumsum(0) * chosen).sum(1) <= self.capacity)
        for number, expert in enumerate(self.experts):
            if (rows := choice == number).any():
                output[rows] = expert(x[rows]) * score[rows, None]
        return x + output


class PerRow(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("offsets", torch.randn(ROWS, WIDTH))

    def forward(self, x):
        return x + self.offsets[: len(x)]


def guarded(x):
    if x.isnan().any():
        raise ValueError
    if x.abs().max() > 1e6:
        raise OverflowError
    return x


COUPLED = {
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "batch norm without statistics": lambda: nn.BatchNorm1d(WIDTH, track_running_stats=False),
    "standard deviation": lambda: Do(lambda x: x / (1 + x.detach().std())),
    "faint mean": lambda: Do(lambda x: x + 1e-12 * x.sum(0)),
    "attention": lambda: Do(lambda x: (x @ x.T).softmax(-1) @ x),
    "neighbour": lambda: Do(lambda x: x + torch.cat([x[1:], x[:1]])),
    "gated neighbour": lambda: Gated(lambda x: torch.cat([x[1:], x[:1]])),
    "gated size": lambda: Gated(lambda x: x * len(x)),
    "backward": lambda: Do(Centring.apply),
    "position": lambda: Do(lambda x: x * torch.linspace(1, 2, len(x))[:, None]),
    "through a list": lambda: Do(lambda x: x / max(1, x.abs().max().tolist() / 1e3)),
    "capacity": lambda: Experts(capacity=3),
    "buffer with rows": PerRow,
    "pairs": lambda: Do(lambda x: x.view(-1, 2, WIDTH).flip(1).flatten(0, 1)),
}
SAFE = {
    "layer norm": lambda: nn.LayerNorm(WIDTH),
    "batch norm in eval mode": lambda: nn.BatchNorm1d(WIDTH).eval(),
    "instance norm": lambda: Do(lambda x: F.instance_norm(x[:, None])[:, 0]),
    "experts": Experts,
    "folded": lambda: Do(lambda x: x.flatten().sigmoid().view(-1, WIDTH)),
    "row by row": lambda: Do(lambda x: torch.stack([row - row.mean() for row in x])),
    "guards": lambda: Do(guarded),
    "unused statistics": lambda: Do(lambda x: (x.std(), x)[1]),
    "gated": lambda: Gated(torch.sin),
}


@front_ends
@uses
@pytest.mark.parametrize("name", COUPLED)
def test_a_coupled_layer_runs_whole(name, use, wrap):
    assert compare(lambda: around(COUPLED[name]()), wrap, use).reason


@front_ends
@uses
@pytest.mark.parametrize("name", SAFE)
def test_a_safe_layer_stays_split(name, use, wrap):
    assert is_split(compare(lambda: around(SAFE[name]()), wrap, use))


@settings(max_examples=20)
@given(
    names=st.lists(st.sampled_from([*SAFE, *SAFE, *COUPLED]), min_size=1, max_size=4),
    wrap=st.sampled_from([as_pipe, as_model]),
    use=st.sampled_from(["call", "train_step"]),
    chunks=st.sampled_from([2, 3, 8]),
    checkpoint=st.sampled_from(["never", "except_last", "always"]),
)
def test_any_model_of_such_parts(names, wrap, use, chunks, checkpoint):
    def make():
        parts = [(SAFE | COUPLED)[name]().double() for name in names]
        return [dense(), *parts, dense()]

    explanation = compare(make, lambda m: wrap(m, chunks=chunks, checkpoint=checkpoint), use)
    if COUPLED.keys().isdisjoint(names):
        assert (explanation.chunks, explanation.reason) == (chunks, None)


def with_a_late_outlier(step):
    x, y = batch(step)
    x = x.clamp(-3, 3)
    x[3, 0] += 100 * step
    return x, y


@front_ends
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.sign() if (x > 9).any() else x,
        lambda x: x.clamp(max=5) if (x > 9).any() else x,
        lambda x: -x if (x.long() > 9).any() else x,
        lambda x: x if (x.long() < 9).all() else -x,
        lambda x: -x if (x > 9).sum() else x,
        lambda x: x * (1 + (x.long() > 9).sum()),
        lambda x: torch.where(x.max() > 9, -x, x),
        lambda x: x / max(9, int(x.long().max())),
    ],
)
def test_a_branch_that_the_first_batch_does_not_take(function, wrap):
    assert compare(lambda: around(function, 0), wrap, "call", batches=with_a_late_outlier).reason


class Switchable(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = {"mode": "rows"}

    def forward(self, x):
        return x.softmax(1 if self.options["mode"] == "rows" else 0)


@front_ends
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.options.update(mode="batch"),
        lambda layer: layer.register_forward_hook(lambda _, __, x: x - x.mean()),
        lambda layer: setattr(layer, "forward", lambda x: x.cumsum(0)),
    ],
)
def test_a_changed_model_is_checked_again(change, wrap):
    def before(model, step):
        if step:
            change(next(module for module in model.modules() if isinstance(module, Switchable)))

    assert compare(lambda: around(Switchable()), wrap, "call", before=before).reason


def test_training_and_evaluation_have_a_verdict_each():
    pipe, x = as_pipe(around(nn.BatchNorm1d(WIDTH))), batch()[0]
    with quietly():
        found = [(pipe.train(mode)(x), explain(pipe).chunks)[1] for mode in (True, False, True)]
    assert found == [1, 4, 1]


@pytest.mark.parametrize("wrap", ["Pipe", "apply_pipeline"])
def test_a_sequential_splits_its_longest_runs(wrap):
    def make():
        return [dense(), dense(), nn.BatchNorm1d(WIDTH).double(), dense(), dense(), dense()]

    def wrapped(layers):
        options = {"devices": WORKER_EACH[:4], "chunks": 4}
        if wrap == "Pipe":
            return harness.Pipe(nn.Sequential(*layers), [1, 2, 1, 2], **options)
        return apply_pipeline(
            nn.Sequential(*layers), [1, 2, 1, 2], blocks=list("012345"), **options
        )

    explanation = compare(make, wrapped, "call")
    assert explanation.split == list("01345")
    assert explanation.reason.startswith("BatchNorm1d '2' (batchnorm.py:")


def test_no_run_ends_inside_a_skip():
    def make():
        return [dense(), dense(), Stash(), Do(lambda x: x - x.mean()), Pop(), dense()]

    def wrapped(layers):
        return harness.Pipe(nn.Sequential(*layers), [1, 3, 2], devices=WORKER_EACH, chunks=4)

    assert compare(make, wrapped, "call").split == ["0", "1"]


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = (Chain(dense(), dense()) for _ in range(2))

    def forward(self, x):
        return self.left(x) @ self.right(x).T


def test_the_parts_of_a_coupled_model_stay_split():
    torch.manual_seed(0)
    plain, x = Towers(), batch()[0]
    torch.manual_seed(0)
    model = apply_pipeline(Towers(), [1, 2, 1], devices=WORKER_EACH, chunks=4)
    assert_close(model(x), plain(x))
    assert (explain(model).chunks, explain(model).split) == (4, ["left", "right"])


@front_ends
@pytest.mark.parametrize(
    ("function", "stays_split"),
    [
        (lambda x: x.T, True),
        (lambda x: torch.ones(3, WIDTH), True),
        (lambda x: x.square().mean(), True),
        (lambda x: x.square().sum().reshape(1), True),
        (lambda x: x.sum() / len(x), True),
        (lambda x: [row.sum() for row in x], True),
        (lambda x: x[x > 0], True),
        (lambda x: x[x[:, 0] > 0], False),  # None of the rows that are checked is chosen.
        (lambda x: x.sum(0), False),
        (lambda x: x.norm(), False),
        (lambda x: len(x), False),
        (lambda x: x[0], False),
    ],
)
def test_any_output(function, stays_split, wrap):
    def loss_fn(output, target):
        return F.mse_loss(output[0], target)

    found = compare(lambda: around(lambda x: (x, function(x)), 3), wrap, "call", loss_fn)
    assert is_split(found) == stays_split


class Keywords(Chain):
    def forward(self, x, table, positions, scales):
        x = x + table.sum(0) + positions.sum(0)
        return super().forward(torch.stack([row * s for row, s in zip(x, scales, strict=True)]))


def test_the_cut_of_the_inputs_is_a_guess_that_is_checked():
    layers, x = [dense(), dense()], batch()[0]
    given = {"positions": torch.randn(2, ROWS, WIDTH), "scales": list(range(ROWS))}
    expected = [Keywords(*layers)(x, torch.ones(n, WIDTH), **given) for n in (3, ROWS)]
    model = harness.pipelined(Keywords(*layers))
    assert_close(model(x, torch.ones(3, WIDTH), **given), expected[0])
    assert is_split(explain(model))
    with quietly():
        assert_close(model(x, torch.ones(ROWS, WIDTH), **given), expected[1])


@front_ends
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * 0 + torch.rand(()),
        lambda x: x * 0 + torch.randn(WIDTH),
        lambda x: x * 0 + random.random(),
    ],
)
def test_all_rows_share_a_draw_that_has_no_rows(function, wrap):
    with quietly():
        output = wrap(around(function, 3))(batch()[0])
    assert_close(output, output[:1].expand_as(output))


class LayerDrop(Chain):
    def forward(self, x):
        for layer in self.layers:
            x = x if torch.rand([]) < 0.5 else layer(x)
        return x


def test_all_microbatches_drop_the_same_layers():
    model, x = harness.pipelined(LayerDrop(*(dense() for _ in range(6)))), batch()[0][:1]
    outputs = [model(x.expand(ROWS, -1)) for _ in range(6)]
    assert is_split(explain(model))
    assert len({float(output.detach().sum()) for output in outputs}) > 1
    for output in outputs:
        assert_close(output, output[:1].expand_as(output))


def test_deferred_batch_norm_stays_split():
    pipe = as_pipe(around(nn.BatchNorm1d(WIDTH)), deferred_batch_norm=True)
    pipe(batch()[0])
    assert is_split(explain(pipe))
    assert pipe[1].num_batches_tracked == 1


@front_ends
def test_without_the_check_a_model_sees_microbatches(wrap):
    model, x = wrap(around(lambda x: x * 0 + len(x), 3), exact=False), batch()[0]
    assert_close(model(x), torch.full_like(x, 2))
    with pytest.raises(TypeError, match="exact must be True or False"):
        wrap(around(torch.sin), exact="no")
