"""The executor of ``DistributedPipe``: this rank's forwards and backwards, between messages.

A rank whose layers raise sends no values from then on, and nor does a rank that misses one.
The schedule thus runs to its end everywhere, and the pipe can be used again afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.distributed.frames import Frames, Received
from pipe_adapter.distributed.loss import RankLoss
from pipe_adapter.distributed.message import Message, TensorSpec, unpack
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.shared import RankTensors, Reached
from pipe_adapter.distributed.step import RankStep
from pipe_adapter.distributed.strays import StrayLeaves
from pipe_adapter.exact.module_state import ModuleState
from pipe_adapter.runtime.mailbox import WriteGuard
from pipe_adapter.runtime.runner import StageOptions, StageRunner
from pipe_adapter.runtime.step import Step, Watching
from pipe_adapter.runtime.task import Task
from pipe_adapter.schedules import Action, Schedule


class LocalStages:
    """Runs the forwards of this rank's stages, for a step or for a dry run."""

    def __init__(self, step: Step, part: ModelPart, options: StageOptions) -> None:
        self.runners = {i: StageRunner(step, i, stage, options) for i, stage in part.stages.items()}
        self._step, self._part = step, part
        if part.replayed and step.watching is not None:
            step.watching = partial(_watch_replayed, step.watching)

    def forward(self, stage: int, microbatch: int, received: Any) -> Any:
        """What the next stage is to receive, or on the last stage the model's output."""
        part, runner = self._part, self.runners[stage]
        inputs, given, target = self._step.batch.pieces[microbatch]
        value, numbered = received if stage else (None, {})
        skips = {part.skip_keys[number]: skip for number, skip in numbered.items()}
        if part.replayed:
            whole = inputs, given
            args, kwargs = self._here(whole) if stage else self._own_copy(whole, runner)
            value, kwargs = value if stage else (None,), {"args": args, "kwargs": kwargs}
        else:
            value = value if stage else self._own_copy(inputs, runner)
            kwargs = {name: self._here(given[name]) for name in runner.keywords}
        target = self._here(target) if runner.is_last and self._step.loss else None
        output = runner.forward(Task(runner.context, microbatch, skips), value, kwargs, target)
        if runner.is_last:
            return output
        # A Namespace has another id in each process, but the connections are in the same order.
        return output, {part.skip_keys.index(key): skip for key, skip in skips.items()}

    def _here(self, value: Any) -> Any:
        """Part of the batch, on this rank's device."""
        return self._map(partial(self._step.shared.get, device=self._part.comm.device), value)

    def _own_copy(self, inputs: Any, runner: StageRunner) -> Any:
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        inputs = self._here(inputs)
        return self._map(torch.clone, inputs) if runner.context.traits.may_write_input else inputs

    def _map(self, copy: Callable[[Tensor], Tensor], value: Any) -> Any:
        return tree.map_tensors(lambda t: self._step.inherit_dim(t, copy(t)), value, objects=False)


def _watch_replayed(
    watching: Watching, index: int, _: Any, kwargs: Any
) -> AbstractContextManager[Any]:
    """A replayed model's last stage gets the model's own arguments as two keywords."""
    return watching(index, kwargs["args"], kwargs["kwargs"])


class Plan(NamedTuple):
    """What all ranks have agreed on for one step."""

    name: str
    """The call, for the error if the ranks are in different ones."""
    everywhere: bool
    """Whether all replicas take part."""
    slots: int
    """The number of micro-batches that torch's schedule is built for."""
    checkpoint: Any
    may_repeat: bool
    """Whether the loss may need the whole batch, and so a second pass."""
    is_stateless: bool
    """Whether the check has shown that a forward changes nothing."""


class _Closing(NamedTuple):
    largest: dict[int, int]
    has_drawn: bool
    reached: Reached
    loss: tuple[float, torch.dtype] | None


