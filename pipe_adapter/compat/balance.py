"""The old libraries' ``balance_by_time`` and ``balance_by_size``, on our exact solver."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.compat.torch_layers import unpacked
from pipe_adapter.model import options
from pipe_adapter.model.balance import cut
from pipe_adapter.model.devices import Device, parse_device, parse_devices, physical
from pipe_adapter.planning.solver import check_stages, partition
from pipe_adapter.runtime.task import as_one_argument

Arguments = Callable[[Any], tuple[Any, ...]]
Probe = Callable[[nn.Module, tuple[Any, ...], torch.device], tuple[Any, float]]


def balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: Any,
    *,
    timeout: float = 1.0,
    device: Device | None = None,
) -> list[int]:
    """The balance with the fastest slowest stage, by each layer's forward and backward time.

    Copies of the layers run on ``sample`` for about ``timeout`` seconds, on ``device``: by default
    the GPU, or the CPU if there is none.
    """
    return _by_time(partitions, module, sample, timeout, device, as_one_argument)


def balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Any,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device | None = None,
) -> list[int]:
    """The balance with the smallest largest stage, by each layer's memory.

    A layer costs one micro-batch's activations, plus ``param_scale`` times its parameters: 2 for
    SGD, 4 for Adam. ``input`` is a whole batch.
    """
    return _by_size(partitions, module, input, chunks, param_scale, device, as_one_argument)


def torch_balance_by_time(
    partitions: int,
    module: nn.Sequential,
    sample: Any,
    *,
    timeout: float = 1.0,
    device: Device | None = None,
) -> list[int]:
    """As :func:`balance_by_time`, but tuples are unpacked into arguments, as in torch's Pipe."""
    return _by_time(partitions, module, _as_inputs(sample), timeout, device, unpacked)


def torch_balance_by_size(
    partitions: int,
    module: nn.Sequential,
    input: Any,
    *,
    chunks: int = 1,
    param_scale: float = 2.0,
    device: Device | None = None,
) -> list[int]:
    """As :func:`balance_by_size`, but tuples are unpacked into arguments, as in torch's Pipe."""
    return _by_size(partitions, module, _as_inputs(input), chunks, param_scale, device, unpacked)


def block_partition(sequence: Sequence[float], partitions: int = 1) -> list[list[float]]:
    """Cut ``sequence`` into consecutive blocks, of which the largest sum is as small as can be."""
    return [list(block) for block in cut(sequence, partition(sequence, partitions))]


def _as_inputs(sample: Any) -> Any:
    return tuple(sample) if isinstance(sample, list) else sample


def _by_time(
    stages: int, module: Any, sample: Any, timeout: float, device: Any, arguments: Arguments
) -> list[int]:
    check_stages(stages, len(module))
    if any(parameter.grad is not None for parameter in module.parameters()):
        raise ValueError(
            "Some parameter already has a gradient, which each layer's copy would carry along.\n"
            "Balance before training, or call module.zero_grad(set_to_none=True) first."
        )
    sample = microbatch.split(sample, 1, 0, same_rows=False).pieces[0]  # Unwraps NoChunk.
    deadline = time.perf_counter() + timeout
    best = _measure(_seconds, module, sample, device, arguments)
    while time.perf_counter() < deadline:
        # The least time is the one that warm-up and other processes have disturbed least.
        best = list(map(min, best, _measure(_seconds, module, sample, device, arguments)))
    return partition(best, stages)


def _by_size(
    stages: int,
    module: Any,
    batch: Any,
    chunks: int,
    param_scale: float,
    device: Any,
    arguments: Arguments,
) -> list[int]:
    check_stages(stages, len(module))
    (rows,) = microbatch.split(batch, 1, 0, same_rows=False).rows
    # Two rows are the least that batch norm takes.
    few = microbatch.split(batch, math.ceil(rows / 2) or 1, 0, same_rows=False)
    scale = rows / options.parse_count(chunks, "chunks") / max(few.rows[0], 1)

    def size(layer: nn.Module, args: tuple[Any, ...], device: torch.device) -> tuple[Any, float]:
        output, activations = _activation_bytes(layer, args)
        return output, activations * scale + param_scale * sum(map(_bytes, layer.parameters()))

    return partition(_measure(size, module, few.pieces[0], device, arguments), stages)


def _measure(
    probe: Probe, module: Any, value: Any, device: Device | None, arguments: Arguments
) -> list[float]:
    """Probe a copy of each layer in turn. The model and the random generators stay as they are."""
    home = physical(parse_devices(None, 1)[0] if device is None else parse_device(device))

    def fresh(tensor: Tensor) -> Tensor:
        # A clone is no leaf, so the layer may write to it in place.
        return tensor.detach().to(home).requires_grad_(tensor.requires_grad).clone()

    costs = []
    with ExitStack() as restore, torch.random.fork_rng([]), torch.enable_grad():
        if accelerator.has_generator(home):
            restore.callback(accelerator.set_rng_state, accelerator.get_rng_state(home), home)
        for layer in module:
            stand_in = copy.deepcopy(layer).to(home).train()
            value, cost = probe(stand_in, arguments(tree.map_tensors(fresh, value)), home)
            costs.append(cost)
    return costs


def _seconds(layer: nn.Module, args: tuple[Any, ...], device: torch.device) -> tuple[Any, float]:
    start = _clock(device)
    output = layer(*args)
    results = [tensor for tensor in tree.tensors(output) if tensor.requires_grad]
    sources = [t for t in (*tree.tensors(args), *layer.parameters()) if t.requires_grad]
    if results and sources:
        # Naming the sources keeps backward from following a popped skip into an earlier layer.
        torch.autograd.grad(results, sources, [t.detach() for t in results], allow_unused=True)
    return output, _clock(device) - start


def _clock(device: torch.device) -> float:
    accelerator.synchronize(device)
    return time.perf_counter()


def _activation_bytes(layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, int]:
    """The layer's output, and the new memory that the output and the saved tensors hold."""
    kept: list[Tensor] = []
    with saved_tensors_hooks(lambda tensor: kept.append(tensor.detach()), lambda _: kept[0]):
        output = layer(*args)
    sizes: dict[int, int] = {}
    for tensor in (*kept, *tree.tensors(output)):
        sizes[storage_id(tensor)] = max(sizes.get(storage_id(tensor), 0), _bytes(tensor))
    for tensor in (*tree.tensors(args), *layer.parameters(), *layer.buffers()):
        sizes.pop(storage_id(tensor), None)
    return output, sum(sizes.values())


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
