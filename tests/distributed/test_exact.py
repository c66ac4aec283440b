"""With default settings, ranks give the plain model's numbers or an error that names the cause."""

import copy
import warnings
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, NotSplitWarning, Pipe, PreChunked, explain
from tests.distributed.models import (
    Apply,
    With,
    assert_same_gradients,
    assert_same_state,
    batch,
    both,
    check_step,
    language_model,
    mlp,
    token_loss,
    tokens,
)
from tests.distributed.ranks import needs_pipelining, on_ranks, run_on
from tests.distributed.test_any_model import Net, chain
from tests.runtime.talkers import CACHES, KEEPERS, TALKERS


@contextmanager
def case(name):
    """Many cases share one pair of processes, so say which one failed."""
    try:
        yield
    except BaseException as error:
        raise AssertionError(f"in the case {name!r}") from error


def step(pipe):
    x, y = batch()
    return pipe.train_step(x, target=y, loss_fn=F.mse_loss)


# Any loss.


def contrastive(output, target):
    return F.cross_entropy(output @ target.T, torch.arange(len(output), device=output.device))


def dice(output, target):
    p, q = output.sigmoid(), (target > 0).float()
    return 1 - 2 * (p * q).sum() / (p.sum() + q.sum())


def own_backward(output, target):
    (slope,) = torch.autograd.grad(output.pow(3).sum(), output, create_graph=True)
    return F.mse_loss(output, target) + slope.square().mean()


def shifted(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def padded_tokens(rows):
    x, y = tokens(rows, 4)
    y[:3, 2:] = -100
    return x, y


# The model, its batch, the loss, and whether that needs the whole batch.
LOSSES = {
    "a sum by hand": (mlp, batch, lambda output, y: (output - y).square().sum(), False),
    "a sum over a constant": (mlp, batch, lambda output, y: (output - y).abs().sum() / 7, False),
    "contrastive": (mlp, batch, contrastive, True),
    "Dice": (mlp, batch, dice, True),
    "a root of a mean": (mlp, batch, lambda *pair: F.mse_loss(*pair).sqrt(), True),
    "its own backward": (mlp, batch, own_backward, False),
    "padded": (language_model, padded_tokens, token_loss, False),
    "shifted": (language_model, padded_tokens, shifted, False),
}


def check_losses(replicas, exact):
    for name, (build, make_batch, loss_fn, is_whole) in LOSSES.items():
        pipe, plain = both(build(), [2, 2], chunks=3, data_parallel=replicas, exact=exact)
        for _ in range(2):
            x, y = make_batch(13)
            own = slice(None) if replicas == 1 else slice(6, None) if pipe.replica else slice(6)
            with case(name):
                loss_fn(plain(x), y).backward()
                loss = pipe.train_step(x[own], target=y[own], loss_fn=loss_fn)
                scope = slice(None) if is_whole else own
                assert_close(loss, loss_fn(plain(x[scope]), y[scope]).detach())
                assert_same_gradients(pipe, plain)
                assert (explain(pipe).chunks, bool(explain(pipe).reason)) == (3, is_whole)


@needs_pipelining
@pytest.mark.slow
@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("replicas", [1, 2])
def test_any_loss_gives_the_plain_gradients(replicas, exact):
    run_on(2 * replicas, check_losses, replicas=replicas, exact=exact)


def check_ragged_parts(replicas):
    def mean_square(logits, _):
        return logits.square().mean()

    for loss_fn in (token_loss, mean_square, lambda logits, _: logits.square().sum()):
        pipe, plain = both(language_model(), [2, 2], data_parallel=replicas)
        xs, ys = zip(*(tokens(*size) for size in [(1, 2), (3, 5), (2, 1), (2, 3)]), strict=True)
        logits = torch.cat([plain(x).flatten(0, 1) for x in xs])
        loss_fn(logits[None], torch.cat([y.flatten() for y in ys])[None]).backward()
        own = slice(pipe.replica, None, replicas)
        pipe.train_step(PreChunked(xs[own]), target=PreChunked(ys[own]), loss_fn=loss_fn)
        assert_same_gradients(pipe, plain, rtol=1e-4, atol=1e-5)


@needs_pipelining
@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_parts_of_different_lengths(replicas):
    run_on(2 * replicas, check_ragged_parts, replicas=replicas)


@on_ranks(2)
def test_both_passes_of_a_whole_loss_drop_the_units_that_a_pipe_drops():
    model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout(0.2))
    for rng in ("stage", "layer"):
        local = Pipe(copy.deepcopy(model), [2, 2], devices=["cpu:0", "cpu:1"], chunks=4, rng=rng)
        pipe, (x, y) = DistributedPipe(copy.deepcopy(model), [2, 2], chunks=4, rng=rng), batch()
        torch.manual_seed(1)
        expected = contrastive(local(x), y)
        expected.backward()
        torch.manual_seed(1)
        assert_close(pipe.train_step(x, target=y, loss_fn=contrastive), expected.detach())
        assert_same_gradients(pipe, local)


