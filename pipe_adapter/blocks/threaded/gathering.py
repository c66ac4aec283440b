"""Collect the micro-batches' large outputs in one tensor as they come, so none is held twice."""

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch.microbatch import Split

_LEAST_BYTES = 1 << 16


class Gathering:
    """One call's joined outputs on ``device``, from before their parts are all there."""

    def __init__(self, batch: Split, device: torch.device) -> None:
        self._batch, self._device = batch, device
        self._starts = list(accumulate(batch.rows, initial=0))
        self._wholes: dict[Hashable, Tensor] = {}
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}
        self._lock = threading.Lock()

    def place_for(self, part: Tensor, position: int, index: int) -> Callable[[], Tensor] | None:
        """What gives the memory for micro-batch ``index``'s output number ``position``, if any.

        Call the result on the stream that writes there.
        """
        is_plain = type(part) is Tensor and part.layout == torch.strided and not part.is_nested
        if not is_plain or part.is_quantized or id(part) in self._batch.dims:
            return None
        has_rows = len(part) == self._batch.rows[index] and part.is_contiguous()
        is_large = part.numel() * part.element_size() >= _LEAST_BYTES
        return partial(self._rows, part, position, index) if has_rows and is_large else None

    def _rows(self, part: Tensor, position: int, index: int) -> Tensor:
        key = position, part.shape[1:], part.dtype, part.device
        with self._lock, torch.inference_mode(False):
            if key not in self._wholes:
                shape = self._starts[-1], *part.shape[1:]
                self._wholes[key] = torch.empty(shape, dtype=part.dtype, device=self._device)
            # `data` counts its own writes, so another micro-batch's are not taken for this one's.
            return self._wholes[key][self._starts[index] : self._starts[index + 1]].data

    def add_copy(self, part: Tensor, copy: Tensor) -> Tensor:
        """Note the ``copy`` on our device. ``part`` is returned, as other outputs come from it."""
        self._copies[id(part)] = part, copy
        return part

    def concatenate(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        """``torch.cat`` on our device, which copies nothing if the parts are in place."""
        copies = [self._copies.get(id(part), (part, part))[1] for part in parts]
        whole = next((w for w in self._wholes.values() if self._is_made_of(w, copies)), None)
        if whole is None or dim % whole.dim():
            return torch.cat(copies, dim)
        return _Joined.apply(whole, *copies)

    def _is_made_of(self, whole: Tensor, parts: Sequence[Tensor]) -> bool:
        return all(
            storage_id(part) == storage_id(whole)
            and part.storage_offset() == start * whole.stride(0)
            for part, start in zip(parts, self._starts, strict=False)
        )


class _Joined(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, *parts: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.rows = list(map(len, parts))
        return whole.data

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return None, *([None] * len(ctx.rows) if gradient is None else gradient.split(ctx.rows))
