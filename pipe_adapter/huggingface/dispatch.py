"""accelerate's ``device_map``: take one over, give it back, and publish our own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.model.devices import parse_device

DEVICE_MAP = "hf_device_map"


def read_device_map(model: nn.Module) -> dict[nn.Module, torch.device]:
    """The device of each module that the model's ``device_map`` names."""
    device_map = vars(model).get(DEVICE_MAP) or {}
    offloaded = [name for name, device in device_map.items() if device == "disk"]
    offloaded += [
        name for name, m in model.named_modules() if _is_offloaded(vars(m).get("_hf_hook"))
    ]
    if offloaded:
        raise ValueError(
            f"The model's device_map offloads {offloaded[0] or 'all of it'} to the disk or the "
            "CPU, but a pipeline keeps every weight on its stage's device.\nLoad the model in a "
            "smaller dtype or quantized, or give it more GPUs, or more of each with max_memory=."
        )
    modules = dict(model.named_modules(remove_duplicate=False))
    return {modules[name]: parse_device(d) for name, d in device_map.items() if name in modules}


def _is_offloaded(hook: Any) -> bool:
    return getattr(hook, "offload", False) or any(map(_is_offloaded, getattr(hook, "hooks", ())))


class Dispatch:
    """How accelerate had dispatched a model. Its hooks cannot be pickled, so they are made anew."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._device_map = vars(model).get(DEVICE_MAP)
        self._skip_keys = getattr(vars(model).get("_hf_hook"), "skip_keys", None)
        self._had_hooks = any("_hf_hook" in vars(module) for module in model.modules())

    def take_over(self, devices: Mapping[str, torch.device]) -> None:
        """Remove the hooks. ``Trainer`` learns from the map not to replicate or move the model."""
        if self._had_hooks:
            from accelerate.hooks import remove_hook_from_module

            remove_hook_from_module(self._model, recurse=True)
            for module in self._model.modules():
                if vars(module).get("forward") == type(module).forward.__get__(module):
                    del module.forward
        vars(self._model).pop(DEVICE_MAP, None)
        if any(d.type != "cpu" for d in devices.values()):
            vars(self._model)[DEVICE_MAP] = dict(devices)

    def give_back(self) -> None:
        vars(self._model).pop(DEVICE_MAP, None)
        if self._device_map is None:
            return
        vars(self._model)[DEVICE_MAP] = self._device_map
        if self._had_hooks:
            from accelerate import dispatch_model

            dispatch_model(self._model, self._device_map, skip_keys=self._skip_keys)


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
