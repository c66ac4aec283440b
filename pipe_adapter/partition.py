"""Turn ``balance`` and ``devices`` into the placed ``nn.Sequential`` that torch's Pipe takes."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils.torch_compat import TORCH_VERSION, rpc_is_started
from pipe_adapter.model import options
from pipe_adapter.model.balance import Balance, cut, parse_balance
from pipe_adapter.model.devices import Devices, parse_devices, physical
from pipe_adapter.model.layers import adopt_own_state, splittable_layers
from pipe_adapter.model.placement import place, record_stage
from pipe_adapter.model.ties import tensor_slots
from pipe_adapter.runtime.skip import skippables_in


def convert_to_balance(
    module: nn.Sequential, balance: Balance, devices: Devices | None = None
) -> nn.Sequential:
    """Group the layers of ``module`` into stages, and move each stage to its device.

    Stage ``i`` is an ``nn.Sequential`` of the next ``balance[i]`` layers, on ``devices[i]``. The
    layers are moved, not copied, and only once every argument has been checked. Give the result
    to :class:`Pipe`, or to torch's own Pipe on torch 2.3 and older.

    Raises:
        TypeError: ``module`` is no ``nn.Sequential``, or ``balance`` is not whole numbers.
        ValueError: ``balance`` does not fit, a device does not exist, or weights are tied across
            devices.
        IndexError: There are fewer devices than stages.
    """
    stages, targets = _stages(module, balance, devices)
    place(stages, targets)
    converted = nn.Sequential(*stages)
    adopt_own_state(module, converted)
    return converted


partition_model = convert_to_balance


def to_torch_pipe(
    module: nn.Sequential,
    balance: Balance,
    *,
    devices: Devices | None = None,
    chunks: int = 1,
    checkpoint: str = "except_last",
    deferred_batch_norm: bool = False,
) -> nn.Module:
    """Build torch's own ``torch.distributed.pipeline.sync.Pipe`` from fairscale's arguments.

    It needs torch 2.3 or older and a started RPC framework. Calling the result gives an RRef;
    ``.local_value()`` is the output.
    """
    if TORCH_VERSION > (2, 3):
        raise RuntimeError(
            f"torch removed its own Pipe in 2.4, and this is torch {torch.__version__}.\n"
            "Use pipe_adapter.Pipe with the same arguments in one process, or "
            "pipe_adapter.DistributedPipe across processes."
        )
    stages, targets = _stages(module, balance, devices)
    chunks = options.parse_count(chunks, "chunks")
    if checkpoint not in options.CHECKPOINT_MODES:
        raise ValueError(
            f"torch's Pipe takes checkpoint='always', 'except_last' or 'never', not {checkpoint!r}."
            "\nUse pipe_adapter.Pipe for a list of layers."
        )
    sync: Any = import_module("torch.distributed.pipeline.sync")
    if skippables_in(module):
        raise TypeError(
            "torch's Pipe cannot carry the skip connections of pipe_adapter.skip.\n"
            "Use pipe_adapter.Pipe."
        )
    if not rpc_is_started():
        raise RuntimeError(
            "torch's Pipe needs torch's RPC framework.\nCall torch.distributed.rpc.init_rpc("
            "'worker', rank=0, world_size=1) first, or use pipe_adapter.Pipe, which does not."
        )
    place(stages, targets)
    placed = [sync.WithDevice(s, physical(d)) for s, d in zip(stages, targets, strict=True)]
    return sync.Pipe(nn.Sequential(*placed), chunks, checkpoint, deferred_batch_norm)


def _stages(
    module: nn.Sequential, balance: Balance, devices: Devices | None
) -> tuple[list[nn.Sequential], list[torch.device]]:
    layers = splittable_layers(module)
    sizes = parse_balance(balance, len(layers))
    targets = parse_devices(devices, len(sizes))
    stages = []
    for group, device in zip(cut(layers, sizes), targets, strict=True):
        stage = nn.Sequential(*(layer for _, layer in group))
        stage.training = module.training
        record_stage(stage, device, [name for name, _ in group])
        stages.append(stage)
    _refuse_ties(stages, targets)
    return stages, targets


def _refuse_ties(stages: Sequence[nn.Module], devices: Sequence[torch.device]) -> None:
    for _, (first, *others) in tensor_slots(stages):
        for slot in others:
            if devices[slot.stage] != devices[first.stage]:
                raise ValueError(
                    f"{first.stage}.{first.path} on {devices[first.stage]} is tied to "
                    f"{slot.stage}.{slot.path} on {devices[slot.stage]}, but a tensor can be on "
                    "only one device.\nUse pipe_adapter.Pipe(module, balance, devices=...), which "
                    "keeps tied weights tied."
                )
