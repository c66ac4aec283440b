"""fairscale's ``Pipe``."""

from enum import Enum, auto
from typing import Any

from torch import nn

from pipe_adapter.compat.gpipe import BalancedDialect
from pipe_adapter.compat.names import MANY_PROCESSES
from pipe_adapter.model.balance import Balance
from pipe_adapter.model.devices import Devices


class PipelineStyle(Enum):
    """Early releases of fairscale had one Pipe for all of these. Only the first is served."""

    SingleProcess = auto()
    MultiProcess = auto()
    AsyncSchedule = auto()


class FairscalePipe(BalancedDialect):
    """Stands in for ``fairscale.nn.Pipe``. The arguments are those of ``pipe_adapter.Pipe``."""

    SingleProcess, MultiProcess, AsyncSchedule = PipelineStyle

    def __init__(
        self,
        module: nn.Sequential,
        balance: Balance | None = None,
        *,
        devices: Devices | None = None,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
        style: PipelineStyle = PipelineStyle.SingleProcess,
        **unknown: Any,
    ) -> None:
        if not isinstance(style, PipelineStyle):
            raise TypeError(f"style must be a PipelineStyle, not {style!r}. Leave it out.")
        if style is not PipelineStyle.SingleProcess:
            raise NotImplementedError(f"style={style} is not served. {MANY_PROCESSES.advice}")
        super().__init__(
            module,
            balance,
            devices=devices,
            chunks=chunks,
            checkpoint=checkpoint,
            deferred_batch_norm=deferred_batch_norm,
            **unknown,
        )
