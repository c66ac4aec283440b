"""The costs of real GPUs and of the host that drives them."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, astuple, dataclass

from tests.simgpu.backend.library import library


@dataclass(frozen=True)
class Hardware:
    """One kind of GPU with its host. Times are in seconds. csrc/hardware.h has the same fields."""

    flops: float
    """Floating-point operations a second in a matrix product, of any dtype."""
    bandwidth: float
    """Bytes a second that a kernel reads or writes."""
    link: float
    """Bytes a second in a copy to or from another GPU or the CPU."""
    memory: float = 16 << 30
    """The bytes that each GPU reports as its total. More can be allocated."""
    kernel: float = 2e-6
    """What every kernel takes on top of its arithmetic or memory traffic."""
    copy_latency: float = 10e-6
    """What every copy over the link takes on top of its bytes."""
    # These two are the processor time of transformers' Llama at width 16, plus 5 µs for a launch.
    host_forward: float = 20e-6
    """The host's time for each kernel outside backward. Threads take turns, as under the GIL."""
    host_backward: float = 12e-6
    """The host's time for each kernel in backward, where threads run side by side."""

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            is_time = name not in ("flops", "bandwidth", "link", "memory")
            if not (value >= 0 if is_time else value > 0):
                least = "0 or more" if is_time else "more than 0"
                raise ValueError(f"{name} must be {least}, but it is {value}.")


# The data sheet's dense 16-bit FLOP/s and bandwidth, each times the share that kernels are assumed
# to reach. The links are assumed too: NVLink for the first two, and PCIe for the others.
GPUS = {
    "H100": Hardware(989e12 * 0.70, 3.35e12 * 0.85, link=370e9, memory=80 << 30),
    "A100": Hardware(312e12 * 0.75, 2.04e12 * 0.85, link=250e9, memory=80 << 30),
    "4090": Hardware(165e12 * 0.90, 1.01e12 * 0.85, link=20e9, memory=24 << 30),
    "T4": Hardware(65e12 * 0.40, 0.32e12 * 0.85, link=10e9, memory=16 << 30),
}

_in_use: list[Hardware] = []


@contextmanager
def use_hardware(hardware: Hardware) -> Iterator[None]:
    """Count what kernels, copies and the host's work would cost, so that a makespan is in seconds.

    Floating-point tensors of more than one element are not written inside the block. New ones read
    as zeros and take no memory, so build a large model inside it, and do not run it outside.
    Blocks may nest. Enter and leave them outside :func:`measure`, while no other thread computes.

    Args:
        hardware: The costs, such as ``GPUS["A100"]``.
    """
    _select(hardware)
    _in_use.append(hardware)
    try:
        yield
    finally:
        _in_use.pop()
        _select(_in_use[-1] if _in_use else None)


def _select(hardware: Hardware | None) -> None:
    if hardware is None:
        library().sim_use_hardware(None)
    else:
        fields = astuple(hardware)
        library().sim_use_hardware((ctypes.c_double * len(fields))(*fields))
