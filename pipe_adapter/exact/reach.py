"""Find the holders, tensors and generators that a model's forward can reach."""

import contextvars
import functools
import random
import sys
import sysconfig
import threading
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import tree
from pipe_adapter.batch.markers import Marker

MISSING: Any = object()

_DEPTH = 6  # Steps from the nearest module. It keeps a trainer's data set out of reach.
_MOST_ITEMS = 10_000  # The items of a larger container are data, and are not looked into.
SMALL = 1 << 16  # Elements. A larger tensor is copied only when something is about to write to it.
ATOMS = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size)
_LOCKS = type(threading.Lock()), type(threading.RLock())
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Other threads write to most objects of the standard library and of these packages.
_OPEN_STANDARD_MODULES = ("argparse", "collections", "types", "unittest.mock", "weakref")
_CLOSED_PACKAGES = (
    *("pipe_adapter", "lightning", "pytorch_lightning", "tqdm", "torch.utils.data", "torch.optim"),
    *("torch.distributed", "torch.fx", "torch.jit", "torch._"),
)


@functools.cache
def is_library(module_name: str) -> bool:
    """Whether the Python module of that name is installed, and so not the user's own code."""
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if module_name == "__main__" or module_name not in sys.modules:
        return False
    is_installed = file is None or file.startswith(_INSTALLED) or "site-packages" in file
    return is_installed or module_name.startswith("pipe_adapter")


class Place(NamedTuple):
    """Where a holder is."""

    path: str
    module: nn.Module | None
    """The nearest module on the way there."""
    depth: int = 0

    def child(self, key: Any) -> "Place":
        step = f".{key}" if isinstance(key, str) else "[...]"
        path = self.path + step if self.path[-1:].strip() else self.path + step.lstrip(".")
        return Place(path, self.module, self.depth + 1)


class Table:
    """A mutable holder of values, and what it held when it was captured."""

    __slots__ = ("live", "place", "saved", "values")

    def __init__(self, place: Place, live: Any) -> None:
        self.place, self.live = place, live
        self.values: Collection[Any] = live.values() if hasattr(live, "keys") else live
        """A view, which follows the holder."""
        self.saved = self.read()

    def read(self) -> dict[Any, Any]:
        if hasattr(self.live, "keys"):
            return dict(self.live.items())
        is_set = isinstance(self.live, set)
        return {item: item for item in self.live} if is_set else dict(enumerate(self.live))

    def differences(self) -> dict[Any, Any]:
        """The keys that hold another object now, or none."""
        now, saved = self.read(), self.saved
        gone = dict.fromkeys(saved.keys() - now.keys(), MISSING)
        return {
            key: value for key, value in now.items() if saved.get(key, MISSING) is not value
        } | gone

    def restore(self) -> None:
        live, changed = self.live, self.differences()
        if hasattr(live, "keys"):
            for key in changed:
                if key in self.saved:
                    live[key] = self.saved[key]
                else:
                    del live[key]
        elif changed:
            live.clear()
            (live.update if isinstance(live, set) else live.extend)(self.saved.values())


class _Fields:
    """Some attributes of an object, a class or a Python module, as a mapping."""

    def __init__(self, read: Callable[[], Mapping[Any, Any]], write: Callable[..., Any]) -> None:
        self._read, self._write = read, write

    def keys(self) -> Iterable[Any]:
        return self._read().keys()

    def items(self) -> Iterable[tuple[Any, Any]]:
        return self._read().items()

    def values(self) -> "_Fields":
        return self

    def __iter__(self) -> Iterator[Any]:
        return iter(self._read().values())

    def __len__(self) -> int:
        return len(self._read())

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write(key, value)

    def __delitem__(self, key: Any) -> None:
        self._write(key, MISSING)


class Setting(NamedTuple):
    """State that is read as a value, such as a generator's."""

    place: Place
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None
    saved: Any


