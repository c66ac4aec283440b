"""Cut a whole model into stages, as every rank does alike before it keeps its own."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from pipe_adapter.blocks.assignment import Placement, default_balance, parse_block_balance
from pipe_adapter.blocks.finding import Blocks, parse_blocks
from pipe_adapter.blocks.replay import ReplayedModel
from pipe_adapter.distributed.replicas import Sharded
from pipe_adapter.model.balance import cut, parse_balance
from pipe_adapter.model.layers import Pipeline, splittable_layers
from pipe_adapter.model.ties import Slot, tensor_slots
from pipe_adapter.runtime.skip import skip_routes
from pipe_adapter.runtime.stage import Stage


@dataclass
class StagedModel:
    model: nn.Module
    balance: list[int]
    names: list[str]
    """The layers or blocks that ``balance`` counts."""
    stages: list[nn.Module]
    tensors: list[tuple[Tensor, list[Slot]]]
    """Each parameter and buffer, with a slot for each of its names and each stage that needs it."""
    skip_keys: list[Any]
    """The keys of the skip connections, in an order that all ranks have."""
    replayed: ReplayedModel | None = None
    """For a model that is not run as an ``nn.Sequential``, what replays its own forward."""


def counted_names(module: Any, blocks: Blocks | None, *, layered: bool) -> list[str]:
    """What ``balance`` counts. Stages of a ``layered`` model just call its layers in order."""
    if layered:
        return [name for name, _ in splittable_layers(module)]
    if not isinstance(module, nn.Module):
        raise TypeError(f"module must be an nn.Module, but it is a {type(module).__name__}.")
    if isinstance(module, Pipeline):
        raise TypeError("module is a pipe already. Pass the model that it was made from.")
    return parse_blocks(module, blocks)


def cut_model(
    module: nn.Module,
    names: list[str],
    balance: list[int] | int,
    placement: Placement | None,
    *,
    layered: bool,
) -> StagedModel:
    """Cut by ``balance``, or into that many stages with about as many parameters each."""
    if isinstance(balance, int):
        balance = default_balance(module, names, balance)
    if layered:
        balance = parse_balance(balance, len(names))
        stages: list[nn.Module] = [Stage.of(s) for s in cut(splittable_layers(module), balance)]
        skip_keys = [key for key, _, _ in skip_routes(stages)]
        return StagedModel(module, balance, names, stages, tensor_slots(stages), skip_keys)
    balance = parse_block_balance(balance, names)
    replayed = ReplayedModel(module, names, balance, placement)
    tensors = [
        (tensor, [slot._replace(stage=s) for slot in slots for s in replayed.holders[slot.path]])
        for tensor, slots in tensor_slots([module])
    ]
    return StagedModel(module, balance, names, list(replayed.stages), tensors, [], replayed)


def check_distributable(staged: StagedModel, *, sharded: bool) -> None:
    """Refuse what separate processes would get wrong. Every rank comes to the same result."""
    module = staged.model
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    if own and staged.replayed is None:
        raise ValueError(
            f"{own[0][0]} is registered on the nn.Sequential itself, so it belongs to no stage.\n"
            "Register it on a layer."
        )
    saved = set(map(id, module.state_dict(keep_vars=True).values()))
    for tensor, (slot, *_) in staged.tensors:
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{slot.path} belongs to a lazy layer, and has no shape yet.\n"
                "Run the model once before building the pipe."
            )
        if tensor.is_meta and id(tensor) not in saved:
            raise ValueError(
                f"The buffer {slot.path} is on the meta device, and no checkpoint will fill it, "
                "since it is not persistent.\nCreate it on the CPU, or register it with "
                "persistent=True."
            )
    for name, layer in module.named_modules() if len(staged.stages) > 1 else ():
        if isinstance(layer, nn.SyncBatchNorm) and not layer.process_group:
            raise ValueError(
                f"{name} is a SyncBatchNorm over all ranks, but only some of them run it.\n"
                "Give it the process_group of those ranks, or use BatchNorm."
            )
    if sharded:
        Sharded.check_shardable(module)
