"""A module's arguments, and what the module may do to them besides reading."""

from collections.abc import MutableMapping
from types import ModuleType
from typing import Any

from torch import Tensor

from pipe_adapter import huggingface
from pipe_adapter.batch import tree

Contents = dict[Any, Any]

_PLAIN = (Tensor, tuple, int, float, str, type(None))


def contents(holder: Any) -> Contents | None:
    """A copy of what a list, dict or plain object holds; None for anything else."""
    if isinstance(holder, _PLAIN):
        return None
    if isinstance(holder, list):
        return dict(enumerate(holder))
    if isinstance(holder, MutableMapping):
        return dict(holder)
    if not hasattr(holder, "__dict__") or isinstance(holder, ModuleType):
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
        self.values: list[Any] = []
        self.caches: list[Any] = []
        self._holders: list[tuple[Any, Contents]] = []
        for value in (*args, *(kwargs[name] for name in sorted(kwargs))):
            if isinstance(value, _PLAIN):
                self.values.append(value)
            elif huggingface.is_cache(value):
                self.caches.append(value)
            else:
                self.values.append(value)
                if (items := contents(value)) is not None:
                    self._holders.append((value, items))
        self.tensors = tree.tensors(self.values)
        self.known = [*self.tensors, *self.caches, *(holder for holder, _ in self._holders)]

    def changes(self) -> list[tuple[Any, Contents]]:
        """The lists, dicts and objects that hold something else now, with what they hold."""
        now = [(holder, old, contents(holder) or {}) for holder, old in self._holders]
        return [(holder, new) for holder, old, new in now if differences(old, new)]
