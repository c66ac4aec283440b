"""Notice a stage that hands a later one a tensor through an object that both hold.

Stages work on different micro-batches at once, so the later one would get the wrong tensor. Most
shared objects are harmless: a config, a cache, a list that collects losses. What gives a channel
away is that a tensor left there for the first micro-batch is gone by the end of the call.
"""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from logging import Logger
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import MODULE_INTERNALS
from pipe_adapter.batch import tree
from pipe_adapter.stage import code
from pipe_adapter.stage.task import Task

_ROWS = (list, tuple, deque)
# A logger leads to every other in the process, which would take milliseconds of each call.
_ENDS = (type(None), int, float, str, Tensor, FunctionType, ModuleType, Logger, threading.local)
_DEPTH = 3
_LARGEST = 512  # Items. Anything larger is data, such as a vocabulary, and too slow to look at.


class Channel(NamedTuple):
    """An object that a stage's layers can reach, and later stages' too."""

    holder: Any
    name: str
    readers: dict[int, set[type]]
    """For each of those later stages, the classes of the modules that are its own."""


def find_channels(stages: Sequence[Sequence[nn.Module]]) -> dict[int, list[Channel]]:
    """The channels of each stage that has any, given all the modules in each stage."""
    reached, classes, earlier = list(map(_reached_from, stages)), [], set[int]()
    for modules in stages:
        classes.append({type(module) for module in modules if id(module) not in earlier})
        earlier.update(map(id, modules))
    found: dict[int, list[Channel]] = {}
    readers: dict[int, dict[int, set[type]]] = {}
    for stage in reversed(range(len(stages))):
        for key, (holder, name) in reached[stage].items():
            later = readers.get(key, {})
            if later:
                found.setdefault(stage, []).append(Channel(holder, name, later))
            readers[key] = {stage: classes[stage], **later}
    return found


class _Deposit(NamedTuple):
    stage: int
    channel: Channel
    key: Any
    old: Any
    new: Any


class Watch:
    """One call's look at the channels.

    ``seen_by(stage, holder)`` is what that stage's layers get: the holder, a copy of it, or None
    if they are in another process.
    """

    def __init__(
        self, channels: Mapping[int, Sequence[Channel]], seen_by: Callable[[int, Any], Any]
    ) -> None:
        self._channels = channels
        self._seen_by = seen_by
        self._deposits: list[_Deposit] = []

    def around(self, task: Task) -> AbstractContextManager[None]:
        """Note the tensors that a stage's first task leaves, before a later stage takes them."""
        watched = task.index == 0 and task.stage.index in self._channels
        return self._noting(task.stage.index) if watched else nullcontext()

    @contextmanager
    def _noting(self, stage: int) -> Iterator[None]:
        holders = [self._seen_by(stage, channel.holder) for channel in self._channels[stage]]
        before = list(map(_contents, holders))
        yield
        for channel, holder, old in zip(self._channels[stage], holders, before, strict=True):
            for key, new in _contents(holder).items():
                if old.get(key) is not new and tree.tensors(new):
                    self._deposits.append(_Deposit(stage, channel, key, old.get(key), new))

    def fault(self, microbatches: int) -> str:
        """What may have gone astray, with the way out; empty if nothing did."""
        for deposit in self._deposits:
            for reader in deposit.channel.readers:
                if self._misleads(deposit, reader, microbatches):
                    return _message(deposit, reader)
        return ""

    def _misleads(self, deposit: _Deposit, reader: int, microbatches: int) -> bool:
        stage, (holder, _, readers), key, old, new = deposit
        names = frozenset().union(*map(code.names_in, readers[reader]))
        named = not _has_items(holder) and key in names
        if not (_has_items(holder) or named or names & _getters(holder, key)):
            return False
        ours, theirs = self._seen_by(stage, holder), self._seen_by(reader, holder)
        if theirs is not ours:
            if theirs is not None and _contents(theirs).get(key) is not old:
                return False  # It fills its own copy.
            if named or any(tensor.requires_grad for tensor in tree.tensors(new)):
                return True
        return microbatches > 1 and all(held is not new for held in _contents(ours).values())


def _message(deposit: _Deposit, reader: int) -> str:
    holder, name, _ = deposit.channel
    place = name if _has_items(holder) else f"{name}.{deposit.key}"
    return (
        f"Stage {deposit.stage} leaves a tensor in {place}, which stage {reader} holds too. The "
        "stages run apart, so that one would find another micro-batch's tensor there, or none.\n"
        "Pass it along with the layers' outputs or with pipe_adapter.skip, or choose a balance "
        "that puts those layers in one stage. If no other layer reads it, keep it on the layer "
        "that makes it."
    )


def _getters(holder: Any, attribute: str) -> set[str]:
    """The methods through which an attribute can be read. Running a layer does not count."""
    cls = holder if isinstance(holder, type) else type(holder)
    return code.methods_naming(cls, attribute) - {"forward"}


def _reached_from(modules: Sequence[nn.Module]) -> dict[int, tuple[Any, str]]:
    """The modules and what they hold, by id, each with a name by which its user knows it."""
    found: dict[int, tuple[Any, str]] = {}
    level: list[tuple[Any, str]] = [(module, type(module).__name__) for module in modules]
    for cls in dict.fromkeys(map(type, modules)):
        level += [(scope.get(name), name) for scope, name in code.outer_variables(cls)]
    for _ in range(_DEPTH + 1):
        holders, level = level, []
        for holder, name in holders:
            if id(holder) in found or not _may_hold(holder):
                continue
            found[id(holder)] = holder, name
            if not isinstance(holder, type):
                form = "{}[{!r}]" if _has_items(holder) else "{}.{}"
                items = _contents(holder).items()
                level += [(v, form.format(name, k)) for k, v in items if not isinstance(v, _ENDS)]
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
        return {name: state[name] for name in state.keys() - MODULE_INTERNALS}
    return state
