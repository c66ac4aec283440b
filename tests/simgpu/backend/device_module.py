"""``torch.sim``, which is to the simulator what ``torch.cuda`` is to CUDA."""

import ctypes
import functools
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tests.simgpu.backend.library import DEVICE_COUNT, library

DeviceLike = torch.device | str | int | None

_generators: list[Any] = [torch.Generator().manual_seed(index) for index in range(DEVICE_COUNT)]


@functools.cache
def install() -> None:
    """Make ``sim`` this process's accelerator, for good.

    Call it before the first backward, when autograd counts the devices and starts their threads.
    """
    torch.utils.rename_privateuse1_backend("sim")
    library().sim_start((ctypes.c_void_p * DEVICE_COUNT)(*(g._cdata for g in _generators)))
    torch._register_device_module("sim", _DeviceModule("torch.sim"))


def _index(device: DeviceLike) -> int:
    if not isinstance(device, int | None):
        device = torch.device(device)
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    return torch.accelerator.current_device_index() if device is None else device


class _DeviceModule(ModuleType):
    """The part of ``torch.cuda`` that stream code needs, with the same effects on the thread."""

    def is_available(self) -> bool:
        return True

    def is_initialized(self) -> bool:
        return True

    def device_count(self) -> int:
        return DEVICE_COUNT

    def current_device(self) -> int:
        return torch.accelerator.current_device_index()

    def set_device(self, device: DeviceLike) -> None:
        torch.accelerator.set_device_index(_index(device))

    def device(self, device: DeviceLike) -> Any:
        index = _index(device)
        return torch.accelerator.device_index(None if index < 0 else index)

    def synchronize(self, device: DeviceLike = None) -> None:
        torch.accelerator.synchronize(_index(device))

    def Stream(self, device: DeviceLike = None, priority: int = 0) -> torch.Stream:
        return torch.Stream(torch.device("sim", _index(device)), priority=priority)

    def Event(self, enable_timing: bool = False, blocking: bool = False) -> torch.Event:
        return torch.Event("sim", enable_timing=enable_timing, blocking=blocking)

    def current_stream(self, device: DeviceLike = None) -> torch.Stream:
        return torch.accelerator.current_stream(_index(device))

    def default_stream(self, device: DeviceLike = None) -> torch.Stream:
        kind = self.current_stream(device).device_type
        return torch.Stream(stream_id=0, device_index=_index(device), device_type=kind)

    def set_stream(self, stream: torch.Stream) -> None:
        torch.accelerator.set_stream(stream)  # This also makes the stream's device current.

    @contextmanager
    def stream(self, stream: torch.Stream | None) -> Iterator[None]:
        """Step for step ``torch.cuda.stream``, whose exit selects the earlier device again."""
        if stream is None:
            yield
            return
        here, there = self.current_stream(), self.current_stream(stream.device)
        self.set_stream(stream)
        try:
            yield
        finally:
            if here.device != stream.device:
                self.set_stream(there)
            self.set_stream(here)

    def get_rng_state(self, device: DeviceLike = None) -> Tensor:
        return _generators[_index(device)].get_state()

    def set_rng_state(self, new_state: Tensor, device: DeviceLike = None) -> None:
        _generators[_index(device)].set_state(new_state)

    def manual_seed(self, seed: int) -> None:
        _generators[self.current_device()].manual_seed(seed)

    def manual_seed_all(self, seed: int) -> None:
        for generator in _generators:
            generator.manual_seed(seed)

    def _is_in_bad_fork(self) -> bool:  # Without it, torch.manual_seed skips this backend.
        return False
