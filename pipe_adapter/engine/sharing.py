"""Find what several stages hold in common: tied weights, buffers and whole modules."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import (
    buffer_slots,
    child_slots,
    is_persistent,
    parameter_slots,
    replica,
)
from pipe_adapter.stage.snapshot import Binding, rebound, same_values


class Loan(NamedTuple):
    """A slot in which a stage's tasks are to see a stand-in for ``tensor``."""

    table: dict[str, Any]
    name: str
    tensor: Tensor


class Sharing:
    """A survey for one call, as the user may tie or replace layers between calls."""

    def __init__(
        self,
        stages: Sequence[nn.Module],
        devices: Sequence[torch.device],
        also_lend: Callable[[Tensor], bool] | None,
    ) -> None:
        self.modules: list[list[nn.Module]] = []
        self.replicas: list[list[Binding]] = []
        self._copies: list[dict[int, nn.Module]] = [{} for _ in stages]
        homes: dict[int, torch.device] = {}
        self.originals = [list(stage.modules()) for stage in stages]
        for index, (stage, device) in enumerate(zip(stages, devices, strict=True)):
            modules, replicas = self.originals[index], []
            if any(homes.get(id(module), device) != device for module in modules):
                # Two workers cannot both rebind one module's state, so the later gets a replica.
                replicas = list(_replicas(stage, device, homes, self._copies[index]))
                with rebound(replicas):
                    modules = list(stage.modules())
            homes.update(dict.fromkeys(map(id, modules), device))
            self.modules.append(modules)
            self.replicas.append(replicas)

        self.holders: dict[int, set[int]] = {}
        """The stages that hold each parameter and buffer, by its id."""
        slots = [
            (index, module, Loan(table, name, tensor))
            for index, modules in enumerate(self.modules)
            for module in modules
            for table in (parameter_slots(module), buffer_slots(module))
            for name, tensor in table.items()
            if tensor is not None
        ]
        for index, _, slot in slots:
            self.holders.setdefault(id(slot.tensor), set()).add(index)

        self.loans: list[list[Loan]] = [[] for _ in stages]
        self._buffers: list[tuple[nn.Module, Loan]] = []
        for index, module, slot in slots:
            holders = self.holders[id(slot.tensor)]
            spread = len(holders) > 1 and len({devices[holder] for holder in holders}) > 1
            if spread or (also_lend is not None and also_lend(slot.tensor)):
                self.loans[index].append(slot)
            if len(holders) > 1 and slot.name in buffer_slots(module):
                self._buffers.append((module, slot))
        self._before = {id(slot.tensor): slot.tensor.detach().clone() for _, slot in self._buffers}

    def seen_by(self, stage: int, holder: Any) -> Any:
        """``holder``, or the replica that the stage has in its place."""
        return self._copies[stage].get(id(holder), holder)

    def check_buffers(self) -> None:
        """Undo and refuse updates to a shared buffer, which come in another order in a pipe."""
        for module, (table, name, tensor) in self._buffers:
            # A cache that a layer swaps for another is harmless, and is not saved with the model.
            now = table[name] if is_persistent(module, name) else tensor
            if now is None or not same_values(now, self._before[id(tensor)]):
                self._restore_buffers()
                raise shared_write_error(f"the buffer {type(module).__name__}.{name}")

    @torch.no_grad()
    def _restore_buffers(self) -> None:
        for _, (table, name, tensor) in self._buffers:
            table[name] = tensor.copy_(self._before[id(tensor)])


def shared_write_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"A forward changes {what}, which several stages share. They work on different "
        "micro-batches at once, so it would not change as it does in the plain model.\n"
        "Choose a balance that puts those layers in one stage, or give each its own copy."
    )


def _replicas(
    parent: nn.Module,
    device: torch.device,
    homes: dict[int, torch.device],
    made: dict[int, nn.Module],
) -> Iterator[Binding]:
    slots = child_slots(parent)
    for name, child in slots.items():
        if child is not None and homes.get(id(child), device) != device:
            yield slots, name, _deep_replica(child, made)
        elif child is not None:
            yield from _replicas(child, device, homes, made)


def _deep_replica(module: nn.Module, made: dict[int, nn.Module]) -> nn.Module:
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError(
            f"The TorchScript module {module.original_name} is part of stages on different "
            "devices.\nGive each stage its own copy, or put those layers in one stage."
        )
    if id(module) not in made:
        slots = child_slots(made.setdefault(id(module), replica(module)))
        for name, child in slots.items():
            slots[name] = None if child is None else _deep_replica(child, made)
    return made[id(module)]
