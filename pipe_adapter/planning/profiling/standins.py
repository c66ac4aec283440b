"""Run a layer on stand-ins for its tensors, and leave the layer itself as it was."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import buffer_slots, parameter_slots


@contextmanager
def standing_in(modules: Iterable[nn.Module], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each tensor of ``modules`` with ``make(tensor)``, and undo all changes on leaving.

    That covers what a layer sets on itself as it runs, such as a counter or a cached mask.
    A copy of the layer would not do: hooks and compiled wrappers would still call the original.
    """
    made: dict[int, Tensor] = {}

    def replace(tensor: Tensor) -> Tensor:
        if id(tensor) not in made:
            stand_in = make(tensor)
            if isinstance(tensor, nn.Parameter):
                stand_in = nn.Parameter(stand_in, tensor.requires_grad)
            made[id(tensor)] = stand_in
        return made[id(tensor)]

    with ExitStack() as undo:
        for module in modules:
            state = vars(module)
            undo.callback(_restore, state, dict(state))
            state.update({name: _replaced(value, replace) for name, value in state.items()})
            for slots in (parameter_slots(module), buffer_slots(module)):
                if not isinstance(slots, dict):  # TorchScript keeps them in C++.
                    for name, tensor in slots.items():
                        undo.callback(slots.__setitem__, name, tensor)
                        slots[name] = _replaced(tensor, replace)
        yield


def _replaced(value: Any, replace: Callable[[Tensor], Tensor]) -> Any:
    """Copy ``value`` and the containers in it, with its tensors replaced."""
    if isinstance(value, Tensor):
        return replace(value)
    if type(value) is tuple:
        return tuple(_replaced(item, replace) for item in value)
    if not isinstance(value, list | dict | set):
        return value
    twin: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if (other := _replaced(item, replace)) is not item:
                twin[key] = other
    return twin


def _restore(state: dict[str, Any], saved: dict[str, Any]) -> None:
    state.clear()
    state.update(saved)
