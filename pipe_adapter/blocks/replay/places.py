"""Name the places that a forward writes to, so that other ranks can find their own copies."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from pipe_adapter._utils.undo import Undo
from pipe_adapter.exact import reach
from pipe_adapter.exact.module_state import ModuleState

_ANY_KEY = "..."


class Place(NamedTuple):
    """An attribute, a variable, or an item of a container. With no ``key``, a tensor's values."""

    path: str
    """That of the module, object or container, as :class:`ModuleState` names it."""
    key: Any

    def __str__(self) -> str:
        if self.path.endswith(" "):  # Such as "the global ".
            return f"{self.path}{self.key}"
        is_name = isinstance(self.key, str) and self.key.isidentifier()
        return f"{self.path or 'self'}.{self.key}" if is_name else self.path


def holders_in(found: reach.Reach) -> Iterator[tuple[reach.Place, Any]]:
    """The containers, the tables of attributes and variables, and the tensors."""
    yield from ((table.place, table.live) for table in found.tables)
    yield from found.tensors


def changed_places(state: ModuleState) -> Iterator[tuple[Any, Place, Any]]:
    """Each holder that has another object now, even an equal one, with the place and the object."""
    for table in state.reach.tables:
        for key, value in table.differences().items():
            yield table.live, Place(table.place.path, key if _is_plain(key) else _ANY_KEY), value
    for place, key, value in state.changes():
        if key is None and isinstance(value, Tensor):
            yield value, Place(place.path, None), value


def put(undo: Undo, holders: Sequence[Any], key: Any, value: Any) -> None:
    """Put ``value`` under ``key`` until ``undo`` ends, given the holders that have one path.

    A module's attributes, parameters and buffers are such holders, as are two functions' globals.
    """
    mappings = [holder for holder in holders if hasattr(holder, "keys")]
    for mapping in [each for each in mappings if key in list(each.keys())] or mappings[:1]:
        before = dict(mapping.items())
        if key in before:
            undo.later(mapping.__setitem__, key, before[key])
        else:
            undo.later(_remove, mapping, key)
        mapping[key] = value
    for items in holders:
        if isinstance(items, set) and key not in items:
            undo.later(items.discard, key)
            items.add(key)
        elif isinstance(items, list | deque) and isinstance(key, int) and key < len(items):
            undo.later(_swap, items, value, [items[key]])
            items[key] = value
        elif isinstance(items, list | deque):
            undo.later(_swap, items, value, [])
            items.append(value)


def _remove(mapping: Any, key: Any) -> None:
    if key in list(mapping.keys()):
        del mapping[key]


def _swap(items: Any, old: Any, new: list[Any]) -> None:
    now = [each for item in items for each in (new if item is old else [item])]
    items.clear()
    items.extend(now)


def _is_plain(key: Any) -> bool:
    """Whether it is the same in every process."""
    return all(map(_is_plain, key)) if type(key) is tuple else isinstance(key, str | int | float)
