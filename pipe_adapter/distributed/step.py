"""A step on one rank: torch's schedule dispatches its tasks, and all ranks share its seed."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.undo import Undo
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.frames import Frames, FrameSizes
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.rng import Seed, StepRandomness, preserve_device_generator, seed_for
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.task import ThreadState
from pipe_adapter.runtime.workers import Perform
from pipe_adapter.schedules import Schedule

# Keys for `seed_for`, above those of the tasks. The CPU's generator reads only 32 bits of a seed.
_RANK_KEY, _REPLICA_KEY = 1 << 19, 1 << 20


class RankEngine(Engine):
    """What a rank keeps from step to step: one schedule for training and one for evaluation."""

    checks: "AgreedChecks"

    def __init__(self, comm: Communicator, device: torch.device) -> None:
        super().__init__([device] * comm.layout.stages)
        self.comm = comm
        self.checks = AgreedChecks()
        self.sizes = {training: FrameSizes(comm.layout.stages - 1) for training in (False, True)}
        self._schedules: dict[bool, tuple[Any, Any]] = {}
        self._round: tuple[Any, Frames] | None = None

    def open_round(self, undo: Undo, step: Step, slots: int) -> Frames:
        """Get ready to dispatch all of ``step``'s tasks once. Returns their messages."""
        # Importing it takes seconds, and an older torch does not have it.
        from pipe_adapter.distributed.torch_schedule import TorchSchedule

        training = step.loss is not None
        key = step.schedule, slots, self.sizes[training].current
        with self.comm.communicating():
            if training not in self._schedules or self._schedules[training][0] != key:
                self._schedules[training] = key, TorchSchedule(self.comm, *key, training=training)
            frames = Frames(self.comm, key[2], len(step.batch.pieces), training=training)
        undo.set(self, "_round", (self._schedules[training][1], frames))
        return frames

    def dispatch(
        self,
        schedule: Schedule,
        perform: Perform,
        prepare: Perform | None,
        state: ThreadState,
        single_threaded: bool,
    ) -> None:
        """Perform this rank's actions in the order of torch's schedule, which also sends frames."""
        assert self._round is not None
        torch_schedule, frames = self._round
        # Anomaly detection would take a frame's bytes for NaNs.
        with self.comm.communicating(), torch.autograd.set_detect_anomaly(False):
            torch_schedule.run(lambda action, frame: frames.relay(perform, action, frame))


class AgreedChecks(DeviceChecks):
    """Reports a failed check only where every rank learns of it."""

    def poll(self) -> None:
        """A step polls at its start and its end, where one rank must not raise alone."""

    def report(self) -> None:
        """Act on the answers that have arrived. Call this inside ``Communicator.gather``."""
        super().poll()


@dataclass(eq=False)
class RankStep(Step):
    """This rank's share of one call.

    Args:
        seed: The one that the replica's first rank has drawn for the call.
    """

    engine: RankEngine
    seed: int = 0
    random: "RankRandomness" = field(init=False)

    def _randomness(self, overlaps: bool) -> StepRandomness:
        return RankRandomness(self)

    def _actions(self) -> Schedule:
        return ()  # torch's schedule has its own list.


class RankRandomness(StepRandomness):
    """Tasks get the seeds that they would get on a ``Pipe``'s workers.

    Scripts seed every rank alike, so that all load the same batch. So the generators that tasks do
    not replace, such as the GPU's, are seeded by rank for the step, and are put back after it.
    """

    def __init__(self, step: RankStep) -> None:
        engine, comm = step.engine, step.engine.comm
        super().__init__(
            step.rng, engine.devices, step.traits, True, engine.rng_history, step.draws_on_cpu
        )
        self.seed: _SharedSeed = _SharedSeed(seed_for(comm.replica * _REPLICA_KEY, step.seed))
        self._own_seed = seed_for(_RANK_KEY + comm.position, self.seed.get(take=False))
        self._gpus = list(filter(accelerator.has_generator, [comm.device]))
        self._seeded: Sequence[Tensor] = ()

    def begin(self, undo: Undo) -> None:
        undo.later(torch.set_rng_state, torch.get_rng_state())
        for gpu in self._gpus:
            preserve_device_generator(undo, gpu)
        self.restart()
        super().begin(undo)

    def activate(self, undo: Undo, stage: int, microbatch: int, *, backward: bool = False) -> None:
        """A rank runs one task at a time, which can therefore have the global generator."""
        if self.by_layer:
            super().activate(undo, stage, microbatch, backward=backward)
            return
        before = torch.get_rng_state()
        own = self.generator(stage, microbatch, backward=backward).get(drawing=False).get_state()
        undo.later(self._end_task, before, own)
        torch.set_rng_state(own)

    def _end_task(self, before: Tensor, own: Tensor) -> None:
        self.seed.is_used |= not torch.equal(torch.get_rng_state(), own)
        torch.set_rng_state(before)

    def restart(self) -> None:
        """Make another pass through the schedule draw the same numbers as the first."""
        torch.default_generator.manual_seed(self._own_seed)
        for gpu in self._gpus:
            accelerator.manual_seed(self._own_seed, gpu)
        self._seeded = self._states()

    def has_drawn(self) -> bool:
        return self.seed.is_used or not all(map(torch.equal, self._seeded, self._states()))

    def _states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(accelerator.get_rng_state, self._gpus)]


class _SharedSeed(Seed):
    """If any rank uses it, all ranks take it from their global generators after the step."""

    is_used = False

    def get(self, *, take: bool = True) -> int:
        self.is_used |= take
        return super().get()
