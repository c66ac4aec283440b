"""What a step needs to know of a pipelined model: its blocks, their stages and its settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.blocks.coroutine import Threads
from pipe_adapter.blocks.layout import ModelLayout, ModuleDevices, own_tensors, with_descendants
from pipe_adapter.blocks.offload.streamer import Streamer
from pipe_adapter.model import options
from pipe_adapter.model.devices import physical
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.shared import SharedTensors
from pipe_adapter.runtime.task import current
from pipe_adapter.runtime.traits import Fingerprint, traits_of


class Block(NamedTuple):
    name: str
    module: nn.Module
    stage: int


class BlockInfo:
    """What the model's modules hold and share. It is found again only when they change."""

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

        inside = {block.module: list(block.module.modules()) for block in blocks}
        outside = _outside(model, set(inside))
        workers: dict[nn.Module, set[object]] = defaultdict(set, {m: {None} for m in outside})
        users: dict[Tensor, dict[torch.device, None]] = defaultdict(dict)
        in_use = set(map(physical, (*devices, *planned.values())))
        self.borrowers: set[nn.Module] = set()
        """The blocks that use a tensor which is on another device."""
        for _, block, stage in blocks:
            home = physical(devices[stage])
            for module in inside[block]:
                workers[module].add(devices[stage])
            for tensor in chain(block.parameters(), block.buffers()):
                users[tensor][home] = None
                if tensor.device != home and tensor.device in in_use:
                    self.borrowers.add(block)
        stages = {block.module: block.stage for block in blocks}
        held = {m: [stages[each] for each in m.modules() if each in stages] for m in outside}
        self.parts = {
            module: (name, held[module][-1])
            for name, module in model.named_modules()
            if name and len(held.get(module, ())) > 1
        }
        """The modules inside the model that hold several blocks: their names and last stages."""
        self.unshared = {
            block: own
            for block, modules in inside.items()
            if len(own := [module for module in modules if len(workers[module]) == 1])
            < len(modules)
        }
        """For each block with a module that other workers run too, the rest of its modules."""

        for module in outside:
            for tensor in own_tensors(module) if module in planned else ():
                users[tensor][physical(planned[module])] = None
        used = set(map(physical, devices))
        self.tied = [(t, list(on)) for t, on in users.items() if len(on) > 1 and on.keys() <= used]
        """The tensors that stages on several devices hold, with those devices."""


@dataclass(eq=False, repr=False)
class BlockPlan:
    model: nn.Module
    layout: ModelLayout
    block_list: Sequence[Block]
    chunks: int
    checkpoint: str | list[str]
    schedule: str
    rng: str
    exact: bool = True
    chooses_chunks: bool = False
    """Whether ``chunks`` holds only where no number can be chosen for a call, as on the CPU."""

    def __post_init__(self) -> None:
        self.balance, self.devices = self.layout.balance, self.layout.devices
        self.physical_devices = frozenset(
            map(physical, (*self.devices, *self.layout.modules.values()))
        )
        """Where the model's tensors are. A device map may give the head a device with no block."""
        self.engine = Engine(self.devices)
        self.threads = Threads()
        self._info: BlockInfo | None = None
        self._warned: set[str] = set()

    @cached_property
    def streamer(self) -> Streamer | None:
        """What brings the offloaded blocks' weights to the GPUs. On the CPU none has to move."""
        blocks = {
            block.module: self.devices[block.stage]
            for block in self.block_list
            if block.name in self.layout.offloaded and self.devices[block.stage].type != "cpu"
        }
        return Streamer(self.model, blocks) if blocks else None

    @property
    def moves_tensors(self) -> bool:
        """Whether a forward may meet a tensor that is not on its stage's device."""
        return len(self.physical_devices) > 1 or self.streamer is not None

    def begin(self, undo: Undo) -> None:
        """Catch up with changes to the model, for a call that lasts until ``undo`` ends."""
        info = self.refresh()
        if self.streamer is not None:
            self.streamer.begin(undo, info.parameters)

    @property
    def blocks(self) -> dict[str, nn.Module]:
        return {block.name: block.module for block in self.block_list}

    def device_of(self, module: nn.Module) -> torch.device:
        """Where a module's tensors belong, even if it was added later."""
        found = with_descendants(self.model, self.layout.modules)
        return physical(found.get(module, self.devices[0]))

    def stages_of(self, layers: nn.Module) -> list[int]:
        """The stage in which each child of ``layers`` ends. One with no block follows the last."""
        stages = {block.module: block.stage for block in self.block_list}
        own = (
            max(stages.get(m, 0) for m in layer.modules())
            for layer in torch_compat.child_slots(layers).values()
        )
        first = min(stages[module] for module in layers.modules() if module in stages)
        return list(accumulate(own, max, initial=first))[1:]

    @property
    def info(self) -> BlockInfo:
        """As of the latest :meth:`refresh`."""
        return self._info or self.refresh()

    def refresh(self) -> BlockInfo:
        if self._info is None or not self._info.fingerprint.matches():
            self._info = BlockInfo(self.model, self.block_list, self.devices, self.layout.modules)
        return self._info

    def mark_ready(self, shared: SharedTensors, inputs: Sequence[Tensor] = ()) -> SharedTensors:
        """Call this before a step queues any work."""
        buffers = self.info.buffers if len(self.physical_devices) > 1 else ()
        shared.mark_ready(self.physical_devices, buffers, inputs)
        return shared

    def output_device(self, inputs: Any) -> torch.device:
        """That of the first input, as under a ``device_map``."""
        devices = (tensor.device for tensor in tree.tensors(inputs, objects=False) if tensor.dim())
        return next(devices, self.engine.physical_devices[0])

    def loss_device(self, inputs: Any) -> torch.device:
        """Bringing a step's loss to a batch on the CPU would make the host wait in every step."""
        device = self.output_device(inputs)
        return device if device in self.physical_devices else self.engine.physical_devices[0]

    def deliver(self, output: Any, device: torch.device, *, from_anywhere: bool = False) -> Any:
        """Move all of ``output`` to ``device``, except a cache, whose layers stay with theirs."""

        def move(tensor: Tensor) -> Tensor:
            is_away = tensor.device != device and (
                from_anywhere or tensor.device in self.physical_devices
            )
            return self.engine.transport.send(tensor, device).receive() if is_away else tensor

        if self.physical_devices == {device} and not from_anywhere:
            return output
        return tree.map_tensors(move, output, objects=False)

    def recomputes(self, block: Block, microbatch: int, count: int) -> bool:
        if self.checkpoint == "never" or not self.model.training or torch_compat.is_transformed():
            return False
        if isinstance(self.checkpoint, list):
            return block.name in self.checkpoint
        if count == 1 < self.chunks:
            return True  # The whole batch is no "last micro-batch", whose activations are few.
        return microbatch < options.microbatches_to_recompute(self.checkpoint, count)

    def warn_once(self, message: str) -> None:
        if message not in self._warned and not current.is_probing:
            self._warned.add(message)
            warn(message)


def _outside(model: nn.Module, blocks: set[nn.Module]) -> list[nn.Module]:
    found: dict[nn.Module, None] = {}
    waiting = [model]
    while waiting:
        if (module := waiting.pop()) not in found and module not in blocks:
            found[module] = None
            waiting += module.children()
    return list(found)
