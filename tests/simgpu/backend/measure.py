"""Virtual time, host waits and races, as a test sees them."""

import ctypes
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tests.simgpu.backend.library import DEVICE_COUNT, Listener, library

_SYNC, _RACE, _LATE_RACE = range(3)


@dataclass
class Report:
    """What happened inside :func:`measure`. It is complete once that block has ended."""

    makespan: float = 0.0
    """The virtual time until every stream had finished. With ``use_hardware``, in seconds."""
    syncs: list[str] = field(default_factory=list)
    """Each time that the host waited for a device, and where."""
    races: list[str] = field(default_factory=list)
    """Each conflicting pair of accesses with no event between, and each premature free."""
    touched: set[int] = field(default_factory=set)
    """The devices on which CUDA would have needed a context."""
    side_copies: int = 0
    """How many copies between devices ran on another stream than the default one."""


@contextmanager
def measure(copy_time: float = 0.0, host_copy_time: float = 0.0) -> Iterator[Report]:
    """Start from idle devices and watch all threads. Blocks do not nest.

    A copy between two devices takes ``copy_time``, and one to or from the CPU ``host_copy_time``.
    All else is free, but for :func:`spend` and the costs that ``use_hardware`` adds.
    """
    report = Report()

    def hear(kind: int, text: bytes) -> None:
        place = "" if kind == _LATE_RACE else f" at {_whereabouts(sys._getframe().f_back)}"
        (report.syncs if kind == _SYNC else report.races).append(text.decode() + place)

    listener = Listener(hear)  # Named, so that it lives as long as the library may call it.
    touched, side_copies = ctypes.c_int(), ctypes.c_int()
    counters = ctypes.byref(touched), ctypes.byref(side_copies)
    library().sim_set_copy_times(copy_time, host_copy_time)
    start = library().sim_barrier(listener, *counters)
    try:
        yield report
    finally:
        report.makespan = library().sim_barrier(Listener(), *counters) - start
        report.touched = {index for index in range(DEVICE_COUNT) if touched.value >> index & 1}
        report.side_copies = side_copies.value


def _whereabouts(frame: FrameType | None) -> str:
    """The innermost line outside torch; on autograd's threads there may be only a node."""
    while frame is not None:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "contextlib"):
            return f"{'/'.join(Path(frame.f_code.co_filename).parts[-2:])}:{frame.f_lineno}"
        frame = frame.f_back
    node = torch._C._current_autograd_node()
    return "autograd" if node is None else node.name()


def spend(device: torch.device, duration: float) -> None:
    """Keep the current stream of ``device`` busy. On other kinds of device it does nothing."""
    if device.type == "sim":
        library().sim_spend(device.index, duration)


class Cost(nn.Module):
    """A layer that passes its input on, and takes virtual time in forward and in backward.

    ``lag`` is real seconds for which its thread sleeps each time, so that the others get ahead.
    """

    def __init__(self, forward: float = 1.0, backward: float = 2.0, lag: float = 0.0) -> None:
        super().__init__()
        self.times, self.lag = (forward, backward), lag

    def forward(self, x: Tensor) -> Tensor:
        return _Spend.apply(x, *self.times, self.lag)


class _Spend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: float, backward: float, lag: float) -> Tensor:
        ctx.time, ctx.lag = backward, lag
        time.sleep(lag)
        ctx.save_for_backward(x)
        spend(x.device, forward)
        return x.clone()  # Written after the time has passed, so readers have to wait that long.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (x,) = ctx.saved_tensors  # As in a real layer, this is what sets off recomputation.
        time.sleep(ctx.lag)
        spend(x.device, ctx.time)
        return gradient.clone(), None, None, None
