"""Where a checkpoint keeps its tensors. The manifest names the kind."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from torch import Tensor

from pipe_adapter._utils.dtensor import local_part
from pipe_adapter.keys.renaming import some
from pipe_adapter.state.checksums import check_archive
from pipe_adapter.state.dcp_storage import DcpStorage
from pipe_adapter.state.stored import StoredTensor
from pipe_adapter.state.torch_file import read_torch, write_torch
from pipe_adapter.state.values import on_cpu


class Storage(Protocol):
    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write the tensors, which may be on any device, into ``folder``."""

    def open(self, folder: Path) -> Mapping[str, Tensor | StoredTensor]:
        """Return the tensors, whole, but mapped or not yet read. It needs no process group."""

    def check(self, folder: Path) -> None:
        """Raise ValueError for such damage as shows without the manifest's checksums."""


class TorchStorage:
    """One ``torch.save`` file that holds a flat dict of tensors and nothing else."""

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        if shards := [name for name, t in tensors.items() if local_part(t).shape != t.shape]:
            raise TypeError(
                f"cannot save {some(shards)}: this process holds only a shard of each.\n"
                "Save a model that FSDP has sharded with torch.distributed.checkpoint."
            )
        write_torch(folder / "tensors.pt", on_cpu(dict(tensors), copy_all=False))

    def open(self, folder: Path) -> Mapping[str, Tensor]:
        return read_torch(folder / "tensors.pt")

    def check(self, folder: Path) -> None:
        check_archive(folder / "tensors.pt")


STORAGES: dict[str, Storage] = {"torch": TorchStorage(), "dcp": DcpStorage()}