class Reach:
    """The holders, tensors and settings that can be reached from ``roots``, nearest first.

    Args:
        with_process: False leaves out the context variables, global hooks and global generators.
        excluded: Objects to leave out, with all that only they lead to.
    """

    def __init__(
        self, roots: Mapping[str, Any], *, with_process: bool = True, excluded: Iterable[Any] = ()
    ) -> None:
        self.tables: list[Table] = []
        self.tensors: list[tuple[Place, Tensor]] = []
        self.settings: list[Setting] = []
        self.modules: dict[nn.Module, str] = {}
        """Each module's path."""
        self.thread_locals: list[tuple[Place, threading.local]] = []
        self.context: Setting | None = None
        """The context variables. Each thread has its own, so a change for a while is harmless."""
        self._seen: dict[int, Any] = {id(value): value for value in excluded}
        self._waiting: deque[tuple[Any, Place]] = deque()
        for name, root in roots.items():  # First, so that modules get the names that they have.
            for path, module in root.named_modules(prefix=name) if _is_module(root) else ():
                self.modules.setdefault(module, path)
        self._waiting += ((root, Place(name, None)) for name, root in roots.items())
        if with_process:
            self._add_process_state()
        while self._waiting:
            value, place = self._waiting.popleft()
            if id(value) not in self._seen:
                self._seen[id(value)] = value
                self._visit(value, place)

    def _add_process_state(self) -> None:
        context = Place("a context variable", None, _DEPTH - 2)
        self._follow(context, dict(contextvars.copy_context()))
        self.context = Setting(context, _context_ids, None, _context_ids())
        self._setting(Place("Python's random generator", None), random.getstate, random.setstate)
        if numpy := sys.modules.get("numpy.random"):
            self._generator(Place("numpy's random generator", None), numpy.mtrand._rand)
        self._table(Place("parametrize.cached()", None), torch_compat.cached_parametrizations())
        for hooks in torch_compat.global_hooks():
            self._table(Place("a global hook", None), hooks)

    def _visit(self, value: Any, place: Place) -> None:
        if issubclass(type(value), Tensor):
            self.tensors.append((place, value))
            self._table(place, vars(value))
        elif _is_module(value):
            self._module(value, Place(self.modules.setdefault(value, place.path), value))
        elif isinstance(value, dict | list | set | deque):
            self._table(place, value)
        elif isinstance(value, tuple | frozenset):
            self._follow(place, dict(enumerate(value)))
        elif isinstance(value, FunctionType):
            self._function(value, place)
        elif isinstance(value, type):
            self._class(value, place)
        elif (parts := parts_of_callable(value)) is not None:
            self._waiting += ((part, place) for part in parts)
        elif isinstance(value, _LOCKS):
            lock: Any = value
            self._setting(place, getattr(lock, "_is_owned", None) or lock.locked, None)
        elif isinstance(value, threading.local):
            self.thread_locals.append((place, value))
            self._table(place, vars(value))
        elif not self._generator(place, value) and is_open(value):
            self._object(value, place)

    def _module(self, module: nn.Module, place: Place) -> None:
        state = vars(module)
        self._table(place, state, follow=False)
        for name, value in state.items():
            is_internal = name in torch_compat.MODULE_INTERNALS and isinstance(value, dict | set)
            if is_internal and id(value) not in self._seen:
                self._seen[id(value)] = value
                self._table(place.child(name) if "hook" in name else place, value)
            elif not isinstance(value, ATOMS):
                self._waiting.append((value, place.child(name)))
        self._waiting.append((type(module), place))
        if isinstance(module, torch.jit.ScriptModule):  # Its tables are views of C++ state.
            own = chain(module.named_parameters(), module.named_buffers())
            self._follow(place, dict(own))

    def _object(self, value: Any, place: Place) -> None:
        if isinstance(state := getattr(value, "__dict__", None), dict):
            self._table(place, state)
        if slots := tree.slots_of(value):

            def read() -> dict[str, Any]:
                return {name: getattr(value, name) for name in slots if hasattr(value, name)}

            self._table(place, _Fields(read, functools.partial(_set_attribute, object, value)))
        self._waiting.append((type(value), place))

    def _class(self, cls: type, place: Place) -> None:
        if not is_library(cls.__module__):

            def read() -> dict[str, Any]:
                return {k: v for k, v in vars(cls).items() if k[:2] != "__" or k == "__call__"}

            fields = _Fields(read, functools.partial(_set_attribute, type, cls))
            self._table(Place(cls.__name__, place.module), fields)
            self._waiting += ((base, place) for base in cls.__bases__)

    def _function(self, function: FunctionType, place: Place) -> None:
        code, module = function.__code__, place.module
        if (home := function.__globals__.get("__name__", "")).startswith("pipe_adapter."):
            return
        if cells := dict(zip(code.co_freevars, function.__closure__ or (), strict=True)):
            fields = _Fields(functools.partial(_read_cells, cells), functools.partial(_fill, cells))
            self._table(Place("the closure variable ", module, place.depth), fields)
        if not is_library(home):
            self._table(place, vars(function))
            self._follow(
                place, {"defaults": function.__defaults__, **(function.__kwdefaults__ or {})}
            )
            self._globals(function.__globals__, names_in(code), place)

    def _globals(self, namespace: dict[str, Any], names: Sequence[str], place: Place) -> None:
        def read() -> dict[str, Any]:
            return {name: namespace[name] for name in names if name in namespace}

        def write(name: str, value: Any) -> None:
            namespace.pop(name) if value is MISSING else namespace.update({name: value})

        self._table(Place("the global ", place.module, place.depth), _Fields(read, write))
        for value in read().values() if place.depth < _DEPTH else ():
            if isinstance(value, ModuleType) and not is_library(value.__name__):
                self._globals(vars(value), names, place.child(value.__name__))

    def _generator(self, place: Place, value: Any) -> bool:
        """Note a random generator or a small array, and say whether ``value`` was one."""
        numpy: Any = sys.modules.get("numpy")
        if isinstance(value, torch.Generator):
            write = functools.partial(_set_generator_state, value)
            self._setting(place, lambda: value.get_state().tolist(), write)
        elif type(value) is random.Random:
            self._setting(place, value.getstate, value.setstate)
        elif type(value).__module__.startswith("numpy.random."):
            bits = getattr(value, "bit_generator", None) or getattr(value, "_bit_generator", value)
            if hasattr(bits, "state"):
                write = functools.partial(setattr, bits, "state")
                self._setting(place, lambda: _as_lists(bits.state), write)
        elif numpy and type(value) is numpy.ndarray and value.size <= SMALL:
            self._setting(place, value.tobytes, functools.partial(_fill_array, numpy, value))
        else:
            return False
        return True

    def _setting(self, place: Place, read: Callable[[], Any], write: Any) -> None:
        self.settings.append(Setting(place, read, write, read()))

    def _table(self, place: Place, live: Any, *, follow: bool = True) -> None:
        table = Table(place, live)
        self.tables.append(table)
        if follow and table.saved:
            self._follow(place, table.saved)

    def _follow(self, place: Place, values: Mapping[Any, Any]) -> None:
        if place.depth < _DEPTH and len(values) <= _MOST_ITEMS:
            self._waiting += (
                (value, place.child(key))
                for key, value in values.items()
                if not isinstance(value, ATOMS) and id(value) not in self._seen
            )


