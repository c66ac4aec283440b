"""Tell which calls are of one kind, so that one verdict holds for them all."""

import functools
from collections.abc import Hashable, Mapping
from itertools import chain
from operator import attrgetter
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import tree
from pipe_adapter.exact.reach import (
    Place,
    Reach,
    Table,
    is_library,
    is_open,
    names_in,
    parts_of_callable,
)
from pipe_adapter.huggingface import caches

_DEPTH = 3  # Steps from a module: a hook, its closure, and an object there.
_MOST_ITEMS = 256  # A larger container holds data, and no switch.
_FORM = attrgetter("requires_grad", "dtype")


def kind_of(value: Any, rows: int, depth: int = 4) -> Any:
    """What about an argument or a loss function may decide the way that a forward takes."""
    if isinstance(value, Tensor):
        sizes = () if value.is_nested or nn.parameter.is_lazy(value) else value.shape
        return value.dtype, value.requires_grad, tuple([size == rows for size in sizes])
    if isinstance(value, tree.ATOMS) or not depth or caches.is_cache(value):
        return _kind_of_leaf(value)
    inner = functools.partial(kind_of, rows=rows, depth=depth - 1)
    if isinstance(value, Mapping):
        items = value.items() if len(value) <= _MOST_ITEMS else ()
        return frozenset([(key if type(key) is str else None, inner(item)) for key, item in items])
    if isinstance(value, tuple) and len(value) != rows and len(value) <= _MOST_ITEMS:
        return tuple(map(inner, value))
    if isinstance(value, list | tuple):  # Items differ from batch to batch, as texts do.
        kinds = [str if type(item) is str else inner(item) for item in value[:_MOST_ITEMS]]
        return len(value) == rows, frozenset(kinds)
    if isinstance(value, FunctionType):
        return value.__code__, inner(_variables_of(value))
    if (parts := parts_of_callable(value)) is not None:
        return tuple(map(inner, parts))
    if isinstance(value, type) or not is_open(value):
        return _kind_of_leaf(value)
    attributes = tree.attributes(value)
    if isinstance(value, nn.Module):
        for name in torch_compat.MODULE_INTERNALS - {"training"}:
            attributes.pop(name, None)
    return type(value), inner(attributes)


def _variables_of(function: FunctionType) -> dict[str, Any]:
    if is_library(function.__globals__.get("__name__", "")):
        return {}
    code, known = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    found = {name: cell.cell_contents for name, cell in cells if cell != type(cell)()}
    found |= {name: known[name] for name in names_in(code) if name in known}
    return found | {"": function.__defaults__}


def _kind_of_leaf(value: Any) -> Any:
    """A number counts only by whether it is 0, as counters and rates change with every step."""
    if value is None or type(value) in (bool, str):
        return value
    if isinstance(value, int | float):
        return type(value), bool(value)
    if issubclass(type(value), Tensor):
        return Tensor, value.dim() if type(value) is Tensor else None
    function = value.func if isinstance(value, functools.partial) else value
    function = getattr(function, "__func__", function) if callable(function) else function
    return function.__code__ if isinstance(function, FunctionType) else type(value)


class Switches:
    """Follows what may change the way that a model takes: its flags, modules and hooks.

    It is read in every call, so while nothing has changed it runs no Python for each module.
    """

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots = roots
        self._survey()

    def follows(self, roots: Mapping[str, Any]) -> bool:
        return roots.keys() == self._roots.keys() and all(self._roots[k] is roots[k] for k in roots)

    def read(self) -> Hashable:
        """A value that is the same whenever the switches are."""
        values = list(chain.from_iterable(self._views))
        if not any(self._empty) and list(map(len, self._views)) == self._lengths:
            if (ids := list(map(id, values))) != self._ids and self._are_alike(values, ids):
                self._remember(values)
            if ids == self._ids and list(map(_FORM, self._parameters)) == self._forms:
                return self._signature
        self._survey()
        return self._signature

    def _survey(self) -> None:
        reach = Reach(self._roots, with_process=False)
        hooks = [Table(Place("a global hook", None), each) for each in torch_compat.global_hooks()]
        tables = [
            t
            for t in reach.tables + hooks
            if t.place.depth <= _DEPTH and len(t.saved) <= _MOST_ITEMS
        ]
        self._empty = [table.values for table in tables if not table.saved]
        self._views = [table.values for table in tables if table.saved]
        self._lengths = list(map(len, self._views))
        self._remember(list(chain.from_iterable(self._views)))
        self._parameters = [
            tensor for _, tensor in reach.tensors if isinstance(tensor, nn.Parameter)
        ]
        self._forms = list(map(_FORM, self._parameters))
        entries = frozenset(
            (table.place.path, key if type(key) is str else None, _kind_of_leaf(value))
            for table in tables
            for key, value in table.saved.items()
        )
        self._signature = hash((entries, *self._forms))

    def _remember(self, values: list[Any]) -> None:
        """Values are kept so that their ids are not reused, but no activation is kept alive."""
        self._ids = list(map(id, values))
        self._kept = [_Kind(value) if type(value) is Tensor else value for value in values]

    def _are_alike(self, values: list[Any], ids: list[int]) -> bool:
        """Whether all that changed are numbers or tensors, and of the kinds that they were."""
        return all(
            (isinstance(value, int | float) or type(value) is Tensor)
            and _kind_of_leaf(value) == (old.kind if type(old) is _Kind else _kind_of_leaf(old))
            for value, old, new_id, old_id in zip(values, self._kept, ids, self._ids, strict=True)
            if new_id != old_id
        )


class _Kind:
    def __init__(self, value: Any) -> None:
        self.kind = _kind_of_leaf(value)
