"""The old libraries' ``DeferredBatchNorm``, with their buffers and their numbers.

Their running variance is the biased one, so it differs a little from ``nn.BatchNorm``'s. Our own
``Pipe`` defers without replacing any layer: see ``runtime/batchnorm.py``.
"""

from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import BatchNorm
from pipe_adapter.runtime.task import current, is_recomputing


class DeferredBatchNorm(BatchNorm):
    """Batch norm that updates its running statistics once for every ``chunks`` micro-batches."""

    sum: Tensor
    sum_squares: Tensor
    running_mean: Tensor
    running_var: Tensor
    num_batches_tracked: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        chunks: int = 1,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine)
        for name in ("sum", "sum_squares"):
            self.register_buffer(name, torch.zeros(num_features))
        self.chunks = chunks
        self.forget_batch()

    def forward(self, input: Tensor) -> Tensor:
        if self.training and not is_recomputing():
            self._collect(input)
        mean, variance = (None, None) if self.training else (self.running_mean, self.running_var)
        return nn.functional.batch_norm(
            input, mean, variance, self.weight, self.bias, self.training, 0.0, self.eps
        )

    def forget_batch(self) -> None:
        """Drop what has been collected since the last update."""
        self.counter = 0  # Values per channel.
        self.tracked = 0  # Micro-batches.
        self.sum.zero_()
        self.sum_squares.zero_()

    @torch.no_grad()
    def _collect(self, input: Tensor) -> None:
        # Under autocast the input is in half precision, where the squares would overflow.
        values = input.to(torch.promote_types(input.dtype, torch.float32))
        others = [dim for dim in range(input.dim()) if dim != 1]
        self.sum.add_(values.sum(others))
        self.sum_squares.add_(values.square().sum(others))
        self.counter += input.numel() // input.shape[1]
        self.tracked += 1
        # A small batch gives fewer micro-batches than `chunks`.
        in_batch = self.chunks if current.task is None else current.task.stage.count
        if self.tracked >= min(self.chunks, in_batch):
            if self.counter:
                self._update()
            self.forget_batch()

    def _update(self) -> None:
        self.num_batches_tracked.add_(1)
        step = 1 / int(self.num_batches_tracked) if self.momentum is None else self.momentum
        mean = self.sum / self.counter
        variance = self.sum_squares / self.counter - mean.square()
        for running, measured in ((self.running_mean, mean), (self.running_var, variance)):
            running.mul_(1 - step).add_(measured * step)

    @classmethod
    def convert_deferred_batch_norm(cls, module: Any, chunks: int = 1) -> Any:
        """Replace each batch norm in ``module`` with one of these that shares its tensors."""
        for name, layer in module.named_modules():
            if isinstance(layer, BatchNorm) and any(map(nn.parameter.is_lazy, layer.buffers())):
                raise ValueError(
                    f"Layer {name} ({type(layer).__name__}) has no size yet, so it cannot be "
                    "deferred.\nRun the model once before you build the pipe."
                )
        return cls._convert(module, chunks)

    @classmethod
    def _convert(cls, module: nn.Module, chunks: int) -> nn.Module:
        if isinstance(module, DeferredBatchNorm) and module.chunks == chunks:
            return module
        converted = module
        if isinstance(module, BatchNorm) and module.track_running_stats:
            converted = cls._like(module, chunks)
        for name, child in module.named_children():
            new = cls._convert(child, chunks)
            if getattr(converted, name, None) is not new:
                converted.add_module(name, new)
        return converted

    @classmethod
    def _like(cls, layer: Any, chunks: int) -> "DeferredBatchNorm":
        kind = type(layer)
        if not kind.forward.__module__.startswith(("torch.", __name__)):
            warn(
                f"{kind.__name__} has a forward of its own, which deferred_batch_norm drops, as "
                "in the old Pipes. pipe_adapter.Pipe(..., deferred_batch_norm=True) keeps it."
            )
        deferred = cls(layer.num_features, layer.eps, layer.momentum, layer.affine, chunks)
        deferred.to(layer.running_mean.device).train(layer.training)
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(deferred, name, getattr(layer, name))
        return deferred
