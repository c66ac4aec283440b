"""The one survey of where stages hold their tensors, and so of which tensors are tied."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import buffer_slots, child_slots, parameter_slots
from pipe_adapter.model.layers import Pipeline


class Slot(NamedTuple):
    """One place where a stage's module holds a parameter or a buffer."""

    stage: int
    path: str
    table: dict[str, Any]
    name: str
    module: nn.Module

    @property
    def is_buffer(self) -> bool:
        return self.table is buffer_slots(self.module)


def tensor_slots(
    stages: Sequence[nn.Module], *, in_pipes: bool = False
) -> list[tuple[Tensor, list[Slot]]]:
    """Each parameter and buffer with the slots that hold it, first stage first.

    A nested pipe places its own tensors, so they count only with ``in_pipes``.
    """
    found: dict[int, tuple[Tensor, list[Slot]]] = {}
    for index, stage in enumerate(stages):
        for path, module in module_paths(stage, in_pipes=in_pipes):
            for table in (parameter_slots(module), buffer_slots(module)):
                for name, tensor in table.items():
                    if tensor is not None:
                        slots = found.setdefault(id(tensor), (tensor, []))[1]
                        slots.append(Slot(index, path + name, table, name, module))
    return list(found.values())


def module_paths(
    module: nn.Module, path: str = "", *, in_pipes: bool = False, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, nn.Module]]:
    """Like ``named_modules``, but with a module once for each place that it has."""
    yield path, module
    above = (*above, id(module))
    for name, child in child_slots(module).items():
        is_left_out = child is None or id(child) in above
        if not is_left_out and (in_pipes or not isinstance(child, Pipeline)):
            yield from module_paths(child, f"{path}{name}.", in_pipes=in_pipes, above=above)


def shared_write_error(what: str) -> RuntimeError:
    return RuntimeError(
        f"A forward changes {what}, which several stages share. They work on different "
        "micro-batches at once, so it would not change as it does in the plain model.\n"
        "Choose a balance that puts those layers in one stage, or give each its own copy."
    )
