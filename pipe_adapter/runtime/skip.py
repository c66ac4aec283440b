"""Skip connections: a layer stashes a value by name, and a later layer pops it."""

import threading
import uuid
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from types import GeneratorType
from typing import Any, ClassVar, TypeVar

from torch import nn

from pipe_adapter._utils.torch_compat import child_slots
from pipe_adapter.runtime.task import current

S = TypeVar("S", bound="Skippable")


@dataclass(frozen=True, order=True)
class Namespace:
    """Keeps apart skip connections that have the same name; see :meth:`Skippable.isolate`."""

    id: uuid.UUID = field(default_factory=uuid.uuid4)


Key = tuple[Namespace | None, str]


@dataclass(frozen=True, eq=False)
class stash:
    """``yield stash(name, tensor)`` hands ``tensor`` to the layer that pops ``name``."""

    name: str
    tensor: Any


@dataclass(frozen=True, eq=False)
class pop:
    """``tensor = yield pop(name)`` takes what an earlier layer stashed."""

    name: str


class _Unpiped(threading.local):
    """Where stashed values wait when the model runs outside a pipe."""

    def __init__(self) -> None:
        self.skips: dict[Hashable, Any] = {}


_unpiped = _Unpiped()


class Skippable(nn.Module):
    """What :func:`skippable` makes of a class. The user's layer is ``self.module``."""

    module_cls: ClassVar[type[nn.Module]]
    stashable_names: ClassVar[frozenset[str]]
    poppable_names: ClassVar[frozenset[str]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        self.module = self.module_cls(*args, **kwargs)
        self.namespaces: dict[str, Namespace] = {}

    def __repr__(self) -> str:
        return f"@skippable({self.module})"

    def isolate(self: S, ns: Namespace, *, only: Iterable[str] | None = None) -> S:
        """Put this layer's skip names, or ``only`` some, in ``ns``. Returns the layer."""
        names = self.stashable_names | self.poppable_names if only is None else _names(only)
        self.namespaces.update(dict.fromkeys(names, ns))
        return self

    def namespaced(self, name: str) -> Key:
        return self.namespaces.get(name), name

    def stashable(self) -> list[Key]:
        return [self.namespaced(name) for name in sorted(self.stashable_names)]

    def poppable(self) -> list[Key]:
        return [self.namespaced(name) for name in sorted(self.poppable_names)]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        waiting = _unpiped.skips if current.task is None else current.task.skips
        for key in self.poppable():
            if key not in waiting:
                raise RuntimeError(f"{key[1]!r} has not been stashed by an earlier layer.")
        to_pop = {key[1]: waiting.pop(key) for key in self.poppable()}
        stashed: dict[str, Any] = {}

        def give(name: str) -> Any:
            if name not in to_pop:
                raise self._undeclared("pop", name)
            return to_pop.pop(name)

        def keep(name: str, value: Any) -> None:
            if name not in self.stashable_names:
                raise self._undeclared("stash", name)
            stashed[name] = value

        output = _serve(self.module(*args, **kwargs), keep, give)
        for verb, left in (("stash", self.stashable_names - stashed.keys()), ("pop", to_pop)):
            if left:
                raise RuntimeError(
                    f"{type(self).__name__} declares {verb}={sorted(left)} but did not {verb} it. "
                    f"Yield {verb}(...) on every path through forward."
                )
        waiting.update({self.namespaced(name): value for name, value in stashed.items()})
        return output

    def dispatch(
        self, input: Any, handle_stash: Callable[[str, Any], None], handle_pop: Callable[[str], Any]
    ) -> Any:
        """Run the layer on ``input``, with these functions in the place of the pipe's own."""
        return _serve(self.module(input), handle_stash, handle_pop)

    def _undeclared(self, verb: str, name: str) -> RuntimeError:
        return RuntimeError(
            f"{type(self).__name__} cannot {verb} {name!r}. Declare it with "
            f"@skippable({verb}=[{name!r}]), and {verb} it once."
        )


def _serve(
    commands: Any, on_stash: Callable[[str, Any], None], on_pop: Callable[[str], Any]
) -> Any:
    """What a layer's ``forward`` returns, after all that it yields on the way has been done."""
    if not isinstance(commands, GeneratorType):
        return commands
    reply = None
    while True:
        try:
            command = commands.send(reply)
        except StopIteration as stop:
            return stop.value
        if isinstance(command, stash):
            on_stash(command.name, command.tensor)
        elif not isinstance(command, pop):
            raise TypeError(f"A skippable layer yields stash(...) or pop(...), not {command!r}.")
        reply = on_pop(command.name) if isinstance(command, pop) else None


def _names(names: Iterable[str]) -> frozenset[str]:
    return frozenset([names] if isinstance(names, str) else names)


def skippable(
    stash: Iterable[str] = (), pop: Iterable[str] = ()
) -> Callable[[type[nn.Module]], type[Skippable]]:
    """Declare the names that a module's ``forward``, a generator, stashes and pops.

    The layer works in a plain ``nn.Sequential`` too. In a pipe, a stashed tensor goes straight
    to the device that pops it::

        @skippable(stash=["residual"])
        class Save(nn.Module):
            def forward(self, x):
                yield stash("residual", x)
                return x

        @skippable(pop=["residual"])
        class Add(nn.Module):
            def forward(self, x):
                return x + (yield pop("residual"))
    """
    declared = {"stashable_names": _names(stash), "poppable_names": _names(pop)}

    def decorate(cls: type[nn.Module]) -> type[Skippable]:
        # With the decorated class's own address, pickle finds the new class under the old name.
        address = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
        wrapper = type(cls.__name__, (Skippable,), {"module_cls": cls, **declared, **address})
        cls.__qualname__ += ".module_cls"
        return wrapper

    return decorate


def skippables_in(module: nn.Module) -> list[Skippable]:
    """The skippable layers in ``module``, in order, and as often as each appears."""
    found = [module] if isinstance(module, Skippable) else []
    for child in child_slots(module).values():
        if child is not None:
            found += skippables_in(child)
    return found


def skip_routes(parts: Sequence[nn.Module]) -> list[tuple[Key, int, int]]:
    """Each connection as (key, part that stashes, part that pops). TypeError if they don't pair."""
    open_ends: dict[Key, int] = {}
    routes: list[tuple[Key, int, int]] = []
    used: set[Key] = set()
    faults = []
    for index, part in enumerate(parts):
        for layer in skippables_in(part):
            who = type(layer).__name__
            both = layer.stashable_names & layer.poppable_names
            faults += [f"{who} both stashes and pops {name!r}" for name in sorted(both)]
            for key in layer.poppable():
                if key in open_ends:
                    routes.append((key, open_ends.pop(key), index))
                else:
                    faults.append(f"{who} pops {key[1]!r}, which no earlier layer left stashed")
            for key in layer.stashable():
                if key in used:
                    faults.append(f"{who} stashes {key[1]!r} again")
                used.add(key)
                open_ends[key] = index
    faults += [f"no layer pops {name!r}" for _, name in open_ends]
    if faults:
        raise TypeError(
            f"The skip connections don't pair up: {'; '.join(faults)}.\nGive each stash one later "
            "pop, and use layer.isolate(Namespace()) on each pair that reuses a name."
        )
    return routes


def verify_skippables(module: nn.Sequential) -> None:
    """Raise TypeError unless every stash in ``module`` has exactly one later pop."""
    skip_routes([module])
