"""Which rank runs which stage, and on which device."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pipe_adapter.split.balance import even_balance
from pipe_adapter.split.devices import CPU, gpus_are_cpus, parse_device

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble")
_LOOPED = ("interleaved", "zero_bubble")


@dataclass(frozen=True)
class Layout:
    """The ranks as a grid. With 4 stages on 2 replicas of 2 ranks::

    .            position 0     position 1
    replica 0    rank 0         rank 1
    replica 1    rank 2         rank 3
                 stages 0, 2    stages 1, 3
    """

    stages: int
    width: int
    replicas: int

    @classmethod
    def fit(cls, balance: Sequence[int], schedule: str, replicas: int, ranks: int) -> "Layout":
        """The layout of ``ranks`` processes, or an error that names the nearest one that works."""
        if schedule not in SCHEDULES:
            raise ValueError(f"schedule must be one of {SCHEDULES}, but it is {schedule!r}.")
        stages = len(balance)
        width, spare = divmod(ranks, replicas)
        if not spare and (width == stages or (schedule in _LOOPED and _loops(stages, width))):
            return cls(stages, width, replicas)
        fixes = [f"start {stages * replicas} processes"]
        if ranks % stages == 0:
            fixes.append(f"pass data_parallel={ranks // stages}")
        if not spare and _loops(stages, width):
            fixes.append("pass schedule='interleaved'")
        if not spare and width <= sum(balance):
            fixes.append(f"use for example balance={even_balance(sum(balance), width)}")
        raise ValueError(
            f"balance {list(balance)} with schedule={schedule!r} and data_parallel={replicas} "
            f"does not fit a world size of {ranks}.\nTo fit, {', or '.join(fixes)}."
        )

    def rows(self) -> list[list[int]]:
        """The ranks of each replica."""
        return [[r * self.width + p for p in range(self.width)] for r in range(self.replicas)]

    def columns(self) -> list[list[int]]:
        """The ranks that hold the same layers, for each position."""
        return [list(column) for column in zip(*self.rows(), strict=True)]

    def stages_of(self, rank: int) -> range:
        return range(rank % self.width, self.stages, self.width)

    def describe(self, rank: int) -> str:
        stages = " and ".join(f"stage {stage}" for stage in self.stages_of(rank))
        replica = f" of replica {rank // self.width}" if self.replicas > 1 else ""
        return f"rank {rank} ({stages}{replica})"

    def device_of(self, rank: int, devices: Sequence[Any] | None) -> torch.device:
        """The device of this process. The other entries may name other machines' GPUs."""
        if devices is None:
            if not (torch.cuda.device_count() or gpus_are_cpus()):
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


def _loops(stages: int, width: int) -> bool:
    return width > 1 and stages % width == 0
