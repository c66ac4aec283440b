"""Which stage keeps each weight, decided before any batch is seen. Buffers count as weights."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter._utils.torch_compat import buffer_slots, child_slots, parameter_slots
from pipe_adapter.blocks.assignment import Placement, assign_stages
from pipe_adapter.blocks.finding import parents
from pipe_adapter.huggingface.settings import input_embeddings

_RUNS_LAST = re.compile(r"(.*_)?final.*|.*head|norm(_f|_out)?|ln_f|out_norm|pooler|classifier")


class WeightSlot(NamedTuple):
    """One of a weight's names."""

    name: str
    module: nn.Module
    attribute: str
    table: Callable[[nn.Module], dict[str, Any]]
    stage: int

    def get(self) -> Tensor:
        """Another rank's weight is a plain attribute, on the meta device."""
        table = self.table(self.module)
        return (table if self.attribute in table else vars(self.module))[self.attribute]


class Weight(NamedTuple):
    name: str
    slots: list[WeightSlot]
    stages: set[int]


class Unit(NamedTuple):
    """A module that one stage runs whole: a block, or a module with weights outside all blocks."""

    name: str
    module: nn.Module
    stage: int | None
    """A block's stage. Any other unit runs wherever the forward calls it."""
    weights: list[Weight]
    parts: list[tuple[str, nn.Module]]


class Ownership:
    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[str],
        balance: Sequence[int],
        placement: Placement | None,
    ) -> None:
        self.count = len(balance)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        containers = {path for block in blocks for path in parents(block)}
        outside = [name for name in _outermost(model, "", containers) if name not in blocks]
        stages = assign_stages(model, blocks, balance, placement)
        for name in outside:
            if not any(path in (placement or ()) for path in (name, *parents(name))):
                stage = self._stage_outside_blocks(name, blocks, stages)
                for path, _ in self.modules[name].named_modules(None, name, False):
                    if not any(p in (placement or ()) for p in (path, *parents(path))):
                        stages[path] = stage

        by_tensor: dict[int, Weight] = {}
        for slot in _slots(self.modules, stages):
            weight = by_tensor.setdefault(id(slot.get()), Weight(slot.name, [], set()))
            weight.slots.append(slot)
            weight.stages.add(slot.stage)
        self.weights = {weight.name: weight for weight in by_tensor.values()}

        units: dict[nn.Module, Unit] = {}
        for name in (*blocks, *(n for path in outside for n in self._callables(path))):
            module = self.modules[name]
            held = [by_tensor[id(t)] for t in (*module.parameters(), *module.buffers())]
            if held or name in blocks:
                parts = list(module.named_modules(prefix=name))[1:]
                stage_of_block = stages[name] if name in blocks else None
                units.setdefault(module, Unit(name, module, stage_of_block, held, parts))
        self.units = list(units.values())
        inside = {module for unit in self.units for module in unit.module.modules()}
        self.between = {n: m for n, m in model.named_modules() if m not in inside}
        """The modules whose code every stage runs."""

    def is_in_unit(self, path: str) -> bool:
        """Whether ``path`` leads to a unit, or into one."""
        return any(f"{path}.".startswith(f"{unit.name}.") for unit in self.units)

    def _callables(self, name: str) -> Iterator[str]:
        """A module with no forward, such as a list, is called through its children."""
        if type(self.modules[name]).forward is not nn.Module.forward:
            yield name
        else:
            for child, _ in self.modules[name].named_children():
                yield from self._callables(f"{name}.{child}")

    def _stage_outside_blocks(
        self, name: str, blocks: Sequence[str], stages: dict[str, int]
    ) -> int:
        """Where in doubt, the earlier stage: it can lend a weight to a later one, but not back."""
        module, (parent, _, own) = self.modules[name], name.rpartition(".")
        last_block = [block for block in blocks if parent in parents(block)][-1]
        if huggingface.output_embeddings(self.modules[""]) in module.modules():
            return self.count - 1
        if input_embeddings(self.modules[""]) in module.modules():
            return 0
        order = list(self.modules)
        if order.index(name) < order.index(last_block):
            return stages[last_block] if "final" in own else stages[name]
        parts = list(module.modules())
        if _RUNS_LAST.fullmatch(own) or any(hasattr(part, "running_mean") for part in parts):
            return stages[name]
        embeds = "emb" in own or any(isinstance(part, nn.Embedding) for part in parts)
        outermost = self.modules[parent] is huggingface.base_model(self.modules[""])
        is_head = outermost and not embeds and any(True for _ in module.parameters())
        return stages[name if is_head else parent]


def _outermost(module: nn.Module, path: str, containers: set[str]) -> Iterator[str]:
    """The names of the largest modules that hold no block, and of the blocks."""
    for own, child in child_slots(module).items():
        name = f"{path}.{own}" if path else own
        if name in containers:
            yield from _outermost(child, name, containers)
        elif child is not None:
            yield name


def _slots(modules: dict[str, nn.Module], stages: dict[str, int]) -> Iterator[WeightSlot]:
    for path, module in modules.items():
        for table in (parameter_slots, buffer_slots):
            for attribute, tensor in table(module).items():
                if tensor is not None:
                    name = f"{path}.{attribute}" if path else attribute
                    yield WeightSlot(name, module, attribute, table, stages[path])
