"""Tensors in the format of ``torch.distributed.checkpoint``, to which each rank writes its part."""

import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.state.stored import StoredTensor

_FOLDER = "tensors"
_PACKAGE = "torch.distributed.checkpoint"
_METADATA_CLASSES = {
    f"{_PACKAGE}.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties"),
        *("TensorStorageMetadata", "ChunkStorageMetadata", "_MEM_FORMAT_ENCODING"),
    ),
    f"{_PACKAGE}.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size",),
}


class DcpStorage:
    def write(self, folder: Path, tensors: Mapping[str, Tensor], group: Any = None) -> None:
        """Every rank of ``group`` calls this. A tensor that several have is written once."""
        detached = {name: tensor.detach() for name, tensor in tensors.items()}
        with _checkpointing() as dcp:
            writer = dcp.FileSystemWriter(folder / _FOLDER)
            dcp.save(detached, storage_writer=writer, process_group=group, no_dist=group is None)

    def open(self, folder: Path) -> Mapping[str, StoredTensor]:
        with _checkpointing() as dcp:
            with (folder / _FOLDER / ".metadata").open("rb") as file:
                metadata = _MetadataUnpickler(file).load()
            reader = dcp.FileSystemReader(folder / _FOLDER)
        reader.read_metadata = lambda *args, **kwargs: metadata
        return {
            name: _stored(reader, name, form.size, form.properties.dtype)
            for name, form in metadata.state_dict_metadata.items()
        }

    def check(self, folder: Path) -> None:
        for tensor in self.open(folder).values():
            tensor.read()


def _stored(reader: Any, name: str, shape: torch.Size, dtype: torch.dtype) -> StoredTensor:
    def read() -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        _read_into(reader, name, tensor)
        return tensor

    return StoredTensor(shape, dtype, read, partial(_read_into, reader, name))


def _read_into(reader: Any, name: str, tensor: Tensor) -> None:
    with _checkpointing() as dcp:
        try:
            # Flattening would compare all the checkpoint's keys, once for every tensor.
            planner = dcp.DefaultLoadPlanner(flatten_state_dict=False)
            dcp.load({name: tensor}, storage_reader=reader, planner=planner, no_dist=True)
        except dcp.CheckpointException as error:
            raise ValueError(f"its tensors cannot be read ({_cause(error)})") from error


class _MetadataUnpickler(pickle.Unpickler):
    """torch's own reader would run whatever code the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib"):  # Where it was saved, as that system and Python spell it.
            return PurePath
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if not (is_dtype or name in _METADATA_CLASSES.get(module, ())):
            raise ValueError(f"its metadata names {module}.{name}, which has no place there")
        return super().find_class(module, name)

    def load(self) -> Any:
        try:
            return super().load()
        except (EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"its metadata cannot be read ({error})") from error


@contextmanager
def _checkpointing() -> Iterator[Any]:
    if TORCH_VERSION < (2, 10):
        raise RuntimeError(
            f"a DistributedPipe's checkpoint needs torch 2.10 or later, not {torch.__version__}.\n"
            "Load it into the plain model there, and save that: any torch can read the result."
        )
    dcp: Any = import_module(_PACKAGE)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
            warnings.filterwarnings("ignore", "TypedStorage is deprecated")
            yield dcp
    except dcp.CheckpointException as error:  # It is no Exception, and hides what went wrong.
        raise NotWritten(f"cannot write the checkpoint: {_cause(error)}") from error


class NotWritten(OSError):
    """Raised on every rank at once, so they are still in step."""


def _cause(error: Any) -> str:
    rank, (cause, _) = min(error.failures.items())
    return f"{type(cause).__name__} on rank {rank}: {cause}"
