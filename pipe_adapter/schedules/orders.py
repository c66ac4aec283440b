"""The order of each schedule. Every stage takes its micro-batches in turn, in all of them."""

import functools
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise

from pipe_adapter.schedules.actions import Action, Kind, Schedule


def _in_tick_order(ticks: list[tuple[int, Action]]) -> Schedule:
    return tuple(action for _, action in sorted(ticks, key=lambda t: (t[0], t[1].stage)))


@functools.lru_cache(maxsize=64)
def forward_only(stages: int, microbatches: int) -> Schedule:
    """GPipe's clock order.

    ::

        stage 0  F0 F1 F2
        stage 1     F0 F1 F2
    """
    pairs = [(s, i) for s in range(stages) for i in range(microbatches)]
    return _in_tick_order([(s + i, Action("forward", s, i)) for s, i in pairs])


@functools.lru_cache(maxsize=64)
def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """Backward starts as early as it can, so stage ``s`` holds ``stages - s`` micro-batches.

    ::

        stage 0  F0    F1 B0 F2 B1    B2
        stage 1     F0 B0 F1 B1 F2 B2
    """
    pairs = [(s, i) for s in range(stages) for i in range(microbatches)]
    return _in_tick_order(
        [(2 * i + s, Action("forward", s, i)) for s, i in pairs]
        + [(2 * i + 2 * stages - 1 - s, Action("backward", s, i)) for s, i in pairs]
    )


def gpipe(stages: int, microbatches: int) -> Schedule:
    """All forwards, then all backwards.

    ::

        stage 0  F0 F1 F2       B0 B1 B2
        stage 1     F0 F1 F2 B0 B1 B2
    """
    forwards = forward_only(stages, microbatches)
    return forwards + tuple(Action("backward", stages - 1 - s, i) for _, s, i in forwards)


@functools.lru_cache(maxsize=64)
def breadth_first(stages: int, microbatches: int, *, backward: bool) -> Schedule:
    """A stage takes all micro-batches before its device turns to another (Lamy-Poirier, 2023).

    So a stage's weights are needed once in each direction. The last stage starts each backward at
    once, and so never holds several micro-batches' logits::

        stage 0  F0 F1 F2       B0    B1    B2
        stage 1     F0 B0 F1 B1 F2 B2
    """
    indices, last = range(microbatches), stages - 1
    forwards = [Action("forward", stage, i) for stage in range(stages) for i in indices]
    if not backward:
        return tuple(forwards)
    kinds: tuple[Kind, ...] = ("forward", "backward")
    turn = [Action(kind, last, i) for i in indices for kind in kinds]
    backwards = [Action("backward", stage, i) for stage in reversed(range(last)) for i in indices]
    return (*forwards[:-microbatches], *turn, *backwards)


def looped(stages: int, devices: int, microbatches: int, *, split: bool) -> Schedule:
    """1F1B where stage ``s`` is on device ``s % devices`` (Narayanan et al., 2021).

    Micro-batches go round in groups, and a device takes a whole group through one of its stages
    before it turns to the next. With ``split``, a weights' half waits until its device has nothing
    else to do, or holds as many micro-batches as the first device (Qi et al., 2024, ZB-H1).
    """
    # A group smaller than the number of devices would leave gaps, so the others share it out.
    rounds = max(1, microbatches // devices)
    bounds = [microbatches * index // rounds for index in range(rounds + 1)]
    groups = [range(start, stop) for start, stop in pairwise(bounds)]
    most_held = (stages // devices - 1) * max(map(len, groups)) + devices

    def queues(device: int) -> list[Iterable[Action]]:
        own = range(device, stages, devices)
        forwards = [Action("forward", s, i) for group in groups for s in own for i in group]
        backwards = [Action("backward", s, i) for group in groups for s in own[::-1] for i in group]
        warm_up = most_held - device
        order = forwards[:warm_up]
        for index, backward in enumerate(backwards, warm_up):
            order += [backward, *forwards[index : index + 1]]
        return [order, [action._replace(kind="weights") for action in backwards if split]]

    def has_room(stage: int, held: Sequence[int]) -> bool:
        return not split or sum(held[stage % devices :: devices]) < most_held

    return _play([queues(device) for device in range(devices)], stages, has_room)


def v_shaped(devices: int, microbatches: int) -> Schedule:
    """Two stages on each device, down the devices and back up (Qi et al., 2024, ZB-V).

    A stage whose activations live long shares its device with one whose activations die young, so
    each device holds as much as the first one does under 1F1B.
    """
    stages = 2 * devices
    kinds: tuple[Kind, ...] = ("forward", "backward", "weights")

    def queues(device: int) -> list[Iterable[Action]]:
        own = (stages - 1 - device, device)
        return [[Action(kind, s, i) for i in range(microbatches)] for kind in kinds for s in own]

    def has_room(stage: int, held: Sequence[int]) -> bool:
        return held[stage] < stages - stage - (stage < devices)

    return _play([queues(device) for device in range(devices)], stages, has_room)


def _play(
    queues: Sequence[Sequence[Iterable[Action]]],
    stages: int,
    has_room: Callable[[int, Sequence[int]], bool],
) -> Schedule:
    """Merge each device's ``queues`` into one order, as if every action took one tick.

    At each tick, a device takes from the first of its queues whose head can start. A forward needs
    room, given how many micro-batches each stage holds whose weights' half has not run.
    """
    waiting = [[deque(queue) for queue in own] for own in queues]
    held = [0] * stages
    done: dict[Action, None] = {}

    def can_start(action: Action) -> bool:
        if action.kind == "forward":
            return (action.stage == 0 or action.needs in done) and has_room(action.stage, held)
        if action.needs.stage == stages:
            return action._replace(kind="forward") in done
        return action.needs in done

    while any(map(any, waiting)):
        ready = [next((q for q in own if q and can_start(q[0])), None) for own in waiting]
        assert any(ready), "the devices wait for each other"
        for action in [queue.popleft() for queue in ready if queue]:
            held[action.stage] += (action.kind == "forward") - (action.kind == "weights")
            done[action] = None
    return tuple(done)
