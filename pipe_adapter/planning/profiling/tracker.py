"""Record which storages a piece of work makes, keeps and frees, and the FLOPs that it takes."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import tree
from pipe_adapter.planning.profiling import operators
from pipe_adapter.planning.units import size_of


@dataclass(eq=False)
class Allocation:
    """One storage, which any number of views may share."""

    size: int
    needs_gradient: bool = False
    is_weight: bool = False
    """A trained parameter, or made from those alone, as a cast is."""


class MemoryEvent(NamedTuple):
    kind: Literal["made", "freed", "released", "gradient"]
    """``released``: autograd no longer keeps it. ``gradient``: a parameter has got its own."""
    allocation: Allocation


@dataclass
class Recording:
    """What happened in one stretch of work, such as a layer's forward."""

    events: list[MemoryEvent] = field(default_factory=list)
    used: set[Allocation] = field(default_factory=set)
    saved: set[Allocation] = field(default_factory=set)
    flops: int = 0
    weight_flops: int = 0
    """Those of operators that apply a trained weight. Its gradient will take as many."""
    weight_results: int = 0
    """The size of their results. The weight's gradient is made from the gradients of these."""

    @property
    def made(self) -> list[Allocation]:
        return [allocation for kind, allocation in self.events if kind == "made"]


class MemoryTracker(torch_compat.DispatchMode):
    """Writes to ``recording``, which its user replaces where a new stretch begins."""

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.recording = Recording()
        self.alive: set[Allocation] = set()
        """What was made under this tracker and still exists."""
        self.saves: Counter[Allocation] = Counter()
        """How many times autograd keeps each allocation."""
        self._paused = False
        self._count_flops = torch_compat.flop_counter()
        self._known: dict[int, tuple[Allocation, Any]] = {}
        for parameter in parameters:
            self.allocation(parameter).is_weight = True
            parameter.grad = torch.zeros_like(parameter)
            parameter.register_post_accumulate_grad_hook(self._note_gradient)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = operators.run(func, args, kwargs)
        if not self._paused and (results := tree.tensors(output, objects=False)):
            flops = self._count_flops(func, args, kwargs, output)
            self._record(
                tree.tensors((args, kwargs)), results, flops or operators.grouped_flops(func, args)
            )
            if size := operators.workspace(func, args, output):
                scratch = Allocation(size)
                self.recording.events += [
                    MemoryEvent("made", scratch),
                    MemoryEvent("freed", scratch),
                ]
        return output

    def allocation(self, tensor: Tensor) -> Allocation:
        key = storage_id(tensor)
        if key not in self._known:
            dense = tensor.layout == torch.strided
            storage: Any = tensor.untyped_storage() if dense else tensor
            watch = weakref.ref(storage, lambda _: self._free(key))
            self._known[key] = (Allocation(storage.nbytes() if dense else 0), watch)
        allocation = self._known[key][0]
        allocation.needs_gradient |= tensor.requires_grad
        return allocation

    def watching_saves(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(lambda t: _TrackedSave(self, t), lambda save: save.tensor)

    @contextmanager
    def paused(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _record(self, operands: list[Tensor], results: list[Tensor], flops: int) -> None:
        recording, used = self.recording, list(map(self.allocation, operands))
        weights = sum(allocation.is_weight for allocation in used)
        recording.used.update(used)
        recording.flops += flops
        if 0 < weights < len(used):
            recording.weight_flops += flops
            recording.weight_results += size_of(results[0])
        for result in results:
            if storage_id(result) not in self._known:  # Else it is a view of an operand.
                made = self.allocation(result)
                made.is_weight = 0 < weights == len(used)
                self.alive.add(made)
                recording.events.append(MemoryEvent("made", made))

    def _note_gradient(self, parameter: Tensor) -> None:
        self.recording.events.append(MemoryEvent("gradient", Allocation(size_of(parameter))))

    def _free(self, key: int) -> None:
        allocation, _ = self._known.pop(key)
        self.alive.discard(allocation)
        self.recording.events.append(MemoryEvent("freed", allocation))


class _TrackedSave:
    """What autograd holds in the place of a saved tensor."""

    def __init__(self, tracker: MemoryTracker, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # A saved output would otherwise keep its own graph alive.
        self._tracker, self._allocation = tracker, tracker.allocation(tensor)
        tracker.saves[self._allocation] += 1
        tracker.recording.saved.add(self._allocation)

    def __del__(self) -> None:
        self._tracker.saves[self._allocation] -= 1
        if not self._tracker.saves[self._allocation]:
            self._tracker.recording.events.append(MemoryEvent("released", self._allocation))


def peak(
    events: Iterable[MemoryEvent],
    ends: Collection[str],
    start: Iterable[Allocation],
    ignored: set[Allocation],
) -> int:
    """The most bytes alive during ``events``, of which the kinds in ``ends`` end a life."""
    alive = set(start) - ignored
    most = now = sum(allocation.size for allocation in alive)
    for kind, allocation in events:
        if kind == "made" and allocation not in ignored:
            alive.add(allocation)
            now += allocation.size
            most = max(most, now)
        elif kind == "gradient":
            now += allocation.size
        elif kind in ends and allocation in alive:
            alive.remove(allocation)
            now -= allocation.size
    return most
