"""``torch.sim``, which is to the simulator what ``torch.cuda`` is to CUDA."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from tests.simgpu.backend.library import DEVICE_COUNT, library

DeviceLike = torch.device | str | int | None


def _index(device: DeviceLike) -> int:
    if not isinstance(device, int | None):
        device = torch.device(device)
        if device.type != "sim":
            raise ValueError(f"Expected a sim device, but got: {device}")
        device = device.index
    return torch.accelerator.current_device_index() if device is None else device


class DeviceModule(ModuleType):
    """The part of ``torch.cuda`` that stream code needs, with the same effects on the thread."""

    def __init__(self) -> None:
        super().__init__("torch.sim")
        self.default_generators = [torch.Generator(f"sim:{i}") for i in range(DEVICE_COUNT)]
        for index, generator in enumerate(self.default_generators):
            library().sim_set_default_generator(index, generator.manual_seed(index)._cdata)
        # For each device, the state of the dropout inside recurrent layers. See recurrent.py.
        self.rnn_states: dict[int, Tensor] = {}

    _initialized = True  # Without it, torch.utils.checkpoint does not save the generator.

    empty_cache = staticmethod(torch.accelerator.empty_cache)
    memory_allocated = staticmethod(torch.accelerator.memory_allocated)
    max_memory_allocated = staticmethod(torch.accelerator.max_memory_allocated)
    reset_peak_memory_stats = staticmethod(torch.accelerator.reset_peak_memory_stats)
    mem_get_info = staticmethod(torch.accelerator.get_memory_info)

    def get_device_name(self, device: DeviceLike = None) -> str:
        return "simulated GPU"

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
        return self.default_generators[_index(device)].get_state()

    def set_rng_state(self, new_state: Tensor, device: DeviceLike = None) -> None:
        self.default_generators[_index(device)].set_state(new_state)
        self.rnn_states.pop(_index(device), None)

    def manual_seed(self, seed: int) -> None:
        self.default_generators[self.current_device()].manual_seed(seed)
        self.rnn_states.pop(self.current_device(), None)

    def manual_seed_all(self, seed: int) -> None:
        for generator in self.default_generators:
            generator.manual_seed(seed)
        self.rnn_states.clear()

    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    def _is_in_bad_fork(self) -> bool:  # Without it, torch.manual_seed skips this backend.
        return False
