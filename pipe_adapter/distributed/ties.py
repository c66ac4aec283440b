"""Parameters and buffers that stages on several ranks hold, each rank a copy of its own."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipe_adapter._utils.dtensor import local_part
from pipe_adapter._utils.torch_compat import is_persistent
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.model.ties import Slot
from pipe_adapter.runtime.snapshot import equality


class Tie(NamedTuple):
    names: list[str]
    """All its names in the plain model, in the order of the layers."""
    local_names: list[str]
    ranks: list[int]
    """The ranks of this replica that hold it, starting with the first stage's."""
    group: Any

    def held_by(self, layers: nn.Module) -> Tensor:
        path, _, name = self.local_names[0].rpartition(".")
        return getattr(layers.get_submodule(path), name)

    def was_swapped(self, layers: nn.Module, before: Tensor) -> bool:
        """Whether a buffer has other values now. A cache, which is not saved, may be swapped."""
        path, _, name = self.local_names[0].rpartition(".")
        saved = is_persistent(layers.get_submodule(path), name)
        return saved and not equality(self.held_by(layers), before)


def find_ties(tensors: Sequence[tuple[Tensor, Sequence[Slot]]], comm: Communicator) -> list[Tie]:
    """Those of the whole model's ``tensors`` that this rank's stages share with any other."""
    ties, layout = [], comm.layout
    for _, slots in tensors:
        if len({slot.stage for slot in slots}) == 1:
            continue
        positions = list(dict.fromkeys(layout.positions[slot.stage] for slot in slots))
        holders = [sorted(ranks[p] for p in positions) for ranks in layout.pipelines()]
        comm.world.start_groups("ties", comm.backend, holders)
        if local := [slot.path for slot in slots if comm.rank_of(slot.stage) == comm.rank]:
            names = list(dict.fromkeys(slot.path for slot in slots))
            group = comm.world.group("ties", comm.backend, holders[comm.replica])
            ties.append(Tie(names, local, [comm.pp_ranks[p] for p in positions], group))
    return ties


@torch.no_grad()
def broadcast(tensor: Tensor, source: int, group: Any) -> None:
    """Overwrite ``tensor`` with the one on the rank ``source``, whatever its dtype and strides."""
    tensor = local_part(tensor)
    dense = tensor.to_dense().contiguous()
    dist.broadcast(dense.view(-1).view(torch.uint8), source, group)
    if dense is not tensor:
        tensor.copy_(dense.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else dense)
