"""Decide where a model's modules go in one process, move them there, and move them back."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, cycle, groupby

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface, schedules
from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter.blocks.assignment import (
    Placement,
    assign_stages,
    default_balance,
    interleaved_balance,
    parse_block_balance,
)
from pipe_adapter.blocks.finding import parents
from pipe_adapter.huggingface.dispatch import offloaded_modules, read_device_map
from pipe_adapter.model.balance import Balance, as_list
from pipe_adapter.model.devices import CPU, Devices, parse_devices, physical
from pipe_adapter.model.placement import place

ModuleDevices = dict[nn.Module, torch.device]
_Part = tuple[nn.Module, torch.device]


@dataclass
class ModelLayout:
    balance: list[int]
    devices: list[torch.device]
    """Each stage's."""
    modules: ModuleDevices
    """Where each module's own tensors go, with the earliest stage's modules first."""
    offloaded: tuple[str, ...] = ()
    """The blocks whose frozen weights stay in host memory."""


def choose_layout(
    model: nn.Module,
    blocks: Sequence[str],
    balance: Balance | None,
    devices: Devices | None,
    placement: Placement | None,
    schedule: str = "1f1b",
) -> ModelLayout:
    """Follow the arguments, else the model's own placement, else share out its time evenly."""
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
    is_dealt = is_placed and chosen == found and len(set(found)) < len(found)
    if schedule == "interleaved" and balance is None and len(set(chosen)) > 1 and not is_dealt:
        sizes, chosen = _deal(model, blocks, chosen)

    # What was fitted into the devices' memory stays, even on a device that has no block.
    stays = is_placed and (sizes, chosen) == (found_balance, found)
    kept = now if stays else {}
    return ModelLayout(
        sizes, chosen, _module_devices(model, blocks, sizes, chosen, placement, kept)
    )


def offloading_layout(
    model: nn.Module,
    blocks: Sequence[str],
    balance: Balance | None,
    devices: Devices | None,
    placement: Placement | None,
) -> ModelLayout:
    """Make each offloaded block a stage. With no ``balance``, deal those out in rounds."""
    now = current_devices(model)
    executing = offloaded_modules(huggingface.base_model(model))
    # accelerate has fitted the rest of the model into the GPUs, so that stays where it is.
    kept = {m: d for m, d in now.items() if d != CPU and m not in executing} if executing else {}
    offloaded = tuple(
        name for name in blocks if not all(m in kept for m in model.get_submodule(name).modules())
    )
    if devices is None:
        found = dict.fromkeys([*now.values(), *executing.values()])
        devices = [device for device in found if device != CPU] if len(found) > 1 else None
    named = None if devices is None else as_list(devices, "devices", "[0, 1]")
    if balance is None:
        count = accelerator.default_count() if named is None else len(named)
        turns = cycle(dict.fromkeys(parse_devices(named, max(1, count))))
        sizes = [1] * len(blocks)
        chosen = [next(turns) if b in offloaded else now[model.get_submodule(b)] for b in blocks]
    else:
        sizes = parse_block_balance(balance, blocks)
        chosen = parse_devices(named, len(sizes))

    # The head goes where the logits are wanted, since they would take longer to copy than to make.
    head = huggingface.output_embeddings(model)
    for module in head.modules() if head is not None else ():
        kept.setdefault(module, chosen[0])
    modules = _module_devices(model, blocks, sizes, chosen, placement, kept)
    of_blocks = (device for size, device in zip(sizes, chosen, strict=True) for _ in range(size))
    keys = zip(of_blocks, (name if name in offloaded else None for name in blocks), strict=True)
    stages = [(len(list(run)), device) for (device, _), run in groupby(keys)]
    if head is not None and modules[head] != stages[-1][1]:
        stages.append((0, modules[head]))
    return ModelLayout([size for size, _ in stages], [d for _, d in stages], modules, offloaded)


def _module_devices(
    model: nn.Module,
    blocks: Sequence[str],
    balance: Sequence[int],
    devices: Sequence[torch.device],
    placement: Placement | None,
    kept: ModuleDevices,
) -> ModuleDevices:
    """Each module's stage's device; or the one in ``kept``, if no argument places the module."""
    modules: ModuleDevices = {}
    stages = assign_stages(model, blocks, balance, placement)
    for name in sorted(stages, key=stages.__getitem__):
        module, paths = model.get_submodule(name), (name, *parents(name))
        is_directed = any(path in blocks or path in (placement or ()) for path in paths)
        is_kept = module in kept and not is_directed
        modules.setdefault(module, kept[module] if is_kept else devices[stages[name]])
    return modules


def _deal(
    model: nn.Module, blocks: Sequence[str], devices: list[torch.device]
) -> tuple[list[int], list[torch.device]]:
    """An interleaved layout. ``devices`` has each device once, or the rounds that are wanted."""
    schedules.check("interleaved", devices)
    distinct = list(dict.fromkeys(devices))
    rounds = len(devices) // len(distinct)
    balance = interleaved_balance(model, blocks, len(distinct), rounds if rounds > 1 else None)
    return balance, distinct * (len(balance) // len(distinct))


def current_devices(model: nn.Module) -> ModuleDevices:
    """Where each module is now. One with no tensor is where its parent is."""
    mapped = read_device_map(huggingface.base_model(model))
    offloaded = offloaded_modules(huggingface.base_model(model))
    found: ModuleDevices = {}

    def visit(module: nn.Module, outer: torch.device) -> None:
        # Only the map can tell the workers cpu:0 and cpu:1 apart.
        device = mapped.get(module, outer)
        held = chain(own_tensors(module), module.parameters(), module.buffers())
        tensor = next((tensor for tensor in held if not tensor.is_meta), None)
        if module in offloaded:
            device = CPU
        elif tensor is not None and tensor.device != physical(device):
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
    devices_in_order = list(dict.fromkeys(targets.values()))
    parts = sorted(_parts(model, targets), key=lambda part: devices_in_order.index(part[1]))
    holders = Counter(tensor for part, _ in parts for tensor in _tensors(part))
    tied = [part for part in parts if any(holders[tensor] > 1 for tensor in _tensors(part[0]))]
    # `place` moves the last part first, and leaves a tied tensor with the first that holds it.
    ordered = tied + _in_moving_order([part for part in parts if part not in tied])[::-1]
    place([part for part, _ in ordered], [device for _, device in ordered], keep_meta=True)


def _in_moving_order(parts: Sequence[_Part]) -> list[_Part]:
    """The next part always goes to the device that has gained least, so none fills up meanwhile."""
    waiting: dict[torch.device, list[_Part]] = {}
    for part in parts:
        waiting.setdefault(physical(part[1]), []).append(part)
    gained: Counter[torch.device] = Counter()
    ordered = []
    while targets := [device for device in waiting if waiting[device]]:
        target = min(targets, key=gained.__getitem__)
        # It comes from the device that has gained most, which makes room there.
        part = max(waiting[target], key=lambda part: _most_gained(part[0], gained))
        waiting[target].remove(part)
        ordered.append(part)
        for tensor in _tensors(part[0]):
            size = 0 if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()
            gained[tensor.device] -= size
            gained[target] += size
    return ordered


def _most_gained(module: nn.Module, gained: Counter[torch.device]) -> int:
    first = next(_tensors(module), None)
    return 0 if first is None else gained[first.device]


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return chain(module.parameters(), module.buffers())


def _parts(module: nn.Module, targets: ModuleDevices) -> Iterator[_Part]:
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
