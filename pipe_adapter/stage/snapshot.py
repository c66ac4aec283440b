"""Remember tensors and module state as they were, and bring them back for a while."""

from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import buffer_slots, parameter_slots, version

Binding = tuple[MutableMapping[str, Any], str, Any]

_MISSING = object()
_WORTH_COMPARING = 16384  # Elements. Below this a copy is cheaper, and never waits for a GPU.


@contextmanager
def rebound(bindings: Iterable[Binding]) -> Iterator[None]:
    """Set ``table[key] = value`` for each binding until the context ends."""
    before = []
    try:
        for table, key, value in bindings:
            before.append((table, key, table[key] if key in table else _MISSING))  # noqa: SIM401
            table[key] = value
        yield
    finally:
        for table, key, value in reversed(before):
            if value is _MISSING:
                table.pop(key, None)
            else:
                table[key] = value


def exact_copy(tensor: Tensor) -> Tensor:
    """A detached copy with the same strides, on which operators take the same path."""
    source = tensor.detach()
    copy = source.clone()
    if _is_dense(source) and copy.stride() != source.stride() and source.numel():
        steps = zip(source.shape, source.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        copy = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride())
    return copy.requires_grad_() if tensor.requires_grad else copy


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def same_values(a: Tensor, b: Tensor) -> bool:
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.is_meta:
        return True
    if a.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    return torch.equal(a, b) or bool(((a == b) | (a.isnan() & b.isnan())).all())


class Copies:
    """Copies of buffers and keywords. Micro-batches share a large one while it stays the same."""

    def __init__(self) -> None:
        self._latest: dict[int, Tensor] = {}

    def of(self, tensor: Tensor) -> Tensor:
        if tensor.numel() < _WORTH_COMPARING or not _is_dense(tensor):
            return exact_copy(tensor)
        # Batch norm's updates, and writes through `.data`, don't show in version counters.
        copy = self._latest.get(id(tensor))
        if (
            copy is None
            or (copy.requires_grad, copy.stride()) != (tensor.requires_grad, tensor.stride())
            or not same_values(copy, tensor)
        ):
            copy = self._latest[id(tensor)] = exact_copy(tensor)
        return copy


class ModuleSnapshot:
    """The attributes, buffers and parameters of some modules, as a forward is about to see them.

    Parameters are too large to copy, so a change to one is only noticed.
    """

    def __init__(self, modules: Iterable[nn.Module], copies: Copies) -> None:
        self._pairs = [(module, torch_compat.replica(module)) for module in modules]
        self._parameters = [
            (module, name, parameter, version(parameter), parameter.requires_grad)
            for module, _ in self._pairs
            for name, parameter in parameter_slots(module).items()
            if parameter is not None
        ]
        self.holds_state = _copy_state([past for _, past in self._pairs], copies.of)

    def changed_parameter(self) -> str | None:
        """Describe a parameter that was written to since the snapshot, if there is one."""
        for module, name, parameter, seen, _ in self._parameters:
            if version(parameter) != seen:
                return f"{type(module).__name__}.{name} of shape {tuple(parameter.shape)}"
        return None

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Let the modules be as they were. Whatever they write meanwhile is thrown away."""
        scratch = [torch_compat.replica(past) for _, past in self._pairs]
        if self.holds_state:
            _copy_state(scratch, exact_copy)
        live = [vars(module) for module, _ in self._pairs]
        try:
            for (module, _), stand_in in zip(self._pairs, scratch, strict=True):
                object.__setattr__(module, "__dict__", vars(stand_in))
            for module, name, parameter, _, trained in self._parameters:
                if parameter.requires_grad != trained:
                    parameter_slots(module)[name] = parameter.detach().requires_grad_(trained)
            yield
        finally:
            for (module, _), state in zip(self._pairs, live, strict=True):
                object.__setattr__(module, "__dict__", state)


def _copy_state(replicas: list[nn.Module], copy: Any) -> bool:
    """Give ``replicas`` their own buffers, tensor attributes and generators; say if any exist."""
    made: dict[int, Any] = {}  # One buffer may sit in several slots.
    for module in replicas:
        state = vars(module)
        for table, names in (
            (buffer_slots(module), buffer_slots(module).keys()),
            (state, state.keys() - torch_compat.MODULE_INTERNALS),
        ):
            for name in names:
                value = table[name]
                if type(value) is torch.Generator and id(value) not in made:
                    made[id(value)] = torch.Generator(value.device).set_state(value.get_state())
                elif issubclass(type(value), Tensor) and id(value) not in made:
                    made[id(value)] = copy(value)
                table[name] = made.get(id(value), value)
    return bool(made)
