"""Save a run under the plain model's names, and resume it with any balance."""

import os
from collections import OrderedDict
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pipe_adapter.distributed import DistributedPipe
from pipe_adapter.distributed.state import RankState
from pipe_adapter.huggingface.pretrained.files import is_pretrained_folder
from pipe_adapter.huggingface.pretrained.reading import load_pretrained
from pipe_adapter.state.entries import EXTRA, collect, keys_to_load
from pipe_adapter.state.extra import extra_entry, read_extra
from pipe_adapter.state.folder import current_generation, new_generation
from pipe_adapter.state.loading import Loader
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.optimizer import named_state_dict
from pipe_adapter.state.signals import deferring_signals
from pipe_adapter.state.storage import STORAGES
from pipe_adapter.state.values import encode, on_cpu, unusual_tensors


def save_checkpoint(
    path: str | os.PathLike[str],
    pipe: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    trainable_only: bool = False,
) -> None:
    """Save a pipe or any other model, and its optimizer, in the folder ``path``.

    A checkpoint that is already there stays whole until the new one is complete and has been read
    back. A signal handler may call this, also during another save or a load.

    Args:
        extra: What else the run needs to resume, such as the step and a scheduler's state dict:
            tensors, arrays and plain values, in lists, tuples and dicts.
        trainable_only: Leave out the parameters that need no gradient, and all buffers but batch
            norm's statistics. Loading then leaves those as they are.
    """
    if part := _rank_state(pipe):
        part.save(Path(path), optimizer, extra, trainable_only)
        return
    tensors: dict[str, Tensor] = {}
    entries = collect(PlainNames(pipe), optimizer, trainable_only)
    index = {key: encode(value, key, tensors) for key, value in entries.items()}
    index |= extra_entry([encode(extra, EXTRA, tensors)])
    with new_generation(Path(path), "torch") as generation:
        STORAGES[generation.storage].write(generation.folder, tensors)
        generation.finish(index, generation.sum_tensors(), unusual_tensors(tensors))


@deferring_signals()
def load_checkpoint(
    path: str | os.PathLike[str], pipe: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load what :func:`save_checkpoint` saved, into a pipe of any balance or the plain model.

    ``path`` may also be a Hugging Face folder, with a model or an adapter. A model that was built
    on the meta device gets its tensors straight on its stages' devices.

    Returns the saved ``extra``, or None. If it fails, the model and the optimizer are as they were.
    """
    if is_pretrained_folder(Path(path)):
        if optimizer is not None:
            raise ValueError(
                f"{path} is a Hugging Face folder, from which only weights are loaded.\n"
                "Leave the optimizer out."
            )
        if part := _rank_state(pipe):
            part.load_pretrained(Path(path))
        else:
            load_pretrained(Path(path), pipe)
        return None
    if part := _rank_state(pipe):
        return part.load(Path(path), optimizer)
    with current_generation(Path(path)) as generation, Loader(PlainNames(pipe)) as loader:
        index = generation.read_index()
        generation.check_tensors()
        loader.load(generation.read(index, keys_to_load(index, optimizer)), optimizer)
        return read_extra(generation, index)


def full_state_dict(pipe: nn.Module) -> OrderedDict[str, Any]:
    """Return a copy of the weights and buffers on the CPU, under the plain model's keys.

    ``pipe`` may also be wrapped in DDP or ``torch.compile``, or be a model that holds pipes.
    Tied weights are one tensor under several keys. For a ``DistributedPipe``, every rank calls
    this; rank 0 gets the state, and the others an empty dict.
    """
    if part := _rank_state(pipe):
        return part.full_state_dict()
    return on_cpu(PlainNames(pipe).state_dict(), copy_all=True)


def full_optimizer_state_dict(pipe: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return a copy of ``optimizer.state_dict()`` on the CPU, with names in place of indices.

    The names are those of the plain model's ``named_parameters()``.
    """
    if part := _rank_state(pipe):
        return part.full_optimizer_state_dict(optimizer)
    return on_cpu(named_state_dict(optimizer, PlainNames(pipe).parameters()), copy_all=True)


def _rank_state(model: nn.Module) -> RankState | None:
    """This rank's part if ``model`` is a ``DistributedPipe``, and None for any other model."""
    model = PlainNames(model).model
    if isinstance(model, DistributedPipe):
        return model._rank_state()
    if any(isinstance(inner, DistributedPipe) for inner in model.modules()):
        raise TypeError(
            f"{type(model).__name__} holds a DistributedPipe, whose layers are on several ranks.\n"
            "Pass the pipe itself."
        )
    return None
