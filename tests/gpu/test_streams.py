"""Each stream waits for what it reads, and the host waits for nothing."""

import os
import subprocess
import sys
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils._mode_utils import no_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from pipe_adapter import Pipe
from pipe_adapter._utils import accelerator
from tests.gpu.machine import KIND, layouts, stall, synchronize
from tests.gpu.test_numbers import CLOSE, awkward_model
from tests.support import Do, assert_same_gradients, modes, pair

calls = pytest.mark.parametrize("call", ["pipe(x)", "train_step"])


def step(pipe, call, x, y, loss_fn=mse_loss):
    if call == "train_step":
        pipe.train_step(x, target=y, loss_fn=loss_fn)
    else:
        loss_fn(pipe(x), y.to(pipe.devices[-1])).backward()


@calls
@layouts([0, 0], [0, "cpu"], ["cpu", 0], [0, 1])
def test_copies_wait_for_slow_kernels_on_the_callers_streams(devices, call):
    def slow(x):
        y = stall(x)
        if y.requires_grad:
            y.register_hook(stall)
        return y

    model = nn.Sequential(nn.Linear(256, 256), Do(slow), nn.Linear(256, 256), Do(slow))
    model[2].weight = model[0].weight
    pipe, plain = pair(model, [2, 2], devices=devices, chunks=8)
    synchronize()
    with ExitStack() as stack:
        for device in filter(accelerator.has_streams, set(pipe.devices)):
            stack.enter_context(accelerator.using(accelerator.new_stream(device)))
        for x, y in torch.randn(2, 2, 64, 256):
            step(pipe, call, x, y)
            mse_loss(plain(x), y).backward()
        assert_same_gradients(pipe, plain, rtol=1e-4, atol=1e-6)


class Own(nn.Module):
    """A layer of the user's own, with a large buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.rand(1 << 18, 4))

    def forward(self, x):
        return x + self.table[0]


@calls
@modes
@layouts([0, 0, 0], [0, 1, 0], [0, 1, 2])
def test_the_host_does_not_wait_after_the_first_step(devices, checkpoint, call, no_host_waits):
    model = nn.Sequential(Own(), nn.BatchNorm1d(4), nn.Dropout(), *awkward_model())
    options = {"chunks": 4, "checkpoint": checkpoint, "deferred_batch_norm": True}
    pipe = Pipe(model, [5, 5, 2], devices=devices, **options)
    x, y = torch.randn(8, 4), torch.tensor([-100, 0, 1, 2] * 2)
    batch = x.to(pipe.devices[0]), y.to(pipe.devices[-1])
    step(pipe, call, *batch, nn.CrossEntropyLoss())
    with no_host_waits():
        step(pipe, call, *batch, nn.CrossEntropyLoss())


class HideRecordStream(TorchDispatchMode):
    """Keep ``record_stream`` from the modes that were entered before this one.

    Its schema says that it writes its tensor, though it touches no memory. torch 2.10's sanitizer
    believes the schema, and reports a race with the copy that reads the tensor.
    """

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_hidden = function is torch.ops.aten.record_stream.default
        with no_dispatch() if is_hidden else nullcontext():
            return function(*args, **kwargs or {})


def train_on_one_gpu():
    for devices in ([0, 0, 0], ["cpu", 0, "cpu"], [0, "cpu", 0]):
        pipe, plain = pair(awkward_model(), [2, 5, 2], devices=devices, chunks=3)
        for call in ("pipe(x)", "train_step"):
            x, y = torch.randn(2, 7, 4)
            with HideRecordStream():
                step(pipe, call, x, y)
            mse_loss(plain(x), y).backward()
        assert_same_gradients(pipe, plain, **CLOSE)


class Onlooker(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.seen.add(function)
        return function(*args, **kwargs or {})


def test_under_torchs_stream_sanitizer():
    """It takes every kernel to be on the current GPU, so it can judge only one."""
    if KIND != "cuda":
        # The sanitizer is such a mode, under which tasks run in this thread.
        with Onlooker() as onlooker:
            train_on_one_gpu()
        assert torch.ops.aten.copy_.default in onlooker.seen
        assert torch.ops.aten.record_stream.default not in onlooker.seen
        return
    # It has to see every allocation, and cannot be switched off.
    code = f"from {__name__} import train_on_one_gpu; train_on_one_gpu()"
    variables = os.environ | {"TORCH_CUDA_SANITIZER": "1"}
    subprocess.run(
        [sys.executable, "-c", code], env=variables, cwd=Path(__file__).parents[2], check=True
    )
