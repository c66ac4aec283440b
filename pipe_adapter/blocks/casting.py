"""Under autocast, let all micro-batches of a step use one half-precision copy of each weight.

Autocast itself casts a frozen weight at every use, and each micro-batch's graph keeps its own copy.
Its cache of trained weights would join the graphs, and add up their gradients in half precision.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.runtime.shared import SharedTensors

Casts = dict[Hashable, tuple[Tensor, Tensor]]
"""Weights with their casts. Holding a weight keeps the id of its storage unique."""

# Autocast runs these in half precision on every kind of device.
_PRODUCTS = frozenset(
    [functional.linear, functional.multi_head_attention_forward]
    + [torch.conv1d, torch.conv2d, torch.conv3d]
    + [getattr(home, name) for home in (torch, Tensor) for name in ("addmm", "bmm", "matmul", "mm")]
)


class ProductCasts(TorchFunctionMode):
    """Hands matrix products ``cast(x)`` for each float32 operand. Autocast leaves a cast alone."""

    def __init__(self, cast: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._cast = cast

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch_compat.is_compiling():
            return func(*args, **kwargs)
        if func in _PRODUCTS and torch.is_grad_enabled():
            args = [self._cast(value) if _is_autocast(value) else value for value in args]
        return func(*args, **restore_weight(kwargs) if func is functional.l1_loss else kwargs)


def _is_autocast(value: Any) -> bool:
    is_plain = isinstance(value, nn.Parameter) or type(value) is Tensor
    if not is_plain or value.layout != torch.strided or value.dtype != torch.float32:
        return False
    # Attention's `bias_k` has this shape, and goes into no product.
    return torch_compat.autocast_dtype(value.device.type) is not None and value.shape[:2] != (1, 1)


class SharedCasts:
    """For :class:`ProductCasts`: gives a weight the step's cast, and leaves other tensors."""

    def __init__(self, shared: SharedTensors, casts: Casts) -> None:
        self._shared, self._casts = shared, casts

    def __call__(self, value: Tensor) -> Tensor:
        # A checkpoint's hooks keep no cast at all, which takes less memory still.
        if type(value) not in (Tensor, nn.Parameter) or torch_compat.has_saved_tensors_hooks():
            return value
        if not (self._is_weight(value) or self._is_weight(value._base)):
            return value
        dtype: Any = torch_compat.autocast_dtype(value.device.type)
        view = value.storage_offset(), value.shape, value.stride()
        key = storage_id(value), view, version(value), dtype
        if key not in self._casts:
            self._casts[key] = value.detach(), value.detach().to(dtype)
        _, cast = self._casts[key]
        return _Cast.apply(value, cast) if value.requires_grad else cast

    def _is_weight(self, tensor: Tensor | None) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._shared.weight_copies


class _Cast(torch.autograd.Function):
    """``weight.to(cast.dtype)``, whose result is known. Each use sends back its own gradient."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, cast: Tensor) -> Tensor:
        return cast.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None
