"""Follow a schedule with a clock instead of a model."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from pipe_adapter.schedules.actions import Action, Schedule


class StageTimes(NamedTuple):
    """What one micro-batch costs a stage, in any unit.

    ``backward`` is the inputs' half; a backward that is not split takes ``backward + weights``.
    ``recompute`` comes before the backward, and does not wait for the gradient.
    """

    forward: float
    backward: float
    weights: float = 0
    recompute: float = 0


class Simulation(NamedTuple):
    """``busy`` and ``peak`` are by device. ``peak`` adds up the micro-batches of its stages."""

    step: float
    busy: dict[Hashable, float]
    peak: dict[Hashable, int]

    @property
    def idle(self) -> float:
        """The share of the step for which the average device waits."""
        return 1 - sum(self.busy.values()) / (len(self.busy) * self.step) if self.step else 0.0


def simulate(
    schedule: Schedule, devices: Sequence[Hashable], times: Sequence[StageTimes], copy: float = 0
) -> Simulation:
    """Time ``schedule``, given each stage's device and ``times``.

    A value takes ``copy`` to reach another device, during which both devices can compute.
    """
    split = any(action.kind == "weights" for action in schedule)
    releases = "weights" if split else "backward"
    free: dict[Hashable, float] = dict.fromkeys(devices, 0)
    busy = dict(free)
    held, peak = dict.fromkeys(devices, 0), dict.fromkeys(devices, 0)
    ends: dict[Action, float] = {}
    for action in schedule:
        device, cost = devices[action.stage], times[action.stage]
        early, duration = 0.0, getattr(cost, action.kind)
        if action.kind == "backward":
            early, duration = cost.recompute, duration + (0 if split else cost.weights)
        start = free[device] + early
        if (needed := action.needs) in ends:
            start = max(start, ends[needed] + (copy if devices[needed.stage] != device else 0))
        free[device] = ends[action] = start + duration
        busy[device] += early + duration
        held[device] += (action.kind == "forward") - (action.kind == releases)
        peak[device] = max(peak[device], held[device])
    return Simulation(max(free.values()), busy, peak)
