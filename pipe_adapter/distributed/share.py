"""This rank's share of a model: its stages on its device, and who else holds the same tensors."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import child_slots, is_persistent
from pipe_adapter.distributed.replicas import Replicated, Sharded, Single
from pipe_adapter.distributed.team import Team
from pipe_adapter.distributed.ties import broadcast, find_ties
from pipe_adapter.keys.renaming import some
from pipe_adapter.split.devices import physical
from pipe_adapter.split.placement import place, tensor_slots
from pipe_adapter.stage.channels import Watch, find_channels


class Share:
    def __init__(
        self, stages: Sequence[nn.Module], team: Team, device: torch.device, *, shard: bool
    ) -> None:
        """``stages`` are the whole model's. Only this rank's are moved, or kept."""
        self.team = team
        self.device = device
        self.stages = {index: stages[index] for index in team.layout.stages_of(team.rank)}
        named = [item for stage in self.stages.values() for item in child_slots(stage).items()]
        self.layers = nn.Sequential(OrderedDict(named))
        self.sharded = shard and team.layout.replicas > 1
        self.aliases = [[s.path for s in slots] for _, slots in tensor_slots(stages) if slots[1:]]
        """The names of each tensor in the whole model that has several."""
        self.unloaded: set[str] = set()
        """The keys that were on the meta device, and that have not been loaded since."""
        channels = find_channels([list(stage.modules()) for stage in stages])
        self._channels = {index: found for index, found in channels.items() if index in self.stages}

        backend = "nccl" if device.type == "cuda" else "gloo"
        replicated = team.layout.replicas > 1
        with team.communicating():
            self.row = team.world.group("data", backend, team.layout.rows())
            self.column = replicated and team.world.group("data", backend, team.layout.columns())
            self.ties = find_ties(stages, team, backend)
        team.gather("DistributedPipe()", self._place)
        with team.communicating():
            if device.type == "cuda":
                # NCCL wants all of a group's ranks in its first operation, and a send has two.
                dist.all_reduce(torch.zeros(1, device=device), group=self.row)
            self._equalise()
        self.replicas = Single()
        team.gather("DistributedPipe()", self._replicate)

    def _place(self) -> None:
        home = physical(self.device)
        if home.type == "cuda":
            torch.cuda.set_device(home)
        self.unloaded = {
            key
            for key, value in self.layers.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and value.is_meta
        }
        for tensor, slots in tensor_slots([self.layers]):
            if tensor.is_meta:
                real = torch.zeros_like(tensor, device=home)
                if isinstance(tensor, nn.Parameter):
                    real = nn.Parameter(real, tensor.requires_grad)
                for slot in slots:
                    slot.table[slot.name] = real
        place([self.layers], [self.device])

    def _equalise(self) -> None:
        """Every copy starts from the values that its first stage has in replica 0."""
        if self.column:
            for tensor in (*self.layers.parameters(), *self.layers.buffers()):
                broadcast(tensor, self.team.column[0], self.column)
        for tie in self.ties:
            broadcast(tie.held_by(self.layers), tie.ranks[0], tie.group)

    def _replicate(self) -> None:
        if self.sharded:
            self.replicas = Sharded(self.layers, self.column, physical(self.device))
        elif self.column:
            self.replicas = Replicated(self.layers, self.column)

    def align_copies(self) -> None:
        """After averaging: give every replica the first one's buffers, as DDP does.

        Tied copies get one gradient too, since a hook or the order of a sum may round theirs apart.
        """
        if not self.column:
            return
        for buffer in _saved_buffers(self.layers):
            broadcast(buffer, self.team.column[0], self.column)
        for tie in self.ties:
            if (gradient := tie.held_by(self.layers).grad) is not None:
                broadcast(gradient, tie.ranks[0], tie.group)

    def watch(self) -> Watch:
        return Watch(self._channels, lambda stage, holder: holder if stage in self.stages else None)

    def holds(self, key: str) -> bool:
        """Whether a key of the plain model belongs to one of this rank's layers."""
        return key.partition(".")[0] in child_slots(self.layers)

    def check_loaded(self) -> None:
        if self.unloaded:
            raise RuntimeError(
                f"The model was built on the meta device, so {some(sorted(self.unloaded))} have no "
                "values yet.\nCall load_checkpoint(path, pipe) or pipe.load_state_dict(...) first."
            )


def check_distributable(
    module: nn.Module, stages: Sequence[nn.Module], *, replicated: bool, sharded: bool
) -> None:
    """Refuse what separate processes would get wrong. Every rank comes to the same result."""
    if own := [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        raise ValueError(
            f"{own[0][0]} is registered on the nn.Sequential itself, so it belongs to no stage.\n"
            "Register it on a layer."
        )
    saved = set(map(id, module.state_dict(keep_vars=True).values()))
    for tensor, slots in tensor_slots(stages):
        name = slots[0].path
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy layer, and has no shape yet.\n"
                "Run the model once before building the pipe."
            )
        if tensor.is_meta and id(tensor) not in saved:
            raise ValueError(
                f"The buffer {name} is on the meta device, and no checkpoint will fill it, since "
                "it is not persistent.\nCreate it on the CPU, or register it with persistent=True."
            )
    for name, layer in module.named_modules():
        if isinstance(layer, nn.SyncBatchNorm) and len(stages) > 1 and not layer.process_group:
            raise ValueError(
                f"{name} is a SyncBatchNorm over all ranks, but only some of them run it.\n"
                "Give it the process_group of those ranks, or use BatchNorm."
            )
    if replicated and sharded:
        Sharded.check_shardable(module)


def check_devices(found: dict[int, tuple[torch.device, Any]]) -> None:
    """``found`` has each rank's device, and the identity of its GPU."""
    kinds = {device.type for device, _ in found.values()}
    if kinds not in ({"cpu"}, {"cuda"}):
        raise ValueError(
            f"DistributedPipe runs on CUDA GPUs alone or on CPUs alone, not on {sorted(kinds)}.\n"
            "Change devices, or use pipe_adapter.Pipe, which can mix them."
        )
    users: dict[Any, int] = {}
    for rank, (device, identity) in found.items():
        if identity is not None and users.setdefault(identity, rank) != rank:
            raise ValueError(
                f"Ranks {users[identity]} and {rank} would share {device}, which NCCL does not "
                "allow.\nName a GPU for every rank, or leave devices out."
            )


def _saved_buffers(layers: nn.Module) -> list[Tensor]:
    return [
        buffer
        for module in layers.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if is_persistent(module, name)
    ]
