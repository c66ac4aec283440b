"""Save a run under the plain model's names, and resume it with any balance."""

import os
from pathlib import Path

from torch import Tensor, nn
from torch.optim import Optimizer

from pipe_adapter.state.entries import MODEL_ENTRIES, collect
from pipe_adapter.state.folder import current_generation, new_generation
from pipe_adapter.state.loading import Loader
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.ranks import rank_state
from pipe_adapter.state.storage import STORAGES
from pipe_adapter.state.values import encode


def save_checkpoint(
    path: str | os.PathLike[str], pipe: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Save a pipe or any other model, and its optimizer, in the folder ``path``.

    A checkpoint that is already there stays whole until the new one is complete.
    """
    if part := rank_state(pipe):
        part.save(Path(path), optimizer)
        return
    tensors: dict[str, Tensor] = {}
    entries = collect(PlainNames(pipe), optimizer)
    index = {key: encode(value, key, tensors) for key, value in entries.items()}
    with new_generation(Path(path), "torch") as generation:
        STORAGES[generation.storage].write(generation.folder, tensors)
        generation.finish(index, generation.sum_tensors())


def load_checkpoint(
    path: str | os.PathLike[str], pipe: nn.Module, optimizer: Optimizer | None = None
) -> None:
    """Load what :func:`save_checkpoint` saved, into a pipe of any balance or the plain model.

    If it fails, the model and the optimizer are as they were.
    """
    if part := rank_state(pipe):
        part.load(Path(path), optimizer)
        return
    with current_generation(Path(path)) as generation, Loader(PlainNames(pipe)) as loader:
        index = generation.read_index()
        generation.check_tensors()
        keys = [key for key in index if optimizer is not None or key.startswith(MODEL_ENTRIES)]
        loader.load(generation.read(index, keys), optimizer)