class RankExecutor:
    """After the step, ``loss`` or ``output`` has its result.

    Args:
        join: In an evaluation, makes the whole batch's output from the micro-batches'.
    """

    outputs: tuple[Any, ...] = ()
    """None has a graph that the caller could go back through."""

    def __init__(
        self, step: RankStep, part: ModelPart, plan: Plan, join: Callable[[list[Any]], Any]
    ) -> None:
        given = tree.tensors(step.batch.pieces, objects=False) if step.loss else None
        step.shared = self.shared = RankTensors(step.engine.transport, part, given)
        self.parameters = list(self.shared.keys)
        self.output: Message | None = None
        """On the last stage's rank."""
        self.loss: tuple[float, torch.dtype] | None = None
        self.has_drawn = False
        """Whether any rank has drawn random numbers."""
        self.loss_reason: str | None = None
        """Why the loss was taken on the whole batch, if it was."""
        self.step, self._part, self._plan, self._join = step, part, plan, join
        self._comm = part.comm
        self._strays = StrayLeaves(self.shared.is_trained)
        options = StageOptions(plan.checkpoint, check_leaf=self._strays.see)
        self._stages = LocalStages(step, part, options)
        self._frames: Frames
        self._outputs: list[Any] = []
        self._stopped = False
        self._error: Exception | None = None
        self._sent: dict[tuple[int, int], list[Tensor]] = {}
        """Each task's outputs that need a gradient."""
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def rounds(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        step, part, plan, leaves = self.step, self._part, self._plan, Undo()
        if step.loss is not None:
            step.gradient_guard.backward_began = True  # The ranks learn of an error at the end.
        undo.later(leaves.unwind)
        leaves.bind(self.shared.bindings())
        state = None
        if plan.may_repeat and not plan.is_stateless:
            state = ModuleState(part.roots(), copies_buffers=True)

        yield from self._pass(undo, schedule)
        if plan.may_repeat and self._take_whole_loss(state):
            step.random.restart()
            yield from self._pass(undo, schedule)

        leaves.unwind()
        closings = self._comm.gather(
            f"the end of {plan.name}", self._close, everywhere=plan.everywhere
        )
        sizes = step.engine.sizes[step.loss is not None]
        sizes.adapt(closings[rank].largest for rank in self._comm.pp_ranks)
        self.has_drawn = any(closing.has_drawn for closing in closings.values())
        self.loss = closings[self._comm.rank_of(-1)].loss
        self.shared.reached_by_rank = {rank: each.reached for rank, each in closings.items()}

    def _pass(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        self._frames = self.step.engine.open_round(undo, self.step, self._plan.slots)
        yield schedule
        if self.step.loss is not None:
            with self._comm.communicating():
                self.step.loss.leave_replicas()

    def _take_whole_loss(self, state: ModuleState | None) -> bool:
        """After the first pass: if the loss needs the whole batch, take it on the last rank."""
        comm, loss, last = self._comm, self.step.loss, self._comm.layout.stages - 1
        assert isinstance(loss, RankLoss)

        def verdict() -> Any:
            self._raise_failure()
            return loss.verdict

        def take() -> None:
            if last in self._part.stages:
                task = Task(self._stages.runners[last].context, 0, {})
                with self.step.state.applied():
                    loss.take_whole(partial(self._strays.see, task))
                self._strays.check()

        reason = comm.gather("the check of the loss", verdict)[comm.rank_of(last)]
        if not isinstance(reason, str):
            return False
        if state is not None:
            state.restore()
        self.loss_reason = reason
        comm.gather("the loss", take)
        return True

    def _close(self) -> _Closing:
        step, loss = self.step, None
        self.shared.check_writes()
        self._raise_failure()
        if self._comm.rank == self._comm.rank_of(-1) and not self._stopped:
            if step.loss is None:
                self.output = Message(self._join(self._outputs), self._comm.device)
            else:
                total = step.loss.total(self._comm.device)
                loss = total.item(), total.dtype
        step.engine.checks.report()
        reached = {} if step.loss is None else self.shared.reached()
        return _Closing(self._frames.largest, step.random.has_drawn(), reached, loss)

    def _raise_failure(self) -> None:
        """Raise what a layer raised, or what it may have got wrong unawares."""
        try:
            if self._error is not None:
                raise self._error
        finally:
            self._error = None
        if not self._stopped:
            self._strays.check()

    # The tasks.

    def prepare(self, action: Action) -> None:
        """torch's schedule waits for a gradient before it asks for the backward."""

    def perform(self, action: Action) -> None:
        kind, stage, microbatch = action
        self._stopped |= self._frames.sender_has_failed
        if self._stopped:
            return
        try:
            with torch.autograd.set_detect_anomaly(*self._anomalies):
                if kind == "forward":
                    self._frames.outgoing = self._forward(stage, microbatch, self._frames.incoming)
                elif kind == "backward":
                    self._frames.outgoing = self._backward(stage, microbatch, self._frames.incoming)
                else:
                    self._stages.runners[stage].backward_weights(microbatch)
        except Exception as error:
            self._stop(error, Task(self._stages.runners[stage].context, microbatch, {}))

    def _stop(self, error: Exception, task: Task) -> None:
        notes = getattr(error, "__notes__", ())
        if not any(f"stage {task.stage.index} " in note for note in notes):
            add_note(error, f"Raised in {task}.")
        self._error, self._stopped = error, True
        self._sent.clear()
        self._strays.forget()
        for runner in self._stages.runners.values():
            runner.forget()

    def _forward(self, stage: int, microbatch: int, received: Received | None) -> Message | None:
        step, runner, guard = self.step, self._stages.runners[stage], WriteGuard()
        value = received and unpack(*received, partial(self._take, runner, microbatch, guard))
        with step.state.applied():
            output = self._stages.forward(stage, microbatch, value)
        guard.check(stage)
        if runner.is_last:
            self._outputs += [output] if step.loss is None else []
            return None
        sent = Message(output, self._comm.device, step.batch.dims, guard.tensors)
        if step.loss is not None:
            self._sent[stage, microbatch] = [t for t in sent.tensors if t.requires_grad]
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
        if spec.requires_grad and self.step.state.grad:
            tensor = runner.as_input(tensor, microbatch)
        if spec.aliased:
            guard.add(tensor)
        for dim in spec.dims:
            self.step.mark_dim(tensor, dim)
        return tensor

    def _backward(self, stage: int, microbatch: int, received: Received | None) -> Message | None:
        roots = self._sent.pop((stage, microbatch), [])
        pairs = zip(roots, unpack(*received) if received else [], strict=True)
        arrived: list[Any] = [(root, g.to(root.device)) for root, g in pairs if g is not None]
        found = self._stages.runners[stage].backward(microbatch, arrived)
        if stage == 0:
            return None
        return Message([g if g is None else g.to_dense() for _, g in found], self._comm.device)
