"""Move stages to their devices, and read back where layers have been put."""

from collections.abc import Callable, Sequence
from itertools import groupby

import torch
from torch import Tensor, nn

from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import child_slots
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.model import lightning
from pipe_adapter.model.devices import CPU, physical
from pipe_adapter.model.layers import Pipeline
from pipe_adapter.model.ties import Slot, module_paths, tensor_slots

_RECORD = "pipe_adapter_stage"


def record_stage(stage: nn.Module, device: torch.device, names: Sequence[str]) -> None:
    """Note a stage's device, which its tensors may not show, and its layers' original names."""
    # Plain values, so that a pickle of the stage needs nothing but torch.
    setattr(stage, _RECORD, {"device": device, "names": list(names)})


def recorded_names(stage: nn.Module) -> list[str] | None:
    """The original names of the layers of a stage from ``convert_to_balance``, else None."""
    record = vars(stage).get(_RECORD)
    if record is None or len(record["names"]) != len(child_slots(stage)):
        return None
    return record["names"]


def device_of(layer: nn.Module, name: str) -> torch.device | None:
    """Where ``layer`` has been put; None if nothing tells."""
    found = {tensor.device for tensor, _ in tensor_slots([layer])}
    record = vars(layer).get(_RECORD)
    if record is not None and found <= {physical(record["device"])}:
        return record["device"]
    if len(found) > 1:
        raise ValueError(
            f"Layer {name!r} has tensors on several devices: {sorted(map(str, found))}.\n"
            "Move it to one, or pass balance and devices."
        )
    return next(iter(found), None)


def current_placement(
    layers: Sequence[tuple[str, nn.Module]],
) -> tuple[list[int], list[torch.device]]:
    """The balance and devices that leave ``layers`` where they are."""
    found = [device_of(layer, name) for name, layer in layers]
    last = next(filter(None, found), CPU)
    filled = [last := device or last for device in found]  # Stateless layers stay with the data.
    runs = [(len(list(run)), device) for device, run in groupby(filled)]
    return [size for size, _ in runs], [device for _, device in runs]


def unloaded_slots(stages: Sequence[nn.Module], devices: Sequence[torch.device]) -> list[Slot]:
    """Where a stage that is to compute holds a tensor without values."""
    metas = [slot for tensor, slots in tensor_slots(stages) if tensor.is_meta for slot in slots]
    return [slot for slot in metas if devices[slot.stage].type != "meta"]


def place(
    stages: Sequence[nn.Module], devices: Sequence[torch.device], *, keep_meta: bool = False
) -> None:
    """Move each stage to its device. A tied tensor stays one tensor, on its first stage's.

    With ``keep_meta``, tensors on the meta device stay there, for ``load_checkpoint`` to fill.
    """
    held, unloaded = tensor_slots(stages), unloaded_slots(stages, devices)
    if unloaded and not keep_meta:
        raise ValueError(
            f"{unloaded[0].path} of stage {unloaded[0].stage} is on the meta device, so it has no "
            "values to move.\nGive the model real tensors first, for example with "
            "module.to_empty(device='cpu') and load_state_dict."
        )
    hidden: list[Binding] = [(slot.table, slot.name, None) for slot in unloaded]
    hidden += [
        (child_slots(module), name, nn.Identity())
        for stage in stages
        for _, module in module_paths(stage)
        for name, child in child_slots(module).items()
        if isinstance(child, Pipeline)
    ]

    def move() -> None:
        # Last stage first, so that what several stages hold ends up where the first one is.
        for stage, device in reversed(list(zip(stages, devices, strict=True))):
            stage.to(physical(device))

    with_bindings(hidden, move)
    # A move makes new buffers, and on some backends new parameters, which undoes ties.
    for _, (first, *others) in held:
        for slot in others:
            slot.table[slot.name] = first.table[first.name]


def without_moves(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """What ``Module.to`` applies to each tensor, less a change of device.

    Trainers call ``.to(device)`` on whatever holds a pipeline, which would gather all its stages.
    """
    lightning.keep_optimizer_state_with_parameters()
    warned = False

    def cast(tensor: Tensor) -> Tensor:
        nonlocal warned
        probe = convert(torch.empty(0, dtype=tensor.dtype, device=tensor.device))
        if probe.device == tensor.device or tensor.is_meta:  # `to_empty` is no move.
            return convert(tensor)
        if not warned:
            warned = True
            warn(
                f"A module that holds a pipeline was moved to {probe.device}, but the stages stay "
                "on their own devices. To move them, build the pipeline with other devices=."
            )
        return tensor.to(probe.dtype)

    return cast