# Coupled and stateful models.


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.codes = nn.Parameter(torch.randn(3, 4), requires_grad=False)

    def forward(self, x):
        nearest = torch.cdist(x, self.codes).argmin(1)
        output = x + (self.codes[nearest] - x).detach()
        self.codes.data.index_add_(0, nearest, x.detach() / 10)
        return output


class Queue(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(8, 4))

    def forward(self, x):
        output = x + self.rows.mean(0)
        self.rows = torch.cat([x.detach(), self.rows])[:8]
        return output


class Warming(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls / 10


COUPLED = {
    "BatchNorm1d": lambda: nn.BatchNorm1d(4),
    "Codebook": Codebook,
    "Queue": Queue,
    "Warming": Warming,
    "Apply": lambda: Apply(lambda x: x - x.mean(0)),
}


@pytest.mark.parametrize("form", ["layers", "blocks"])
@on_ranks(2)
def test_a_coupled_model_runs_on_the_whole_batch(form):
    for index, (name, build) in enumerate(COUPLED.items()):
        model = mlp() if form == "layers" else Net(chain, count=4)
        (model[index % 4] if form == "layers" else model.blocks[index % 4].f).append(build())
        pipe, plain = both(model, [2, 2], chunks=4)
        with case(name):
            with pytest.warns(NotSplitWarning, match=name):
                check_step(pipe, plain, *batch())
            check_step(pipe, plain, *batch())
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore", NotSplitWarning)
                assert_close(pipe(x := batch()[0]), plain(x))
            assert_same_state(pipe, plain)
            assert (explain(pipe).chunks, explain(pipe).split) == (1, [])
            assert name in explain(pipe).reason


@on_ranks(2)
def test_the_verdict_follows_a_switch_on_one_rank():
    model = nn.Sequential(*mlp(3), nn.BatchNorm1d(4).eval())
    pipe, plain = both(model, [2, 2], chunks=4)
    for training, chunks in ((False, 4), (True, 1), (False, 4)):
        model[3].train(training), plain[3].train(training)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotSplitWarning)
            check_step(pipe, plain, *batch())
        assert explain(pipe).chunks == chunks


@on_ranks(2)
def test_a_scalar_is_followed_from_rank_to_rank():
    def with_penalty(reduce):
        first = With(lambda linear, x: (linear(x), reduce(linear(x).square()) * 1e-7))
        return nn.Sequential(first, With(lambda linear, pair: (linear(pair[0]), pair[1])))

    def added(output, y):
        return F.mse_loss(output[0], y) + output[1]

    for reduce, is_split in ((torch.mean, True), (torch.sum, False)):
        pipe, plain = both(with_penalty(reduce), [1, 1], chunks=4)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", NotSplitWarning)
            check_step(pipe, plain, *batch(7), added)
            assert (explain(pipe).reason is None) == is_split, explain(pipe)
            assert_close(pipe(x := batch(7)[0]), plain(x))


class Masked(nn.Linear):
    def forward(self, x, mask, weights, shift):
        return super().forward(x @ mask) * weights.T + shift


@on_ranks(2)
def test_the_check_finds_out_how_to_cut_what_only_a_later_rank_uses():
    pipe, plain = both(nn.Sequential(nn.Linear(4, 4), Masked(4, 4)), [1, 1], chunks=3)
    x, given = batch(7)[0], {"mask": torch.randn(4, 4), "weights": torch.randn(4, 7)}
    given["shift"] = torch.randn(7, 1)
    assert_close(pipe() if dist.get_rank() else pipe(x, **given), plain[1](plain[0](x), **given))
    assert explain(pipe).chunks == 3, explain(pipe)


