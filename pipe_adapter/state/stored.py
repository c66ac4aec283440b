"""Tensors that are still in their files, so that a load holds only one of them at a time."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.dtensor import sharded_like
from pipe_adapter.batch import tree

_DESCRIBING = {Tensor.size, Tensor.dim, Tensor.numel}
_DESCRIPTIONS = {Tensor.shape, Tensor.dtype, Tensor.ndim}


@dataclass(frozen=True)
class StoredTensor:
    shape: torch.Size
    dtype: torch.dtype
    read: Callable[[], Tensor]
    read_into: Callable[[Tensor], None] | None = None  # Where the format saves a copy that way.

    def copy_to(self, target: Tensor) -> Tensor:
        ordinary = type(target.detach()) is Tensor and target.shape == self.shape
        if self.read_into is None or not ordinary:
            return target.copy_(sharded_like(target, self.read()))
        self.read_into(target.detach())
        return target

    def __deepcopy__(self, memo: Any) -> Tensor:
        """Like the copy of a mapped tensor, it is in memory."""
        return self.read()


def for_copying(value: Any) -> Any:
    """For a stored tensor, a stand-in that ``load_state_dict`` and its hooks take for a tensor."""
    if not isinstance(value, StoredTensor):
        return value
    tensor = torch.empty(value.shape, dtype=value.dtype, device="meta").as_subclass(_ReadOnUse)
    tensor.stored = value
    return tensor


def in_memory(value: Any) -> Any:
    """Return ``value`` with tensors that need no file, in place of stored and mapped ones."""
    clones: dict[int, Tensor] = {}

    def clone_sparse(tensor: Tensor) -> Tensor:  # torch cannot deep-copy a compressed layout.
        if tensor.layout != torch.strided:
            clones[id(tensor)] = tensor.clone()
        return tensor

    tree.map_tensors(clone_sparse, value)
    return copy.deepcopy(value, clones)


class _ReadOnUse(Tensor):
    stored: StoredTensor
    kept: Tensor | None = None

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING or getattr(func, "__self__", None) in _DESCRIPTIONS:
            return super().__torch_function__(func, types, args, kwargs)
        if func is Tensor.copy_ and not isinstance(args[0], cls):
            target, source = args[:2]
            if source.kept is None:
                return source.stored.copy_to(target)
            return target.copy_(sharded_like(target, source.kept))
        args, kwargs = tree.map_tensors(_kept, (args, kwargs or {}))
        return func(*args, **kwargs)


def _kept(tensor: Tensor) -> Tensor:
    """Any use but a plain copy may change the value in place, so it is read only once."""
    if not isinstance(tensor, _ReadOnUse):
        return tensor
    if tensor.kept is None:
        tensor.kept = tensor.stored.read()
    return tensor.kept
