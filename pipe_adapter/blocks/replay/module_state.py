"""Find out which attributes of a model's modules a forward has changed, and change them back."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import nn

from pipe_adapter._utils.torch_compat import MODULE_INTERNALS, buffer_slots
from pipe_adapter.blocks.replay.arguments import Contents, contents, differences, refill


class Place(NamedTuple):
    """A module's attribute, or with a ``key`` one item of the list, dict or object that it is."""

    path: str
    name: str
    key: tuple[Any] | None = None

    def __str__(self) -> str:
        return f"{self.path or 'self'}.{self.name}"


class ModuleState:
    """The attributes as they are now, and what the lists, dicts and objects among them hold."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._attributes = {path: _attributes(module) for path, module in modules.items()}
        self._buffers = {path: dict(buffer_slots(module)) for path, module in modules.items()}
        self._holders: dict[int, tuple[Any, Contents, list[Place]]] = {}
        for path, attributes in self._attributes.items():
            for name, value in attributes.items():
                if id(value) not in self._holders and (items := contents(value)) is not None:
                    self._holders[id(value)] = value, items, []
                if id(value) in self._holders:
                    self._holders[id(value)][2].append(Place(path, name))

    def changes(self) -> Iterator[tuple[Place, Any]]:
        """Each place that holds another object now, with that object, or None if it is gone."""
        for path, before in self._attributes.items():
            now = _attributes(self._modules[path])
            for name in differences(before, now):
                if not callable(now.get(name)):
                    yield Place(path, name), now.get(name)
        for holder, before, places in self._holders.values():
            now = contents(holder) or {}
            for key in differences(before, now):
                yield from ((place._replace(key=(key,)), now.get(key)) for place in places)

    def restore(self) -> None:
        for holder, before, _ in self._holders.values():
            if differences(before, contents(holder) or {}):
                refill(holder, before)
        for path, before in self._attributes.items():
            module = self._modules[path]
            for name in _attributes(module).keys() - before.keys():
                del vars(module)[name]
            vars(module).update(before)
            refill(buffer_slots(module), self._buffers[path])


def _attributes(module: nn.Module) -> Contents:
    """Hooks that a forward installs stay, and so does its note that they are installed."""
    state = vars(module)
    return {n: state[n] for n in state.keys() - MODULE_INTERNALS if "hook" not in n}
