"""On the CPU, let a worker recompute the next task while autograd's one thread is busy.

One task is ahead at a time, which bounds the memory. A wrong guess costs only the overlap.
"""

import os
import time
import weakref
from contextlib import suppress
from functools import partial

import torch

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import undoing
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.task import DroppedActivations, Task

_BUSY_SECONDS = 2e-3  # Of processor time. A longer task has operators that use several cores.


class Lookahead:
    """The recomputations of one ``pipe(x)``. Its graph keeps neither them nor the pipe alive."""

    def __init__(self, engine: Engine) -> None:
        self._engine = weakref.ref(engine)
        self._waiting: list[dict[int, tuple[int, weakref.ref[DroppedActivations]]]] = [
            {} for _ in engine.devices
        ]
        """For each stage and micro-batch: its last node's number, and what to recompute."""
        self._ahead: tuple[int, int] | None = None
        self._has_spare_core = torch.get_num_threads() < (os.cpu_count() or 1)
        self._clocks = [0.0] * len(engine.devices)

    def start(self, stage: int) -> None:
        """Call this on a task's worker, right before its forward."""
        self._clocks[stage] = time.thread_time()

    def add(self, task: Task) -> None:
        """Call this on the task's worker, right after its forward."""
        stage, reference = task.stage.index, task.recomputation
        # Where backward's operators fill all the cores, one more busy thread slows them down.
        if not self._has_spare_core and time.thread_time() - self._clocks[stage] > _BUSY_SECONDS:
            return
        if task.stage.device.type == "cpu" and reference and (recomputation := reference()):
            self._waiting[stage][task.index] = torch_compat.next_sequence_number(), reference
            recomputation.on_first_use = partial(self._began, stage, task.index)

    def _began(self, stage: int, microbatch: int) -> None:
        self._waiting[stage].pop(microbatch, None)
        engine = self._engine()
        if self._ahead not in (None, (stage, microbatch)) or engine is None:
            return
        self._ahead = self._next()
        if self._ahead is not None and engine.workers is not None and not engine.workers.forked:
            job = partial(self._recompute, *self._ahead)
            engine.workers.submit(engine.devices[self._ahead[0]], job)

    def _next(self) -> tuple[int, int] | None:
        """Of the tasks whose gradient is on its way, autograd takes the highest node first."""
        ready = []
        for stage, tasks in enumerate(self._waiting):
            if tasks:
                microbatch = next(reversed(tasks))
                if not any(microbatch in later for later in self._waiting[stage + 1 :]):
                    ready.append((tasks[microbatch][0], microbatch, stage))
        return max(ready)[:0:-1] if ready else None

    def _recompute(self, stage: int, microbatch: int) -> None:
        entry = self._waiting[stage].get(microbatch)
        if entry is not None and (recomputation := entry[1]()) is not None:
            with suppress(Exception):  # Backward will do it again, and raise where it is seen.
                undoing(partial(recomputation.refill, restore=False))
