"""Batches and losses across ranks: who has the batch, how it is cut, and how losses are weighed."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import Chunk, DistributedPipe, NoChunk, PreChunked
from tests.distributed.models import (
    assert_same_gradients,
    assert_same_state,
    batch,
    both,
    language_model,
    mlp,
    token_loss,
    tokens,
    two_rank_balance,
)
from tests.distributed.ranks import on_ranks


class Scaled(nn.Linear):
    def forward(self, x, scale, lengths):
        return super().forward(x) * scale * torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("tracked", [False, True], ids=["", "with gradients"])
@pytest.mark.parametrize("schedule", ["1f1b", "zero_bubble_v"])
@on_ranks(2)
def test_only_the_first_rank_needs_the_batch(schedule, tracked):
    model = nn.Sequential(*(Scaled(4, 4) for _ in range(4)))
    pipe, plain = both(model, two_rank_balance(schedule), chunks=3, schedule=schedule)
    for rows in (8, 5):
        (x, y), scale, lengths = batch(rows), torch.randn(4), [1, 2] * 4
        leaves, output = [x.requires_grad_(tracked), scale.requires_grad_(tracked)], x
        for layer in plain:
            output = layer(output, scale, lengths[:rows])
        expected = F.mse_loss(output, y)
        gradients = torch.autograd.grad(expected, leaves, retain_graph=True) if tracked else ()
        expected.backward(inputs=list(plain.parameters()))
        if dist.get_rank():
            assert_close(pipe(), output)
            loss = pipe.train_step(None, target=None, loss_fn=F.mse_loss)
        else:
            keywords = {"scale": NoChunk(scale), "lengths": Chunk(lengths[:rows])}
            assert_close(pipe(x, **keywords), output)
            loss = pipe.train_step(x, target=y, loss_fn=F.mse_loss, **keywords)
            assert_close([leaf.grad for leaf in leaves if tracked], gradients)
        assert_close(loss, expected.detach())
        assert_same_gradients(pipe, plain)


@on_ranks(4)
def test_ranks_without_a_batch_in_one_replica_only():
    pipe, plain = both(language_model(), [2, 2], chunks=2, data_parallel=2)
    x, y = tokens()
    y[:3, 1:] = -100
    token_loss(plain(x), y).backward()
    x, y = (None, None) if dist.get_rank() == 3 else (t.chunk(2)[pipe.replica] for t in (x, y))
    pipe.train_step(x, target=y, loss_fn=token_loss)
    assert_same_gradients(pipe, plain)


@on_ranks(2)
def test_what_a_rank_without_a_batch_cannot_be_sent_or_must_pass():
    pipe, (x, y) = DistributedPipe(mlp(), [2, 2]), batch()
    with pytest.raises(TypeError, match="cannot be pickled"):
        given = {} if dist.get_rank() else {"target": lambda: y}
        pipe.train_step(*[x][dist.get_rank() :], loss_fn=F.mse_loss, **given)
    with pytest.raises(ValueError, match="different losses"):
        pipe.train_step(x, target=y, loss_fn=F.mse_loss, loss_scale=1 + dist.get_rank())
    assert pipe(x).shape == x.shape


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
@on_ranks(2)
def test_micro_batches_that_the_caller_cut(schedule):
    pipe, plain = both(language_model(), two_rank_balance(schedule), chunks=2, schedule=schedule)
    for sizes in ([(1, 2), (3, 5), (2, 1), (1, 1), (2, 2)], [(2, 3)]):
        xs, ys = zip(*(tokens(*size) for size in sizes), strict=True)
        logits = [plain(x) for x in xs]
        assert_close(pipe(PreChunked(xs)), logits)
        flat = torch.cat([piece.flatten(0, 1) for piece in logits])
        expected = F.cross_entropy(flat, torch.cat([y.flatten() for y in ys]))
        expected.backward()
        loss = pipe.train_step(PreChunked(xs), target=PreChunked(ys), loss_fn=token_loss)
        assert_close(loss, expected.detach())
        assert_same_gradients(pipe, plain)


class OwnLoss(nn.Module):
    def forward(self, logits, labels):
        return {"loss": token_loss(logits, labels), "logits": logits}


def summed(logits, target):
    return (logits.sum(-1) * target.clamp(min=0)).sum() / 10


# How train_step is called, the loss of the whole batch, and the factor on its gradients.
LOSSES = {
    "padding": (lambda y: {"target": y, "loss_fn": token_loss}, token_loss, 1),
    "sum": (lambda y: {"target": y, "loss_fn": summed, "loss_reduction": "sum"}, summed, 1),
    "scale": (lambda y: {"target": y, "loss_fn": token_loss, "loss_scale": 0.25}, token_loss, 0.25),
    "own": (lambda y: {"labels": y}, token_loss, 1),
}


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("name", LOSSES)
@on_ranks(4)
def test_losses_count_as_in_the_whole_batch(name, replicas):
    arguments, whole_loss, factor = LOSSES[name]
    model = language_model().append(OwnLoss() if name == "own" else nn.Identity())
    balance = [1, 1, 1, 2] if replicas == 1 else [2, 3]
    pipe, plain = both(model, balance, chunks=3, data_parallel=replicas)
    x, y = tokens(9)
    y[:2], y[7, 1:] = -100, -100
    (whole_loss(plain[:4](x), y) * factor).backward()
    rows = slice(None) if replicas == 1 else slice(4, None) if pipe.replica else slice(4)
    loss = pipe.train_step(x[rows], **arguments(y[rows]))
    assert_close(loss, whole_loss(plain[:4](x[rows]), y[rows]).detach())
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("bare", [False, True], ids=["", "a last stage without weights"])
@on_ranks(2)
def test_every_ranks_scaler_skips_the_same_steps(bare):
    pipe, plain = both(nn.Sequential(*mlp(2), nn.Tanh() if bare else nn.Linear(4, 4)), [2, 1])
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (pipe, plain)]
    scaler = torch.amp.GradScaler("cpu", init_scale=8, growth_interval=2)
    for overflows, scale in ((False, 8), (True, 4), (False, 4), (False, 8)):
        x, y = batch()
        hook = scale_one_gradient(pipe, math.inf if overflows else 1)
        loss = pipe.train_step(x, target=y, loss_fn=F.mse_loss, loss_scale=scaler)
        scaler.step(optimizers[0])
        scaler.update()
        hook.remove()
        assert_close(loss, F.mse_loss(plain(x), y).detach())
        if not overflows:
            F.mse_loss(plain(x), y).backward()
            optimizers[1].step()
        for optimizer in optimizers:
            optimizer.zero_grad()
        assert scaler.get_scale() == scale
        assert_same_state(pipe, plain)


def scale_one_gradient(pipe, factor):
    """Multiply one of the first rank's gradients."""
    tensor = torch.ones(1, requires_grad=True) if dist.get_rank() else next(pipe.parameters())
    return tensor.register_hook(lambda gradient: gradient * factor)


