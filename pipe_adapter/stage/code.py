"""What the code of a user's class mentions."""

import dis
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

_SET_UP_METHODS = ("__init__", "reset_parameters")


@functools.lru_cache(maxsize=1024)
def names_in(cls: type) -> frozenset[str]:
    """The global and attribute names that the methods mention."""
    return frozenset(name for _, method in _methods(cls) for name in method.__code__.co_names)


def methods_naming(cls: type, name: str) -> set[str]:
    return {called for called, method in _methods(cls) if name in method.__code__.co_names}


@functools.lru_cache(maxsize=1024)
def outer_variables(cls: type) -> tuple[tuple[Mapping[str, Any], str], ...]:
    """The class's own variables and the globals that its methods read, each as (scope, name)."""
    own = [
        (vars(base), name)
        for base in _own_bases(cls)
        for name, value in vars(base).items()
        if not name.startswith("__") and not hasattr(value, "__get__")
    ]
    read = {
        (id(method.__globals__), step.argval): (method.__globals__, step.argval)
        for _, method in _methods(cls)
        for step in dis.get_instructions(method.__code__)
        if step.opname == "LOAD_GLOBAL"
    }
    return (*own, *read.values())


def _own_bases(cls: type) -> list[type]:
    libraries = ("builtins", "torch.nn.", "pipe_adapter.")
    return [base for base in cls.__mro__ if not base.__module__.startswith(libraries)]


def _methods(cls: type) -> Iterator[tuple[str, Any]]:
    """The methods that may run in a forward, and what their decorators wrap."""
    for base in _own_bases(cls):
        for name, value in vars(base).items():
            method = value.fget if isinstance(value, property) else value
            method = getattr(method, "__func__", method)
            if name not in _SET_UP_METHODS and inspect.isfunction(method):
                layers = {method, inspect.unwrap(method)}
                yield from ((name, layer) for layer in layers if inspect.isfunction(layer))
