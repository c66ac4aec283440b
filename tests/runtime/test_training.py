"""``train_step``. Random models are in ``test_equivalence.py``."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.testing import assert_close

from pipe_adapter import Chunk, NotSplitWarning, Pipe
from tests.support import (
    WORKER_EACH,
    Do,
    Watch,
    assert_all_split,
    assert_same_gradients,
    layouts,
    mlp,
    modes,
    needs_torch,
    on_microbatches,
    pair,
    printed,
)

CLASSES = torch.tensor([0, 3, 3, 1, 2, 0, 1])
PADDED = torch.tensor([-100, -100, 3, -100, 2, 0, 1])
WEIGHTS = torch.tensor([0.5, 1.0, 0.0, 4.0])
PROBABILITIES = torch.linspace(-2, 3, 28).view(7, 4).sin().softmax(1)


def assert_steps_alike(pipe, plain, x, target, loss_fn, **options):
    loss = pipe.train_step(x, target=target, loss_fn=loss_fn, **options)
    expected = loss_fn(plain(x), target)
    expected.backward()
    assert not loss.requires_grad
    assert_all_split(pipe)
    assert_close(loss, expected, equal_nan=True)
    assert_same_gradients(pipe, plain)


@pytest.fixture
def both():
    return pair(mlp(), [2, 2], devices=WORKER_EACH, chunks=4)


@pytest.mark.parametrize(
    ("loss_fn", "target"),
    [
        (nn.MSELoss(), PROBABILITIES),
        (nn.L1Loss(reduction="sum"), PROBABILITIES),
        (nn.KLDivLoss(reduction="batchmean"), PROBABILITIES),
        (nn.BCEWithLogitsLoss(pos_weight=WEIGHTS), PROBABILITIES),
        (nn.CrossEntropyLoss(WEIGHTS), PROBABILITIES),
        (nn.CrossEntropyLoss(), PADDED),
        (nn.CrossEntropyLoss(), torch.full((7,), -100)),
        (nn.CrossEntropyLoss(WEIGHTS, label_smoothing=0.1), PADDED),
        (nn.CrossEntropyLoss(WEIGHTS), torch.tensor([2, 2, 3, 1, 2, 0, 1])),
        (nn.NLLLoss(WEIGHTS, ignore_index=3), CLASSES),
        (nn.MultiMarginLoss(weight=WEIGHTS), CLASSES),
        (functional.cross_entropy, PADDED),
        (partial(functional.cross_entropy, reduction="sum"), PADDED),
        (partial(functional.nll_loss, weight=WEIGHTS, ignore_index=0), CLASSES),
        (lambda output, target: (output - target["y"]).square().mean(), {"y": PROBABILITIES}),
    ],
)
def test_losses(both, loss_fn, target):
    assert_steps_alike(*both, torch.randn(7, 4), target, loss_fn)


def test_loss_weight(both):
    def loss_fn(output, target):
        return functional.cross_entropy(output, target)

    x = torch.randn(7, 4)
    assert_steps_alike(*both, x, PADDED, loss_fn, loss_weight=lambda t: (t != -100).sum())
    assert both[0].train_step(x, target=PADDED, loss_fn=loss_fn, loss_weight=lambda t: 0) == 0
    assert_same_gradients(*both)


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, ValueError, "reduction='mean'"),
        (
            {"loss_fn": nn.NLLLoss(reduction="sum"), "loss_weight": len},
            ValueError,
            "no loss_weight",
        ),
        ({"loss_fn": partial(functional.nll_loss, reduce=False)}, ValueError, "reduction="),
        ({"loss_fn": lambda output, target: output}, ValueError, "one element"),
        ({"loss_fn": 3}, TypeError, "must be a function"),
        ({"loss_weight": lambda target: -1}, ValueError, "0 or more"),
        ({"target": CLASSES[:5]}, ValueError, r"batch_size \(7\) to match target batch_size \(5\)"),
    ],
)
def test_bad_arguments_add_no_gradient(both, options, error, advice):
    options = {"target": CLASSES, "loss_fn": nn.NLLLoss(), **options}
    with pytest.raises(error, match=advice):
        both[0].train_step(torch.randn(7, 4), **options)
    assert all(parameter.grad is None for parameter in both[0].parameters())


def test_what_train_step_cannot_do_is_refused(both):
    step = partial(both[0].train_step, torch.randn(7, 4), target=CLASSES, loss_fn=nn.NLLLoss())
    with torch.no_grad(), pytest.raises(RuntimeError, match="switched off"):
        step()
    both[0].register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(RuntimeError, match="hooks on the pipe"):
        step()


def test_time_major_batches():
    model = nn.Sequential(nn.Linear(4, 4), Do(lambda x: x.mean(0)))
    pipe, plain = pair(model, [1, 1], devices=WORKER_EACH, chunks=3, batch_dim=1)
    x, loss_fn = torch.randn(5, 7, 4), nn.CrossEntropyLoss()
    pipe.train_step(x, target=Chunk(PADDED, 0), loss_fn=loss_fn)
    loss_fn(plain(x), PADDED).backward()
    assert_same_gradients(pipe, plain)


@layouts
def test_graphs_behind_the_input_and_target_get_one_backward(devices):
    model = nn.Sequential(nn.Linear(4, 4), mlp())
    pipe, plain = pair(model, [2], devices=devices)
    inner, x = Pipe(model[1], [2, 2], devices=devices, chunks=3), torch.randn(7, 4)
    inner.train_step(model[0](x).tanh(), target=model[0](x).exp(), loss_fn=nn.MSELoss())
    functional.mse_loss(plain[1](plain[0](x).tanh()), plain[0](x).exp()).backward()
    assert_same_gradients(pipe, plain)


@layouts
@pytest.mark.parametrize("chunks", [2, 32])
def test_a_stage_holds_no_more_microbatches_than_there_are_stages(devices, chunks):
    storages, most = ([], [], []), [0, 0, 0]

    def count(stage, x):
        storages[stage].append(StorageWeakRef(x.storage()))
        most[stage] = max(most[stage], sum(not s.expired() for s in storages[stage]))

    stages = [(nn.Tanh(), Watch(partial(count, s)), nn.Linear(4, 4)) for s in range(3)]
    model = nn.Sequential(*(layer for stage in stages for layer in stage))
    pipe = Pipe(model, [3, 3, 3], devices=devices, chunks=chunks, checkpoint="never", exact=False)
    pipe.train_step(torch.randn(32, 4), target=torch.randn(32, 4), loss_fn=nn.MSELoss())
    assert most == [min(chunks, held) for held in (3, 2, 1)]


@layouts
@modes
@needs_torch(2, 3)
def test_autocast_with_a_gradient_scaler(devices, checkpoint):
    pipe, plain = pair(mlp(), [2, 2], devices=devices, chunks=4, checkpoint=checkpoint)
    x, y = torch.randn(2, 8, 4)
    for model in (pipe, plain):
        scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters(), 0.1)

        def scaled(output, target, scaler=scaler):
            assert output.dtype == torch.bfloat16
            return scaler.scale(functional.mse_loss(output, target))

        with torch.autocast("cpu"):
            if model is pipe:
                pipe.train_step(x, target=y, loss_fn=scaled)
            else:
                loss = scaled(on_microbatches(plain, x, 4), y)
        if model is plain:
            loss.backward()
        scaler.step(optimizer)
        scaler.update()
    assert_same_gradients(pipe, plain, rtol=0.02, atol=2e-3)  # bfloat16 has three digits.


@layouts
def test_a_side_loss_from_another_stage(devices):
    def loss_fn(output, _):
        return output.sum() + kept["side"]

    kept, x = {}, torch.randn(8, 4)
    model = nn.Sequential(nn.Linear(4, 4), Watch(lambda x: kept.update(side=x.sum())), *mlp())
    pipe, plain = pair(model, [2, 4], devices=devices, chunks=4, checkpoint="never")
    with pytest.warns(NotSplitWarning, match="kept.side"):
        pipe.train_step(x, target=None, loss_fn=loss_fn)
    loss_fn(plain(x), None).backward()
    assert_same_gradients(pipe, plain)


def test_a_graph_that_a_layer_closes_over_gets_one_backward_or_advice():
    def build(**options):
        outside = leaf.exp()
        model = nn.Sequential(Do(lambda x: x * outside), *layers)
        return Pipe(model, [1, 4], devices=WORKER_EACH, chunks=2, **options)

    leaf, layers, x = torch.ones(4, requires_grad=True), mlp(), torch.randn(8, 4)
    with pytest.warns(NotSplitWarning, match="tensor with a graph"):
        build().train_step(x, target=x, loss_fn=nn.MSELoss())
    expected = functional.mse_loss(layers(x * leaf.exp()), x)
    assert_close(leaf.grad, torch.autograd.grad(expected, leaf)[0])
    with pytest.raises(RuntimeError) as caught:
        build(exact=False).train_step(x, target=x, loss_fn=nn.MSELoss())
    assert "backward of stage 0 on cpu:0, micro-batch 1" in printed(caught)
    assert "as an input or a keyword" in printed(caught)
