"""Find the files of weights in a Hugging Face folder, and open them without reading a tensor."""

import json
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from torch import Tensor

from pipe_adapter.state.folder import MANIFEST
from pipe_adapter.state.safetensors_file import is_safetensors, open_safetensors
from pipe_adapter.state.stored import StoredTensor
from pipe_adapter.state.torch_file import read_torch

Weights = dict[str, Tensor | StoredTensor]

WEIGHTS = "model.safetensors"
INDEX = f"{WEIGHTS}.index.json"
CONFIG = "config.json"
WEIGHTS_SETTING = "transformers_weights"  # In the configuration, it names the weights' file.
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
_MODEL_FILES = [
    name + ending
    for name in (WEIGHTS, "pytorch_model.bin", "diffusion_pytorch_model.safetensors")
    for ending in ("", ".index.json")
]


def main_file(folder: Path) -> Path | None:
    """The file that has or lists the weights. The order is that of ``from_pretrained``."""
    names = [*_MODEL_FILES, *ADAPTER_FILES]
    with suppress(ValueError, KeyError):
        names.insert(0, str(read_json(folder / CONFIG)[WEIGHTS_SETTING]))
    return next(filter(Path.is_file, map(folder.joinpath, names)), None)


def is_pretrained_folder(folder: Path) -> bool:
    return not (folder / MANIFEST).exists() and main_file(folder) is not None


def open_weights(main: Path, stack: ExitStack) -> Weights:
    """The tensors can be read until ``stack`` closes."""
    weights: Weights = {}
    for file in _shards(main) if main.suffix == ".json" else [main]:
        # torch's reader has the advice for what is neither, such as a Git LFS pointer.
        weights |= open_safetensors(file, stack) if is_safetensors(file) else _state_dict(file)
    return weights


def read_json(file: Path) -> dict[str, Any]:
    """A file that is not there reads as empty."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise ValueError(f"{file} is damaged: it holds no JSON object. Download or save it again.")
    return content


def _shards(index: Path) -> list[Path]:
    table = read_json(index).get("weight_map")
    if not (table and isinstance(table, dict)):
        raise ValueError(f"{index} is damaged: it has no weight_map. Download or save it again.")
    shards = [index.parent / name for name in sorted(set(map(str, table.values())))]
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(
                f"{index.name} lists {shard}, which is not there.\n"
                "Download or copy the whole folder again."
            )
    return shards


def _state_dict(file: Path) -> Weights:
    state = read_torch(file)
    if not (isinstance(state, dict) and all(isinstance(v, Tensor) for v in state.values())):
        raise ValueError(f"{file} holds no state dict. Save the model with save_pretrained.")
    return state
