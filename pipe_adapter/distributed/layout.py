"""Which rank runs which stage, and on which device."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipe_adapter import schedules
from pipe_adapter._utils import accelerator
from pipe_adapter.distributed.world import backend_for
from pipe_adapter.model.balance import even_balance
from pipe_adapter.model.devices import CPU, gpus_are_cpus, parse_device


@dataclass(frozen=True)
class RankLayout:
    """The ranks as a grid. With 4 interleaved stages on 2 replicas of 2 ranks::

    .            position 0     position 1
    replica 0    rank 0         rank 1
    replica 1    rank 2         rank 3
                 stages 0, 2    stages 1, 3
    """

    positions: tuple[int, ...]
    """For each stage, the position of its rank in a replica."""
    replicas: int

    @classmethod
    def fit(cls, balance: Sequence[int], schedule: str, replicas: int, ranks: int) -> "RankLayout":
        """The layout of ``ranks`` processes, or an error that names the nearest one that works."""
        schedules.check(schedule, [])
        stages, usual = len(balance), stages_per_rank(schedule)
        width, spare = divmod(ranks, replicas)
        loops = not spare and width > 1 and stages % width == 0
        if loops and schedule in ("interleaved", "zero_bubble"):
            usual = stages // width
        if not spare and stages == usual * width:
            return cls(tuple(schedules.layout(schedule, range(width), usual)), replicas)
        fixes = []
        if stages % usual == 0:
            fixes.append(f"start {stages // usual * replicas} processes")
        if stages % usual == 0 and ranks % (stages // usual) == 0:
            fixes.append(f"pass data_parallel={ranks * usual // stages}")
        if loops:
            fixes.append("pass schedule='interleaved'")
        if not spare and usual * width <= sum(balance):
            fixes.append(f"use for example balance={even_balance(sum(balance), usual * width)}")
        raise ValueError(
            f"balance {list(balance)} with schedule={schedule!r} and data_parallel={replicas} "
            f"does not fit a world size of {ranks}.\n"
            f"To fit, {', or '.join(fixes or ['give each rank two stages'])}."
        )

    @property
    def stages(self) -> int:
        return len(self.positions)

    @property
    def width(self) -> int:
        """The number of ranks in a replica."""
        return max(self.positions) + 1

    def pipelines(self) -> list[list[int]]:
        """The ranks of each replica."""
        width = self.width
        return [list(range(r * width, (r + 1) * width)) for r in range(self.replicas)]

    def data_parallel_sets(self) -> list[list[int]]:
        """The ranks that hold the same layers, for each position."""
        return [list(ranks) for ranks in zip(*self.pipelines(), strict=True)]

    def stages_of(self, rank: int) -> list[int]:
        own = rank % self.width
        return [stage for stage, position in enumerate(self.positions) if position == own]

    def describe(self, rank: int) -> str:
        stages = " and ".join(f"stage {stage}" for stage in self.stages_of(rank))
        replica = f" of replica {rank // self.width}" if self.replicas > 1 else ""
        return f"rank {rank} ({stages}{replica})"

    def device_of(self, rank: int, devices: Sequence[Any] | None) -> torch.device:
        """The device of this process. The other entries may name other machines' GPUs."""
        if devices is None:
            if not (accelerator.default_count() or gpus_are_cpus()):
                return CPU
            return parse_device(int(os.environ.get("LOCAL_RANK", rank)))
        if len(devices) >= self.width * self.replicas:
            return parse_device(devices[rank])
        if len(devices) < self.width:
            raise IndexError(
                f"A replica runs on {self.width} ranks, but devices has {len(devices)}: {devices}."
                "\nName one for each, or leave devices out to give each rank its local GPU."
            )
        return parse_device(devices[rank % self.width])


def stages_per_rank(schedule: str) -> int:
    """The fewest stages that ``schedule`` puts on a rank."""
    return 2 if schedule == "zero_bubble_v" else 1


def identity(device: torch.device) -> str | None:
    """What tells a GPU from every other, on any machine; None if its backend does not say."""
    module = getattr(torch, device.type, None)
    if not hasattr(module, "get_device_properties"):
        return None
    uuid = getattr(module.get_device_properties(device), "uuid", None)  # type: ignore[union-attr]
    return None if uuid is None else str(uuid)


def check_devices(found: Mapping[int, tuple[torch.device, str | None]]) -> None:
    """``found`` has each rank's device, and its :func:`identity`."""
    kinds = sorted({device.type for device, _ in found.values()})
    if len(kinds) > 1:
        raise ValueError(
            f"DistributedPipe runs on one kind of GPU alone or on CPUs alone, not on {kinds}.\n"
            "Change devices, or use pipe_adapter.Pipe, which can mix them."
        )
    if backend_for(found[0][0]) is None:
        raise ValueError(
            f"This torch has no backend that sends {kinds[0]} tensors between processes.\n"
            "Change devices, or use pipe_adapter.Pipe in one process."
        )
    users: dict[str, int] = {}
    for rank, (device, gpu) in found.items():
        if gpu is not None and users.setdefault(gpu, rank) != rank:
            raise ValueError(
                f"Ranks {users[gpu]} and {rank} would share {device}, which collectives on GPUs do "
                "not allow.\nName a GPU for every rank, or leave devices out."
            )
