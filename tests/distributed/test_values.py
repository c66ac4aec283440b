"""What may cross a cut, and what may be passed in."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import Chunk, DistributedPipe, NoChunk, generate_square_subsequent_mask
from pipe_adapter.skip import Namespace, pop, skippable, stash
from tests.distributed.models import (
    Apply,
    With,
    assert_same_gradients,
    batch,
    both,
    check_step,
    mlp,
)
from tests.distributed.ranks import on_ranks


@dataclass
class Hidden:
    value: torch.Tensor
    scale: float


def scatter(kept):
    rows, mask = kept
    return rows.new_zeros(len(mask), 4).index_put((mask,), rows)


# What a stage makes of its output, and how the next one reads that.
CUTS = {
    "transposed": (lambda x: x.t(), lambda x: x.t().view(-1, 4)),
    "sliced": (lambda x: x.repeat(1, 2)[:, ::2], lambda x: x),
    "expanded": (lambda x: x[:, :1].expand(-1, 4), lambda x: x),
    "none and integers": (lambda x: (None, x.argmax(1), x), lambda v: v[2] * v[1][:, None]),
    "dict": (lambda x: {"x": x, "on": x > 0, "n": 3}, lambda v: v["x"] * v["on"] * v["n"]),
    "dataclass": (lambda x: Hidden(x, 0.5), lambda v: v.value * v.scale),
    "numbers from the data": (lambda x: (x, x.sum(1).tolist()), lambda v: v[0] + len(v[1]) * 0),
    "shape from the data": (lambda x: (x[x[:, 0] > 0], x[:, 0] > 0), scatter),
    "one tensor twice": (lambda x: (x, x), lambda v: v[0].relu_() + v[1]),
    "written in place": (lambda x: x, torch.relu_),
    "other dtypes": (
        lambda x: (x.double(), x[:, 0].half()),
        lambda v: v[0].float() * v[1][:, None],
    ),
    "complex": (lambda x: (x * 1j).conj(), lambda x: x.imag),
    "no tensor": (lambda x: x.tolist(), torch.tensor),
}


@pytest.mark.parametrize("name", CUTS)
@on_ranks(2)
def test_across_a_cut(name):
    make, read = CUTS[name]
    model = nn.Sequential(nn.Linear(4, 4), Apply(make), Apply(read), nn.Linear(4, 4))
    pipe, plain = both(model, [2, 2], chunks=4)
    for _ in range(3):
        x, y = batch(9)
        assert_close(pipe(x), plain(x))
        check_step(pipe, plain, x, y)


@skippable(stash=["far"])
class Stash(nn.Module):
    def forward(self, x):
        yield stash("far", x)
        return x


@skippable(pop=["far"])
class Pop(nn.Module):
    def forward(self, x):
        return x * (yield pop("far"))


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@on_ranks(4)
def test_a_skip_over_two_ranks(checkpoint):
    model = nn.Sequential(nn.Linear(4, 4), Stash(), nn.ReLU(inplace=True), *mlp(2), Pop())
    pipe, plain = both(model, [2, 2, 1, 1], chunks=4, checkpoint=checkpoint)
    x, y = batch()
    assert_close(pipe(x), plain(x))
    check_step(pipe, plain, x, y)


@on_ranks(2)
def test_skips_in_namespaces_that_each_process_made():
    outer, inner = Namespace(), Namespace()
    stashes = Stash().isolate(outer), *mlp(1), Stash().isolate(inner)
    pops = *mlp(1), Pop().isolate(inner), *mlp(1), Pop().isolate(outer)
    check_step(*both(nn.Sequential(*mlp(1), *stashes, *pops), [4, 4], chunks=2), *batch())


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b"])
@on_ranks(2)
def test_a_leaf_that_a_forward_makes_is_allowed_and_one_from_outside_is_not(schedule):
    model = nn.Sequential(Apply(torch.Tensor.detach), *mlp(3))
    model[0].register_forward_hook(lambda _, __, output: output.requires_grad_())
    pipe, plain = both(model, [2, 2], chunks=3, schedule=schedule)
    (x, y), outside = batch(), torch.ones((), requires_grad=True)
    with pytest.raises(RuntimeError, match="neither a parameter of this rank"):
        pipe.train_step(x, target=y, loss_fn=lambda *pair: F.mse_loss(*pair) * outside)
    assert outside.grad is None
    check_step(pipe, plain, x, y)


@on_ranks(2)
def test_masks_reach_each_stage_of_a_time_first_transformer():
    layers = [nn.TransformerEncoderLayer(4, 2, 8, dropout=0) for _ in range(4)]
    options = {"schedule": "zero_bubble", "checkpoint": "never", "batch_dim": 1}
    pipe, plain = both(nn.Sequential(*layers), [1] * 4, chunks=3, **options)
    x, y = batch(5, 6)
    mask = generate_square_subsequent_mask(5, dtype=torch.bool)
    padding = torch.arange(5) > torch.arange(6)[:, None]
    expected = x
    for layer in plain:
        expected = layer(expected, src_mask=mask, src_key_padding_mask=padding)
    F.mse_loss(expected, y).backward()
    masks = {"src_mask": NoChunk(mask), "src_key_padding_mask": Chunk(padding, 0)}
    assert_close(pipe(x, **masks), expected)
    pipe.train_step(x, target=y, loss_fn=F.mse_loss, **masks)
    assert_same_gradients(pipe, plain)


class Biased(nn.Linear):
    def forward(self, x, bias):
        return super().forward(x) * bias


@on_ranks(2)
def test_inputs_and_keywords_get_their_gradients_on_every_rank():
    pipe, plain = both(nn.Sequential(Biased(4, 4), Biased(4, 4)), [1, 1], chunks=3)
    x, y = batch()
    leaves = x.requires_grad_(), torch.randn(4, requires_grad=True)
    bias = leaves[1].exp()
    loss = F.mse_loss(plain[1](plain[0](x, bias), bias), y)
    expected = torch.autograd.grad(loss, leaves, retain_graph=True)
    pipe.train_step(x, bias=NoChunk(bias), target=y, loss_fn=F.mse_loss)
    assert_close(tuple(leaf.grad for leaf in leaves), expected)


class Pair(nn.Module):
    def forward(self, x, table):
        return x.relu_(), table


@on_ranks(2)
def test_outputs_join_as_on_pipe():
    last = Apply(lambda v: {"x": v[0], "table": v[1], "sum": v[0].sum(), "name": "a"})
    pipe = DistributedPipe(nn.Sequential(Pair(), last), [1, 1], chunks=2)
    x, table = torch.randn(6, 4), torch.randn(3, 3)
    output = pipe(x, NoChunk(table))
    assert output.pop("name") == "a"
    assert_close(output, {"x": x.relu(), "table": table, "sum": x.relu().sum()})


@on_ranks(2)
def test_a_parameter_may_cross_a_cut():
    first = With(lambda linear, x: (x, linear.weight))
    model = nn.Sequential(*mlp(1), first, Apply(lambda v: v[0] @ v[1]), *mlp(1))
    pipe, plain = both(model, [1] * 4, chunks=2, schedule="zero_bubble", checkpoint="never")
    for _ in range(3):
        check_step(pipe, plain, *batch())
