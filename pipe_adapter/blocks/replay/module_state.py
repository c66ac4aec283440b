"""Find out which attributes of a model's modules a forward has changed, and change them back."""

from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from pipe_adapter._utils.torch_compat import MODULE_INTERNALS, buffer_slots
from pipe_adapter.batch import tree
from pipe_adapter.blocks.replay.arguments import Contents, contents, differences, refill


class ModuleState:
    """The attributes as they are now, and what the lists, dicts and objects among them hold."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._modules = modules
        self._attributes = {path: _attributes(module) for path, module in modules.items()}
        self._buffers = {path: dict(buffer_slots(module)) for path, module in modules.items()}
        self._holders: dict[int, tuple[Any, Contents, list[tuple[str, str]]]] = {}
        for path, attributes in self._attributes.items():
            for name, value in attributes.items():
                if id(value) not in self._holders and (items := contents(value)) is not None:
                    self._holders[id(value)] = value, items, []
                if id(value) in self._holders:
                    self._holders[id(value)][2].append((path, name))

    def rebound_attributes(self) -> set[tuple[str, str]]:
        """Those that now are another number or hold other tensors, as (module, attribute)."""
        found = set()
        for path, before in self._attributes.items():
            now = _attributes(self._modules[path])
            for name in differences(before, now):
                if isinstance(now.get(name), int | float) or tree.tensors(now.get(name)):
                    found.add((path, name))
        return found

    def refilled_attributes(self) -> Iterator[tuple[str, str, list[Any]]]:
        """Those that are the same object with other contents: (module, attribute, new items)."""
        for holder, before, places in self._holders.values():
            now = contents(holder) or {}
            if keys := differences(before, now):
                yield from ((path, name, list(map(now.get, keys))) for path, name in places)

    def changed_attributes(self) -> set[tuple[str, str]]:
        refilled = self.refilled_attributes()
        return self.rebound_attributes() | {(p, n) for p, n, new in refilled if tree.tensors(new)}

    def restore(self) -> None:
        for holder, before, _ in self._holders.values():
            if differences(before, contents(holder) or {}):
                refill(holder, before)
        for path, before in self._attributes.items():
            module = self._modules[path]
            for name in _attributes(module).keys() - before.keys():
                delattr(module, name)
            vars(module).update(before)
            refill(buffer_slots(module), self._buffers[path])


def _attributes(module: nn.Module) -> Contents:
    """Hooks that a forward installs stay, and so does its note that they are installed."""
    state = vars(module)
    return {n: state[n] for n in state.keys() - MODULE_INTERNALS if "hook" not in n}
