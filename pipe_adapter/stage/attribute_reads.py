"""See whether this thread reads one attribute of one object."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from pipe_adapter._utils.undo import Undo

_MISSING = object()


def report_reads(undo: Undo, holder: Any, name: str, report: Callable[[], None]) -> bool:
    """Call ``report`` if this thread reads ``holder.name`` before writing it, until ``undo`` ends.

    Returns False where that cannot be seen: on a builtin type, or behind another descriptor.
    """
    cls = type(holder)
    if hasattr(inspect.getattr_static(cls, name, None), "__get__"):
        return False
    attribute = _WatchedAttribute(holder, name, report)
    undo.later(attribute.remove)
    try:
        setattr(cls, name, attribute)
    except TypeError:
        return False
    return True


class _WatchedAttribute:
    """Sits on the class, and makes the attribute behave as it does without."""

    def __init__(self, holder: Any, name: str, report: Callable[[], None]) -> None:
        self._cls = type(holder)
        self._name = name
        self._report = report
        self._watched: tuple[int, int] | None = id(holder), threading.get_ident()
        self._default = vars(self._cls).get(name, _MISSING)

    def __get__(self, instance: Any, owner: type) -> Any:
        if self._watched == (id(instance), threading.get_ident()):
            self._report()
        value = self._default if instance is None else vars(instance).get(self._name, self._default)
        if value is _MISSING:
            return getattr(super(self._cls, owner), self._name)
        return value

    def __set__(self, instance: Any, value: Any) -> None:
        if self._watched == (id(instance), threading.get_ident()):
            self._watched = None
        vars(instance)[self._name] = value

    def __delete__(self, instance: Any) -> None:
        if vars(instance).pop(self._name, _MISSING) is _MISSING:
            raise AttributeError(self._name)

    def remove(self) -> None:
        if vars(self._cls).get(self._name) is not self:
            return
        if self._default is _MISSING:
            delattr(self._cls, self._name)
        else:
            setattr(self._cls, self._name, self._default)
