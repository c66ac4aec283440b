"""A module's arguments, and what the module may do to them besides reading."""

from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.blocks import huggingface

Contents = dict[Any, Any]


def contents(holder: Any) -> Contents | None:
    """A copy of what a list, dict or plain object holds; None for anything else."""
    if isinstance(holder, list):
        return dict(enumerate(holder))
    if isinstance(holder, MutableMapping):
        return dict(holder)
    if not hasattr(holder, "__dict__") or isinstance(holder, Tensor | ModuleType):
        return None
    return None if callable(holder) else dict(vars(holder))


def refill(holder: Any, items: Contents) -> None:
    if isinstance(holder, list):
        holder[:] = items.values()
    else:
        table = holder if isinstance(holder, MutableMapping) else vars(holder)
        table.clear()
        table.update(items)


def differences(old: Contents, new: Contents) -> list[Any]:
    """The keys that were added, removed, or bound to another object."""
    return [key for key in old | new if old.get(key, old) is not new.get(key, old)]


class Arguments:
    """Made before the call. Each rank lists the same objects in the same order."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        values = [*args, *(kwargs[name] for name in sorted(kwargs))]
        self.caches = [value for value in values if huggingface.is_cache(value)]
        self.values = [value for value in values if not any(value is c for c in self.caches)]
        self.tensors = tree.tensors(self.values)
        self._holders = [(v, items) for v in self.values if (items := contents(v)) is not None]
        self.known = [*self.tensors, *self.caches, *(holder for holder, _ in self._holders)]

    def changes(self) -> list[tuple[Any, Contents]]:
        """The lists, dicts and objects that hold something else now, with what they hold."""
        now = [(holder, old, contents(holder) or {}) for holder, old in self._holders]
        return [(holder, new) for holder, old, new in now if differences(old, new)]
