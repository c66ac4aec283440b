"""``train_step`` gives the loss and the gradients of the plain model on the whole batch."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pipe_adapter import Chunk, NotSplitWarning, Pipe, PreChunked, explain
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.batch import microbatch
from pipe_adapter.batch.loss import LossOptions, LossRule
from pipe_adapter.batch.weighing import BatchLoss, ReplicaGroup
from pipe_adapter.compat import FairscalePipe, GPipe
from tests.support import PATIENCE, WORKER_EACH, Do, assert_same_gradients, needs_torch, pair

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:The .grad attribute")

# Seven rows in four micro-batches. The first is all padding, and the last has one row.
LABELS = torch.tensor(
    [
        [-100, -100, -100],
        [-100, -100, -100],
        [0, 1, 3],
        [2, -100, -100],
        [3, 3, 1],
        [1, 0, -100],
        [2, 2, 0],
    ]
)
FULL = LABELS.clamp(min=0)
VALUES = torch.linspace(-2, 3, 84, dtype=torch.float64).view(7, 3, 4).sin().softmax(-1)
WEIGHTS = torch.tensor([0.5, 1.0, 0.0, 4.0], dtype=torch.float64)
PENALISED = torch.ones(3, dtype=torch.float64, requires_grad=True)


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()


def inputs(rows=7):
    return torch.randn(rows, 3, 4, dtype=torch.float64)


def check(loss_fn, target, whole=None, *, kind=Pipe, holds_all=False, **options):
    """Without ``holds_all``, each micro-batch must get a backward of its own."""
    model, x = layers(), inputs(options.pop("rows", 7))
    plain, pipe = copy.deepcopy(model), kind(model, [2, 1], devices=WORKER_EACH, chunks=4)
    with (
        pytest.warns(NotSplitWarning, match="holds the activations") if holds_all else nullcontext()
    ):
        loss = pipe.train_step(x, target=target, loss_fn=loss_fn, **options)
    assert (explain(pipe).split, explain(pipe).holds_all) == ([""], holds_all)
    expected = (whole or loss_fn)(plain(x), target)
    expected.backward()
    assert_close(loss, expected.reshape(()), equal_nan=True)
    assert_same_gradients(pipe, plain)


def tokens(output, labels, **options):
    return F.cross_entropy(output.reshape(-1, 4), labels.reshape(-1), **options)


class Shifted(nn.CrossEntropyLoss):
    def forward(self, output, labels):
        return super().forward(output[:, :-1].transpose(1, 2), labels[:, 1:])


class OwnMean(nn.MSELoss):
    def forward(self, output, target):
        return super().forward(output, target).mean()


class SumByHand(nn.MSELoss):
    def forward(self, output, target):
        return (output - target).square().sum()


class MeanByHand(nn.CrossEntropyLoss):
    def forward(self, output, labels):
        chosen = output.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return -(chosen * (labels >= 0)).sum() / (labels >= 0).sum().item()


def padded_and_shifted(output, labels):
    labels = F.pad(labels, (0, 1), value=-100)[..., 1:].contiguous()
    return F.cross_entropy(output.view(-1, 4), labels.view(-1).to(output.device))


def with_sizes(output, labels):
    rows, length, classes = output.shape
    return F.cross_entropy(output.view(rows * length, classes), labels.view(rows * length))


def relabelled(output, labels):
    labels = labels.clone()
    labels[labels == 3] = -100
    return tokens(output, labels)


def masked(output, labels, divisor=lambda count: count):
    mask = (labels != -100).double().view(-1)
    return (tokens(output, labels, reduction="none") * mask).sum() / divisor(mask.sum())


def in_place(output, labels):
    loss = output.square().mean()
    loss += tokens(output, labels)
    loss /= 4
    return loss


def row_by_row(output, labels):
    return sum(F.cross_entropy(output[i], labels[i]) for i in range(len(output))) / len(output)


def two_heads(output, target):
    first = F.cross_entropy(output[:, 0], target["labels"][:, 0])
    last = F.cross_entropy(output[:, 2], target["labels"][:, 2], WEIGHTS)
    return torch.stack([first, last, F.mse_loss(output, target["values"])]).mean()


def skipping(output, labels):
    return tokens(output, labels) if (labels >= 0).any() else output.sum() * 0


LOSSES = {
    "function": (tokens, LABELS),
    "nothing but padding": (tokens, LABELS * 0 - 100),
    "class weights": (partial(tokens, weight=WEIGHTS, label_smoothing=0.1), LABELS),
    "only classes of weight 0": (
        partial(tokens, weight=WEIGHTS, label_smoothing=0.1),
        torch.cat([FULL[:2] * 0 + 2, FULL[2:]]),
    ),
    "another ignore_index": (partial(tokens, ignore_index=0), FULL),
    "shifting subclass": (Shifted(), LABELS),
    "padded and shifted": (padded_and_shifted, LABELS),
    "explicit sizes": (with_sizes, LABELS),
    "labels changed in place": (relabelled, LABELS),
    "labels selected": (lambda o, t: F.cross_entropy(o[t > 0], t[t > 0]), LABELS),
    "values selected": (lambda o, t: F.mse_loss(o[t > 0], t[t > 0]), VALUES * FULL[..., None]),
    "selected by hand": (lambda o, t: o[t >= 0].square().mean(), LABELS),
    "masked mean": (masked, LABELS),
    "clamped count": (partial(masked, divisor=lambda n: n.clamp(min=1)), LABELS),
    "count and epsilon": (partial(masked, divisor=lambda n: n + 0.5), LABELS),
    "sum over its count": (lambda o, t: tokens(o, t, reduction="sum") / (t >= 0).sum(), LABELS),
    "sum over its rows": (lambda o, t: tokens(o, t, reduction="sum") / len(o), LABELS),
    "sum times 1 / rows": (lambda o, t: tokens(o, t, reduction="sum") * (1 / len(o)), LABELS),
    "sum over its size": (lambda o, t: tokens(o, t, reduction="sum") / t.numel() / 5, LABELS),
    "sum in a lambda": (lambda o, t: F.mse_loss(o, t, reduction="sum"), VALUES),
    "half a sum": (lambda o, t: 0.5 * F.mse_loss(o, t, reduction="sum"), VALUES),
    "sum and mean": (lambda o, t: F.l1_loss(o, t, reduction="sum") + F.mse_loss(o, t), VALUES),
    "two sums": (lambda o, t: F.mse_loss(o, t, reduction="sum") - 0.5 * o.exp().sum(), VALUES),
    "sum and penalty": (lambda o, t: F.mse_loss(o, t, reduction="sum") + PENALISED.sum(), VALUES),
    "mean and penalty": (
        lambda o, t: tokens(o, t) + F.l1_loss(PENALISED, PENALISED * 3, reduction="sum"),
        LABELS,
    ),
    "bound forward": (nn.MSELoss(reduction="sum").forward, VALUES),
    "own mean": (OwnMean(reduction="none"), VALUES),
    "declared sum": (SumByHand(reduction="sum"), VALUES),
    "declared mean": (MeanByHand(), LABELS),
    "in place": (in_place, LABELS),
    "row by row": (row_by_row, FULL),
    "stacked rows": (
        lambda o, t: torch.stack(
            [F.cross_entropy(*row, reduction="sum") for row in zip(o, t, strict=True)]
        ).mean(),
        LABELS,
    ),
    "two heads": (two_heads, {"labels": LABELS, "values": VALUES}),
    "skips padding": (skipping, LABELS),
    "learned weight": (lambda o, t: tokens(o, t) * PENALISED.mean().exp(), LABELS),
    "one element": (lambda o, t: tokens(o, t).reshape(1), LABELS),
    "own predictions": (lambda o, t: tokens(o, o.argmax(-1)), None),
    "checkpointed": (lambda o, t: checkpoint(tokens, o, t, use_reentrant=False), LABELS),
    "checkpointed weights": (
        lambda o, t: checkpoint(partial(tokens, weight=WEIGHTS + 1), o, t, use_reentrant=False),
        LABELS,
    ),
    "checkpointed by hand": (lambda o, t: checkpoint(masked, o, t, use_reentrant=False), LABELS),
    "reentrant": (lambda o, t: checkpoint(F.mse_loss, o, t, use_reentrant=True) * 2, VALUES),
}


# These are taken once, of the whole output. All others keep a backward for each micro-batch.
TAKEN_WHOLE = {
    "values selected",
    "selected by hand",
    "sum and mean",
    "sum and penalty",
    "declared mean",
    "skips padding",
    "own predictions",
}
if TORCH_VERSION < (2, 10):  # A function mode does not see tensor[index] there.
    TAKEN_WHOLE.add("labels selected")
# A dialect checks the loss on the first micro-batch, whose padding shows nothing of these.
HIDDEN_BY_PADDING = {
    "only classes of weight 0",
    "sum over its rows",
    "sum times 1 / rows",
    "sum over its size",
}
kinds = pytest.mark.parametrize("kind", [Pipe, GPipe])


@kinds
@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_weighed_by_what_it_does(name, kind):
    is_hidden = kind is not Pipe and name in HIDDEN_BY_PADDING
    check(*LOSSES[name], kind=kind, holds_all=name in TAKEN_WHOLE or is_hidden)


@pytest.mark.parametrize("name", ["sum over its rows", "sum over its size"])
def test_a_dialect_checks_again_after_a_first_microbatch_of_padding(name):
    (loss_fn, target), model, x = LOSSES[name], layers(), inputs()
    plain, pipe = copy.deepcopy(model), GPipe(model, [2, 1], devices=WORKER_EACH, chunks=4)
    for labels, holds_all in ((target, True), (target.roll(-2, 0), False)):
        with pytest.warns(NotSplitWarning) if holds_all else nullcontext():
            pipe.train_step(x, target=labels, loss_fn=loss_fn)
        assert explain(pipe).holds_all == holds_all
        loss_fn(plain(x), labels).backward()
    assert_same_gradients(pipe, plain)


@needs_torch(2, 6)
@pytest.mark.parametrize("function", [F.mse_loss, F.l1_loss, F.huber_loss])
def test_weighted_elements(function):
    check(lambda o, t: function(o, t[0], weight=t[1]), (VALUES, VALUES.flip(0) ** 4))


@pytest.mark.skipif(not hasattr(nn, "LinearCrossEntropyLoss"), reason="needs torch 2.13")
@pytest.mark.parametrize("weight", [None, WEIGHTS])
def test_linear_cross_entropy(weight):
    criterion = nn.LinearCrossEntropyLoss(4, 4, weight=weight).double()
    twin = copy.deepcopy(criterion)

    def using(criterion):
        return lambda output, labels: criterion(output.flatten(0, 1), labels.flatten())

    check(using(criterion), LABELS, using(twin))
    assert_same_gradients(criterion, twin)


@pytest.mark.slow
@needs_torch(2, 3)
def test_a_compiled_module():
    check(torch.compile(nn.MSELoss(reduction="sum"), backend="aot_eager"), VALUES)
    classes = torch.compile(nn.CrossEntropyLoss(), backend="aot_eager")
    check(classes, LABELS[:, :1].expand(7, 4).clamp(max=2))


@pytest.mark.slow
@needs_torch(2, 10)
@pytest.mark.parametrize(
    "name", ["shifting subclass", "sum in a lambda", "in place", "masked mean"]
)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_function(name, backend):
    loss_fn, target = LOSSES[name]
    compiled = torch.compile(loss_fn, backend=backend, fullgraph=True, dynamic=False)
    check(compiled, target[:4], loss_fn, rows=4)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_module():
    check(torch.jit.script(nn.MSELoss(reduction="sum")), VALUES)


@kinds
@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda o, t: tokens(o, t).exp(),
        lambda o, t: tokens(o, t.where(o[..., 0] > 0, t * 0 - 100)),
        lambda o, t: o[o > 0].mean(),
        lambda o, t: o.sum() / max(int((t >= 0).sum()), 1),
    ],
)
def test_a_loss_that_is_no_weighted_sum_is_taken_whole(loss_fn, kind):
    check(loss_fn, LABELS, kind=kind, holds_all=True)


@kinds
@pytest.mark.parametrize(
    "loss_fn",
    [lambda o, t: tokens(o, t, reduction="sum") / 13, lambda o, t: o.square().sum() / 2],
)
def test_a_sum_over_a_constant_needs_no_option(loss_fn, kind):
    check(loss_fn, LABELS.flip(0), kind=kind)


def test_loss_reduction():
    check(lambda o, t: (o - t).square().sum(), VALUES, loss_reduction="sum")
    check(lambda o, t: tokens(o, t, reduction="sum") / 13, LABELS, loss_reduction="sum")
    check(tokens, LABELS, loss_reduction="mean")
    summed = nn.MSELoss(reduction="sum")
    check(summed, VALUES[:4], lambda o, t: summed(o, t) / 4, loss_reduction="mean", rows=4)


@kinds
def test_a_loss_that_keeps_something_sees_the_whole_batch_once(kind):
    calls = []
    check(
        lambda o, t: calls.append(len(o)) or tokens(o, t), LABELS, tokens, kind=kind, holds_all=True
    )
    assert calls == [7]


@kinds
def test_with_loss_reduction_it_is_called_once_for_each_microbatch(kind):
    calls = []

    def loss_fn(output, labels):
        calls.append(len(output))
        return tokens(output, labels)

    check(loss_fn, LABELS, tokens, kind=kind, loss_reduction="mean")
    assert calls == [2, 2, 2, 1]


def test_loss_scale_leaves_the_loss_alone():
    pipe, plain = pair(layers(), [2, 1], devices=WORKER_EACH, chunks=4)
    x = inputs()
    loss = pipe.train_step(x, target=LABELS, loss_fn=tokens, loss_scale=0.25)
    (tokens(plain(x), LABELS) / 4).backward()
    assert_close(loss, tokens(plain(x), LABELS))
    assert_same_gradients(pipe, plain)


@needs_torch(2, 3)
def test_a_scaler_and_clipping():
    pipe, plain = pair(layers().float(), [2, 1], devices=WORKER_EACH, chunks=4)
    x, norms = inputs().float(), []
    for model in (pipe, plain):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)
        if model is pipe:
            loss = pipe.train_step(x, target=LABELS, loss_fn=tokens, loss_scale=scaler)
            clip = pipe.clip_grad_norm_
        else:
            assert_close(loss, expected := tokens(plain(x), LABELS))
            scaler.scale(expected).backward()
            clip = partial(nn.utils.clip_grad_norm_, list(plain.parameters()))
        scaler.unscale_(optimizer)
        norms.append(clip(0.01))
        scaler.step(optimizer)
    assert_close(*norms)
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("options", [{}, {"loss_weight": lambda t: (t >= 0).sum()}])
def test_a_weight_that_only_padding_reaches_gets_zeros(options):
    class Routed(nn.Linear):
        def forward(self, x):
            chosen = x[:, :1, :1] > 5
            return torch.where(chosen, super().forward(x), x) if chosen.any() else x

    model = nn.Sequential(Routed(4, 4).double(), *layers())
    pipe, plain = pair(model, [2, 2], devices=WORKER_EACH, chunks=4, exact=False)
    x = inputs()
    x[0] = 9
    pipe.train_step(x, target=LABELS, loss_fn=tokens, **options)
    tokens(plain(x), LABELS).backward()
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("length", [2, 5])
@pytest.mark.parametrize(
    "arrange", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x.flatten(0, 1)]
)
def test_batchmean_with_the_batch_on_dimension_1(arrange, length):
    def loss_fn(output, target):
        return F.kl_div(arrange(output), arrange(target), reduction="batchmean")

    pipe, plain = pair(layers(), [2, 1], devices=WORKER_EACH, chunks=4, batch_dim=1)
    x, y = torch.rand(2, length, 8, 4, dtype=torch.float64)
    assert_close(pipe.train_step(x, target=y, loss_fn=loss_fn), expected := loss_fn(plain(x), y))
    expected.backward()
    assert_same_gradients(pipe, plain)


def test_microbatches_of_different_lengths():
    pipe, plain = pair(layers(), [2, 1], devices=WORKER_EACH)
    xs = [torch.randn(rows, length, 4).double() for rows, length in [(1, 9), (3, 2), (2, 4)]]
    ys = [torch.randint(-1, 4, x.shape[:2]) for x in xs]
    loss_fn = partial(tokens, ignore_index=-1)
    loss = pipe.train_step(PreChunked(xs), target=PreChunked(ys), loss_fn=loss_fn)
    whole = torch.cat([x.flatten(0, 1) for x in xs]), torch.cat([y.flatten() for y in ys])
    (expected := loss_fn(plain(whole[0]), whole[1])).backward()
    assert_close(loss, expected)
    assert_same_gradients(pipe, plain)


def test_a_list_of_targets():
    def loss_fn(output, target):
        return sum(
            F.cross_entropy(o[: len(t)], t) for o, t in zip(output, target, strict=True)
        ) / len(target)

    ragged = [labels[: 1 + index % 3] for index, labels in enumerate(FULL)]
    check(loss_fn, Chunk(ragged), lambda output, _: loss_fn(output, ragged))


@pytest.mark.parametrize("loss_fn", [F.mse_loss, lambda o, t: (o - t).abs().mean()])
def test_packed_sequences_count_by_their_steps(loss_fn):
    model = nn.Sequential(nn.GRU(4, 4, batch_first=True), Do(lambda both: both[0]))
    pipe, plain = pair(model, [1, 1], devices=WORKER_EACH, chunks=2)
    x, y = (pack_sequence([torch.randn(n, 4) for n in (2, 1, 7, 5)], False) for _ in range(2))
    with pytest.warns(NotSplitWarning, match="depends on the data"):
        pipe.train_step(x, target=y, loss_fn=lambda o, t: loss_fn(o.data, t.data))
    loss_fn(plain(x).data, y.data).backward()
    assert_same_gradients(pipe, plain)


class Head(nn.Module):
    def __init__(self, loss_fn, wrap):
        super().__init__()
        self.loss_fn, self.wrap = loss_fn, wrap

    def forward(self, x, labels, num_items_in_batch=None):
        if num_items_in_batch is None:
            return self.wrap(self.loss_fn(x, labels))
        return self.wrap(self.loss_fn(x, labels, reduction="sum") / num_items_in_batch)


@pytest.mark.parametrize("options", [{}, {"checkpoint": ["3"]}, {"schedule": "gpipe"}])
@pytest.mark.parametrize("items", [None, 24, torch.tensor(24)])
@pytest.mark.parametrize(
    "wrap",
    [lambda x: x, lambda x: {"loss": x}, lambda x: SimpleNamespace(loss=x), lambda x: (x, 1)],
)
def test_the_models_own_loss(wrap, items, options):
    model = nn.Sequential(*layers(), Head(tokens, wrap))
    pipe, plain = pair(model, [2, 2], devices=WORKER_EACH, chunks=4, **options)
    x = inputs()
    loss = pipe.train_step(x, labels=LABELS, num_items_in_batch=items)
    expected = Head(tokens, lambda x: x)(plain[:3](x), LABELS, items)
    expected.backward()
    assert_close(loss, expected)
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize(
    ("loss_fn", "holds_all"),
    [
        (lambda o, t: o.mean(), False),
        (lambda o, t: o.square().sum(), False),
        (lambda o, t: tokens(o, t) + o.std(), True),
    ],
)
def test_an_own_loss_by_hand(loss_fn, holds_all):
    model, x = nn.Sequential(*layers(), Head(loss_fn, lambda x: x)), inputs()
    pipe, plain = pair(model, [2, 2], devices=WORKER_EACH, chunks=4)
    with pytest.warns(NotSplitWarning, match="std") if holds_all else nullcontext():
        loss = pipe.train_step(x, labels=LABELS)
    assert_close(pipe.train_step(x, labels=LABELS), loss)  # It warns only once.
    assert explain(pipe).holds_all == holds_all
    expected = loss_fn(plain[:3](x), LABELS)
    (2 * expected).backward()
    assert_close(loss, expected)
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"loss_reduction": "none"}, ValueError, "'mean', 'sum' or None"),
        ({"loss_reduction": "sum", "loss_weight": len}, ValueError, "no loss_weight"),
        ({"loss_weight": 2}, TypeError, "use loss_scale"),
        ({"loss_scale": "2"}, TypeError, "number or a GradScaler"),
        ({"loss_scale": float("nan")}, ValueError, "finite"),
        ({"loss_fn": None, "target": None}, ValueError, "must return its loss"),
        ({"loss_fn": lambda o, t: o.detach().mean()}, RuntimeError, "nothing to train"),
    ],
)
def test_bad_options_add_no_gradient(options, error, advice):
    pipe = Pipe(layers(), [2, 1], devices=WORKER_EACH, chunks=4)
    with pytest.raises(error, match=advice):
        pipe.train_step(inputs(), **{"target": LABELS, "loss_fn": tokens, **options})
    assert all(parameter.grad is None for parameter in pipe.parameters())


@pytest.mark.parametrize("dialect", [FairscalePipe, GPipe])
def test_the_dialects_train_step(dialect):
    model = layers()
    plain, x = copy.deepcopy(model), inputs()
    pipe = dialect(model, [2, 1], devices=WORKER_EACH, chunks=4)
    pipe.train_step(PreChunked(x.split([4, 3])), target=LABELS, loss_fn=Shifted(), loss_scale=2)
    (Shifted()(plain(x), LABELS) * 2).backward()
    assert_close(pipe.clip_grad_norm_(0.1, 1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1, 1))
    assert_same_gradients(pipe, plain)


def test_a_layers_keyword_that_train_step_shadows():
    class Scaling(nn.Module):
        def forward(self, x, loss_scale=1.0):
            return x * loss_scale

    pipe = Pipe(nn.Sequential(*layers(), Scaling()), [2, 2], devices=WORKER_EACH)
    with pytest.raises(TypeError, match=r"loss_scale .* layer '3'.*\n.*Rename"):
        pipe.train_step(inputs(), target=LABELS, loss_fn=tokens, loss_scale=2)


def test_a_side_loss_goes_along_with_the_output():
    first = Do(lambda x: (x, x.square().mean()))
    second = Do(lambda both: (both[0].tanh(), both[1] + both[0].abs().mean()))

    def loss_fn(output, labels):
        return tokens(output[0], labels) + 0.01 * output[1]

    pipe, plain = pair(
        nn.Sequential(*layers(), first, second), [4, 1], devices=WORKER_EACH, chunks=4
    )
    x = inputs()
    pipe.train_step(x, target=LABELS, loss_fn=loss_fn)
    loss_fn(plain(x), LABELS).backward()
    assert_same_gradients(pipe, plain)


def test_labels_that_the_layers_hand_on():
    linear = nn.Linear(4, 4).double()
    model = nn.Sequential(Do(lambda x, labels: (linear(x), labels)), nn.Identity())
    pipe, x = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=4), inputs()
    with pytest.warns(NotSplitWarning, match="nll_loss"):
        loss = pipe.train_step(x, LABELS, loss_fn=lambda output, _: tokens(*output))
    assert_close(loss, tokens(linear(x), LABELS))


@pytest.mark.parametrize("grad", [False, True])
def test_combining_the_losses_of_a_plain_call(grad):
    model, x = layers(), inputs()
    batch = microbatch.split(((x,), {"labels": LABELS}, None), 4, 0)
    loss, outputs = BatchLoss(batch, DeviceChecks(), rule=LossRule(counts_in_model=True)), []

    def forward(x, labels):
        logits = model(x)
        return {"loss": tokens(logits, labels) + Shifted()(logits, labels) / 2, "logits": logits}

    with torch.set_grad_enabled(grad):
        for index, (args, kwargs, _) in enumerate(batch.pieces):
            with loss.watching(index, args, kwargs):
                outputs.append(forward(*args, **kwargs))
        joined = batch.join(outputs, scalars=loss.combine)
    assert_close(joined, forward(x, LABELS))
    assert joined["loss"].requires_grad == grad


@pytest.mark.parametrize("name", ["function", "two heads", "clamped count", "two sums"])
def test_replicas_average_to_the_gradient_of_all_their_batches(name):
    loss_fn, target = LOSSES[name]
    rule = LossRule("sum") if name == "two sums" else LossRule("mean", counts_in_loss=True)
    x, barrier, messages = inputs().requires_grad_(), threading.Barrier(2), []
    halves = microbatch.split(((PreChunked(x.split([3, 4])),), {}, target), 2, 0).pieces

    def all_reduce(message):
        messages.append(message.clone())
        barrier.wait(PATIENCE)
        message.copy_(sum(messages[-2:]))
        barrier.wait(PATIENCE)

    def replica(half):
        batch = microbatch.split(half, 2, 0)
        group = ReplicaGroup(2, x.device, all_reduce)
        loss = BatchLoss(batch, DeviceChecks(), LossOptions(loss_fn), rule, replicas=group)
        roots = [loss.roots(i, args[0], part)[0] for i, (args, _, part) in enumerate(batch.pieces)]
        assert_close(loss.total(x.device), loss_fn(half[0][0], half[2]))
        return sum(root * gradient for root, gradient in roots)

    with ThreadPoolExecutor(2) as pool:
        average = sum(pool.map(replica, halves)) / 2
    assert_close(*(torch.autograd.grad(loss, x) for loss in (average, loss_fn(x, target))))
