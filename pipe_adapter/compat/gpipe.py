"""torchgpipe's ``GPipe``."""

from typing import Any

from torch import nn

from pipe_adapter.compat.batchnorm import DeferredBatchNorm
from pipe_adapter.compat.dialect import Dialect, read_layout, warn_of_ignored_code
from pipe_adapter.model.balance import Balance, cut
from pipe_adapter.model.devices import Devices
from pipe_adapter.model.layers import named_layers
from pipe_adapter.model.placement import place
from pipe_adapter.runtime.stage import Stage


class BalancedDialect(Dialect):
    """The interface that torchgpipe defined and fairscale took over."""

    def __init__(
        self,
        module: nn.Sequential,
        balance: Balance | None = None,
        *,
        devices: Devices | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        super().__init__(module, chunks, checkpoint)
        sizes, targets = read_layout(len(module), balance, devices)
        warn_of_ignored_code(module)
        if deferred_batch_norm:
            DeferredBatchNorm.convert_deferred_batch_norm(module, self.chunks)
        layers = named_layers(module)
        stages = [Stage.of(group) for group in cut(layers, sizes)]
        self._adopt(stages, targets, [name for name, _ in layers])
        place(stages, targets)

    def forward(self, input: Any, *more: Any, **kwargs: Any) -> Any:
        """Run the model on one tensor or tuple, or on whatever ``pipe_adapter.Pipe`` takes."""
        return super().forward(input, *more, **kwargs)


class GPipe(BalancedDialect):
    """Stands in for ``torchgpipe.GPipe``. The arguments are those of ``pipe_adapter.Pipe``."""
