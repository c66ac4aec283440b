"""The executor of ``apply_pipeline``: a stage is a stretch of the model's own forward.

"Run stage ``s`` on micro-batch ``i``" means "let ``i``'s thread go on until it needs another
stage". One that goes back to an earlier stage waits for the schedule's next round.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.blocks.coroutine import Coroutine
from pipe_adapter.blocks.plan import BlockPlan
from pipe_adapter.blocks.threaded.microbatch import Microbatch, WorkerState
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.transport import is_tracked
from pipe_adapter.runtime.workers import Setting
from pipe_adapter.schedules import Action, Schedule


class ThreadExecutor:
    """Runs the micro-batches that ``make(index)`` gives, and has their ``outputs`` afterwards."""

    def __init__(self, step: Step, plan: BlockPlan, make: Callable[[int], Microbatch]) -> None:
        self.step, self._plan, self._make = step, plan, make
        self.parameters = plan.info.parameters
        self.outputs: list[Any] = []
        self._microbatches: list[Microbatch] = []
        devices = step.engine.devices
        by_device = {device: WorkerState() for device in devices}
        # An order among a device's stages takes time to keep. It lets other devices go on, and
        # backward finish an offloaded block before it needs the next.
        keeps_order = len(by_device) > 1 or plan.streamer is not None
        self._workers = [by_device[d] if keeps_order else WorkerState() for d in devices]

    def rounds(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        step = self.step
        self._distribute()
        if self._plan.streamer is not None:
            undo.later(self._plan.streamer.release)
        undo.later(self._release)
        self._microbatches += map(self._make, range(len(step.batch.pieces)))
        if step.is_serial or torch_compat.observer():
            for microbatch in self._microbatches:
                undoing(microbatch.perform)
        else:
            self._start_threads(undo)
            while waiting := {m.index for m in self._microbatches if m.next_action is not None}:
                yield tuple(action for action in schedule if action.microbatch in waiting)
        self.outputs = [microbatch.collect() for microbatch in self._microbatches]

    def prepare(self, action: Action) -> None:
        """A paused thread recomputes by itself, when its backward asks."""

    def perform(self, action: Action) -> None:
        microbatch = self._microbatches[action.microbatch]
        # The forward may have no use for this stage.
        if action == microbatch.next_action and microbatch.coroutine is not None:
            self._workers[action.stage].cores = torch.get_num_threads()
            microbatch.coroutine.resume()

    def _distribute(self) -> None:
        step, plan = self.step, self._plan
        inputs = tree.tensors(step.batch.pieces, objects=False)
        plan.mark_ready(step.shared, inputs)
        # Backward adds up a tied weight's gradients last, so the first stage never waits for them.
        is_one_graph = step.loss is None and len(step.batch.pieces) > 1
        for tensor, devices in plan.info.tied if is_one_graph else ():
            if is_tracked(tensor):
                step.shared.distribute(tensor, {device: device for device in devices})

    def _start_threads(self, undo: Undo) -> None:
        # A thread count belongs to its thread, but the last one set is what new threads start with.
        undo.later(_set_default_cores, torch.get_num_threads(), self._workers)
        setting = self.step.engine.caller_setting(self.step.state)
        for microbatch in self._microbatches:
            function = partial(self._on_thread, setting, microbatch)
            microbatch.workers = self._workers
            microbatch.coroutine = Coroutine(function, self._plan.threads, microbatch.index)
            undo.later(microbatch.coroutine.close)

    def _on_thread(self, setting: Setting, microbatch: Microbatch) -> None:
        assert microbatch.coroutine is not None
        with setting(microbatch.device):
            self.step.state.variables.copy().run(undoing, microbatch.perform)
            # Leaving autocast empties a cache that the other micro-batches are still using.
            microbatch.coroutine.pause()

    def _release(self) -> None:
        for microbatch in self._microbatches:
            microbatch.release()
        self._microbatches.clear()  # They hold activations.


def _set_default_cores(cores: int, workers: list[WorkerState]) -> None:
    if any(worker.cores != cores for worker in workers):
        torch.set_num_threads(cores)
