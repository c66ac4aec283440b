"""Read and write safetensors files, keeping what the format itself has no place for.

It knows neither key order, nor ``_metadata``, nor tied tensors. Those go into one note in the
header. A tied tensor is written under each of its keys, so that any reader finds them all.
"""

import json
from collections import OrderedDict
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.keys.renaming import metadata_of, some, with_metadata
from pipe_adapter.state.stored import StoredTensor

NOTE = "pipe_adapter"
VERSION = 1


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(9)
    return head[5:] == b"\0\0\0{"  # The header's length in eight bytes, and then the header.


def read_safetensors(path: Path) -> tuple[OrderedDict[str, Tensor], dict[str, str]]:
    """Return the state dict, mapped from the file, and the rest of the header's notes."""
    safetensors = _library()
    try:
        with safetensors.safe_open(path, framework="pt") as file:
            notes = dict(file.metadata() or {})
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error
    # An empty tensor has its neighbour's address, and torch.save would take the two for one.
    tensors |= {key: tensor.clone() for key, tensor in tensors.items() if not tensor.numel()}
    # safetensors' save_model leaves a tied tensor's other keys out, and lists them as notes.
    for key in [key for key, kept in notes.items() if kept in tensors and key not in tensors]:
        tensors[key] = tensors[notes.pop(key)]
    ours = json.loads(notes.pop(NOTE, "{}"))
    # Another program may have changed the tensors and copied the notes as they were.
    if ours.get("version") != VERSION or set(ours["keys"]) != set(tensors):
        return OrderedDict(sorted(tensors.items())), notes
    for key, first in ours["tied"].items():
        if tensors[key].dtype == tensors[first].dtype and torch.equal(tensors[key], tensors[first]):
            tensors[key] = tensors[first]
    return with_metadata({key: tensors[key] for key in ours["keys"]}, ours["modules"]), notes


def open_safetensors(path: Path, stack: ExitStack) -> dict[str, StoredTensor]:
    """Return the tensors, which can be read until ``stack`` closes."""
    safetensors = _library()
    try:
        # A mapping tells shapes for free, but each page that is read from it stays in memory.
        with safetensors.safe_open(path, framework="pt") as mapped:
            tensors = {key: mapped.get_tensor(key) for key in mapped.offset_keys()}
        file = stack.enter_context(safetensors.safe_open(path, framework="pt", backend="pread"))
    except safetensors.SafetensorError as error:
        raise _damaged(path, error) from error
    return {
        key: StoredTensor(tensor.shape, tensor.dtype, partial(file.get_tensor, key))
        for key, tensor in tensors.items()
    }


def _damaged(path: Path, error: Exception) -> ValueError:
    return ValueError(f"{path} is damaged or cut short ({error}).")


def write_safetensors(path: Path, state_dict: Mapping[str, Any], notes: Mapping[str, str]) -> None:
    safetensors = _library()
    others = [
        key
        for key, value in state_dict.items()
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized
    ]
    if others:
        raise ValueError(
            f"safetensors holds only dense tensors, unlike {some(others)}. Write a .pt."
        )
    ours = {
        "version": VERSION,
        "keys": list(state_dict),
        "tied": _tied(state_dict),
        "modules": metadata_of(state_dict),
    }
    # The library's save_file refuses tied tensors, and copying them would defeat the mapping.
    dense = {key: t.resolve_conj().resolve_neg().contiguous() for key, t in state_dict.items()}
    path.touch()
    mode = path.stat().st_mode  # The library's files are private to their owner.
    try:
        specs = {
            key: safetensors.TensorSpec(
                dtype=str(tensor.dtype).removeprefix("torch."),
                shape=tensor.shape,
                data_ptr=tensor.data_ptr(),
                data_len=tensor.numel() * tensor.element_size(),
            )
            for key, tensor in dense.items()
        }
        notes = {"format": "pt", **notes, NOTE: json.dumps(ours)}
        safetensors.serialize_file(specs, path, metadata=notes)
    except safetensors.SafetensorError as error:
        raise ValueError(f"safetensors could not write the file: {error}") from error
    path.chmod(mode)


def _tied(state_dict: Mapping[str, Tensor]) -> dict[str, str]:
    """Map each later key of a tied tensor to its first."""
    seen: dict[tuple[Any, ...], str] = {}
    firsts = {
        key: seen.setdefault((t.data_ptr(), t.dtype, t.shape, t.stride()), key)
        for key, t in state_dict.items()
        if t.numel()
    }
    return {key: first for key, first in firsts.items() if key != first}


def _library() -> Any:
    advice = "needs safetensors 0.8 or later: pip install -U safetensors numpy"
    try:
        import safetensors
    except ImportError:
        raise ValueError(f"a .safetensors file {advice}") from None
    if not hasattr(safetensors, "TensorSpec"):
        raise ValueError(f"a .safetensors file {advice}")
    return safetensors
