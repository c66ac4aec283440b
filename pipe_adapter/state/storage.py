"""Where a checkpoint keeps its tensors. The manifest names the kind."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Protocol

from torch import Tensor

from pipe_adapter.state.dcp_storage import DcpStorage
from pipe_adapter.state.torch_file import read_torch, write_torch
from pipe_adapter.state.values import on_cpu


class Storage(Protocol):
    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        """Write the tensors, which may be on any device, into ``folder``."""

    def read(self, folder: Path, names: Collection[str]) -> dict[str, Tensor]:
        """Return these tensors, whole and on the CPU. It must work without a process group."""


class TorchStorage:
    """One ``torch.save`` file that holds a flat dict of tensors and nothing else."""

    def write(self, folder: Path, tensors: Mapping[str, Tensor]) -> None:
        write_torch(folder / "tensors.pt", on_cpu(dict(tensors), copy_all=False))

    def read(self, folder: Path, names: Collection[str]) -> dict[str, Tensor]:
        tensors = read_torch(folder / "tensors.pt")
        return {name: tensors[name] for name in names}


STORAGES: dict[str, Storage] = {"torch": TorchStorage(), "dcp": DcpStorage()}
