"""Any loss gives the plain model's gradients, and a sum or a mean keeps 1F1B."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import PreChunked, explain, train_step
from pipe_adapter.compat import FairscalePipe
from tests.exact.harness import (
    ROWS,
    WIDTH,
    Chain,
    as_model,
    as_pipe,
    batch,
    compare,
    dense,
    is_split,
    quietly,
)
from tests.support import WORKER_EACH, gradients


def as_dialect(layers):
    return FairscalePipe(nn.Sequential(*layers), [2, 2], devices=WORKER_EACH, chunks=4)


def unchecked(layers):
    return as_model(layers, exact=False)


every_pipe = pytest.mark.parametrize("wrap", [as_pipe, as_model, as_dialect, unchecked])


def layers():
    return [dense() for _ in range(4)]


def labelled(step):
    """Padding comes only in the second batch."""
    x, y = batch(step)
    labels = y.argmax(1)
    labels[[0, 1, 4][: 3 * step]] = -100
    return x, labels


def summed(output, labels):
    return F.cross_entropy(output, labels, reduction="sum")


def with_its_own_backward(output, target):
    leaf = output.detach().requires_grad_()
    F.cross_entropy(leaf, target).backward()
    return (output * leaf.grad).sum()


def overlap(output, target):
    return (output.sigmoid() * target.abs()).sum() / (output.sigmoid() + target.abs()).sum()


SPLIT = {
    "mean": (F.smooth_l1_loss, batch),
    "sum by hand": (lambda o, t: (o - t).abs().sum(), batch),
    "sum over a constant": (lambda o, t: (o - t).square().sum() / 2, batch),
    "sum over the rows": (lambda o, t: (o - t).square().sum() / len(o), batch),
    "padded": (nn.CrossEntropyLoss(), labelled),
    "sum over a count of the batch": (lambda o, t: summed(o, t) / 6, labelled),
    "sum over its own count": (lambda o, t: summed(o, t) / (t >= 0).sum(), labelled),
    "padded and a mean": (lambda o, t: F.cross_entropy(o, t) + o.logsumexp(1).mean(), labelled),
}
WHOLE = {
    "contrastive": (lambda o, t: F.cross_entropy(o @ t.T, torch.arange(len(o))), batch),
    "overlap": (overlap, batch),
    "logarithm": (lambda o, t: F.mse_loss(o, t).log(), batch),
    "neighbours": (lambda o, t: F.mse_loss(o, torch.cat([o[1:], t[:1]])), batch),
    "count in Python": (lambda o, t: summed(o, t) / (t >= 0).sum().item(), labelled),
    "length of a selection": (lambda o, t: o[t >= 0].square().sum() / len(o[t >= 0]), labelled),
    "mean and a faint sum": (lambda o, t: F.mse_loss(o, t) + 1e-11 * o.sum(), batch),
    "its own backward": (with_its_own_backward, labelled),
}


@every_pipe
@pytest.mark.parametrize("name", SPLIT)
def test_a_sum_or_a_mean_has_a_backward_for_each_microbatch(name, wrap):
    assert is_split(compare(layers, wrap, "train_step", *SPLIT[name]))


@every_pipe
@pytest.mark.parametrize("name", WHOLE)
def test_any_other_loss_is_taken_once(name, wrap):
    explanation = compare(layers, wrap, "train_step", *WHOLE[name])
    assert (explanation.chunks, explanation.holds_all) == (4, True)


@every_pipe
@pytest.mark.parametrize("kind", ["penalty", "head"])
def test_a_loss_that_uses_weights(kind, wrap):
    def loss_for(model, head):
        def loss_fn(output, target):
            if kind == "penalty":
                return F.mse_loss(output, target) + next(model.parameters()).square().sum()
            leaf = output.detach().requires_grad_()
            F.mse_loss(head(leaf), target).backward()
            return (output * leaf.grad).sum()

        return loss_fn

    parts, (x, y) = [*layers(), dense()], batch()
    *plain, plain_head = copy.deepcopy(parts)
    plain, model = Chain(*plain), wrap(parts[:4])
    loss_for(plain, plain_head)(plain(x), y).backward()
    with quietly():
        train_step(model, x, target=y, loss_fn=loss_for(model, parts[4]))
    assert_close([gradients(model), gradients(parts[4])], [gradients(plain), gradients(plain_head)])


@every_pipe
@pytest.mark.parametrize(
    ("loss_fn", "is_by_rows"),
    [
        (F.mse_loss, False),
        (lambda o, t: (o - t).abs().mean(), False),
        (lambda o, t: (o - t).abs().sum(), False),
        (lambda o, t: (o - t).abs().sum() / t.numel(), False),
        (lambda o, t: F.cross_entropy(o.flatten(0, 1), t.argmax(-1).flatten()), False),
        (lambda o, t: (o - t).abs().sum() / len(t), True),
        (lambda o, t: (o - t).abs().mean((1, 2)).mean(), True),
    ],
)
def test_parts_of_different_lengths(loss_fn, is_by_rows, wrap):
    parts = layers()
    plain, model = Chain(*copy.deepcopy(parts)), wrap(parts)
    sizes = [(1, 7), (3, 2), (2, 4)]
    xs, ys = ([torch.randn(*size, WIDTH, dtype=torch.float64) for size in sizes] for _ in "xy")
    if is_by_rows:
        expected = sum(loss_fn(plain(x), y) * len(x) for x, y in zip(xs, ys, strict=True)) / 6
    else:
        x, y = (torch.cat([part.flatten(0, 1) for part in each])[None] for each in (xs, ys))
        expected = loss_fn(plain(x), y)
    expected.backward()
    loss = train_step(model, PreChunked(xs), target=PreChunked(ys), loss_fn=loss_fn)
    assert_close([loss, *gradients(model)], [expected, *gradients(plain)])
    assert explain(model).reason is None


@every_pipe
def test_a_coupled_loss_on_pre_chunked_parts(wrap):
    parts, (x, y) = layers(), batch()
    plain, model = Chain(*copy.deepcopy(parts)), wrap(parts)
    overlap(plain(x), y).backward()
    with quietly():
        train_step(model, PreChunked(x.split([3, 5])), target=y, loss_fn=overlap)
    assert_close(gradients(model), gradients(plain))
    ragged = PreChunked([x.view(2, 4, WIDTH), x.view(4, 2, WIDTH)])
    with pytest.raises(RuntimeError, match=r"do not join into one.\nPad them"):
        train_step(model, ragged, target=ragged, loss_fn=overlap)


@every_pipe
def test_a_sum_that_is_zero_at_first(wrap):
    def targets(step):
        x, y = batch(step)
        return x, y + 9 * (1 - 2 * step)

    compare(layers, wrap, "train_step", lambda o, t: (o - t).relu().sum() / len(o), targets)


class OwnLoss(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("function", [lambda x: x.sum() / ROWS, lambda x: x.std()])
def test_an_own_loss_that_a_dialect_cannot_read(function):
    pipe = as_dialect([*layers()[:3], OwnLoss(function)])
    with pytest.raises(RuntimeError, match="loss_reduction='sum'"):
        pipe.train_step(batch()[0])
    assert all(gradient is None for gradient in gradients(pipe))


def test_a_gradient_hook_sees_the_whole_gradient():
    def make():
        found = layers()
        found[0][0].weight.register_hook(lambda gradient: gradient / gradient.norm())
        return found

    assert "gradient hook" in compare(make, as_model, "train_step").reason
    assert is_split(compare(make, as_pipe, "train_step"))


@pytest.mark.parametrize("wrap", [as_pipe, as_model])
def test_a_weight_with_a_graph_that_all_microbatches_share(wrap):
    parts, (x, y) = layers(), batch()
    nn.utils.parametrize.register_parametrization(parts[0][0], "weight", nn.Tanh())
    model = wrap(parts)
    with nn.utils.parametrize.cached(), quietly():
        loss = train_step(model, x, target=y, loss_fn=F.mse_loss)
    assert_close(loss, F.mse_loss(Chain(*parts)(x), y))
