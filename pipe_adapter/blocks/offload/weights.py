"""Find the weights that stay in host memory, and put them there."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.torch_compat import parameter_slots
from pipe_adapter._utils.undo import with_bindings
from pipe_adapter.huggingface import quantization
from pipe_adapter.model.devices import CPU


def offloadable(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[nn.Module, list[Tensor]]:
    """Each block's frozen parameters, less those that any other part of the model holds too."""
    inside = {module for block in blocks for module in block.modules()}
    holders = Counter(parameter for block in blocks for parameter in block.parameters())
    holders.update(
        parameter
        for module in model.modules()
        # cuDNN moves a recurrent layer's weights into one buffer of its own.
        if module not in inside or isinstance(module, nn.RNNBase)
        for parameter in module.parameters(recurse=False)
    )
    return {
        block: [
            parameter
            for parameter in block.parameters()
            if not (parameter.requires_grad or nn.parameter.is_lazy(parameter))
            if holders[parameter] == 1
        ]
        for block in blocks
    }


def check_can_offload(
    model: nn.Module, blocks: Sequence[nn.Module], devices: Sequence[torch.device]
) -> None:
    weights = {weight for own in offloadable(model, blocks).values() for weight in own}
    if not weights:
        raise ValueError(
            "There is nothing to offload, as the blocks have no frozen weights of their own, and "
            "trained weights stay on the GPUs.\nAdd LoRA first; or for inference, call "
            "model.requires_grad_(False)."
        )
    if all(device.type == "cpu" for device in devices):
        return
    if not all(map(accelerator.has_streams, devices)):
        raise ValueError(
            f"offload=True streams weights to GPUs, but devices has "
            f"{next(d for d in devices if not accelerator.has_streams(d))}.\nName only GPUs."
        )
    if not torch_compat.READS_SAVED_TENSORS_HOOKS:
        raise RuntimeError(f"offload=True needs torch 2.8 or later, not {torch.__version__}.")
    for name, weight in model.named_parameters():
        if weight in weights and (obstacle := _obstacle(weight)):
            raise ValueError(f"offload=True cannot stream {name}, {obstacle}")


def _obstacle(weight: Tensor) -> str | None:
    if quantization.is_4bit(weight):
        return quantization.obstacle_to_copying(weight)
    if type(weight) is not nn.Parameter or weight.layout != torch.strided or weight.is_quantized:
        return (
            f"a {type(weight).__name__} that is no plain, dense tensor.\n"
            "Load the model unquantized, or in 4 bits with bitsandbytes."
        )
    return None


def offload(
    model: nn.Module, blocks: Mapping[nn.Module, torch.device], place: Callable[[], None]
) -> None:
    """Pin the blocks' frozen weights, and call ``place``, which sees only the other tensors."""
    found = offloadable(model, list(blocks))
    for block, weights in found.items():
        for tensor in streamed_tensors(weights):
            pin(tensor)
        for weight in weights:
            quantization.move_tables(weight, blocks[block])
    hidden = {weight for weights in found.values() for weight in weights}
    tables = (parameter_slots(module) for block in blocks for module in block.modules())
    with_bindings([(t, name, None) for t in tables for name in t if t[name] in hidden], place)


def settle(
    model: nn.Module, blocks: Mapping[nn.Module, torch.device]
) -> dict[nn.Module, list[Tensor]]:
    """Return each block's offloaded weights, and move what else it has on the CPU to its GPU.

    That is a weight that has been unfrozen, or an adapter that peft has put beside an offloaded
    weight. An optimizer may hold it already, so it stays the same object.
    """
    found = offloadable(model, list(blocks))
    for block, device in blocks.items():
        found[block] = [weight for weight in found[block] if weight.is_cpu]
        for tensor in {*block.parameters(), *block.buffers()}.difference(found[block]):
            if tensor.is_cpu:
                torch_compat.set_data(tensor, tensor.data.to(device))
    return found


def streamed_tensors(weights: Iterable[Tensor]) -> Iterator[Tensor]:
    """``weights``, and the scales of the quantized ones."""
    for weight in weights:
        yield weight
        yield from quantization.scales_of(weight)


def pin(tensor: Tensor) -> None:
    """Move ``tensor`` into pinned host memory, from which a GPU copies while the host goes on."""
    if not tensor.is_meta and not (tensor.is_cpu and tensor.is_pinned()):
        with torch.inference_mode(tensor.is_inference()), torch_compat.unobserved():
            torch_compat.set_data(tensor, pinned_like(tensor).copy_(tensor.data))


def pinned_like(tensor: Tensor) -> Tensor:
    with torch_compat.unobserved():
        return torch.empty_like(tensor, device=CPU, pin_memory=True)
