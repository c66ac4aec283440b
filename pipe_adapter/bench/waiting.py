"""Models whose layers only wait, so that a step's time shows the schedule alone."""

import time
from typing import Any

import torch
from torch import Tensor, nn


class _Sleep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: float, backward: float) -> Tensor:
        time.sleep(forward)
        ctx.seconds = backward
        return x.clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        time.sleep(ctx.seconds)
        return grads[0], None, None


class Wait(nn.Module):
    """Take a fixed time for each call and leave the cores free, as a stage on a GPU would."""

    def __init__(self, forward_ms: float, backward_ms: float) -> None:
        super().__init__()
        self.seconds = (forward_ms / 1000, backward_ms / 1000)
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, x: Tensor) -> Tensor:
        return _Sleep.apply(x * self.scale, *self.seconds)


def waiting(layers: int = 4, forward_ms: float = 20.0, backward_ms: float = 40.0) -> nn.Sequential:
    return nn.Sequential(*(Wait(forward_ms, backward_ms) for _ in range(layers)))


class SplitWait(Wait):
    """Waits as long for its weight's gradient as for its input's, and as in forward."""

    def __init__(self, ms: float) -> None:
        super().__init__(ms, ms)

    def forward(self, x: Tensor) -> Tensor:
        scale = _Sleep.apply(self.scale, 0.0, self.seconds[1])
        return _Sleep.apply(x * scale, *self.seconds)


def waiting_split(layers: int = 8, ms: float = 10.0) -> nn.Sequential:
    return nn.Sequential(*(SplitWait(ms) for _ in range(layers)))
