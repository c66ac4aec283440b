"""The plain model's numbers, with stages on one GPU, beside the CPU, and on several."""

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe, explain
from pipe_adapter.schedules import SCHEDULES, layout
from tests.gpu.machine import KIND, layouts
from tests.support import (
    Do,
    Pop,
    Scale,
    Stash,
    assert_same_bits,
    assert_same_gradients,
    assert_trains_alike,
    gradients,
    mlp,
    modes,
    pair,
)

CLOSE = {"rtol": 1e-4, "atol": 1e-4}  # A GPU adds up in another order than the CPU.
two_stages = layouts([0, 0], [0, "cpu"], ["cpu", 0], [0, 1])


def awkward_model():
    """With a tie, a skip, a keyword, and a layer that writes to its input."""
    model = nn.Sequential(nn.Linear(4, 4), Stash(), nn.ReLU(True), Scale(), *mlp(), Pop())
    model[6].weight = model[0].weight
    return model


@modes
@layouts([0, 0, 0], ["cpu", 0, "cpu"], [0, "cpu", 0], [0, 1, 0], [0, 1, 2])
def test_a_call_a_step_and_a_double_backward(devices, checkpoint):
    pipe, plain = pair(awkward_model(), [2, 5, 2], devices=devices, chunks=3, checkpoint=checkpoint)
    x, y = torch.randn(2, 7, 4)
    assert_trains_alike(pipe, plain, x)

    pipe.train_step(x, scale=NoChunk(torch.ones(4)), target=y, loss_fn=mse_loss)
    mse_loss(plain(x), y).backward()
    assert_same_gradients(pipe, plain, **CLOSE)

    for model in (pipe, plain):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(pipe, plain, **CLOSE)


@two_stages
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_each_schedule(devices, schedule):
    devices = layout(schedule, devices, 2)
    pipe, plain = pair(awkward_model(), [2, 3, 2, 2], devices=devices, chunks=4, schedule=schedule)
    x, y = torch.randn(2, 7, 4)
    pipe.train_step(x, target=y, loss_fn=mse_loss)
    mse_loss(plain(x), y).backward()
    assert_same_gradients(pipe, plain, **CLOSE)


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(4, 4, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


@two_stages
@pytest.mark.parametrize("layer", [nn.Dropout, Recurrent], ids=["dropout", "cuDNN's dropout"])
@pytest.mark.parametrize("call", ["pipe(x)", "train_step"])
def test_recomputation_draws_the_same_masks(devices, layer, call):
    model, seen = nn.Sequential(nn.Linear(4, 4), layer(), layer(), nn.Linear(4, 4)), []
    model[3].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach().clone()))
    model.append(nn.Linear(4, 4))
    # The hook keeps what it sees, so by default it would get the whole batch.
    pipe = Pipe(model, [2, 2, 1], devices=[*devices, 0], chunks=4, checkpoint="always", exact=False)
    for x, y in torch.ones(2, 2, 8, 5, 4):
        if call == "train_step":
            pipe.train_step(x, target=y, loss_fn=mse_loss)
        else:
            mse_loss(pipe(x).cpu(), y).backward()
    # Only their masks tell the micro-batches apart, and each ran twice.
    _, counts = torch.stack(seen).cpu().unique(dim=0, return_counts=True)
    assert counts.tolist() == [2] * 8


@two_stages
@pytest.mark.parametrize("layer", [nn.Dropout, Recurrent], ids=["dropout", "cuDNN's dropout"])
def test_a_model_with_dropout_is_split(devices, layer):
    pipe = Pipe(nn.Sequential(layer(), layer()), [1, 1], devices=devices, chunks=4)
    pipe(torch.randn(8, 5, 4))
    assert (explain(pipe).split, explain(pipe).reason) == ([""], None)


@two_stages
def test_autocast_does_not_depend_on_recomputation(devices):
    def run(checkpoint):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Do(torch.Tensor.float), *mlp())
        pipe = Pipe(model, [3, 4], devices=devices, chunks=4, checkpoint=checkpoint)
        with torch.autocast(KIND):
            output = pipe(torch.randn(8, 4))
        assert output.dtype == (torch.float32 if devices[-1] == "cpu" else torch.float16)
        output.float().sum().backward()
        return output, gradients(pipe)

    assert_same_bits(run("always"), run("never"))


@layouts([0, 0], [0, 1])
@pytest.mark.parametrize(("scale", "overflows"), [(2.0**8, False), (2.0**40, True)])
def test_autocast_with_a_scaler(devices, scale, overflows):
    pipe, plain = pair(mlp(), [2, 2], devices=devices, chunks=4)
    x, y = torch.randn(2, 8, 4)
    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler(KIND, init_scale=scale)
    else:
        scaler = torch.cuda.amp.GradScaler(init_scale=scale)
    with torch.autocast(KIND):
        loss = pipe.train_step(x, target=y, loss_fn=mse_loss, loss_scale=scaler)
    scaler.step(torch.optim.SGD(pipe.parameters(), lr=1.0))
    scaler.update()

    expected = mse_loss(plain(x), y)
    expected.backward()
    if not overflows:
        torch.optim.SGD(plain.parameters(), lr=1.0).step()
    assert scaler.get_scale() == (scale / 2 if overflows else scale)
    half = {"rtol": 0, "atol": 5e-3, "check_device": False}
    assert_close([loss, *pipe.parameters()], [expected, *plain.parameters()], **half)
