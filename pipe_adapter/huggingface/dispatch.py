"""accelerate's ``device_map``: take one over, give it back, and publish our own."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.model.devices import CPU, parse_device
from pipe_adapter.model.ties import Slot, tensor_slots

DEVICE_MAP = "hf_device_map"


def read_device_map(model: nn.Module) -> dict[nn.Module, torch.device]:
    """The device of each module that the model's ``device_map`` names."""
    device_map = vars(model).get(DEVICE_MAP) or {}
    modules = dict(model.named_modules(remove_duplicate=False))
    on_disk = [name for name, device in device_map.items() if device == "disk"]
    on_disk += [name for name, m in modules.items() if _reads_from_disk(_offloading_hook(m))]
    if on_disk:
        raise ValueError(
            f"The model's device_map offloads {on_disk[0] or 'all of it'} to the disk, but a "
            "pipeline keeps every weight on a GPU or in host memory.\nGive it more of either with "
            "max_memory=, or load the model in a smaller dtype or quantized."
        )
    return {modules[name]: parse_device(d) for name, d in device_map.items() if name in modules}


def offloaded_modules(model: nn.Module) -> dict[nn.Module, torch.device]:
    """The modules whose weights accelerate keeps off the GPUs, each with the device it runs on."""
    hooks = {module: _offloading_hook(module) for module in model.modules()}
    return {
        inner: parse_device(hook.execution_device or 0)
        for module, hook in hooks.items()
        if hook is not None
        for inner in (module.modules() if hook.place_submodules else [module])
    }


def _offloading_hook(module: nn.Module) -> Any:
    hook = vars(module).get("_hf_hook")
    return next((h for h in getattr(hook, "hooks", [hook]) if getattr(h, "offload", False)), None)


def _reads_from_disk(hook: Any) -> bool:
    """``disk_offload`` leaves no ``device_map``."""
    weights = getattr(hook, "weights_map", None)
    while hasattr(weights, "dataset"):  # A view of the keys with one prefix.
        weights = weights.dataset  # type: ignore[union-attr]
    return bool(getattr(weights, "index", None))


def _remove_hooks(model: nn.Module) -> None:
    """Offloaded weights come back on the CPU, in the memory that accelerate had for them."""
    from accelerate.hooks import remove_hook_from_module

    ties = [slots for _, slots in tensor_slots([model]) if len(slots) > 1]
    hooks = list(filter(None, map(_offloading_hook, model.modules())))
    for hook in hooks:  # Otherwise those that were once on the meta device would stay there.
        hook.original_devices = dict.fromkeys(hook.original_devices, CPU)
    remove_hook_from_module(model, recurse=True)
    for module in model.modules():
        if vars(module).get("forward") == type(module).forward.__get__(module):
            del module.forward
    if hooks:  # accelerate makes a parameter of its own for each name of a tied weight.
        by_memory: dict[Hashable, list[Slot]] = defaultdict(list)
        for tensor, slots in tensor_slots([model]):
            if isinstance(tensor, nn.Parameter) and tensor.numel() and not tensor.is_meta:
                by_memory[tensor.data_ptr(), tensor.shape, tensor.stride()] += slots
        for first, *others in (*ties, *by_memory.values()):
            for slot in others:
                slot.table[slot.name] = first.table[first.name]


class Dispatch:
    """How accelerate had dispatched a model. Its hooks cannot be pickled, so they are made anew."""

    _main_device: torch.device | None = None
    """Where its offloaded modules ran, if it had any."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._device_map = vars(model).get(DEVICE_MAP)
        self._skip_keys = getattr(vars(model).get("_hf_hook"), "skip_keys", None)
        self._had_hooks = any("_hf_hook" in vars(module) for module in model.modules())
        self._main_device = next(iter(offloaded_modules(model).values()), None)

    def take_over(self, devices: Mapping[str, torch.device]) -> None:
        """Remove the hooks. ``Trainer`` learns from the map not to replicate or move the model."""
        if self._had_hooks:
            _remove_hooks(self._model)
        vars(self._model).pop(DEVICE_MAP, None)
        if any(d.type != "cpu" for d in devices.values()):
            vars(self._model)[DEVICE_MAP] = dict(devices)

    def give_back(self) -> None:
        vars(self._model).pop(DEVICE_MAP, None)
        if self._device_map is not None:
            vars(self._model)[DEVICE_MAP] = self._device_map
        if not self._had_hooks:
            return
        from accelerate import cpu_offload, dispatch_model

        if self._device_map is not None:
            main = {} if self._main_device is None else {"main_device": str(self._main_device)}
            dispatch_model(self._model, self._device_map, skip_keys=self._skip_keys, **main)
        elif self._main_device is not None:
            cpu_offload(self._model, self._main_device)


def device_map_of(
    module: nn.Module, devices: Mapping[nn.Module, torch.device], blocks: set[nn.Module]
) -> dict[str, torch.device]:
    """A ``device_map`` with an entry for each block, and for each largest part beside them."""
    if module in blocks or blocks.isdisjoint(module.modules()):
        return {"": devices[module]}
    own = {**torch_compat.parameter_slots(module), **torch_compat.buffer_slots(module)}
    entries = {name: devices[module] for name, tensor in own.items() if tensor is not None}
    for name, child in module.named_children():
        for path, device in device_map_of(child, devices, blocks).items():
            entries[f"{name}.{path}" if path else name] = device
    return entries
