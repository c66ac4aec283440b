"""All that we ask of a device: CUDA, ROCm, XPU or a plug-in. "GPU" means any of them.

Streams go through ``torch.accelerator`` from torch 2.8 on, and through the device's own module,
such as ``torch.cuda``, before that. Generators have no generic interface yet.
"""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

# Their classes depend on the backend, and on torch's version.
Stream: TypeAlias = Any
Event: TypeAlias = Any

_IS_GENERIC = hasattr(getattr(torch, "accelerator", None), "device_index")


def kind() -> str:
    """The device type that a bare number names on this machine."""
    found = torch.accelerator.current_accelerator() if _IS_GENERIC else None
    return "cuda" if found is None else found.type


def count(device_type: str | None = None) -> int:
    """How many devices of that type there are; by default, of this machine's :func:`kind`."""
    return getattr(torch, device_type or kind()).device_count()


def default_count() -> int:
    """How many GPUs a pipe takes when it is given no ``devices``.

    Only CUDA's and ROCm's: beside any other accelerator, programs count on getting the CPU.
    """
    return count("cuda")


@functools.cache  # It is asked several times for each copy.
def has_streams(device: torch.device) -> bool:
    """Whether work on ``device`` is queued, and can be ordered with events."""
    device_type = device.type
    return device_type != "cpu" and device_type == kind() and hasattr(_module(device), "Stream")


def has_generator(device: torch.device) -> bool:
    """Whether random operators on ``device`` leave the CPU's generator alone."""
    return hasattr(_module(device), "get_rng_state")


def collective_backend(device: torch.device) -> str:
    """The backend of ``torch.distributed`` for tensors on ``device``, such as ``"nccl"``."""
    return torch.distributed.get_default_backend_for_device(device)


def _module(device: torch.device) -> Any:
    return getattr(torch, device.type, None)


def _api(device: torch.device) -> Any:
    return torch.accelerator if _IS_GENERIC else _module(device)


# The current device, which each thread has.


def select(device: torch.device) -> None:
    """Make ``device`` this thread's current one. A new thread would make a context on GPU 0."""
    if has_streams(device):
        (torch.accelerator.set_device_index if _IS_GENERIC else _module(device).set_device)(device)


def selected(device: torch.device) -> AbstractContextManager[Any]:
    """As :func:`select`, until the context ends. Going back makes no context."""
    if not has_streams(device):
        return nullcontext()
    return (torch.accelerator.device_index if _IS_GENERIC else _module(device).device)(device.index)


def synchronize(device: torch.device) -> None:
    """Wait for all the work queued on ``device``."""
    if has_streams(device):
        _api(device).synchronize(device)


# Streams. These take only devices that have them.


def current_stream(device: torch.device) -> Stream:
    return _api(device).current_stream(device)


def new_stream(device: torch.device) -> Stream:
    return (torch if _IS_GENERIC else _module(device)).Stream(device)


@contextmanager
def using(stream: Stream) -> Iterator[None]:
    """Queue this thread's work on ``stream``, and select its device.

    ``with stream:`` keeps what to restore on the stream itself, so threads cannot share one.
    """
    api = _api(stream.device)
    with selected(stream.device):
        before = api.current_stream(stream.device)
        try:
            api.set_stream(stream)
            yield
        finally:
            api.set_stream(before)


# Generators. These take only devices that have one.


def get_rng_state(device: torch.device) -> Tensor:
    return _module(device).get_rng_state(device)


def set_rng_state(state: Tensor, device: torch.device) -> None:
    _module(device).set_rng_state(state, device)


def manual_seed(seed: int, device: torch.device) -> None:
    with selected(device):
        _module(device).manual_seed(seed)


# Memory. ``torch.accelerator`` has memory statistics only from torch 2.9 on.


def name(device: torch.device) -> str:
    return _module(device).get_device_name(device)


def allocated_bytes(device: torch.device) -> int:
    return _module(device).memory_allocated(device)


def total_bytes(device: torch.device) -> int:
    return _module(device).mem_get_info(device)[1]


def peak_bytes(device: torch.device) -> int:
    return _module(device).max_memory_allocated(device)


def reset_peak(device: torch.device) -> None:
    synchronize(device)  # Starts the backend, without which it has no statistics.
    _module(device).reset_peak_memory_stats(device)