@on_ranks(4)
def test_replicas_share_no_batch_statistics():
    model = nn.Sequential(*mlp(2), nn.BatchNorm1d(4), nn.Linear(4, 4))
    (pipe, plain), (x, y) = both(model, [2, 2], chunks=2, data_parallel=2), batch()
    F.mse_loss(torch.cat([plain(rows) for rows in x.chunk(2)]), y).backward()
    with pytest.warns(NotSplitWarning, match="BatchNorm1d"):
        pipe.train_step(
            *x.chunk(2)[pipe.replica][None], target=y.chunk(2)[pipe.replica], loss_fn=F.mse_loss
        )
    assert_same_gradients(pipe, plain)


# Values that go around the stages' outputs.

SCALE = 1.0
TABLES = {}


def sets_global(self, x):
    global SCALE
    SCALE = float(x.detach().abs().max())
    return x


def through_closure():
    seen = None

    def write(x):
        nonlocal seen
        seen = x.detach()
        return x

    return nn.Sequential(Apply(write), With(lambda f, x: f(x if seen is None else x + seen)))


def through_tensor():
    board = torch.zeros(4)
    write = Apply(lambda x: x + 0 * board.copy_(x[0].detach()))
    return nn.Sequential(write, With(lambda linear, x: linear(x + board)))


def through_loss():
    model = nn.Sequential(With(lambda f, x: setattr(f, "extra", f(x).mean()) or x), *mlp(1))
    return model, lambda *pair: F.mse_loss(*pair) + getattr(model[0].linear, "extra", 0)


@on_ranks(2)
def test_a_value_that_one_stage_leaves_for_another_is_refused_by_name():
    talkers = {name.rpartition(".")[2]: build for name, build in TALKERS.items()} | {
        "the global SCALE": lambda: nn.Sequential(
            With(sets_global), With(lambda f, x: f(x) * SCALE)
        ),
        "the closure variable seen": through_closure,
        "the closure variable board": through_tensor,
        "0.shared.mask": TALKERS["SetMask.shared.mask"],
        "0.kept": TALKERS["Keep.kept"],
    }
    for name, build in talkers.items():
        for chunks in (1, 2):
            with (
                case(name),
                pytest.raises(RuntimeError, match=f"Stage 0 leaves a value in .*{name}"),
            ):
                step(DistributedPipe(build(), [1, 1], chunks=chunks))
    model, loss_fn = through_loss()
    with pytest.raises(RuntimeError, match=r"0\.linear\.extra, and stage 1 or loss_fn reads it"):
        DistributedPipe(model, [1, 1]).train_step(batch()[0], target=batch()[1], loss_fn=loss_fn)
    backwards = nn.Sequential(*reversed(TALKERS["SetMask.shared.mask"]()))
    with pytest.raises(RuntimeError, match=r"Stage 1 leaves a value in 0\.shared\.mask"):
        step(DistributedPipe(backwards, [1, 1]))


@on_ranks(2)
def test_what_stages_share_and_do_not_pass_on_is_right():
    for name, build in (CACHES | KEEPERS).items():
        if name != "a layer that is held for its weight":  # It is another rank's parameter.
            with case(name), warnings.catch_warnings():
                warnings.simplefilter("ignore", NotSplitWarning)
                check_step(*both(build(), [1, 1], chunks=2), *batch())
    seen, (pipe, plain) = [], both(mlp(), [2, 2], chunks=2)
    for layer in pipe.children():
        layer.register_forward_hook(lambda module, args, output: seen.append(len(output)))
    with pytest.warns(NotSplitWarning):
        check_step(pipe, plain, *batch())
    assert seen == [8, 8]


# Models whose forward every stage replays.


def counts_steps(self, x):
    self.steps += 1
    return chain(self, x) * self.steps


def counts_in_an_object(self, x):
    self.clock.steps += 1
    return chain(self, x * self.clock.steps) * self.clock.steps


