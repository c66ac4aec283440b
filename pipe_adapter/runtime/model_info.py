"""What a step needs to know about a pipe's stages. It is found again only when they change."""

from collections.abc import Iterator, Sequence
from functools import partial
from operator import is_

import torch
from torch import Tensor, nn

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.torch_compat import child_slots, is_persistent, replica, version
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.model.placement import unloaded_slots
from pipe_adapter.model.ties import Slot, shared_write_error, tensor_slots
from pipe_adapter.runtime.skip import Skippable
from pipe_adapter.runtime.snapshot import equality
from pipe_adapter.runtime.traits import Fingerprint, traits_of


class ModelInfo:
    """Each stage's modules and traits, and what several stages hold in common.

    A call in which no tasks overlap needs no replicas, and then all stages see the same attributes.
    """

    def __init__(
        self, stages: Sequence[nn.Module], devices: Sequence[torch.device], *, replicates: bool
    ) -> None:
        self.stages = list(stages)
        self._fingerprint = Fingerprint([m for stage in stages for m in stage.modules()])

        self.modules: list[list[nn.Module]] = []
        self.replicas: list[list[Binding]] = []
        """Two workers cannot both rebind one module's state, so the later one gets a replica."""
        owners: dict[int, torch.device] = {}
        for stage, device in zip(stages, devices, strict=True):
            found = _replicas(stage, device, owners, {}, set()) if replicates else ()
            self.replicas.append(list(found))
            self.modules.append(with_bindings(self.replicas[-1], partial(list, stage.modules())))
            owners.update(dict.fromkeys(map(id, self.modules[-1]), device))
        self.traits = list(map(traits_of, self.modules))
        self.has_skips = any(isinstance(m, Skippable) for ms in self.modules for m in ms)

        bindings = [binding for replicas in self.replicas for binding in replicas]
        self.tensors = with_bindings(bindings, partial(tensor_slots, stages, in_pipes=True))
        if any(t.is_meta for t, _ in self.tensors) and (empty := unloaded_slots(stages, devices)):
            raise RuntimeError(
                f"{empty[0].path} of stage {empty[0].stage} is on the meta device, so it has no "
                "values yet.\nCall load_checkpoint(path, pipe) first."
            )
        self.parameters = [tensor for tensor, _ in self.tensors]
        self.holders = {id(t): {slot.stage for slot in slots} for t, slots in self.tensors}
        """The stages that hold each parameter and buffer, by its id."""
        shared = [pair for pair in self.tensors if len(self.holders[id(pair[0])]) > 1]
        self.tied = [
            (t, slots) for t, slots in shared if len({devices[s.stage] for s in slots}) > 1
        ]
        """The tensors that several workers use."""
        self.shared_buffers = [(t, s) for t, slots in shared for s in slots if s.is_buffer]

    def is_current(self, stages: Sequence[nn.Module]) -> bool:
        # A replica is a copy of all the attributes, of which the fingerprint sees only some.
        same = len(stages) == len(self.stages) and all(map(is_, stages, self.stages))
        return same and not any(self.replicas) and self._fingerprint.matches()


class SharedBuffers:
    """Refuses and undoes updates to a shared buffer, which come in another order in a pipe."""

    def __init__(self, slots: Sequence[tuple[Tensor, Slot]]) -> None:
        self._slots = slots
        self._before = {id(t): (t.detach().clone(), version(t)) for t, _ in slots}

    def check(self, checks: DeviceChecks) -> None:
        for tensor, slot in self._slots:
            before, seen = self._before[id(tensor)]
            # A cache that a layer swaps for another is harmless, and is not saved with the model.
            now = slot.table[slot.name] if is_persistent(slot.module, slot.name) else tensor
            refuse = partial(_refuse, f"the buffer {type(slot.module).__name__}.{slot.name}")
            key = ("shared buffer", slot.stage, slot.path, slot.module.training)
            untouched = now is tensor and version(tensor) == seen
            if untouched and not checks.is_prompt(key, tensor.device):
                checks.expect_later(equality(tensor, before), refuse)
            elif now is None or not equality(now, before):
                self._restore()
                refuse()

    @torch.no_grad()
    def _restore(self) -> None:
        for tensor, slot in self._slots:
            slot.table[slot.name] = tensor.copy_(self._before[id(tensor)][0])


def _refuse(what: str) -> None:
    raise shared_write_error(what)


def _replicas(
    parent: nn.Module,
    device: torch.device,
    owners: dict[int, torch.device],
    made: dict[int, nn.Module],
    seen: set[int],
) -> Iterator[Binding]:
    seen.add(id(parent))
    slots = child_slots(parent)
    for name, child in slots.items():
        if child is not None and owners.get(id(child), device) != device:
            yield slots, name, _deep_replica(child, made)
        elif child is not None and id(child) not in seen:
            yield from _replicas(child, device, owners, made, seen)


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
