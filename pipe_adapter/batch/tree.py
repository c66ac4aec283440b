"""Walk the values that pass between layers: tuples, lists, dicts, dataclasses and the like.

torch's own pytree is private, and knows no dataclass that was not registered with it.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterable, MutableMapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

_ATOMS = (Tensor, type(None), int, float, str, torch.Size, ModuleType)


def children(value: Any, objects: bool = True) -> dict[Any, Any] | None:
    """A new dict of what ``value`` holds, by index, key or attribute; None for a leaf.

    With ``objects``, an object of any other class counts too, if it holds a tensor.
    """
    if type(value) is tuple:
        return dict(enumerate(value))
    if type(value) is dict:
        return value.copy()
    if isinstance(value, _ATOMS):
        return None
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, MutableMapping):
        return dict(value)
    if callable(value):
        return None
    attributes = getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)} | attributes
    if objects and tensors(list(attributes.values()), objects=False):
        return dict(attributes)
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A new container of the same class as ``like`` that holds ``items``."""
    if type(like) is dict:
        return items
    if type(like) is tuple:
        return tuple(items.values())
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))(items.values())
    other = copy.copy(like)
    for key, item in items.items():
        if isinstance(like, list | MutableMapping):
            other[key] = item
        else:
            object.__setattr__(other, key, item)  # Dataclasses may be frozen.
    return other


def map_leaves(
    function: Callable[[Any], Any], value: Any, *, objects: bool = True, fresh: bool = False
) -> Any:
    """Apply ``function`` to everything in ``value`` that is no container.

    A container in which nothing changes stays the same object, unless ``fresh``. So does a
    reference from inside a container back to it.
    """
    return _map(function, value, objects, fresh, ())


def _map(
    function: Callable[[Any], Any], node: Any, objects: bool, fresh: bool, parents: tuple[int, ...]
) -> Any:
    items = children(node, objects)
    if items is None:
        return function(node)
    if id(node) in parents:
        return node
    changed = fresh
    for key, item in items.items():
        if isinstance(item, _ATOMS):  # Most are, and this runs for every task.
            items[key] = function(item)
        else:
            items[key] = _map(function, item, objects, fresh, (*parents, id(node)))
        changed = changed or items[key] is not item
    return rebuild(node, items) if changed else node


def map_tensors(
    function: Callable[[Tensor], Any], value: Any, *, objects: bool = True, fresh: bool = False
) -> Any:
    """Apply ``function`` once to each tensor; one that appears twice is still one afterwards."""
    if isinstance(value, Tensor):
        return function(value)
    done: dict[int, Any] = {}

    def once(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = function(leaf)
        return done[id(leaf)]

    return map_leaves(once, value, objects=objects, fresh=fresh)


def tensors(value: Any, *, objects: bool = True) -> list[Tensor]:
    """The distinct tensors in ``value``, in the order in which :func:`map_tensors` meets them."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _collect((value,), objects, found, set())
    return found


def _collect(values: Iterable[Any], objects: bool, found: list[Tensor], seen: set[int]) -> None:
    for value in values:
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Tensor):
            found.append(value)
        elif items := children(value, objects):
            _collect(items.values(), objects, found, seen)
