"""One call's forwards and backwards on this rank, which torch's schedule asks for one by one.

A rank whose layers raise sends no values from then on, and nor does a rank that misses one.
The schedule thus runs to its end everywhere, and the pipe can be used again afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.undo import Lock
from pipe_adapter.batch import tree
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.distributed.frames import Frames, Received
from pipe_adapter.distributed.gradients import PartialGradients
from pipe_adapter.distributed.message import Message, TensorSpec, unpack
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.strays import StrayLeaves, warn_of_side_losses
from pipe_adapter.engine.microbatch import WriteGuard
from pipe_adapter.stage.runner import Call, StageRunner
from pipe_adapter.stage.survey import traits_of
from pipe_adapter.stage.task import Task


class ReplayedLoss(BatchLoss):
    """A replayed model's last stage gets the model's own arguments as two keywords."""

    def watching(self, index: int, inputs: Any) -> AbstractContextManager[Any]:
        return super().watching(index, (inputs[1]["args"], inputs[1]["kwargs"]))


class RankRun:
    def __init__(
        self, call: Call, part: ModelPart, frames: Frames, gradients: PartialGradients
    ) -> None:
        self.call = call
        self.gradients = gradients
        self.outputs: list[Any] = []
        self.stopped = False
        self._part = part
        self._frames = frames
        self._strays = StrayLeaves(gradients.is_known)
        call.check_leaf, lock = self._strays.see, Lock()
        self._runners = {
            index: StageRunner(call, index, stage, part.device, traits_of(stage.modules()), lock)
            for index, stage in part.stages.items()
        }
        scores = part.replayed and call.loss is None and call.stages - 1 in part.stages
        self._own_loss = BatchLoss(call.batch, call.checks) if scores else None
        """In an evaluation, it weighs the loss that the model itself returns."""
        self._error: Exception | None = None
        self._sent: dict[tuple[int, int], list[Tensor]] = {}
        """Each task's outputs that need a gradient."""
        self._latest_backward = (0, 0)
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def output(self) -> Any:
        """The whole batch's, on the last stage's rank."""
        combine = self._own_loss.combine if self._own_loss else None
        return self.call.batch.join(self.outputs, scalars=combine)

    def follow(self, schedule: Any) -> None:
        with torch.autograd.set_detect_anomaly(False):  # It would take a frame's bytes for NaNs.
            schedule.run(self)
        if self.stopped and self.call.loss is not None:
            self.call.loss.abandon()

    def finish(self) -> None:
        """Raise what a layer raised, or what it may have got wrong unawares."""
        batch, shared_objects = self.call.batch, self.call.shared_objects
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
        if shared_objects and (fault := shared_objects.fault(len(batch.pieces))):
            raise RuntimeError(fault)
        if not self.stopped:
            self._strays.check()
            batch.finish()

    # What the schedule calls.

    def forward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        return self._relay(self._forward, frame, stage, microbatch, +1)

    def backward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        self._latest_backward = stage, microbatch
        return self._relay(self._backward, frame, stage, microbatch, -1)

    def postponed(self) -> Callable[[], None]:
        return partial(self._backward_weights, *self._latest_backward)

    def _relay(
        self, work: Callable[..., Any], frame: Tensor, stage: int, microbatch: int, step: int
    ) -> Tensor | None:
        stages = range(self.call.stages)
        received = result = None
        if microbatch < len(self.call.batch.pieces):
            if stage - step in stages:
                received = self._frames.receive(frame, stage - step, stage, microbatch)
                self.stopped |= received is None
            if not self.stopped:
                with self._catching(stage, microbatch):
                    result = work(stage, microbatch, received)
        if stage + step not in stages:
            return None
        return self._frames.send(result, stage, stage + step, microbatch)

    @contextmanager
    def _catching(self, stage: int, microbatch: int) -> Iterator[None]:
        try:
            with torch.autograd.set_detect_anomaly(*self._anomalies):
                yield
        except Exception as error:
            if not any(f"stage {stage} " in note for note in getattr(error, "__notes__", ())):
                add_note(error, f"Raised in {Task(self._runners[stage].context, microbatch, {})}.")
            self._error, self.stopped = error, True
            self._sent.clear()
            self._strays.forget()
            for runner in self._runners.values():
                runner.forget()

    # Forward.

    def _forward(self, stage: int, microbatch: int, received: Received | None) -> Message | None:
        call, part, runner, guard = self.call, self._part, self._runners[stage], WriteGuard()
        assert call.shared_objects is not None
        inputs, given, target = call.batch.pieces[microbatch]
        value, skips = None, {}
        if received is not None:
            take = partial(self._take, runner, microbatch, guard)
            value, numbered, writes = unpack(*received, take)
            skips = {part.skip_keys[number]: skip for number, skip in numbered.items()}
            call.shared_objects.hear_of(writes)
        with call.state.applied():
            if part.replayed:
                whole = inputs, given
                args, kwargs = self._here(whole) if stage else self._own_copy(whole, runner)
                value, kwargs = value if stage else (None,), {"args": args, "kwargs": kwargs}
            else:
                value = value if stage else self._own_copy(inputs, runner)
                kwargs = {name: self._here(given[name]) for name in runner.keywords}
            target = self._here(target) if runner.is_last else None
            loss, task = self._own_loss, Task(runner.context, microbatch, skips)
            own = kwargs.get("args"), kwargs.get("kwargs")
            with loss.watching(microbatch, own) if loss and runner.is_last else nullcontext():
                output = runner.forward(task, value, kwargs, target)
        guard.check(stage)
        if runner.is_last:
            self.outputs += [output] if call.loss is None else []
            return None
        # A Namespace has another id in each process, but the connections are in the same order.
        numbered = {part.skip_keys.index(key): skip for key, skip in skips.items()}
        writes = [] if microbatch else list(call.shared_objects.writes)
        sent = Message((output, numbered, writes), part.comm.device, call.batch.dims, guard.tensors)
        if call.loss is not None:
            roots = self._sent[stage, microbatch] = [t for t in sent.tensors if t.requires_grad]
            if microbatch == 0 and call.stages - 1 not in part.stages and not part.replayed:
                warn_of_side_losses(stage, part.stages[stage], roots)
        return sent

    def _take(
        self,
        runner: StageRunner,
        microbatch: int,
        guard: WriteGuard,
        view: Tensor,
        spec: TensorSpec,
    ) -> Tensor:
        tensor = view.clone()  # torch reuses the frame, and a layer may write to its input.
        if spec.requires_grad and self.call.state.grad:
            tensor = runner.as_input(tensor, microbatch)
        if spec.aliased:
            guard.add(tensor)
        for dim in spec.dims:
            self.call.mark_dim(tensor, dim)
        return tensor

    def _here(self, value: Any) -> Any:
        """Part of the batch, on this rank's device."""
        return self._map(self.gradients.on_device, value)

    def _own_copy(self, inputs: Any, runner: StageRunner) -> Any:
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        inputs = self._here(inputs)
        return self._map(torch.clone, inputs) if runner.context.traits.may_write_input else inputs

    def _map(self, copy: Callable[[Tensor], Tensor], value: Any) -> Any:
        return tree.map_tensors(lambda t: self.call.inherit_dim(t, copy(t)), value, objects=False)

    # Backward.

    def _backward(self, stage: int, microbatch: int, received: Received | None) -> Message | None:
        roots = self._sent.pop((stage, microbatch), [])
        pairs = zip(roots, unpack(*received) if received else [], strict=True)
        arrived: list[Any] = [(root, g.to(root.device)) for root, g in pairs if g is not None]
        found = self._runners[stage].backward(microbatch, arrived)
        if stage == 0:
            return None
        return Message([g if g is None else g.to_dense() for _, g in found], self._part.comm.device)

    def _backward_weights(self, stage: int, microbatch: int) -> None:
        if not self.stopped:
            with self._catching(stage, microbatch):
                self._runners[stage].backward_weights(microbatch)
