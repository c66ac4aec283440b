"""Pipeline parallelism from ``balance`` and ``devices``, on every torch since 1.13."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from pipe_adapter import _moved as _moved

if TYPE_CHECKING:
    from pipe_adapter import skip as skip
    from pipe_adapter.batch.markers import Chunk as Chunk
    from pipe_adapter.batch.markers import NoChunk as NoChunk
    from pipe_adapter.batch.markers import PreChunked as PreChunked
    from pipe_adapter.blocks.api import apply_pipeline as apply_pipeline
    from pipe_adapter.blocks.api import explain as explain
    from pipe_adapter.blocks.api import remove_pipeline as remove_pipeline
    from pipe_adapter.blocks.api import trace as trace
    from pipe_adapter.blocks.api import train_step as train_step
    from pipe_adapter.blocks.finding import find_blocks as find_blocks
    from pipe_adapter.checkpoint import full_optimizer_state_dict as full_optimizer_state_dict
    from pipe_adapter.checkpoint import full_state_dict as full_state_dict
    from pipe_adapter.checkpoint import load_checkpoint as load_checkpoint
    from pipe_adapter.checkpoint import save_checkpoint as save_checkpoint
    from pipe_adapter.compat.hook import install as install
    from pipe_adapter.compat.hook import uninstall as uninstall
    from pipe_adapter.distributed import DistributedPipe as DistributedPipe
    from pipe_adapter.exact.explanation import NotSplitWarning as NotSplitWarning
    from pipe_adapter.huggingface.trainer import PipelineTrainer as PipelineTrainer
    from pipe_adapter.masks import (
        generate_square_subsequent_mask as generate_square_subsequent_mask,
    )
    from pipe_adapter.partition import convert_to_balance as convert_to_balance
    from pipe_adapter.partition import partition_model as partition_model
    from pipe_adapter.partition import to_torch_pipe as to_torch_pipe
    from pipe_adapter.pipe import Pipe as Pipe
    from pipe_adapter.planning import Plan as Plan
    from pipe_adapter.planning import plan as plan
    from pipe_adapter.state.convert import convert_state_dict as convert_state_dict
    from pipe_adapter.verification.api import verify as verify

__version__ = "0.1.0"

# Names load on first use. `pipe-adapter run` installs the shims at the start of every child
# process, and importing torch there would come before the script sets its environment.
_MODULES = {
    "Chunk": "batch.markers",
    "DistributedPipe": "distributed",
    "NoChunk": "batch.markers",
    "NotSplitWarning": "exact.explanation",
    "Pipe": "pipe",
    "PipelineTrainer": "huggingface.trainer",
    "Plan": "planning",
    "PreChunked": "batch.markers",
    "apply_pipeline": "blocks.api",
    "convert_state_dict": "state.convert",
    "convert_to_balance": "partition",
    "explain": "blocks.api",
    "find_blocks": "blocks.finding",
    "full_optimizer_state_dict": "checkpoint",
    "full_state_dict": "checkpoint",
    "generate_square_subsequent_mask": "masks",
    "install": "compat.hook",
    "load_checkpoint": "checkpoint",
    "partition_model": "partition",
    "plan": "planning",
    "remove_pipeline": "blocks.api",
    "save_checkpoint": "checkpoint",
    "to_torch_pipe": "partition",
    "trace": "blocks.api",
    "train_step": "blocks.api",
    "uninstall": "compat.hook",
    "verify": "verification.api",
}
# `import *` and `help` load all of these, and must work without transformers.
__all__ = [name for name in (*_MODULES, "skip") if name != "PipelineTrainer"]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def _load(name: str) -> Any:
    if name == "skip":
        return import_module(f"{__name__}.skip")
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value


if not TYPE_CHECKING:  # A type checker should still flag a misspelt name.
    __getattr__ = _load
