"""Stand-ins for fairscale's ``Pipe``, torchgpipe's ``GPipe`` and torch's removed ``Pipe``.

``pipe_adapter.install()`` serves them under their old import paths. Code may also import them from
here, with no shim.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pipe_adapter.compat.balance import balance_by_size as balance_by_size
    from pipe_adapter.compat.balance import balance_by_time as balance_by_time
    from pipe_adapter.compat.balance import block_partition as block_partition
    from pipe_adapter.compat.balance import torch_balance_by_size as torch_balance_by_size
    from pipe_adapter.compat.balance import torch_balance_by_time as torch_balance_by_time
    from pipe_adapter.compat.batchnorm import DeferredBatchNorm as DeferredBatchNorm
    from pipe_adapter.compat.dialect import BalanceError as BalanceError
    from pipe_adapter.compat.dialect import verify_module as verify_module
    from pipe_adapter.compat.fairscale_pipe import FairscalePipe as FairscalePipe
    from pipe_adapter.compat.fairscale_pipe import PipelineStyle as PipelineStyle
    from pipe_adapter.compat.gpipe import GPipe as GPipe
    from pipe_adapter.compat.names import TORCHGPIPE_VERSION as TORCHGPIPE_VERSION
    from pipe_adapter.compat.recompute import checkpoint as checkpoint
    from pipe_adapter.compat.recompute import torch_checkpoint as torch_checkpoint
    from pipe_adapter.compat.torch_layers import PipeSequential as PipeSequential
    from pipe_adapter.compat.torch_layers import WithDevice as WithDevice
    from pipe_adapter.compat.torch_layers import partition_model as partition_model
    from pipe_adapter.compat.torch_pipe import TorchPipe as TorchPipe
    from pipe_adapter.runtime.skip import Skippable as Skippable
    from pipe_adapter.runtime.task import is_checkpointing as is_checkpointing
    from pipe_adapter.runtime.task import is_recomputing as is_recomputing

# Names load on first use: the import hook lives in this package, and must not import torch.
_HOMES = {
    "BalanceError": "compat.dialect",
    "DeferredBatchNorm": "compat.batchnorm",
    "FairscalePipe": "compat.fairscale_pipe",
    "GPipe": "compat.gpipe",
    "PipeSequential": "compat.torch_layers",
    "PipelineStyle": "compat.fairscale_pipe",
    "Skippable": "runtime.skip",
    "TORCHGPIPE_VERSION": "compat.names",
    "TorchPipe": "compat.torch_pipe",
    "WithDevice": "compat.torch_layers",
    "balance_by_size": "compat.balance",
    "balance_by_time": "compat.balance",
    "block_partition": "compat.balance",
    "checkpoint": "compat.recompute",
    "is_checkpointing": "runtime.task",
    "is_recomputing": "runtime.task",
    "partition_model": "compat.torch_layers",
    "torch_balance_by_size": "compat.balance",
    "torch_balance_by_time": "compat.balance",
    "torch_checkpoint": "compat.recompute",
    "verify_module": "compat.dialect",
}
__all__ = [*_HOMES]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"pipe_adapter.{_HOMES[name]}"), name)
    return value


if not TYPE_CHECKING:  # A type checker should still flag a misspelt name.
    __getattr__ = _load
