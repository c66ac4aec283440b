"""A call of the model: each micro-batch runs its forward, and the engine says when.

"Run stage ``s`` on micro-batch ``i``" means "let ``i``'s thread go on until it needs another
stage". One that goes back to an earlier stage waits for the schedule's next round.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipe_adapter import schedules
from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.blocks.attributes import Attributes
from pipe_adapter.blocks.coroutine import Coroutine
from pipe_adapter.blocks.forward_pass import Function
from pipe_adapter.blocks.microbatch import Microbatch
from pipe_adapter.blocks.survey import Block
from pipe_adapter.blocks.weights import Weights
from pipe_adapter.engine.workers import Steps
from pipe_adapter.schedules import Action, Schedule
from pipe_adapter.stage import randomness
from pipe_adapter.stage.runner import Call
from pipe_adapter.stage.task import StageContext
from pipe_adapter.stage.thread_state import ThreadState

if TYPE_CHECKING:
    from pipe_adapter.blocks.pipeline import BlockPipeline


@dataclass(slots=True)
class WorkerState:
    """What a micro-batch's thread takes on from the worker whose task it does."""

    cores: int = 1
    sequence_number: int = 0
    """Backward runs the highest nodes first, so each task's must lie above the one before."""


class BlockRun:
    """``model(...)``: every forward, as one ordinary autograd graph."""

    def __init__(self, pipeline: "BlockPipeline", batch: Split, *, may_draw: bool = False) -> None:
        self.pipeline, self.engine, self.batch = pipeline, pipeline.engine, batch
        self.survey = pipeline.survey()
        self.device = pipeline.output_device(batch.pieces[0][:2])
        self.weights = self.make_weights()
        state = ThreadState.capture(self.engine.devices)
        call = self.call = Call(batch, 0, len(pipeline.devices), state, self.engine.checks)
        call.rng = pipeline.rng
        self.engine.choose_threads(call, [self.survey.traits])

        count = len(batch.pieces)
        self._on_threads = not torch_compat.observer() and (count > 1 or bool(self.engine.trace))
        call.alone |= not self._on_threads
        self._learns_draws = call.task_generators and call.rng == "stage" and not may_draw
        if call.rng == "stage" and count == 1:
            call.task_generators = call.watches_cpu_generator = False
        elif self._learns_draws and self.survey.draws_on_cpu is False:
            call.task_generators = False  # They would double the time of each small operator.

        self.orders_backward = state.grad and self._on_threads
        by_device = {device: WorkerState() for device in self.engine.devices}
        # An order among a device's stages takes time to keep, and only serves other devices.
        several = len(by_device) > 1
        self.workers = [by_device[d] if several else WorkerState() for d in self.engine.devices]
        self.attributes = Attributes(self.survey.tables, count) if count > 1 else None
        self.microbatches = [Microbatch(self, index) for index in range(count)]

    def make_weights(self) -> Weights:
        return self.pipeline.weights()

    def run(self, function: Function) -> Any:
        """The output of ``function`` for the whole batch."""
        loss = BatchLoss(self.batch, self.engine.checks)
        self.weights.send_tied(self.survey.tied)
        outputs = self.execute(partial(self._forward, function, loss))
        output = self.batch.join(outputs, scalars=loss.combine)
        self.batch.finish()
        return self.pipeline.deliver(output, self.device)

    def _forward(self, function: Function, loss: BatchLoss, microbatch: Microbatch) -> None:
        output = microbatch.output = self.forward(
            function, loss, microbatch, self.inputs(microbatch)
        )
        self.leaving(microbatch, output)
        if microbatch.mover is not None:
            microbatch.mover.send(_with_rows(output), self.device)

    def inputs(self, microbatch: Microbatch) -> Any:
        """The micro-batch's positional arguments and keywords."""
        given = self.batch.pieces[microbatch.index][:2]
        taken = microbatch.take_inputs(given)
        if taken is not given:
            pairs = (tree.tensors(value, objects=False) for value in (given, taken))
            for tensor, copy in zip(*pairs, strict=True):
                self.call.inherit_dim(tensor, copy)
        self.arrived(taken)
        return taken

    def forward(
        self, function: Function, loss: BatchLoss, microbatch: Microbatch, inputs: Any
    ) -> Any:
        watcher = loss.watching(microbatch.index, inputs)
        if isinstance(watcher, torch.overrides.TorchFunctionMode):
            microbatch.modes.append(watcher)
        return microbatch.run_part(function, *inputs)

    def collect(self, microbatch: Microbatch) -> Any:
        """In the caller's thread: the micro-batch's output, on the device of the input."""
        if (mover := microbatch.mover) is None:
            return microbatch.output

        def bring(tensor: Tensor) -> Tensor:
            return mover.bring(tensor, self.device) if tensor.dim() else tensor

        return tree.map_tensors(bring, microbatch.output, objects=False)

    # The schedule.

    def schedule(self) -> Schedule:
        return schedules.forward_only(len(self.workers), len(self.microbatches))

    def execute(self, work: Callable[[Microbatch], None]) -> list[Any]:
        """Do ``work`` for each micro-batch, and return their outputs."""
        before = torch.get_rng_state() if self._learns_draws else None
        try:
            undoing(self._execute, work)
            if any(m.cpu_numbers and m.cpu_numbers.is_used for m in self.microbatches):
                self.call.seed.get()
            outputs = list(map(self.collect, self.microbatches))
        except BaseException:
            if self.attributes is not None:
                self.attributes.roll_back()
            raise
        finally:
            for microbatch in self.microbatches:
                microbatch.release()
            self.microbatches.clear()  # They refer to this run, and hold activations.
            self.engine.transport.settle()
        if before is not None and not self.survey.draws_on_cpu:
            self._note_draws(not torch.equal(before, torch.get_rng_state()))
        if self.attributes is not None:
            self.attributes.finish(self.batch.rows, self.pipeline.warn_once)
        self.engine.checks.poll()
        return outputs

    def _note_draws(self, drew: bool) -> None:
        self.survey.draws_on_cpu = drew
        if drew and not (self.call.task_generators or self.call.alone):
            warn(
                "The model drew random numbers although earlier calls drew none, so this call "
                "cannot be repeated from its seed. Later calls can; with rng='layer', all can."
            )

    def _execute(self, undo: Undo, work: Callable[[Microbatch], None]) -> None:
        if self.call.rng == "layer":
            for device in set(self.engine.homes):
                randomness.preserve_device_generator(undo, device)
        if not self._on_threads:
            for microbatch in self.microbatches:
                self._run_task(partial(self._perform_all, microbatch, work), None, microbatch.index)
            return

        # A thread count belongs to its thread, but the last one set is what new threads start with.
        undo.later(_set_default_cores, torch.get_num_threads(), self.workers)
        setting = self.engine.caller_setting(self.call.state)
        for microbatch in self.microbatches:
            function = partial(
                setting, self.engine.homes[0], partial(self._on_thread, microbatch, work)
            )
            microbatch.coroutine = Coroutine(function, self.pipeline.threads, microbatch.index)
            undo.later(microbatch.coroutine.close)
        schedule = self.schedule()
        while waiting := {m.index for m in self.microbatches if m.next_action is not None}:
            schedule = tuple(action for action in schedule if action.microbatch in waiting)
            self.engine.run(self.call, schedule, Steps(self._perform))

    def _perform_all(self, microbatch: Microbatch, work: Callable[[Microbatch], None]) -> None:
        undoing(microbatch.perform, work)

    def _on_thread(self, microbatch: Microbatch, work: Callable[[Microbatch], None]) -> None:
        self._perform_all(microbatch, work)
        self.arrived(())
        # Leaving autocast empties a cache that the other micro-batches are still using.
        assert microbatch.coroutine is not None
        microbatch.coroutine.pause()

    def _perform(self, action: Action) -> None:
        microbatch = self.microbatches[action.microbatch]
        if action != microbatch.next_action or microbatch.coroutine is None:
            return  # The forward has no use for this stage.
        self.workers[action.stage].cores = torch.get_num_threads()
        if action.kind == "forward":
            self._run_task(microbatch.coroutine.resume, action.stage, action.microbatch)
        else:
            microbatch.coroutine.resume()

    def _run_task(self, task: Callable[[], None], stage: int | None, microbatch: int) -> None:
        if self.attributes is None:
            task()
        else:
            self.attributes.run_task(task, stage, microbatch)

    # What a micro-batch asks, from its own thread.

    def context(self, stage: int) -> StageContext:
        call, device = self.call, self.engine.devices[stage]
        return StageContext(
            stage,
            device,
            len(self.batch.pieces),
            self.survey.traits,
            call.state,
            self.engine.locks[device],
            call.checks,
            alone=call.alone,
            runs_backward=call.loss is not None,
            layer_seed=call.seed if call.rng == "layer" else None,
        )

    def recomputes(self, block: Block, microbatch: int) -> bool:
        return self.pipeline.recomputes(block, microbatch, len(self.batch.pieces))

    def arrived(self, inputs: Any) -> None:
        """A task begins with ``inputs``."""
        if self.engine.trace is not None:
            self.engine.trace.note_inputs(inputs)

    def leaving(self, microbatch: Microbatch, outputs: Any) -> None:
        """A task ends with ``outputs``."""
        if self.engine.trace is not None and self._on_threads:
            self.engine.trace.follow_backward(microbatch.task, outputs)

    def visit(self, microbatch: Microbatch, device: torch.device, operands: list[Tensor]) -> bool:
        """Whether an operator is to run on ``device``, where its weight is.

        A copy of the weight serves all micro-batches, and keeps them out of another stage's queue.
        """
        return device not in self.engine.homes or len(self.batch.pieces) == 1

    def resuming(self, microbatch: Microbatch) -> None:
        """Code that our modes did not see has run, and they are about to come on."""

    def run_model(self, microbatch: Microbatch, function: Function, args: Any, kwargs: Any) -> Any:
        return microbatch.run_part(function, args, kwargs)


def _with_rows(output: Any) -> list[Tensor]:
    """Scalars stay where they are until they are combined."""
    return [tensor for tensor in tree.tensors(output, objects=False) if tensor.dim()]


def _set_default_cores(cores: int, workers: list[WorkerState]) -> None:
    if any(worker.cores != cores for worker in workers):
        torch.set_num_threads(cores)
