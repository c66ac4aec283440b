"""Change a module as soon as it is imported, without importing it, and undo the change later."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

#: Changes a module, and pushes what undoes the change onto the stack.
Patch = Callable[[ModuleType, ExitStack], None]
_Context = Callable[[ModuleType], AbstractContextManager[None]]


def after_import(patches: Mapping[str, Patch], undo: ExitStack) -> None:
    """Apply each patch to the module of that name, now or whenever it is imported."""
    add_finder(_Patcher(patches, undo), undo)
    for name, patch in patches.items():
        if sys.modules.get(name) is not None:
            patch(sys.modules[name], undo)


def replace(owner: Any, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute of a module or class. It need not exist yet."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(_quietly, delattr, owner, name)
    setattr(owner, name, value)


def add_finder(finder: Any, undo: ExitStack) -> None:
    """Ask ``finder`` about every import, before any other finder."""
    sys.meta_path.insert(0, finder)
    undo.callback(_quietly, sys.meta_path.remove, finder)


def _quietly(remove: Callable[..., None], *args: Any) -> None:
    with suppress(AttributeError, ValueError):  # Someone else has removed it.
        remove(*args)


def find_after(finder: Any, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """The spec that the import would get if ``finder`` passed."""
    for other in sys.meta_path[sys.meta_path.index(finder) + 1 :]:
        if hasattr(other, "find_spec") and (spec := other.find_spec(name, path, None)):
            return spec
    return None


def load_within(spec: ModuleSpec, context: _Context) -> ModuleSpec:
    """Make the module of ``spec`` run its code inside ``context(module)``."""
    loader: Any = _LoaderWithin(spec, context)
    spec.loader = loader
    return spec


class _LoaderWithin:
    def __init__(self, spec: ModuleSpec, context: _Context) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._context = context

    def __getattr__(self, name: str) -> Any:
        # runpy and resource readers ask a loader for more than importing does.
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        # Some tools go by the loader's type, so the module keeps its own.
        module.__loader__ = self._spec.loader = self._loader
        with self._context(module):
            self._loader.exec_module(module)


class _Patcher:
    def __init__(self, patches: Mapping[str, Patch], undo: ExitStack) -> None:
        self._patches = patches
        self._undo = undo

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = find_after(self, name, path) if name in self._patches else None
        return load_within(spec, self._patch_afterwards) if spec and spec.loader else spec

    @contextmanager
    def _patch_afterwards(self, module: ModuleType) -> Iterator[None]:
        yield
        self._patches[module.__name__](module, self._undo)
