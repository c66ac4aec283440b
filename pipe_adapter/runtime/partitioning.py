"""Group a model's layers into stages, while the pipe holds them under the model's own names."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import child_slots
from pipe_adapter.keys.layouts import LayerKey
from pipe_adapter.model.balance import PLAN_HINT, Balance, cut, parse_balance
from pipe_adapter.model.devices import CPU, Devices, parse_devices
from pipe_adapter.model.layers import is_plain_sequential, named_layers, splittable_layers
from pipe_adapter.model.placement import current_placement, device_of, recorded_names
from pipe_adapter.runtime.stage import Stage

# A layer may have one of these names, as it could before a pipe had such an attribute.
_NEWER_ATTRIBUTES = ("schedule", "rng", "exact", "clip_grad_norm_")


class Partitioning:
    """Checks everything and moves nothing."""

    stages: tuple[Stage, ...]
    devices: list[torch.device]
    keys: list[LayerKey]

    def __init__(
        self, module: nn.Sequential, balance: Balance | None, devices: Devices | None
    ) -> None:
        layers = splittable_layers(module)
        self._children = dict(layers)
        self._converted = balance is None and all(
            is_plain_sequential(child) and recorded_names(child) for _, child in layers
        )
        if self._converted:
            self._keep_stages(devices)
            return
        if balance is not None:
            sizes = parse_balance(balance, len(layers))
            self.devices = parse_devices(devices, len(sizes))
        elif devices is None:
            sizes, self.devices = current_placement(layers)
        else:
            raise ValueError(
                "devices needs a balance that says how many layers go on each, such as "
                f"balance=[2, 2].\n{PLAN_HINT}"
            )
        self.stages = tuple(Stage.of(group) for group in cut(layers, sizes))
        for stage in self.stages:
            stage.training = module.training
        self.keys = [LayerKey(name, name) for name, _ in layers]

    def _keep_stages(self, devices: Devices | None) -> None:
        """The children are stages already, made by ``convert_to_balance``."""
        children = self._children
        if devices is None:
            self.devices = [device_of(child, name) or CPU for name, child in children.items()]
        else:
            self.devices = parse_devices(devices, len(children))
        self.stages = tuple(torch_compat.twin(child, Stage) for child in children.values())
        self.keys = []
        for (path, child), stage in zip(children.items(), self.stages, strict=True):
            stage.names = recorded_names(child) or ()
            pairs = zip(stage.names, named_layers(child), strict=True)
            self.keys += [LayerKey(name, f"{path}.{slot}") for name, (slot, _) in pairs]

    def names_and_paths(self) -> list[str]:
        return [name for key in self.keys for name in key]

    def register_on(self, pipe: nn.Module) -> None:
        for name, child in self._children.items():
            if hasattr(pipe, name) and name not in _NEWER_ATTRIBUTES:
                raise ValueError(
                    f"A layer is named {name!r}, which is also an attribute of "
                    f"{type(pipe).__name__}. Give the layer another name."
                )
            child_slots(pipe)[name] = child

    def synchronised_with(self, pipe: nn.Module) -> tuple[Stage, ...]:
        """The stages, after a layer replaced in the pipe or in a stage is replaced in both."""
        for index, stage in enumerate(self.stages):
            self.synchronise(pipe, index, list(child_slots(stage)))
        return self.stages

    def synchronise(self, pipe: nn.Module, stage: int, names: Iterable[str]) -> None:
        """As :meth:`synchronised_with`, for some of one stage's layers."""
        held, slots = child_slots(pipe), child_slots(self.stages[stage])
        if self._converted:
            name = self._stage_names[stage]
            if held[name] is not self._children[name]:
                raise RuntimeError(
                    f"Stage {name} was replaced after the pipe was built.\n"
                    "Replace the layers in it instead, or build a new pipe."
                )
            return
        for name in names:
            if (layer := slots[name]) is not held[name]:
                newer = held[name] if layer is self._children[name] else layer
                slots[name] = held[name] = self._children[name] = newer

    @cached_property
    def _stage_names(self) -> list[str]:
        return list(self._children)
