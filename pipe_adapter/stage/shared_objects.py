"""Notice a stage that hands a later one a tensor through an object that both hold.

Stages work on different micro-batches at once, so the later one would get the wrong tensor. Most
shared objects are harmless: a config, a cache, a list that collects losses. A hand-over gives
itself away: the tensor left for the first micro-batch is read by a later stage, and is gone by the
end of the call. Objects that are reached through a global or a closure are left to ``verify``.
"""

import inspect
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import MODULE_INTERNALS
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.stage.attribute_reads import report_reads

_ROWS = (list, tuple, deque)
# A logger leads to every other in the process.
_ENDS = (type(None), int, float, str, Tensor, FunctionType, ModuleType, Logger, threading.local)
_LIBRARIES = ("builtins", "torch.", "pipe_adapter.")
_DEPTH = 3
_LARGEST = 512  # Items. Anything larger is data, such as a vocabulary, and too slow to look at.


class SharedObject(NamedTuple):
    holder: Any
    name: str
    """How its user knows it."""
    stages: list[int]


class TensorWrite(NamedTuple):
    """A tensor that a stage's first task left in a shared object. Any process can tell which."""

    stage: int
    shared: int
    key: Any


def find_shared_objects(stages: Sequence[Sequence[nn.Module]]) -> list[SharedObject]:
    """What several stages reach by attributes and class variables, given all their modules."""
    found: dict[int, SharedObject] = {}
    for stage, modules in enumerate(stages):
        for key, (holder, name) in _reached_from(modules).items():
            found.setdefault(key, SharedObject(holder, name, [])).stages.append(stage)
    return [shared for shared in found.values() if len(shared.stages) > 1]


class SharedObjectCheck:
    """One call's look at the shared objects.

    ``seen_by(stage, holder)`` is what that stage's layers get: the holder, a copy of it, or None
    if they are in another process. Such a process must be told of the ``writes`` before it.
    """

    def __init__(self, objects: Sequence[SharedObject], seen_by: Callable[[int, Any], Any]) -> None:
        self.writes: dict[TensorWrite, Any] = {}
        """With the value, if it was written in this process."""
        self._objects = objects
        self._seen_by = seen_by
        self._reads: set[tuple[TensorWrite, int]] = set()

    def hear_of(self, writes: Sequence[TensorWrite]) -> None:
        for write in writes:
            self.writes.setdefault(write, None)

    def watch(self, undo: Undo, stage: int) -> None:
        """Note what the stage's first task reads and writes, until ``undo`` ends it."""
        holders = {
            index: self._seen_by(stage, shared.holder)
            for index, shared in enumerate(self._objects)
            if stage in shared.stages
        }
        for write in list(self.writes):
            if write.shared in holders and write.stage < stage:
                note = partial(self._reads.add, (write, stage))
                holder = holders[write.shared]
                if _has_items(holder) or not report_reads(undo, holder, write.key, note):
                    note()
        before = {index: _contents(holder) for index, holder in holders.items()}
        undo.later(self._note_writes, stage, holders, before)

    def _note_writes(self, stage: int, holders: dict[int, Any], before: dict[int, Any]) -> None:
        for index, holder in holders.items():
            for key, value in _contents(holder).items():
                if before[index].get(key) is not value and tree.tensors(value):
                    self.writes[TensorWrite(stage, index, key)] = value

    def fault(self, microbatches: int) -> str:
        """What may have gone astray, with the way out; empty if nothing did."""
        for write in self.writes:
            holder, name, stages = self._objects[write.shared]
            for reader in stages:
                if reader > write.stage and self._misleads(write, reader, microbatches):
                    place = name if _has_items(holder) else f"{name}.{write.key}"
                    return _message(write, reader, place)
        return ""

    def _misleads(self, write: TensorWrite, reader: int, microbatches: int) -> bool:
        holder, value = self._objects[write.shared].holder, self.writes[write]
        ours, theirs = self._seen_by(write.stage, holder), self._seen_by(reader, holder)
        if not _has_items(holder):
            if (write, reader) not in self._reads:
                return False
            if theirs is not ours:  # Unless it fills its own copy, as with a cache.
                return write._replace(stage=reader) not in self.writes
        if ours is None:
            return False
        if theirs is not ours and any(tensor.requires_grad for tensor in tree.tensors(value)):
            return True
        return microbatches > 1 and all(held is not value for held in _contents(ours).values())


def _message(write: TensorWrite, reader: int, place: str) -> str:
    return (
        f"Stage {write.stage} leaves a tensor in {place}, which stage {reader} holds too. The "
        "stages run apart, so that one would find another micro-batch's tensor there, or none.\n"
        "Pass it along with the layers' outputs or with pipe_adapter.skip, or choose a balance "
        "that puts those layers in one stage. If no other layer reads it, keep it on the layer "
        "that makes it."
    )


def _reached_from(modules: Sequence[nn.Module]) -> dict[int, tuple[Any, str]]:
    """The modules, their classes and what these hold, by id, each with a name."""
    found: dict[int, tuple[Any, str]] = {}
    level: list[tuple[Any, str]] = [(module, type(module).__name__) for module in modules]
    bases = [base for cls in dict.fromkeys(map(type, modules)) for base in cls.__mro__]
    level += [(base, base.__name__) for base in bases if not base.__module__.startswith(_LIBRARIES)]
    for depth in range(_DEPTH + 1):
        holders, level = level, []
        for holder, name in holders:
            if id(holder) in found or not _may_hold(holder):
                continue
            found[id(holder)] = holder, name
            if depth and inspect.isclass(holder):
                continue
            form = "{}[{!r}]" if _has_items(holder) else "{}.{}"
            level += [
                (value, form.format(name, key))
                for key, value in _contents(holder).items()
                if not isinstance(value, _ENDS)
                and not (inspect.isclass(holder) and key[:2] == "__")
            ]
    return found


def _has_items(value: Any) -> bool:
    return isinstance(value, (dict, *_ROWS))


def _may_hold(value: Any) -> bool:
    if _has_items(value):
        return len(value) <= _LARGEST
    return not isinstance(value, _ENDS) and hasattr(value, "__dict__")


def _contents(holder: Any) -> dict[Any, Any]:
    """Each copy is one step of the interpreter, so another worker's write cannot break it."""
    if isinstance(holder, _ROWS):
        return dict(enumerate(holder))
    state = dict(holder if isinstance(holder, dict) else vars(holder))
    if isinstance(holder, nn.Module):
        return {name: value for name, value in state.items() if name not in MODULE_INTERNALS}
    return state
