"""Make an evaluation's output raise in backward."""

from typing import Any, NoReturn

import torch
from torch import Tensor


def refusing_backward(tensor: Tensor) -> Tensor:
    """Without this, a loss made of ``tensor`` and other terms would silently train only those."""
    if not (tensor.is_floating_point() or tensor.is_complex()):
        return tensor
    return _NoBackward.apply(tensor.detach().requires_grad_())


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> NoReturn:
        raise RuntimeError(
            "On a DistributedPipe, pipe(x) only evaluates, so its output has no backward.\n"
            "Train with pipe.train_step(x, target=y, loss_fn=loss_fn)."
        )
