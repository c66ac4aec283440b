"""Read ``devices``, and tell a worker's name (``cpu:1``) from where its tensors live (``cpu``)."""

import os
from collections.abc import Iterable
from typing import Any

import torch

from pipe_adapter._utils import accelerator
from pipe_adapter.model.balance import as_list, whole_number

Device = torch.device | int | str
Devices = Iterable[Device] | str

CPU = torch.device("cpu")
CPU_VARIABLE = "PIPE_ADAPTER_CPU"


def gpus_are_cpus() -> bool:
    """Whether the user asked for GPU ``i`` to be read as ``cpu:i``."""
    return os.environ.get(CPU_VARIABLE) == "1"


def physical(device: torch.device) -> torch.device:
    """The device that a tensor reports once it is on ``device``."""
    return torch.device(device.type) if device.type in ("cpu", "meta") else device


def parse_devices(devices: Devices | None, stages: int) -> list[torch.device]:
    """Return one usable device for each stage."""
    if devices is None:
        return _default_devices(stages)
    items = as_list(devices, "devices", "[0, 1]")
    if len(items) < stages:
        raise IndexError(
            f"{stages} stages need {stages} devices, but devices has {len(items)}: {items}.\n"
            "Name one for each stage (a device may repeat), or use fewer stages."
        )
    return [parse_device(item) for item in items[:stages]]


def parse_device(value: Any) -> torch.device:
    """Return ``value`` as a device that exists on this machine."""
    index = whole_number(value)
    if index is None and not isinstance(value, str | torch.device):
        raise TypeError(
            f"{value!r} is no device. Use a GPU's index, a string such as 'cuda:0' or 'cpu', "
            "or a torch.device."
        )
    try:
        device = torch.device(value) if index is None else torch.device(accelerator.kind(), index)
    except RuntimeError as error:
        raise ValueError(
            f"{value!r} is no device ({error}).\nUse for example 0, 'cuda:0' or 'cpu'."
        ) from None
    if device.type in ("cuda", accelerator.kind()):
        return _gpu(device.type, device.index)
    if device.type == "cpu":
        return device
    try:
        # This also fills in the index, so that "xla" and "xla:0" are one device.
        return torch.empty(0, device=device).device
    except Exception as error:  # Each backend has its own way to say that it is missing.
        raise ValueError(
            f"This torch cannot use device '{device}'. Use a GPU's index or 'cpu'."
        ) from error


def _gpu(kind: str, index: int | None) -> torch.device:
    if gpus_are_cpus():
        return torch.device("cpu", index or 0)
    count = accelerator.count(kind)
    if (index or 0) >= count:
        raise ValueError(
            f"devices names GPU {index or 0}, but torch sees {count} GPU(s) on this machine.\n"
            f"Name devices that exist, such as 'cpu', or set {CPU_VARIABLE}=1 "
            "(pipe-adapter run --cpu) to read GPU i as 'cpu:i'."
        )
    return torch.empty(0, device=kind).device if index is None else torch.device(kind, index)


def _default_devices(stages: int) -> list[torch.device]:
    if not gpus_are_cpus():
        count = accelerator.default_count()
        if count == 0:
            return [CPU] * stages
        if count < stages:
            shared = [stage * count // stages for stage in range(stages)]
            raise IndexError(
                f"{stages} stages need {stages} GPUs, but torch sees only {count}.\n"
                f"Use fewer stages, or let them share with devices={shared}."
            )
    return [parse_device(stage) for stage in range(stages)]
