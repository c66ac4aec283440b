"""Decide where a model's modules go in one process, move them there, and move them back."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter.blocks import huggingface
from pipe_adapter.blocks.assignment import (
    Placement,
    assign_stages,
    default_balance,
    parse_block_balance,
)
from pipe_adapter.blocks.finding import parents
from pipe_adapter.blocks.huggingface.dispatch import read_device_map
from pipe_adapter.split.balance import Balance, as_list
from pipe_adapter.split.devices import Devices, parse_devices, physical
from pipe_adapter.split.placement import place

ModuleDevices = dict[nn.Module, torch.device]


@dataclass
class ModelLayout:
    balance: list[int]
    devices: list[torch.device]
    """Each stage's."""
    modules: ModuleDevices
    """Where each module's own tensors go, with the earliest stage's modules first."""


def choose_layout(
    model: nn.Module,
    blocks: Sequence[str],
    balance: Balance | None,
    devices: Devices | None,
    placement: Placement | None,
) -> ModelLayout:
    """Follow the arguments, else the placement that the model has, else share it out evenly."""
    now = current_devices(model)
    runs = [(len(list(run)), d) for d, run in groupby(now[model.get_submodule(b)] for b in blocks)]
    found_balance, found = [size for size, _ in runs], [device for _, device in runs]
    is_placed = len(set(now.values())) > 1

    named = None if devices is None else as_list(devices, "devices", "[0, 1]")
    if balance is not None:
        sizes = parse_block_balance(balance, blocks)
        keeps_devices = named is None and is_placed and len(found) == len(sizes)
        chosen = found if keeps_devices else parse_devices(named, len(sizes))
    elif is_placed and (named is None or parse_devices(named, len(named)) == found):
        sizes, chosen = found_balance, found
    else:
        count = min(accelerator.default_count(), len(blocks)) if named is None else len(named)
        chosen = parse_devices(named, max(1, count))
        sizes = default_balance(model, blocks, len(chosen))

    # What was fitted into the devices' memory stays, even on a device that has no block.
    stays = is_placed and (sizes, chosen) == (found_balance, found)
    modules: ModuleDevices = {}
    seen: set[Tensor] = set()
    stages = assign_stages(model, blocks, sizes, placement)
    for name in sorted(stages, key=stages.__getitem__):
        module, paths = model.get_submodule(name), (name, *parents(name))
        is_directed = any(path in blocks or path in (placement or ()) for path in paths)
        held = set(own_tensors(module))
        is_free = stays and not is_directed and seen.isdisjoint(held)
        modules.setdefault(module, now[module] if is_free else chosen[stages[name]])
        seen |= held
    return ModelLayout(sizes, chosen, modules)


def current_devices(model: nn.Module) -> ModuleDevices:
    """Where each module is now. One with no tensor is where its parent is."""
    mapped = read_device_map(huggingface.base_model(model))
    found: ModuleDevices = {}

    def visit(module: nn.Module, outer: torch.device) -> None:
        # Only the map can tell the workers cpu:0 and cpu:1 apart.
        device = mapped.get(module, outer)
        held = chain(own_tensors(module), module.parameters(), module.buffers())
        tensor = next((tensor for tensor in held if not tensor.is_meta), None)
        if tensor is not None and tensor.device != physical(device):
            device = tensor.device
        found[module] = device
        for child in module.children():
            if child not in found:
                visit(child, device)

    visit(model, next(iter(mapped.values()), torch.device("cpu")))
    return found


def with_descendants(model: nn.Module, devices: ModuleDevices) -> ModuleDevices:
    """Add the modules that have come since, such as LoRA's. Each goes with what it wraps."""
    found = dict(devices)
    for module in model.modules():
        for child in module.children():
            if child not in found:
                wrapped = (found[inner] for inner in child.modules() if inner in found)
                found[child] = next(wrapped, found[module])
    return found


def move(model: nn.Module, devices: ModuleDevices) -> None:
    """Put each module on its device. A tied tensor goes to the one that comes first."""
    targets = with_descendants(model, devices)
    groups: dict[torch.device, nn.ModuleList] = {d: nn.ModuleList() for d in targets.values()}
    for part, device in _parts(model, targets):
        groups[device].append(part)
    place(list(groups.values()), list(groups), keep_meta=True)


def _parts(module: nn.Module, targets: ModuleDevices) -> Iterator[tuple[nn.Module, torch.device]]:
    """The largest modules that go to one device whole, and the own tensors of those above them."""
    device = targets[module]
    if all(targets[inner] == device for inner in module.modules()):
        yield module, device
        return
    childless = torch_compat.twin(module, nn.Module)
    vars(childless).update(_modules={})
    yield childless, device
    for child in module.children():
        yield from _parts(child, targets)


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(recurse=False), module.buffers(recurse=False))
