"""Make changes that are sure to be taken back, wherever Ctrl-C lands.

An interrupt between a change and the ``try`` that guards it, or inside a ``finally``, skips the
clean-up. So the way back is noted before the change is made, does no harm if it is taken twice or
needlessly, and is taken again after an interrupt.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, MutableMapping
from typing import Any, TypeVar

T = TypeVar("T")

Binding = tuple[MutableMapping[str, Any], str, Any]
"""A table, a key, and the value that the key is to have for a while."""

_MISSING = object()


class Undo(list[tuple[Any, ...]]):
    """The steps back, each a function and its arguments. Get one from :func:`undoing`."""

    def later(self, function: Callable[..., Any], *args: Any) -> None:
        """Note a step back, before making the change."""
        self.append((function, *args))

    def bind(self, bindings: Iterable[Binding]) -> None:
        for table, key, value in bindings:
            self.append((_put, table, key, table[key] if key in table else _MISSING))  # noqa: SIM401
            table[key] = value

    def set(self, holder: Any, name: str, value: Any) -> None:
        self.append((setattr, holder, name, getattr(holder, name)))
        setattr(holder, name, value)

    def hold(self, lock: "Lock") -> None:
        if lock.owner != threading.get_ident():
            self.append((lock.release,))
            lock.acquire()

    def unwind(self) -> None:
        while self:
            step = self[-1]
            try:
                step[0](*step[1:])
            except Exception:  # It would fail again, and the earlier changes would stay.
                self.pop()
                self.unwind()
                raise
            self.pop()


def undoing(function: Callable[..., T], *args: Any) -> T:
    """Return ``function(undo, *args)``, after taking back all that it noted in ``undo``."""
    undo = Undo()
    try:
        result = function(undo, *args)
        undo.unwind()
    except BaseException:
        undo.unwind()
        raise
    return result


def with_bindings(bindings: Iterable[Binding], function: Callable[[], T]) -> T:
    """Call ``function`` while each ``table[key]`` is its ``value``."""

    def call(undo: Undo) -> T:
        undo.bind(bindings)
        return function()

    return undoing(call)


class Lock:
    """A lock for :meth:`Undo.hold`. A thread that does not hold it may release it, to no effect."""

    def __init__(self) -> None:
        self.owner: int | None = None
        self._lock = threading.RLock()  # Only this kind knows its holder the moment it is taken.
        _LOCKS.add(self)

    def acquire(self) -> None:
        self._lock.acquire()
        self.owner = threading.get_ident()

    def release(self) -> None:
        if self.owner == threading.get_ident():
            self.owner = None
        try:  # noqa: SIM105  (`suppress` would cost more than the lock.)
            self._lock.release()
        except RuntimeError:
            pass


def _free_locks_of_lost_threads() -> None:
    """A forked child has only the thread that forked, so no other will release its locks."""
    for lock in _LOCKS:
        if lock.owner != threading.get_ident():
            lock.owner, lock._lock = None, threading.RLock()


_LOCKS: weakref.WeakSet[Lock] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_locks_of_lost_threads)


def _put(table: MutableMapping[str, Any], key: str, value: Any) -> None:
    if value is _MISSING:
        table.pop(key, None)
    else:
        table[key] = value


class ProcessWide:
    """A setting of the whole process, which keeps the first holder's value while any holds it."""

    def __init__(self, read: Callable[[], Any], write: Callable[[Any], None]) -> None:
        self._read, self._write = read, write
        self._lock = Lock()
        self._holders: set[object] = set()
        self._original: Any = _MISSING

    def hold(self, undo: Undo, value: Any) -> None:
        holder = object()
        undo.later(undoing, self._leave, holder)
        undoing(self._join, holder, value)

    def _join(self, undo: Undo, holder: object, value: Any) -> None:
        undo.hold(self._lock)
        self._holders.add(holder)
        if len(self._holders) == 1 and (original := self._read()) != value:
            self._original = original
            self._write(value)

    def _leave(self, undo: Undo, holder: object) -> None:
        undo.hold(self._lock)
        self._holders.discard(holder)
        if not self._holders and self._original is not _MISSING:
            self._write(self._original)
            self._original = _MISSING