def _is_module(value: Any) -> bool:
    return issubclass(type(value), nn.Module)  # `isinstance` would wake a lazy proxy.


def is_open(value: Any) -> bool:
    """Whether to look at the attributes of an object."""
    cls = type(value)
    home = cls.__module__ or ""
    if issubclass(cls, Marker):
        return True
    if home.partition(".")[0] in sys.stdlib_module_names and home != "__main__":
        return home in _OPEN_STANDARD_MODULES
    return not (home.startswith(_CLOSED_PACKAGES) or issubclass(cls, ModuleType))


def parts_of_callable(value: Any) -> list[Any] | None:
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, BuiltinMethodType) and not isinstance(value.__self__, ModuleType):
        return [value.__self__]  # As `features.append` is.
    return None


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> tuple[str, ...]:
    inner = (names_in(const) for const in code.co_consts if isinstance(const, CodeType))
    return tuple(dict.fromkeys(chain(code.co_names, *inner)))


def _read_cells(cells: Mapping[str, CellType]) -> dict[str, Any]:
    return {name: cell.cell_contents for name, cell in cells.items() if cell != CellType()}


def _fill(cells: Mapping[str, CellType], name: str, value: Any) -> None:
    _set_attribute(object, cells[name], "cell_contents", value)


def _set_attribute(base: Any, holder: Any, name: str, value: Any) -> None:
    """Go past a class's own ``__setattr__``, such as a frozen dataclass has."""
    base.__delattr__(holder, name) if value is MISSING else base.__setattr__(holder, name, value)


def _context_ids() -> dict[Any, int]:
    """A variable that was set and reset may be left holding None."""
    return {
        key: id(value) for key, value in contextvars.copy_context().items() if value is not None
    }


def _set_generator_state(generator: torch.Generator, state: list[int]) -> None:
    generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _as_lists(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_lists(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _fill_array(numpy: Any, array: Any, saved: bytes) -> None:
    if not array.dtype.hasobject:
        array[...] = numpy.frombuffer(saved, array.dtype).reshape(array.shape)
