"""Keep the ranks' caches of keys and values in step, while each holds only its own blocks' part.

A forward asks the cache how long it is, and usually asks layer 0. So every rank has the whole
cache's outline, with meta tensors for the other ranks' keys and values.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter.blocks.replay.arguments import contents, refill

_Path = tuple[Any, ...]


class _ObjectOutline(NamedTuple):
    cls: Any
    items: dict[Any, Any]


class _Values(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class SplitCaches:
    """The caches that one forward was given."""

    def __init__(self, caches: Sequence[Any], device: torch.device) -> None:
        self.caches = list(caches)
        self._device = device
        self._own: dict[_Path, Any] = {}

    def outline(self) -> Any:
        """All but the keys and values, to be sent to another rank."""
        return self._outline(self.caches, ())

    def follow(self, outline: Any) -> None:
        """Make the caches like ``outline``, with this rank's tensors wherever they fit."""
        self._follow(self.caches, outline, ())

    def _outline(self, value: Any, path: _Path) -> Any:
        if isinstance(value, Tensor):
            if not (value.is_floating_point() or value.is_meta):
                return value.clone()  # A count, or positions.
            if not value.is_meta:
                self._own[path] = value
            return _Values(tuple(value.shape), value.dtype)
        items = dict(enumerate(value)) if type(value) is tuple else contents(value)
        if items is None:
            return value
        outlines = {key: self._outline(item, (*path, key)) for key, item in items.items()}
        return _ObjectOutline(type(value), outlines)

    def _follow(self, value: Any, outline: Any, path: _Path) -> Any:
        if isinstance(outline, _Values):
            for tensor in (self._own.get(path), value):
                if isinstance(tensor, Tensor) and (tensor.shape, tensor.dtype) == outline:
                    return tensor
            return torch.empty(outline.shape, dtype=outline.dtype, device="meta")
        if isinstance(outline, Tensor):
            return outline.clone()
        if isinstance(outline, torch.device) and outline.type == self._device.type:
            return self._device
        if not isinstance(outline, _ObjectOutline):
            return outline
        old = contents(value) or {}
        items = {k: self._follow(old.get(k), v, (*path, k)) for k, v in outline.items.items()}
        if outline.cls is tuple:
            return tuple(items.values())
        holder = value if type(value) is outline.cls else outline.cls.__new__(outline.cls)
        refill(holder, items)
        return holder
