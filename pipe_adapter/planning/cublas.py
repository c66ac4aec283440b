"""The workspaces that cuBLAS takes from torch's allocator: one on each GPU for each thread."""

import os
import re
from collections.abc import Sequence
from typing import Any

import torch

from pipe_adapter.model.devices import gpus_are_cpus
from pipe_adapter.planning.units import parse_size

_FROM_HOPPER_ON = 32 * 2**20
_BEFORE_HOPPER = 8 * 2**20 + 128 * 2**10
_SMALLEST_GPU = 2**30


def parse_workspace(value: Any) -> int:
    """Return the bytes in one workspace, which may be none."""
    if value in (0, "0") and value is not False:
        return 0
    try:
        return parse_size(value)
    except ValueError:
        raise ValueError(
            f"{value!r} is no size for cuBLAS's workspace. Use 0, or a size such as '32MiB'."
        ) from None


def default_workspace(device: torch.device, limits: Sequence[int]) -> int:
    """The bytes in one workspace on ``device``, or on the GPUs that a machine with none plans for.

    Such a machine plans for Hopper if the memory ``limits`` are as large as a GPU's.
    """
    is_for_gpus = min(limits, default=0) >= _SMALLEST_GPU and not gpus_are_cpus()
    if device.type != "cuda" and not (device.type == "cpu" and is_for_gpus):
        return 0
    if device.type == "cuda" and hasattr(torch.backends.cuda, "cublas_workspace_size"):
        return torch.backends.cuda.cublas_workspace_size()
    if pairs := re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", "")):
        return sum(int(kibibytes) * 1024 * int(count) for kibibytes, count in pairs)
    is_older = device.type == "cuda" and torch.cuda.get_device_capability(device) < (9, 0)
    return _BEFORE_HOPPER if is_older else _FROM_HOPPER_ON
