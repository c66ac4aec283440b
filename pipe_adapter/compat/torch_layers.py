"""The containers that torch's Pipe came with, and how it grouped layers into stages."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.errors import warn
from pipe_adapter.compat.dialect import also_runtime_error, read_layout, warn_of_ignored_code
from pipe_adapter.model.balance import Balance, cut, whole_number
from pipe_adapter.model.devices import CPU, Device, Devices, gpus_are_cpus, parse_device
from pipe_adapter.model.layers import named_layers
from pipe_adapter.model.placement import device_of, place, record_stage, recorded_names


def unpacked(value: Any) -> tuple[Any, ...]:
    """The arguments that torch's Pipe makes of one layer's output for the next."""
    return value if isinstance(value, tuple) else (value,)


class PipeSequential(nn.Sequential):
    """An ``nn.Sequential`` that takes several inputs, and unpacks tuples between its layers."""

    def forward(self, *inputs: Any) -> Any:
        value: Any = inputs
        for layer in self:
            value = layer(*unpacked(value))
        return value


class WithDevice(nn.Module):
    """Tells ``TorchPipe`` to run ``module`` on ``device``, whether or not it has parameters."""

    def __init__(self, module: nn.Module, device: Device) -> None:
        super().__init__()
        index = whole_number(device)
        self._module = module
        self._device = torch.device(device if index is None else f"{accelerator.kind()}:{index}")

    @property
    def module(self) -> nn.Module:
        return self._module

    @property
    def device(self) -> torch.device:
        return self._device

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._module(*args, **kwargs)


def partition_model(
    module: Iterable[nn.Module], balance: Balance, devices: Devices | None = None
) -> nn.Sequential:
    """Like ``convert_to_balance``, but as torch's did, it takes any list of layers, tied or not."""
    if isinstance(module, nn.Sequential):
        warn_of_ignored_code(module, PipeSequential)
        layers = named_layers(module)
    else:
        layers = named_layers(nn.Sequential(*module))
    sizes, targets = read_layout(len(layers), balance, devices)
    stages = []
    for group, device in zip(cut(layers, sizes), targets, strict=True):
        stages.append(nn.Sequential(*(layer for _, layer in group)))
        record_stage(stages[-1], device, [name for name, _ in group])
    place(stages, targets)
    return nn.Sequential(*stages)


@dataclass
class Group:
    """The children that make up one stage."""

    device: torch.device
    names: list[str] = field(default_factory=list)


def group_by_device(module: nn.Sequential) -> list[Group]:
    """Neighbours on one GPU share a stage. A child on the CPU, or with no parameters, is alone."""
    holders = Counter(id(p) for child in module for p in child.parameters())
    groups: list[Group] = []
    previous = None
    for name, child in named_layers(module):
        seen = _device_seen(child, name, holders)
        is_gpu = seen.type != "cpu" or (gpus_are_cpus() and seen.index is not None)
        if seen != previous or not is_gpu:
            groups.append(Group(_device_noted(child, name) or seen))
        groups[-1].names.append(name)
        previous = seen
    return groups


def _device_noted(child: nn.Module, name: str) -> torch.device | None:
    """Where ``partition_model`` put a stage: tensors forget ``cpu:1``, and it may have none."""
    with suppress(ValueError):  # It holds a weight that is tied to another device.
        return device_of(child, name) if recorded_names(child) else None
    return None


def _device_seen(child: nn.Module, name: str, holders: Counter[int]) -> torch.device:
    if isinstance(child, WithDevice):
        with also_runtime_error():
            return parse_device(child.device)
    # A tied weight is in only one of its holders' places, so it counts only if nothing else does.
    homes = _parameter_devices(child, name)
    own = {device for key, device in homes.items() if holders[key] == 1}
    if len(own) > 1:
        raise ValueError(
            f"Layer {name!r} should have all parameters on a single device, but they are on "
            f"{sorted(map(str, own))}.\nMove it to one with .to(), or wrap it in WithDevice."
        )
    return next(iter(own or homes.values()), CPU)


def _parameter_devices(child: nn.Module, name: str) -> dict[int, torch.device]:
    """By id. Under ``--cpu`` it is the modules that know which GPU they were sent to."""
    if not gpus_are_cpus():
        return {id(p): p.device for p in child.parameters()}
    noted = _device_noted(child, name)
    return {
        id(p): noted or device_of(module, name) or CPU
        for module in child.modules()
        for p in module.parameters(recurse=False)
    }


def opened_children(module: nn.Sequential) -> dict[str, Sequence[tuple[str, nn.Module]]]:
    """The layers that each child brings to its stage, under their names in the plain model."""
    children = {name: unwrapped(child) for name, child in named_layers(module)}
    originals = [name for child in children.values() for name in recorded_names(child) or ()]
    was_partitioned = len(set(originals)) == len(originals) and all(
        map(recorded_names, children.values())
    )
    opened: dict[str, Sequence[tuple[str, nn.Module]]] = {}
    for name, child in children.items():
        if isinstance(child, nn.Sequential):
            _warn_before_opening(child, name)
            names = recorded_names(child) if was_partitioned else None
            names = names or [f"{name}.{slot}" for slot, _ in named_layers(child)]
            opened[name] = list(zip(names, child, strict=True))
        else:
            opened[name] = [(name, child)]
    return opened


def unwrapped(child: nn.Module) -> nn.Module:
    return child.module if isinstance(child, WithDevice) else child


def _warn_before_opening(child: nn.Sequential, name: str) -> None:
    warn_of_ignored_code(child, PipeSequential)
    if len(list(child.children())) != len(child):
        warn(
            f"Layer {name!r} lists one module more than once. It runs each time, as in the plain "
            "model, but torch's Pipe ran it only the first time. For the old numbers and state "
            "keys, take out the repeats."
        )
