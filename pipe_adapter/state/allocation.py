"""Give memory to the tensors of a model that was built on the meta device, where each belongs."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import buffer_slots, is_persistent, parameter_slots
from pipe_adapter._utils.undo import Undo
from pipe_adapter.blocks.layout import with_descendants
from pipe_adapter.blocks.offload.weights import offloadable, pinned_like
from pipe_adapter.blocks.pipeline import pipeline_of
from pipe_adapter.huggingface.empty import complete_empty_model
from pipe_adapter.keys.renaming import join, some
from pipe_adapter.model.devices import CPU, physical
from pipe_adapter.pipe import Pipe


def complete(model: nn.Module, undo: Undo) -> None:
    """Fill in what no checkpoint holds, such as rotary frequencies, or say that it is missing."""
    empty = [
        (module, table, name, tensor)
        for module in model.modules()
        for table in (parameter_slots(module), buffer_slots(module))
        for name, tensor in table.items()
        if tensor is not None and tensor.is_meta
    ]
    if not empty:
        return
    undo.bind((table, name, tensor) for _, table, name, tensor in empty)
    complete_empty_model(model)
    devices = _devices(model)
    for module, table, name, tensor in empty:
        if not (value := table[name]).is_meta:
            table[name] = tensor
            _become(tensor, value.detach().to(devices.get(module, CPU)), undo)
    unsaved = [
        join(path, name)
        for path, module in model.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.is_meta and not is_persistent(module, name)
    ]
    if unsaved:
        raise ValueError(
            f"no checkpoint holds {some(unsaved)}, which are on the meta device and not persistent."
            "\nCreate these buffers on the CPU, or register them with persistent=True."
        )


def allocate(model: nn.Module, tensors: Collection[Tensor], undo: Undo) -> None:
    """Put these meta tensors on the device of the first stage that holds each, or on the CPU."""
    wanted, devices, offloaded = set(tensors), _devices(model), _offloaded(model)
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if tensor in wanted and tensor.is_meta:
                if tensor in offloaded:
                    _become(tensor, pinned_like(tensor), undo)
                else:
                    _become(tensor, torch.empty_like(tensor, device=devices.get(module, CPU)), undo)


def _offloaded(model: nn.Module) -> set[Tensor]:
    return {
        weight
        for pipeline in set(filter(None, map(pipeline_of, model.modules())))
        if pipeline.streamer is not None
        for weights in offloadable(pipeline.model, list(pipeline.streamer.blocks)).values()
        for weight in weights
    }


def _devices(model: nn.Module) -> dict[nn.Module, torch.device]:
    devices: dict[nn.Module, torch.device] = {}
    for pipe in model.modules():  # A pipe within another comes later, and has the last word.
        if (pipeline := pipeline_of(pipe)) is not None:
            found = with_descendants(pipeline.model, pipeline.layout.modules)
            devices.update({module: physical(device) for module, device in found.items()})
        elif isinstance(pipe, Pipe):
            for stage, device in reversed(list(zip(pipe.partitions, pipe.devices, strict=True))):
                devices.update(dict.fromkeys(stage.modules(), physical(device)))
    return devices


def _become(tensor: Tensor, value: Tensor, undo: Undo) -> None:
    """It stays the same object, so its ties hold and an optimizer that has it goes on working."""
    if value.is_meta:
        raise ValueError(
            "the pipe's stages are on the meta device, which keeps no values.\n"
            "Build it with balance and devices."
        )
    if not hasattr(torch.utils, "swap_tensors"):
        raise ValueError(
            f"torch {torch.__version__} cannot load into a model on the meta device.\n"
            "Use torch 2.3 or later, or call module.to_empty(device=...) first."
        )
    if isinstance(tensor, nn.Parameter):
        value = nn.Parameter(value, tensor.requires_grad)
    vars(value).update(vars(tensor))
    undo.later(lambda: tensor.is_meta or torch.utils.swap_tensors(tensor, value))
    torch.utils.swap_tensors(tensor, value)
