"""Capture all that a model can reach, tell what has changed since, and put it back."""

import functools
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter.batch import tree
from pipe_adapter.exact.reach import ATOMS, MISSING, SMALL, Place, Reach, is_open, parts_of_callable
from pipe_adapter.runtime.snapshot import equality


class Change(NamedTuple):
    place: Place
    key: Any
    value: Any
    """What is there now."""


class _TensorState:
    __slots__ = ("copy", "data", "place", "requires_grad", "tensor", "version")

    def __init__(self, place: Place, tensor: Tensor) -> None:
        self.place, self.tensor = place, tensor
        self.data = tensor.data if has_memory(tensor) else None
        self.requires_grad, self.version = tensor.requires_grad, version(tensor)
        self.copy: Tensor | None = None

    def is_swapped(self) -> bool:
        return self.data is not None and _address(self.tensor.data) != _address(self.data)

    def is_overwritten(self) -> bool:
        if self.copy is None or self.data is None:
            return version(self.tensor) != self.version
        return not equality(self.data.to(self.copy.device), self.copy)

    def restore(self) -> None:
        if self.data is not None and self.is_swapped():
            torch_compat.set_data(self.tensor, self.data)
        if self.data is not None and self.copy is not None and self.is_overwritten():
            with torch.inference_mode(self.data.is_inference()):
                self.data.copy_(self.copy)
        if self.tensor.requires_grad != self.requires_grad and self.tensor.is_leaf:
            self.tensor.requires_grad_(self.requires_grad)
        self.version = version(self.tensor)


class ModuleState:
    """The state of some modules and other ``roots``, by name, as it is now.

    That is their attributes, tensors and hooks, what those hold in turn, the closures and globals
    of the user's functions, the context variables and the random generators.

    Args:
        devices: Those whose generators are restored.
        copies_buffers: Copy large tensors other than parameters too. Without that, the caller
            must call :meth:`preserve` before each write.
        with_process: As for :class:`Reach`, and so is ``excluded``.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        devices: Iterable[torch.device] = (),
        *,
        copies_buffers: bool = False,
        with_process: bool = True,
        excluded: Iterable[Any] = (),
    ) -> None:
        with torch_compat.unobserved():
            reach = self.reach = Reach(roots, with_process=with_process, excluded=excluded)
            self._tensors = [_TensorState(*pair) for pair in reach.tensors]
            self._by_storage: dict[int, list[_TensorState]] = {}
            for state in self._tensors:
                if state.data is not None:
                    self._by_storage.setdefault(storage_id(state.data), []).append(state)
                    if isinstance(state.tensor, nn.Parameter):
                        continue
                    if state.data.numel() <= SMALL:
                        state.copy = state.data.clone()  # Batch norm's writes have no other sign.
                    elif copies_buffers:
                        state.copy = state.data.to("cpu", copy=True)
        self._classes = [(each, type(each)) for each in chain(reach.modules, self.tensors)]
        self._views = [table.values for table in reach.tables]
        self._lengths = list(map(len, self._views))
        self._values = list(chain.from_iterable(self._views))
        self._flags = self._read_flags()
        self._is_written = False
        self._generators = [(torch.set_rng_state, torch.get_rng_state())] + [
            (functools.partial(accelerator.set_rng_state, device=d), accelerator.get_rng_state(d))
            for d in set(filter(accelerator.has_generator, devices))
        ]
        self._generators *= with_process

    @property
    def tensors(self) -> list[Tensor]:
        return [state.tensor for state in self._tensors]

    def owns(self, tensor: Tensor) -> bool:
        return storage_id(tensor) in self._by_storage

    def preserve(self, tensor: Tensor) -> Place | None:
        """Call this before a write to ``tensor``. Returns its place, if it is part of the state."""
        states = self._by_storage.get(storage_id(tensor), ())
        for state in states:
            self._is_written = True
            if state.copy is None and state.data is not None:
                state.copy = state.data.to("cpu", copy=True)
        return states[0].place if states else None

    def changes(self, *, thorough: bool = True) -> list[Change]:
        """What holds another value now. Only a ``thorough`` look sees writes that torch hides."""
        found = []
        with torch_compat.unobserved():
            if not self._tables_match():
                found += [
                    Change(table.place, key, value)
                    for table in self.reach.tables
                    for key, value in table.differences().items()
                    if not _is_equal(table.saved.get(key, MISSING), value)
                ]
            if thorough or self._is_written or self._read_flags() != self._flags:
                found += [
                    Change(state.place, None, state.tensor)
                    for state in self._tensors
                    if state.is_swapped()
                    or state.is_overwritten()
                    or state.tensor.requires_grad != state.requires_grad
                ]
        context = [self.reach.context] if thorough and self.reach.context else []
        settings = ((setting, setting.read()) for setting in self.reach.settings + context)
        return found + [Change(s.place, None, now) for s, now in settings if now != s.saved]

    def restore(self) -> None:
        with torch_compat.unobserved():
            for each, cls in self._classes:
                if type(each) is not cls:  # A lazy layer changes its class, and its parameters'.
                    each.__class__ = cls
            if not self._tables_match():
                for table in self.reach.tables:
                    table.restore()
            for state in self._tensors:
                state.restore()
        for setting in self.reach.settings:
            if setting.write is not None and setting.read() != setting.saved:
                setting.write(setting.saved)
        for write, saved in self._generators:
            write(saved)
        self._flags, self._is_written = self._read_flags(), False

    def _tables_match(self) -> bool:
        """It runs no Python for each module, as it is asked at every block."""
        values = chain.from_iterable(self._views)
        return list(map(len, self._views)) == self._lengths and all(map(is_, values, self._values))

    def _read_flags(self) -> list[Any]:
        with torch_compat.unobserved():
            return list(map(attrgetter("tensor.requires_grad"), self._tensors))


def summary(value: Any, depth: int = 4) -> Any:
    """A small stand-in for ``value``, equal to that of an equal value from another run."""
    if isinstance(value, ATOMS) or value is MISSING:
        return repr(value)
    if isinstance(value, Tensor):
        if not has_memory(value) or value.is_quantized:
            return type(value)
        values = value.detach().reshape(-1)[:: value.numel() // 1021 + 1]
        return value.shape, value.dtype, value.grad_fn is None, repr(values.tolist())
    if isinstance(value, FunctionType):
        return value.__code__
    parts = parts_of_callable(value)
    if isinstance(value, dict | list | tuple | set | deque):
        parts = list(value.values() if isinstance(value, dict) else value)
    elif parts is None and is_open(value) and not isinstance(value, type):
        parts = list(tree.attributes(value).values())
    return type(value), [summary(part, depth - 1) for part in parts or () if depth]


def _is_equal(old: Any, new: Any) -> bool:
    """Whether a forward that replaced ``old`` by ``new`` has changed nothing that another reads."""
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        is_plain = all(has_memory(t) and not t.requires_grad for t in (old, new))
        return is_plain and bool(equality(old, new))
    if isinstance(old, tuple) and isinstance(new, tuple):
        return len(old) == len(new) and all(map(_is_equal, old, new))
    is_atom = isinstance(old, (*ATOMS, MethodType))
    return old is new or (is_atom and type(old) is type(new) and old == new)


def has_memory(tensor: Tensor) -> bool:
    """Whether its values are in a storage of its own, as those of a wrapper subclass are not."""
    is_wrapper = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    is_strided = tensor.layout == torch.strided and not tensor.is_nested
    return is_strided and not is_wrapper and tensor.device.type not in ("meta", "lazy")


def _address(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.dtype
