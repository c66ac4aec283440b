"""How fast a GPU is, roughly. The answer must be the same in every run, as seeded numbers are.

NVIDIA's GPUs are looked up by their architecture. Any other is timed once, and the result rounded.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from pipe_adapter._utils import accelerator, torch_compat


class Speeds(NamedTuple):
    flops: float
    """Operations a second in a matrix product."""
    bandwidth: float
    """Bytes a second that a kernel reads or writes."""
    link: float
    """Bytes a second in a copy to another GPU."""


# By compute capability, what one multiprocessor reaches: TFLOP/s in 16 bits and in float32, and
# GB/s. These are the data sheets' figures for the card named, less a quarter.
_MULTIPROCESSORS = {
    (0, 0): (0.13, 0.13, 10),  # P100
    (7, 0): (1.2, 0.15, 8),  # V100
    (7, 5): (0.7, 0.15, 6),  # T4, whose power limit halves its rate.
    (8, 0): (2.2, 0.14, 14),  # A100
    (8, 6): (1.3, 0.32, 7),  # A10
    (8, 9): (1.2, 0.48, 6),  # RTX 4090
    (9, 0): (5.6, 0.38, 19),  # H100
    (10, 0): (11, 0.38, 40),  # B200
    (12, 0): (1.2, 0.46, 8),  # RTX 5090
}
_WITH_NVLINK = ((7, 0), (8, 0), (9, 0), (10, 0))
_NVLINK, _PCIE = 200e9, 15e9


def speeds_of(device: torch.device, other: torch.device, dtype: torch.dtype) -> Speeds | None:
    """For products in ``dtype`` and copies to ``other``. None if the GPU's clock stands still."""
    if device.type == "cuda" and torch.version.hip is None:
        return look_up(torch.cuda.get_device_properties(device), dtype)
    with torch_compat.unobserved(), torch_compat.without_autocast(), accelerator.selected(device):
        return _measure(device, other, dtype)


def look_up(properties: Any, dtype: torch.dtype) -> Speeds:
    """The speeds of a GPU with these ``torch.cuda.get_device_properties``."""
    known = max(each for each in _MULTIPROCESSORS if each <= (properties.major, properties.minor))
    half, single, bandwidth = _MULTIPROCESSORS[known]
    if known >= (8, 0) and _multiplies_in_tf32():
        single = half / 2
    has_half = dtype == torch.float16 or (dtype == torch.bfloat16 and known >= (8, 0))
    has_nvlink = known in _WITH_NVLINK and "PCIE" not in properties.name.upper()
    count = properties.multi_processor_count
    return Speeds(
        count * 1e12 * (half if has_half else single),
        count * 1e9 * bandwidth,
        _NVLINK if has_nvlink else _PCIE,
    )


def _measure(device: torch.device, other: torch.device, dtype: torch.dtype) -> Speeds | None:
    small = torch.ones(8, 8, device=device, dtype=dtype)
    if not _seconds(device, lambda: small @ small):
        return None
    matrix = torch.ones(4096, 4096, device=device, dtype=dtype)
    size = matrix.numel() * matrix.element_size()
    work: list[tuple[int, Callable[[], Any]]] = [
        (2 * len(matrix) ** 3, lambda: matrix @ matrix),
        (3 * size, lambda: matrix + matrix),
        (size, lambda: matrix.to(other, copy=True)),
    ]
    rates = (amount / _seconds(device, function) for amount, function in work)
    return Speeds(*(2 ** (round(2 * math.log2(rate)) / 2) for rate in rates))


def _seconds(device: torch.device, function: Callable[[], Any]) -> float:
    """The shortest of several runs, all queued at once so that none waits for its launch."""
    events = [getattr(torch, device.type).Event(enable_timing=True) for _ in range(6)]
    for event in events:
        function()
        event.record(accelerator.current_stream(device))
    events[-1].synchronize()
    return min(start.elapsed_time(end) for start, end in pairwise(events)) / 1e3


def _multiplies_in_tf32() -> bool:
    matmul = torch.backends.cuda.matmul  # Reading the old flag raises once the new one is set.
    precision = getattr(matmul, "fp32_precision", None)
    return matmul.allow_tf32 if precision is None else precision == "tf32"
