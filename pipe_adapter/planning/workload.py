"""How the model will be run, and what its schedule makes each device hold."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from pipe_adapter import schedules
from pipe_adapter.schedules import Kind, Schedule

INFERENCE = "inference"


class OptimizerCost(NamedTuple):
    states: int
    """Tensors that it keeps for each trained parameter."""
    temporaries: int
    """Tensors that it makes while it updates one."""


OPTIMIZERS = {
    "adam": OptimizerCost(2, 2),
    "adamw": OptimizerCost(2, 2),
    "adagrad": OptimizerCost(1, 1),
    "rmsprop": OptimizerCost(1, 1),
    "momentum": OptimizerCost(1, 0),
    "sgd": OptimizerCost(0, 0),
}


class StageLoad(NamedTuple):
    """The micro-batches that wait on a stage: for their backward, or for its weights' half."""

    held: int
    postponed: int
    has_gradients: bool


class Moment(NamedTuple):
    """An action of a device's stage number ``working``, and what waits on each stage meanwhile."""

    kind: Kind
    working: int
    loads: tuple[StageLoad, ...]


class PipelineWorkload(NamedTuple):
    """``"gpipe"`` stands for ``pipe(x)`` and a backward, and the other schedules for train_step."""

    schedule: str
    chunks: int
    optimizer: OptimizerCost
    foreach: bool
    """Whether the optimizer updates all parameters at once, as it does on a GPU."""
    is_for_pipe: bool = True
    """False for ``apply_pipeline``, which runs each micro-batch on a thread of its own."""
    cublas_workspace: int = 0
    """The bytes that cuBLAS takes on a device for each thread that works there."""

    @property
    def recomputes_early(self) -> bool:
        """Whether a stage recomputes while it waits for its gradient."""
        return self.is_for_pipe

    @property
    def workspaces(self) -> int:
        """The bytes in all of cuBLAS's workspaces on one device."""
        forward_threads = 1 if self.is_for_pipe else self.chunks
        # train_step keeps each backward in its forward's thread. A plain one runs in autograd's.
        return self.cublas_workspace * (forward_threads + (self.schedule == "gpipe"))

    @property
    def trains(self) -> bool:
        return self.schedule != INFERENCE

    @property
    def is_train_step(self) -> bool:
        return self.schedule not in ("gpipe", INFERENCE)

    @property
    def splits_backward(self) -> bool:
        return self.schedule in schedules.SPLIT_BACKWARD

    @property
    def goes_by_depth(self) -> bool:
        """Whether a stage's memory depends only on the number of stages after it."""
        return self.schedule in ("gpipe", "1f1b", INFERENCE)

    def in_flight(self, depth: int) -> int:
        return min(self.chunks, depth) if self.is_train_step else self.chunks

    def actions(self, devices: int) -> Schedule:
        return _actions(self.schedule, devices, self.chunks)

    def moments(self, devices: int) -> list[frozenset[Moment]]:
        """For each device, the moments at which it may be fullest."""
        return _moments(self.schedule, devices, self.chunks)

    def moments_at(self, depth: int) -> frozenset[Moment]:
        """The same for the stage at ``depth``, if the schedule :attr:`goes_by_depth`."""
        if not self.is_train_step:
            return self.moments(1)[0]
        depth = min(depth, self.chunks)  # One more micro-batch than that reaches the steady state.
        return _moments(self.schedule, depth, min(self.chunks, depth + 1))[0]


def stage_devices(schedule: str, devices: int) -> tuple[int, ...]:
    """Each stage's device. Interleaving and the V get two stages for each device."""
    each = 2 if schedule in ("interleaved", "zero_bubble_v") else 1
    return tuple(schedules.layout(schedule, range(devices), each))


def _actions(schedule: str, devices: int, chunks: int) -> Schedule:
    if schedule == INFERENCE:
        return schedules.forward_only(devices, chunks)
    return schedules.training(schedule, stage_devices(schedule, devices), chunks)


@functools.lru_cache(maxsize=1024)
def _moments(schedule: str, devices: int, chunks: int) -> list[frozenset[Moment]]:
    return moments_of(_actions(schedule, devices, chunks), stage_devices(schedule, devices))


def moments_of(actions: Schedule, device_of: Sequence[int]) -> list[frozenset[Moment]]:
    """For each device, when it may be fullest. ``device_of`` deals the stages out in rounds."""
    devices, split = len(set(device_of)), any(action.kind == "weights" for action in actions)
    loads = [[StageLoad(0, 0, False)] * device_of.count(device) for device in range(devices)]
    found: list[set[Moment]] = [set() for _ in range(devices)]
    for kind, stage, _ in actions:
        own, working = loads[device_of[stage]], stage // devices
        held, postponed, has_gradients = own[working]
        held, postponed = held - (kind == "backward"), postponed - (kind == "weights")
        own[working] = StageLoad(held, postponed, has_gradients)
        found[device_of[stage]].add(Moment(kind, working, tuple(own)))
        own[working] = StageLoad(
            held + (kind == "forward"),
            postponed + (kind == "backward" and split),
            has_gradients or kind == ("weights" if split else "backward"),
        )
    return list(map(_fullest, found))


def _fullest(moments: Iterable[Moment]) -> frozenset[Moment]:
    """Leave out each moment that another of its kind exceeds in every count."""
    fronts: dict[tuple[Kind, int, bool], dict[tuple[int, ...], Moment]] = {}
    for moment in sorted(moments, reverse=True):
        kind, working, loads = moment
        counts = tuple(count for load in loads for count in load)
        front = fronts.setdefault((kind, working, loads[working].has_gradients), {})
        if not any(all(map(int.__ge__, other, counts)) for other in front):
            front[counts] = moment
    return frozenset(moment for front in fronts.values() for moment in front.values())
