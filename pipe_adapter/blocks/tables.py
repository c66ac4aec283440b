"""The places on a model where a forward could leave something."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import MODULE_INTERNALS, buffer_slots
from pipe_adapter.batch import tree
from pipe_adapter.blocks import huggingface

Contents = dict[Any, Any] | list[Any]

_LARGEST = 512  # Items. Anything larger is data, such as a vocabulary, and too slow to look at.


class StateTable:
    """A module's attributes or buffers, or a list, dict or object that it holds.

    Only tensors count as a write, unless the table is ``strict``: a log, a lock or a block's
    counter is meant for all micro-batches together.
    """

    def __init__(self, owner: type, attribute: str, live: Any, *, strict: bool = False) -> None:
        self._owner = owner
        self.attribute = attribute
        """Where the owner holds it; empty for the owner's own attributes or buffers."""
        self._strict = strict
        self.live = live
        self.values = live if isinstance(live, list) else live.values()

    def name(self, key: Any) -> str:
        return f"{self._owner.__name__}.{self.attribute or key}"

    def copy(self) -> Contents:
        return list(self.live) if isinstance(self.live, list) else dict(self.live)

    def matches(self, contents: Contents) -> bool:
        values = contents if isinstance(contents, list) else contents.values()
        # The tuple is made in one step of the interpreter, which no other thread's write can break.
        return len(self.live) == len(contents) and all(map(is_, tuple(self.values), values))

    def differences(self, contents: Contents) -> dict[Any, list[Any]]:
        """The old and the new value, for each key whose value is not that in ``contents``."""
        old, new = as_dict(contents), as_dict(self.copy())
        pairs = {key: [old.get(key), new.get(key)] for key in (*old, *new)}
        return {key: pair for key, pair in pairs.items() if pair[0] is not pair[1]}

    def was_written(self, contents: Contents) -> bool:
        changes = self.differences(contents)
        return bool(changes if self._strict else tree.tensors(changes, objects=False))

    def load(self, contents: Any) -> None:
        """Never empties a module's attributes, which a task that is under way may be reading."""
        if isinstance(self.live, list):
            self.live[:] = contents
            return
        for key in self.live.keys() - contents.keys():
            del self.live[key]
        self.live.update(contents)


class _ClassTable(StateTable):
    def load(self, contents: Any) -> None:
        for name in self.live.keys() - contents.keys():
            delattr(self._owner, name)
        for name in self.differences(contents).keys() | (contents.keys() - self.live.keys()):
            setattr(self._owner, name, contents[name])


class TableGroup:
    """Tables that are looked at together, with no Python for each: most calls change none."""

    def __init__(self, tables: Iterable[StateTable]) -> None:
        self.tables = list(tables)
        self._views = [table.values for table in self.tables]

    def contents(self) -> tuple[list[int], list[Any]]:
        return list(map(len, self._views)), list(chain.from_iterable(self._views))

    def matches(self, contents: tuple[list[int], list[Any]]) -> bool:
        lengths, values = self.contents()
        return lengths == contents[0] and all(map(is_, values, contents[1]))


class StateTables:
    """Every stage's tasks may run the modules ``outside`` the blocks, and their own ``stages``'."""

    def __init__(
        self, outside: Collection[nn.Module], stages: Sequence[Iterable[nn.Module]]
    ) -> None:
        self._found: dict[int, StateTable] = {}
        self._tensor_slots: dict[tuple[nn.Module, str], dict[str, Any]] = {}
        common = [table for module in outside for table in self._tables_of(module, strict=True)]
        own = [[table for module in some for table in self._tables_of(module)] for some in stages]
        self.stages = [TableGroup(dict.fromkeys(common + tables)) for tables in own]
        self.all = TableGroup(self._found.values())
        self.may_hide_writes = any(map(_has_blank, outside))
        """``self.total = 0`` does not show if it was 0, yet wipes another micro-batch's sum."""

    def tensors(self) -> Iterator[tuple[tuple[nn.Module, str], Tensor]]:
        """The buffers and tensor attributes, each with its module and name."""
        for (module, name), slots in self._tensor_slots.items():
            if isinstance(tensor := slots.get(name), Tensor):
                yield (module, name), tensor

    def _tables_of(self, module: nn.Module, *, strict: bool = False) -> Iterator[StateTable]:
        cls = type(module)
        for slots in (vars(module), buffer_slots(module)):
            if isinstance(slots, dict):  # TorchScript keeps its own buffers.
                yield self._add(slots, StateTable(cls, "", slots, strict=strict))
                for name in slots.keys() - MODULE_INTERNALS:
                    if isinstance(slots[name], Tensor):
                        self._tensor_slots[module, name] = slots
                    else:
                        yield from self._held(cls, name, slots[name])
        for base in filter(_is_users, cls.__mro__):
            yield self._add(base, _ClassTable(base, "", vars(base)))
            for name, value in vars(base).items():
                yield from () if name.startswith("__") else self._held(base, name, value)

    def _held(self, owner: type, name: str, value: Any) -> Iterator[StateTable]:
        live = value if isinstance(value, dict | list) else getattr(value, "__dict__", None)
        if not isinstance(live, dict | list) or len(live) > _LARGEST or callable(value):
            return
        yield self._add(live, StateTable(owner, name, live, strict=huggingface.is_config(value)))
        for inner, item in live.items() if isinstance(live, dict) and live is not value else ():
            if isinstance(item, dict | list):
                yield from self._held(owner, f"{name}.{inner}", item)

    def _add(self, source: object, table: StateTable) -> StateTable:
        return self._found.setdefault(id(source), table)


def as_dict(contents: Contents) -> dict[Any, Any]:
    return dict(enumerate(contents)) if isinstance(contents, list) else contents


def _is_users(cls: type) -> bool:
    return cls.__module__.partition(".")[0] not in ("builtins", "torch", *huggingface.LIBRARIES)


def _has_blank(module: nn.Module) -> bool:
    values = (value for name, value in vars(module).items() if name not in MODULE_INTERNALS)
    is_blank = (value is None or (type(value) in (int, float) and not value) for value in values)
    return _is_users(type(module)) and any(is_blank)
