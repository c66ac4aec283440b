"""The order of streams and events: on a recording fake, and on GPUs where there are any."""

from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe
from pipe_adapter.engine.transfer import Transport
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


class Recorder:
    """Gives the CPU and ``lazy:0`` streams. A stream is its name; an event, its stream's."""

    def __init__(self):
        self.log = []

    def handles(self, device):
        return True

    def current(self, device):
        return device.type

    def create(self, device):
        return f"{device.type} side"

    @contextmanager
    def using(self, stream):
        self.log.append(f"use {stream}")
        yield

    def record(self, stream):
        self.log.append(f"record {stream}")
        return stream

    def wait(self, stream, event):
        self.log.append(f"{stream} waits for {event}")

    def keep_for(self, tensor, stream):
        self.log.append(f"keep {tensor.device.type} tensor for {stream}")


def copy_steps(source, target):
    return [
        f"record {source}",
        f"{source} side waits for {source}",
        f"keep {source} tensor for {source} side",
        f"use {source} side",
        f"use {target} side",
        f"record {target} side",
    ]


def arrival_steps(target):
    return [f"{target} waits for {target} side", f"keep {target} tensor for {target}"]


def test_the_order_of_one_transfer_and_its_gradient(lazy):
    streams = Recorder()
    transport, x = Transport(streams), torch.randn(3, requires_grad=True)
    sent = transport.send(x, lazy)
    sent.grad_fn.register_prehook(lambda _: streams.log.append("the sender's turn"))
    received = transport.receive(sent, lazy, transport.mark(x.device))
    assert streams.log == copy_steps("cpu", "lazy") + arrival_steps("lazy")

    streams.log.clear()
    received.square().sum().backward()
    assert streams.log == [*copy_steps("lazy", "cpu"), "the sender's turn", *arrival_steps("cpu")]
    assert_close(x.grad, 2 * x)

    streams.log.clear()
    transport.settle()
    assert {"cpu waits for cpu side", "lazy waits for lazy side"} < set(streams.log)


def awkward_model():
    model = nn.Sequential(nn.Linear(4, 4), Stash(), nn.ReLU(True), Scale(), *mlp(), Pop())
    model[6].weight = model[0].weight
    return model


@modes
@pytest.mark.parametrize(
    "devices",
    [
        "fake streams",
        pytest.param([0, 0, 0], marks=pytest.mark.cuda),
        pytest.param(["cpu", 0, "cpu"], marks=pytest.mark.cuda),
        pytest.param([0, 1, 0], marks=pytest.mark.cuda(2)),
        pytest.param([0, 1, 2], marks=pytest.mark.cuda(3)),
    ],
    ids=str,
)
def test_a_pipe_with_streams_is_the_plain_model(devices, checkpoint, lazy):
    fake = devices == "fake streams"
    devices = ["cpu", lazy, "cpu"] if fake else devices
    pipe, plain = pair(awkward_model(), [2, 5, 2], devices=devices, chunks=3, checkpoint=checkpoint)
    if fake:
        pipe._engine.transport = Transport(Recorder())
    x, y = torch.randn(2, 7, 4)
    assert_trains_alike(pipe, plain, x)

    pipe.train_step(x, scale=NoChunk(torch.ones(4)), target=y, loss_fn=nn.MSELoss())
    nn.MSELoss()(plain(x), y).backward()
    assert_same_gradients(pipe, plain)

    for model in (pipe, plain):
        (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_gradients(pipe, plain)


gpu_layouts = pytest.mark.parametrize(
    "devices",
    [
        pytest.param([0, 0], marks=pytest.mark.cuda),
        pytest.param([0, "cpu"], marks=pytest.mark.cuda),
        pytest.param([0, 1], marks=pytest.mark.cuda(2)),
    ],
    ids=str,
)


@gpu_layouts
@pytest.mark.parametrize("fused", [False, True])
def test_copies_wait_for_slow_kernels_on_the_callers_stream(devices, fused):
    def delay(tensor):
        if tensor.is_cuda:
            with torch.cuda.device(tensor.device):
                torch.cuda._sleep(20_000_000)
        return tensor * 1

    def slow(x):
        y = delay(x)
        y.register_hook(delay)
        return y

    model = nn.Sequential(nn.Linear(512, 512), Do(slow), nn.Linear(512, 512), Do(slow))
    pipe, plain = pair(model, [2, 2], devices=devices, chunks=8)
    x, y = torch.randn(2, 256, 512)
    nn.MSELoss()(plain(x), y).backward()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        if fused:
            pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
        else:
            nn.MSELoss()(pipe(x), y.to(pipe.devices[-1])).backward()
        assert_same_gradients(pipe, plain)


@gpu_layouts
def test_dropout_and_autocast_on_gpus_do_not_depend_on_recomputation(devices):
    def run(checkpoint):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), Do(torch.Tensor.float), *mlp())
        pipe = Pipe(model, [3, 4], devices=devices, chunks=4, checkpoint=checkpoint)
        with torch.autocast("cuda"):
            output = pipe(torch.randn(8, 4))
        output.float().sum().backward()
        return output, gradients(pipe)

    assert_same_bits(run("always"), run("never"))