class NamesScale(nn.Linear):
    def forward(self, x, loss_scale=1.0):
        return super().forward(x) * loss_scale


@on_ranks(2)
def test_a_layers_keyword_that_train_step_shadows_is_an_error():
    pipe, (x, y) = DistributedPipe(nn.Sequential(*mlp(1), NamesScale(4, 4)), [1, 1]), batch()
    with pytest.raises(TypeError, match="loss_scale"):
        pipe.train_step(x, target=y, loss_fn=F.mse_loss, loss_scale=2.0)


class Speaker(nn.Module):
    """A model that is no Sequential, with the methods of transformers' models."""

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(11, 4), nn.Linear(4, 11)
        self.blocks, self.shift = nn.ModuleList(mlp(2)), nn.Parameter(torch.randn(4))

    def forward(self, tokens, labels=None):
        hidden = self.embed(tokens) + self.shift
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        return logits if labels is None else token_loss(logits, labels)

    def generate(self, tokens, steps):
        for _ in range(steps):
            tokens = torch.cat([tokens, self(tokens)[:, -1:].argmax(-1)], 1)
        return tokens

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), folder / "weights.pt")


@on_ranks(2)
def test_any_model_needs_its_batch_on_the_first_rank_only(tmp_path):
    model, (x, y) = Speaker(), tokens()
    pipe, plain = both(model, None, chunks=3)
    y[:3, 1:] = -100
    expected = plain(x, y)
    expected.backward()
    assert_close(pipe.train_step(**{} if dist.get_rank() else {"tokens": x, "labels": y}), expected)
    assert_same_gradients(pipe, plain)
    assert_close(pipe.generate() if dist.get_rank() else pipe.generate(x, 2), plain.generate(x, 2))
    with pytest.raises(RuntimeError, match=r"pipe\.save_pretrained\(folder\) on every rank"):
        model.save_pretrained(tmp_path)
    pipe.load_state_dict((other := Speaker()).state_dict())
    assert_same_state(pipe, other)


class Careful(Speaker):
    def forward(self, tokens, labels):
        return {"loss": super().forward(tokens, labels).to(self.embed.weight.dtype)}


@on_ranks(2)
def test_an_evaluation_of_any_model_gives_the_batchs_loss_also_after_a_cast():
    (pipe, plain), (x, y) = both(Careful(), None, chunks=3), tokens()
    y[:3, 1:] = -100
    assert_close(pipe.double()(x, labels=y), plain.double()(x, y))


@on_ranks(4)
def test_a_rehearsal_that_fails_in_one_replica_stops_the_other():
    (pipe, plain), (x, y) = both(Speaker(), None, data_parallel=2), tokens()
    with pytest.raises(IndexError):
        pipe.train_step(x + 99 * pipe.replica, labels=y)
    plain(x, y).backward()
    pipe.train_step(x, labels=y)
    assert_same_gradients(pipe, plain)
