"""What a call needs to know of the model. It is worked out again only when the model changes."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter.blocks.layout import ModuleDevices, own_tensors
from pipe_adapter.blocks.tables import StateTables
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.survey import Fingerprint, traits_of


class Block(NamedTuple):
    name: str
    module: nn.Module
    stage: int


class BlockSurvey:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[Block],
        devices: Sequence[torch.device],
        planned: ModuleDevices,
    ) -> None:
        for name, tensor in chain(model.named_parameters(), model.named_buffers()):
            if tensor.is_meta:
                raise RuntimeError(
                    f"{name} is on the meta device, so it has no values yet.\n"
                    "Call load_checkpoint(path, model) first."
                )
        modules = list(model.modules())
        self.fingerprint = Fingerprint(modules)
        self.traits = traits_of(modules)
        self.parameters = list(model.parameters())
        self.buffers = list(model.buffers())
        self.draws_on_cpu: bool | None = None
        """Whether a forward takes random numbers on the CPU. The first call tells."""

        inside = {block.module: list(block.module.modules()) for block in blocks}
        outside = _outside(model, set(inside))
        stages: list[list[nn.Module]] = [[] for _ in devices]
        workers: dict[nn.Module, set[object]] = defaultdict(set, {m: {None} for m in outside})
        users: dict[Tensor, dict[torch.device, None]] = defaultdict(dict)
        self.borrowers: set[nn.Module] = set()
        """The blocks that use a tensor which is on another device."""
        for _, block, stage in blocks:
            stages[stage] += inside[block]
            home = physical(devices[stage])
            for module in inside[block]:
                workers[module].add(devices[stage])
            for tensor in chain(block.parameters(), block.buffers()):
                users[tensor][home] = None
                if tensor.device != home:
                    self.borrowers.add(block)
        self.tables = StateTables(outside, stages)
        self.unshared = {
            block: own
            for block, held in inside.items()
            if len(own := [module for module in held if len(workers[module]) == 1]) < len(held)
        }
        """For each block with a module that other workers run too, the rest of its modules."""

        for module in outside:
            for tensor in own_tensors(module) if module in planned else ():
                users[tensor][physical(planned[module])] = None
        homes = set(map(physical, devices))
        self.tied = [(t, list(on)) for t, on in users.items() if len(on) > 1 and on.keys() <= homes]
        """The tensors that stages on several devices hold, with those devices."""


def _outside(model: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    found: dict[nn.Module, None] = {}
    waiting = [model]
    while waiting:
        if (module := waiting.pop()) not in found and module not in blocks:
            found[module] = None
            waiting += module.children()
    return list(found)
