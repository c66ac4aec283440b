"""Update batch norm's running statistics once for a batch, not once for each micro-batch."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import BatchNorm, buffer_slots
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.runtime.task import is_recomputing


class DeferredStatistics:
    """Stands in for one layer's ``forward`` during a call, and collects what it measures.

    The layer stays the user's own object, with the keys that it has in the plain model.
    """

    def __init__(self, layer: Any) -> None:
        self._layer = layer
        self.__wrapped__ = layer.forward  # By this name, its signature shows through.
        self._seen: list[tuple[int, Tensor, Tensor]] = []

    @classmethod
    def for_each_in(cls, modules: Iterable[nn.Module]) -> list["DeferredStatistics"]:
        return [
            cls(module)
            for module in modules
            if isinstance(module, BatchNorm) and module.training and module.track_running_stats
        ]

    @property
    def binding(self) -> Binding:
        """Bind this while the layer's stage runs."""
        return vars(self._layer), "forward", self

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        mean, variance = torch.zeros_like(layer.running_mean), torch.zeros_like(layer.running_var)
        # At momentum 1 the kernel leaves just this micro-batch's statistics, at no extra cost.
        scratch = {"running_mean": mean, "running_var": variance, "num_batches_tracked": None}
        bindings: list[Binding] = [(buffer_slots(layer), *item) for item in scratch.items()]
        forward = partial(self.__wrapped__, input, *args, **kwargs)
        output = with_bindings([*bindings, (vars(layer), "momentum", 1.0)], forward)
        if not is_recomputing() and input.numel():
            self._seen.append((input.numel() // input.shape[1], mean, variance))
        return output

    @torch.no_grad()
    def commit(self) -> None:
        """Make the one update that the layer would make on all its inputs together."""
        if not self._seen:
            return
        layer = self._layer
        precise = torch.promote_types(layer.running_mean.dtype, torch.float32)
        seen = [(n, mean.to(precise), variance.to(precise)) for n, mean, variance in self._seen]
        total = sum(n for n, _, _ in seen)
        mean = sum(m * (n / total) for n, m, _ in seen)
        variance = sum(v * (n - 1) + (m - mean) ** 2 * n for n, m, v in seen) / (total - 1)

        batches = layer.num_batches_tracked.add_(1)
        step = 1 / batches.to(precise) if layer.momentum is None else layer.momentum
        for running, measured in ((layer.running_mean, mean), (layer.running_var, variance)):
            running.copy_(running * (1 - step) + measured * step)
        self._seen.clear()
