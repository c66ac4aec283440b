"""Save a run under the plain model's names, and resume it with any balance."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from pipe_adapter.state.entries import EXTRA, collect, keys_to_load
from pipe_adapter.state.extra import extra_entry, read_extra
from pipe_adapter.state.folder import current_generation, new_generation
from pipe_adapter.state.loading import Loader
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.pretrained import is_pretrained_folder, load_pretrained
from pipe_adapter.state.ranks import rank_state
from pipe_adapter.state.storage import STORAGES
from pipe_adapter.state.values import encode


def save_checkpoint(
    path: str | os.PathLike[str],
    pipe: nn.Module,
    optimizer: Optimizer | None = None,
    *,
    extra: Any = None,
    trainable_only: bool = False,
) -> None:
    """Save a pipe or any other model, and its optimizer, in the folder ``path``.

    A checkpoint that is already there stays whole until the new one is complete.

    Args:
        extra: What else the run needs to resume, such as the step and a scheduler's state dict:
            tensors, arrays and plain values, in lists, tuples and dicts.
        trainable_only: Leave out the parameters that need no gradient, and all buffers but batch
            norm's statistics. Loading then leaves those as they are.
    """
    if part := rank_state(pipe):
        part.save(Path(path), optimizer, extra, trainable_only)
        return
    tensors: dict[str, Tensor] = {}
    entries = collect(PlainNames(pipe), optimizer, trainable_only)
    index = {key: encode(value, key, tensors) for key, value in entries.items()}
    index |= extra_entry([encode(extra, EXTRA, tensors)])
    with new_generation(Path(path), "torch") as generation:
        STORAGES[generation.storage].write(generation.folder, tensors)
        generation.finish(index, generation.sum_tensors())


def load_checkpoint(
    path: str | os.PathLike[str], pipe: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Load what :func:`save_checkpoint` saved, into a pipe of any balance or the plain model.

    ``path`` may also be a Hugging Face folder, with a model or an adapter. A model that was built
    on the meta device gets its tensors straight on its stages' devices.

    Returns the saved ``extra``, or None. If it fails, the model and the optimizer are as they were.
    """
    if is_pretrained_folder(Path(path)):
        load_pretrained(Path(path), pipe, optimizer)
        return None
    if part := rank_state(pipe):
        return part.load(Path(path), optimizer)
    with current_generation(Path(path)) as generation, Loader(PlainNames(pipe)) as loader:
        index = generation.read_index()
        generation.check_tensors()
        loader.load(generation.read(index, keys_to_load(index, optimizer)), optimizer)
        return read_extra(generation, index)
