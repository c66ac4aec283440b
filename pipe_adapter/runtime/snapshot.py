"""Remember tensors and module state as they were, and bring them back for a while."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import buffer_slots, parameter_slots, version
from pipe_adapter._utils.undo import Undo
from pipe_adapter.runtime.task import StageContext

_WORTH_SHARING = 16384  # Elements. Below this a copy for each micro-batch is cheaper.


def exact_copy(tensor: Tensor) -> Tensor:
    """A detached copy with the same strides, on which operators take the same path."""
    source = tensor.detach()
    copy = source.clone()
    if is_dense(source) and copy.stride() != source.stride() and source.numel():
        steps = zip(source.shape, source.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in steps)
        copy = source.as_strided((span,), (1,)).clone().as_strided(source.shape, source.stride())
    return copy.requires_grad_() if tensor.requires_grad else copy


def is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def equality(a: Tensor, b: Tensor) -> Tensor:
    """Whether the values are the same, NaNs included. The answer stays on their device."""
    alike = (a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device)
    if not alike or a.is_meta:
        return torch.tensor(alike, device="cpu")
    if a.layout != torch.strided:
        a, b = a.to_dense(), b.to_dense()
    if a.device.type == "cpu" and torch.equal(a, b):
        return torch.tensor(True, device="cpu")
    return ((a == b) | (a.isnan() & b.isnan())).all()


def shared_copy(stage: StageContext, tensor: Tensor, place: Hashable = None) -> Tensor:
    """A copy of ``tensor``. The stage's micro-batches share a large one while it stays the same.

    Give a module's tensor its ``place``: batch norm's updates, and writes through ``.data``, don't
    show in version counters, so its values are compared too.
    """
    if tensor.numel() < _WORTH_SHARING or not is_dense(tensor):
        return exact_copy(tensor)
    key = place or id(tensor)
    if key in stage.copies:
        original, seen, copy = stage.copies[key]
        untouched = original is tensor and version(tensor) == seen
        alike = (copy.requires_grad, copy.stride()) == (tensor.requires_grad, tensor.stride())
        if untouched and alike and (place is None or _is_unchanged(stage, tensor, copy, place)):
            return copy
    stage.copies[key] = tensor, version(tensor), exact_copy(tensor)
    return stage.copies[key][2]


def _is_unchanged(stage: StageContext, tensor: Tensor, copy: Tensor, place: Hashable) -> bool:
    checks, key = stage.checks, ("unchanged", stage.index, place)
    if key in checks.failed:
        return False
    same = equality(tensor, copy)
    if not checks.is_prompt(key, same.device):
        checks.expect_later(same, partial(_changed_unseen, checks.failed, key))
    elif not same:
        checks.failed.add(key)
    return key not in checks.failed


def _changed_unseen(failed: set[Hashable], key: Any) -> None:
    failed.add(key)
    _, stage, (_, cls, name) = key
    raise RuntimeError(
        f"Stage {stage} has begun to change {cls.__name__}.{name} in a way that torch does not "
        "count, such as through .data. Recomputation saw its earlier values, so the gradients of "
        "the latest step were wrong.\nRepeat that step; from now on the pipe allows for this."
    )


class ModuleSnapshot:
    """The attributes, buffers and parameters of some modules, as a forward is about to see them.

    Parameters are too large to copy, so a change to one is only noticed.
    """

    def __init__(self, modules: Sequence[nn.Module], stage: StageContext) -> None:
        self._modules = modules
        self._past = list(map(torch_compat.replica, modules))
        self._parameters = [
            (module, name, parameter, version(parameter), parameter.requires_grad)
            for module in modules
            for name, parameter in parameter_slots(module).items()
            if parameter is not None
        ]
        self._copies = _copy_state(self._past, partial(shared_copy, stage))

    def changed_parameter(self) -> str | None:
        """Describe a parameter that was written to since the snapshot, if there is one."""
        for module, name, parameter, seen, _ in self._parameters:
            if version(parameter) != seen:
                return f"{type(module).__name__}.{name} of shape {tuple(parameter.shape)}"
        return None

    def has_same_values(self) -> bool:
        """Whether the tensors and generators that were there are as they were. It may wait."""
        return all(p.requires_grad == trained for _, _, p, _, trained in self._parameters) and all(
            equality(_values(original), _values(copy)) for original, copy in self._copies
        )

    def restore(self, undo: Undo) -> None:
        """Let the modules be as they were. Whatever they write meanwhile is thrown away."""
        scratch = list(map(torch_compat.replica, self._past))
        if self._copies:
            _copy_state(scratch, lambda tensor, _: exact_copy(tensor))
        undo.later(_set_states, self._modules, list(map(vars, self._modules)))
        _set_states(self._modules, list(map(vars, scratch)))
        for module, name, parameter, _, trained in self._parameters:
            if parameter.requires_grad != trained:
                parameter_slots(module)[name] = parameter.detach().requires_grad_(trained)

    def roll_back(self) -> None:
        """Take back, for good, what the modules have written since."""
        originals = {id(copy): original for original, copy in self._copies}
        for original, copy in self._copies:
            if isinstance(original, Tensor):
                original.data.copy_(copy.detach())  # Unseen by the graphs that saved it.
            else:
                original.set_state(copy.get_state())
        for module, past in zip(self._modules, self._past, strict=True):
            for (table, names), (then, known) in zip(_state(module), _state(past), strict=True):
                for name in names - known:
                    del table[name]
                table.update({name: originals.get(id(then[name]), then[name]) for name in known})
            module.training = past.training


def _values(held: Tensor | torch.Generator) -> Tensor:
    return held if isinstance(held, Tensor) else held.get_state()


def _set_states(modules: Sequence[nn.Module], states: Sequence[dict[str, Any]]) -> None:
    for module, state in zip(modules, states, strict=True):
        object.__setattr__(module, "__dict__", state)


def _state(module: nn.Module) -> Iterator[tuple[dict[str, Any], Any]]:
    """The tables in which a forward may keep something, each with the names that are its own."""
    yield buffer_slots(module), buffer_slots(module).keys()
    yield vars(module), vars(module).keys() - torch_compat.MODULE_INTERNALS


def _copy_state(
    replicas: list[nn.Module], copy: Callable[[Tensor, Any], Tensor]
) -> list[tuple[Any, Any]]:
    """Give ``replicas`` their own tensors and generators. Returns each original with its copy."""
    made: dict[int, tuple[Any, Any]] = {}  # One buffer may sit in several slots.
    for position, module in enumerate(replicas):
        for table, names in _state(module):
            for name in names:
                value = table[name]
                if id(value) in made:
                    table[name] = made[id(value)][1]
                elif type(value) is torch.Generator:
                    table[name] = torch.Generator(value.device).set_state(value.get_state())
                elif issubclass(type(value), Tensor):
                    table[name] = copy(value, (position, type(module), name))
                else:
                    continue
                made[id(value)] = value, table[name]
    return list(made.values())