def scales_for_a_while(self, x):
    for block in self.blocks:
        block.scaling["default"] *= 0.5
    output = chain(self, x)
    for block in self.blocks:
        block.scaling["default"] /= 0.5
    return output


def scaled():
    model = Net(scales_for_a_while, lambda self, x: self.f(x) * self.scaling["default"], 4)
    for block in model.blocks:
        block.scaling = {"default": 2.0}
    return model


def caches_in_a_global(self, x):
    return self.f(x) * TABLES.setdefault(4, torch.arange(4))


def hooks_right_away(self, x):
    early = self.blocks[0](x)
    if early.requires_grad:
        early.register_hook(lambda gradient: gradient * 0.5)
    return self.blocks[3](self.blocks[2](self.blocks[1](early))) + early


REPLAYED = {
    "a step counter": lambda: Net(counts_steps, count=4, steps=0),
    "one in an object": lambda: Net(counts_in_an_object, count=4, clock=SimpleNamespace(steps=0)),
    "a scale that the forward takes back": scaled,
    "a cache in a global": lambda: Net(chain, caches_in_a_global, 4),
    "a gradient hook": lambda: Net(hooks_right_away, count=4),
}


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@on_ranks(2)
def test_replays_do_not_count_as_forwards(schedule):
    for name, build in REPLAYED.items():
        TABLES.clear()
        balance = [2, 2] if schedule == "1f1b" else [1] * 4
        pipe, plain = both(build(), balance, chunks=4, schedule=schedule)
        with case(name), warnings.catch_warnings():
            warnings.simplefilter("ignore", NotSplitWarning)
            step(pipe), plain(batch()[0]), pipe.zero_grad()
            for _ in range(2):
                check_step(pipe, plain, *batch())


def hooks_late(self, x):
    early = self.blocks[0](x)
    x = self.blocks[2](self.blocks[1](early))
    early.register_hook(lambda gradient: gradient * 0.5)
    return x + early


def with_backward_hook():
    model = Net(chain)
    model.blocks[1].register_full_backward_hook(lambda *_: None)
    return model


def in_the_order_of_a_set(names):
    return sorted(names, reverse=dist.get_rank() > 0)


def scales_by_position(self, x):
    for position, name in enumerate(in_the_order_of_a_set("ab")):
        x = self.stem(x) * {"a": 2.0, "b": 3.0}[name] + position
    return chain(self, x)


def embeds_each_field(self, x):
    fields = {"a": x.sin(), "b": x.cos()}
    embedded = {name: self.stem(fields[name]) for name in in_the_order_of_a_set("ab")}
    return chain(self, x) + embedded["a"]


def counts_in_a_shared_object():
    def count(self, x):
        self.shared.calls += 1
        return self.f(x) * self.shared.calls

    model, shared = Net(chain, count), SimpleNamespace(calls=0)
    for block in model.blocks:
        block.shared = shared
    return model


def sets_global_at_the_end(self, x):
    return sets_global(self, chain(self, x * SCALE))


@on_ranks(2)
def test_what_a_replay_would_miss_is_refused_by_name():
    refused = {
        "gradient hook would see only": lambda: Net(hooks_late),
        "blocks.1 has a full backward hook": with_backward_hook,
        "order of a set": lambda: Net(scales_by_position),
        "writes to the global SCALE": lambda: Net(lambda s, x: chain(s, x) * SCALE, sets_global),
        "earlier call left in the global SCALE": lambda: Net(sets_global_at_the_end),
        "writes to blocks.0.shared.calls": counts_in_a_shared_object,
    }
    for cause, build in refused.items():
        with case(cause), pytest.raises(RuntimeError, match=cause):
            step(DistributedPipe(build(), [2, 1], chunks=2))
    looped = {"balance": [1] * 4, "schedule": "interleaved"}
    with pytest.raises(RuntimeError, match="writes in place to steps"):
        step(DistributedPipe(Net(counts_steps, count=4, steps=torch.zeros(())), **looped))
    with pytest.raises(RuntimeError, match=r"Every forward changes self\.steps"):
        DistributedPipe(Net(counts_steps, count=4, steps=0), **looped)(PreChunked(batch()))
    check_step(*both(Net(embeds_each_field), [2, 1], chunks=2), *batch())
