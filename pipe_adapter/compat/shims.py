"""Modules that answer to the old import paths, made from the table of names."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import ModuleType
from typing import Any, NoReturn, cast

from pipe_adapter.compat.imports import find_after, load_within
from pipe_adapter.compat.names import FAIRSCALE_VERSION, INTERNAL, NAMES, Refused, is_replaced

# These are fairscale's own packages. They get a shim only where fairscale is missing.
_PARENTS = ("fairscale", "fairscale.nn")


class Shim(ModuleType):
    """An old module. Its names load on first use, so importing it imports no torch."""

    def __getattr__(self, name: str) -> Any:
        path = f"{self.__name__}.{name}"
        if name in NAMES.get(self.__name__, ()):
            value = vars(self)[name] = stand_in(self.__name__, name)
            return value
        if path in NAMES:
            return import_module(path)
        raise AttributeError(_not_served(path))

    def __setattr__(self, name: str, value: Any) -> None:
        # `skip.skippable` is both a function and a submodule. As an attribute it is the function.
        if not (isinstance(value, Shim) and name in NAMES.get(self.__name__, ())):
            super().__setattr__(name, value)

    def __dir__(self) -> list[str]:
        return sorted({*vars(self), *self.__all__})


class ShimFinder:
    """Finds and loads the shims."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _PARENTS:
            real = find_after(self, name, path)
            if real is None or real.origin is None:  # A bare folder is no installed package.
                return self._spec(name)
            return load_within(real, self._shim_if_broken) if name == "fairscale" else real
        if name in NAMES:
            return self._spec(name)
        if is_replaced(name) or isinstance(sys.modules.get(name.rpartition(".")[0]), Shim):
            # With `name=` set, `from a import b` would swap this message for Python's own.
            raise ModuleNotFoundError(_not_served(name))
        return None

    def create_module(self, spec: ModuleSpec) -> Shim:
        shim = Shim(spec.name)
        vars(shim)["__all__"] = [name for name in NAMES.get(spec.name, ()) if name[0] != "_"]
        if spec.name == "fairscale":
            vars(shim)["__version__"] = FAIRSCALE_VERSION
        return shim

    def exec_module(self, module: ModuleType) -> None:
        """A shim has no code to run."""

    def _spec(self, name: str) -> ModuleSpec:
        # Each is a package, so that `from shim import unknown` comes back to this finder.
        return ModuleSpec(name, cast(Any, self), origin="pipe-adapter shim", is_package=True)

    @contextmanager
    def _shim_if_broken(self, fairscale: ModuleType) -> Iterator[None]:
        """Early releases of fairscale cannot be imported on today's torch."""
        try:
            yield
        except (ImportError, AttributeError) as error:
            warnings.warn(
                f"The installed fairscale cannot be imported ({error!r}), so only its Pipe is "
                "served. For its other parts, install fairscale 0.4.13.",
                stacklevel=1,
            )
            for name in [name for name in sys.modules if name.startswith("fairscale.")]:
                del sys.modules[name]
            sys.modules["fairscale"] = module_from_spec(self._spec("fairscale"))


def stand_in(module: str, name: str) -> Any:
    """The object that is served as the old ``module.name``."""
    entry = NAMES[module][name]
    if isinstance(entry, Refused):
        return _refusal(name, entry.advice)
    return getattr(import_module(entry.module), entry.name)


@cache
def _refusal(name: str, advice: str) -> type:
    """A class that may be imported, subclassed and given to ``isinstance``, but not used."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"{name} is not served. {advice}")

    class Refusal(type):
        __call__ = refuse

    return Refusal(name, (), {"__doc__": advice})


def _not_served(path: str) -> str:
    if not is_replaced(path):
        return (
            f"{path} needs the real fairscale, as pipe-adapter serves only its Pipe.\n"
            "Install it with: pip install fairscale==0.4.13"
        )
    parent = path.rpartition(".")[0]
    served = [
        name for name, entry in NAMES.get(parent, {}).items() if not isinstance(entry, Refused)
    ]
    return f"{path} is not served. {INTERNAL}" + (
        f"\n{parent} has: {', '.join(served)}." if served else ""
    )
