"""Tell when two layers must go the same way on meta tensors, so that only one has to run."""

from collections.abc import Hashable, Mapping
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter._utils.torch_compat import storage_id

_BY_VALUE = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size)


class _ByIdentity:
    """Equal only for the same object, which it keeps alive so that its id is not used again."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __hash__(self) -> int:
        return id(self._value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByIdentity) and other._value is self._value


def signature(value: Any) -> Hashable:
    """Equal for modules and inputs that differ in nothing but their tensors' values.

    Any object that is not understood, such as a hook or a config, has to be the very same.
    """
    seen: dict[_ByIdentity, int] = {}
    storages: dict[int, int] = {}

    def visit(node: Any) -> Any:
        kind = type(node)
        if kind in _BY_VALUE:
            return kind, node
        if kind is tuple:
            return kind, *map(visit, node)
        if (identity := _ByIdentity(node)) in seen:
            return seen[identity]
        seen[identity] = len(seen)
        if isinstance(node, Tensor) and node.layout == torch.strided:
            storage = storages.setdefault(storage_id(node), len(storages))
            return kind, node.shape, node.stride(), node.dtype, node.requires_grad, storage
        if isinstance(node, nn.Module):
            return kind, visit(vars(node) | dict.fromkeys(huggingface.own_place(node)))
        if kind is partial:  # Each of Gemma's activations has one of its own.
            return kind, visit((node.func, node.args, node.keywords))
        if kind is MethodType:
            return kind, visit((node.__func__, node.__self__))
        if isinstance(node, Mapping):
            return kind, *((key, visit(item)) for key, item in node.items())
        return (kind, *map(visit, node)) if kind in (list, set) else identity

    return visit(value)
