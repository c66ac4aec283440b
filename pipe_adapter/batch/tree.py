"""Walk the values that pass between layers: tuples, lists, dicts, dataclasses and the like.

torch's own pytree knows no dataclass that was not registered with it, so it is asked last.
"""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from types import MappingProxyType, MemberDescriptorType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import SUPPORTED_NODES as PYTREE_NODES

from pipe_adapter.huggingface.caches import is_cache

ATOMS = (Tensor, type(None), int, float, str, torch.Size, ModuleType)


def children(value: Any, objects: bool = True) -> dict[Any, Any] | None:
    """A new dict of what ``value`` holds, by index, key or attribute; None for a leaf.

    With ``objects``, an object of any other class counts too, if it holds a tensor.
    """
    if type(value) is tuple:
        return dict(enumerate(value))
    if type(value) is dict:
        return value.copy()
    if isinstance(value, ATOMS):
        return None
    if isinstance(value, PackedSequence):  # Its batch_sizes must stay on the CPU.
        return {name: item for name, item in value._asdict().items() if name != "batch_sizes"}
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return dict(value)
    if callable(value):
        return None
    own = getattr(value, "__dict__", {})
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)} | own
    if _is_registered(value):
        return dict(enumerate(PYTREE_NODES[type(value)].flatten_fn(value)[0]))
    if objects and tensors(list(own.values()), objects=False):
        return dict(own)
    return None


def slots_of(value: Any) -> tuple[str, ...]:
    cls: Any = type(value)
    return _slots(cls)


@functools.lru_cache(maxsize=1024)
def _slots(cls: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in cls.__mro__
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.startswith("__")
    )


def attributes(value: Any) -> dict[str, Any]:
    """What an object keeps in its ``__dict__`` and its slots."""
    held = {name: getattr(value, name) for name in slots_of(value) if hasattr(value, name)}
    return held | dict(getattr(value, "__dict__", {}))


def is_foreign(container: Any) -> bool:
    """Whether this is a read-only mapping, or a class that only torch's pytree can open."""
    if isinstance(container, tuple | list | MutableMapping):
        return False
    return isinstance(container, Mapping) or not dataclasses.is_dataclass(container)


def _is_registered(value: Any) -> bool:
    return type(value) in PYTREE_NODES and not is_cache(value)


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A new container of the same class as ``like`` that holds ``items``."""
    if type(like) is dict:
        return items
    if type(like) is tuple:
        return tuple(items.values())
    if isinstance(like, PackedSequence):
        return like._replace(**items)
    if isinstance(like, tuple):
        return getattr(like, "_make", type(like))(items.values())
    if isinstance(like, Mapping) and not isinstance(like, dict):
        return _rebuild_mapping(like, items)
    if not isinstance(like, list | dict) and is_foreign(like) and _is_registered(like):
        node = PYTREE_NODES[type(like)]
        return node.unflatten_fn(list(items.values()), node.flatten_fn(like)[1])
    other = copy.copy(like)
    for key, item in items.items():
        if isinstance(like, list | dict):
            other[key] = item
        else:
            object.__setattr__(other, key, item)  # Dataclasses may be frozen.
    return other


def _rebuild_mapping(like: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A shallow copy would share the dict that ``like`` wraps, so that is replaced as well."""
    if isinstance(like, MappingProxyType):
        return MappingProxyType(items)
    old = dict(like)

    def replaced(store: Any) -> Any:
        if isinstance(store, list):
            return list(map(replaced, store))
        if not isinstance(store, Mapping) or store is like:
            return store
        ours = {key for key in store if key in old and store[key] is old[key]}
        return rebuild(store, {key: items[key] if key in ours else store[key] for key in store})

    other: Any = copy.copy(like)
    for name, held in attributes(like).items():
        is_an_item = name in old and held is old[name]
        object.__setattr__(other, name, items[name] if is_an_item else replaced(held))
    if all(other[key] is item for key, item in items.items()):
        return other
    try:
        return type(like)(items)  # type: ignore[call-arg]
    except TypeError:
        return items  # As torch's default_collate does.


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
        if isinstance(item, ATOMS):  # Most are, and this runs for every task.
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
    done: dict[int, tuple[Tensor, Any]] = {}  # With the tensor, so that its id is not reused.

    def once(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if id(leaf) not in done:
            done[id(leaf)] = leaf, function(leaf)
        return done[id(leaf)][1]

    return map_leaves(once, value, objects=objects, fresh=fresh)


def tensors(value: Any, *, objects: bool = True) -> list[Tensor]:
    """The distinct tensors in ``value``, in the order in which :func:`map_tensors` meets them."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor] = []
    _collect((value,), objects, found, {})
    return found


def _collect(
    values: Iterable[Any], objects: bool, found: list[Tensor], seen: dict[int, Any]
) -> None:
    for value in values:
        if id(value) in seen:
            continue
        seen[id(value)] = value  # A pytree class may hand out temporaries, whose ids are reused.
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) in (tuple, list):  # As most are, and this runs for every task.
            _collect(value, objects, found, seen)
        elif items := children(value, objects):
            _collect(items.values(), objects, found, seen)
