"""Take each micro-batch through each stage: what ``forward`` and ``train_step`` have in common."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.engine.call import Call, Request, StagePlan
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.mail import CALLER, VALUE, Letter, Mail, countable
from pipe_adapter.engine.sharing import shared_write_error
from pipe_adapter.schedules import Action, Schedule
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.randomness import Stream
from pipe_adapter.stage.recompute import recomputed
from pipe_adapter.stage.snapshot import rebound
from pipe_adapter.stage.task import Task, run_as


class Run:
    """One call's forwards. Subclasses decide how autograd gets across a cut."""

    def __init__(self, engine: Engine, request: Request, call: Call) -> None:
        self.engine = engine
        self.call = call
        self.pieces = request.batch.pieces
        self.dims = request.batch.dims
        self.homes = list(map(physical, engine.devices))
        self.mail = [Mail(inputs) for inputs, _, _ in self.pieces]
        self.last = len(call.stages) - 1
        self.has_streams = any(map(engine.transport.streams.handles, engine.locks))
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        self.copies_inputs = len(self.pieces) > 1 and any(
            plan.context.traits.may_write_input for plan in call.stages
        )
        self._on_side_channel = request.on_side_channel
        self._borrowed: dict[tuple[int, object], Tensor] = {}
        self._lent: list[tuple[str, Tensor, int]] = []
        self._marked: list[Tensor] = []

    def taker(self, stage: int, microbatch: int) -> Callable[[Tensor, int], Tensor] | None:
        """What turns a sender's tensor into the stage's own; None if it can be used as it is."""
        raise NotImplementedError

    def stand_in(self, tensor: Tensor, stage: int) -> Tensor:
        """The stage's copy of a tensor that needs a gradient and that other stages use too."""
        raise NotImplementedError

    def finish(self, task: Task, output: Any) -> None:
        """Deal with the last stage's output."""
        raise NotImplementedError

    def dispatched(self, letter: Letter, stage: int, receiver: int, microbatch: int) -> Letter:
        """The sender's share of the work on a letter that may go from one GPU to another."""
        return letter

    def perform(self, action: Action) -> None:
        self.forward(action.stage, action.microbatch)

    def execute(self, actions: Schedule) -> None:
        engine, call = self.engine, self.call
        perform = self.perform
        if self.has_streams:
            perform = partial(self._on_device, perform)
        if engine.trace is not None:
            perform = partial(engine.trace.timed, perform)
        if torch_compat.is_profiling():
            perform = partial(_named_for_profiler, perform)

        if not call.on_workers:
            for action in actions:
                perform(action)
        elif call.streams:
            engine.run_on_workers(actions, perform, call.state)
        else:
            before = torch.get_rng_state()
            engine.run_on_workers(actions, perform, call.state)
            self._note_cpu_draws(before)
        engine.transport.settle()
        with engine.paused():
            for statistics in call.batch_norms:
                statistics.commit()
            if len(self.pieces) > 1 or engine.has_several_workers:
                call.sharing.check_buffers()
        if fault := call.watch.fault(len(self.pieces)):
            self._on_side_channel(fault)
        for name, tensor, seen in self._lent:
            if version(tensor) != seen:
                raise shared_write_error(f"the {name} of shape {tuple(tensor.shape)}")

    def forward(self, stage: int, microbatch: int) -> None:
        plan, mail = self.call.stages[stage], self.mail[microbatch]
        context = plan.context
        skips = mail.collect(stage, self.taker(stage, microbatch))
        value = skips.pop(VALUE)
        args = context.arguments(value) if stage else value
        if microbatch == 0:
            self._bind_loans(plan)
        task = Task(context, microbatch, skips)

        with context.lock:
            if plan.bindings or plan.own_random_stream or microbatch == 0:
                watch = self.call.watch.around(task)
                with watch, rebound(plan.bindings), self._random_stream(plan, microbatch):
                    output = self._compute(plan, task, args)
            else:
                output = self._compute(plan, task, args)
        mail.check_writes(stage)

        if stage == self.last:
            mail.close()
            return
        letters: dict[int, Letter] = {stage + 1: {VALUE: output}}
        for key, stashed in skips.items():
            letters.setdefault(plan.pops[key], {})[key] = stashed
        for receiver, letter in letters.items():
            if self.has_streams:
                letter = self.dispatched(letter, stage, receiver, microbatch)
            mail.post(stage, receiver, letter)

    def _random_stream(self, plan: StagePlan, microbatch: int) -> AbstractContextManager[None]:
        if not plan.own_random_stream:
            return nullcontext()
        key = microbatch * (self.last + 1) + plan.context.index
        return Stream(self.call.seed, key, stock=plan.context.traits.stock).active()

    def _compute(self, plan: StagePlan, task: Task, args: tuple[Any, ...]) -> Any:
        stage = task.stage.index
        kwargs, watched = self._keywords(plan, task.index) if plan.keywords else ({}, [])
        trace = self.engine.trace
        if trace is not None:
            trace.note_inputs((args, kwargs, task.skips, [value for *_, value in plan.bindings]))
        if task.index < plan.recomputed_microbatches:
            output = recomputed(task, plan.module, args, kwargs)
        else:
            # A stock stage has no hooks, so going through `__call__` would only take time.
            function = plan.module.forward if task.stage.traits.stock else plan.module
            output = run_as(task, function, args, kwargs)
        for name, tensor, seen in watched:
            if version(tensor) != seen:
                raise RuntimeError(
                    f"Stage {stage} writes in place to the keyword {name!r}, which other stages "
                    "and micro-batches would not see as in the plain model.\n"
                    "Clone it in that layer, or pass it along with the layers' outputs."
                )
        self.computed(task, output)
        if stage == self.last:
            self.finish(task, output)
        return output

    def computed(self, task: Task, output: Any) -> None:
        """Look at any stage's output."""

    def _keywords(
        self, plan: StagePlan, microbatch: int
    ) -> tuple[dict[str, Any], list[tuple[str, Tensor, int]]]:
        borrow = partial(self.borrow, stage=plan.context.index)
        given = self.pieces[microbatch][1]
        kwargs = {k: tree.map_tensors(borrow, given[k], objects=False) for k in plan.keywords}
        found = [(k, t) for k, value in kwargs.items() for t in tree.tensors(value, objects=False)]
        return kwargs, [(name, tensor, version(tensor)) for name, tensor in found]

    def _bind_loans(self, plan: StagePlan) -> None:
        for table, name, tensor in plan.loans:
            borrowed = self.borrow(tensor, plan.context.index)
            plan.bindings.append((table, name, borrowed))
            self._lent.append((name, borrowed, version(borrowed)))

    def borrow(self, tensor: Tensor, stage: int) -> Tensor:
        """A keyword, target or tied weight on the stage's device, copied there once in a call."""
        tracked = tensor.requires_grad and self.call.state.grad
        key = (id(tensor), stage if tracked else self.engine.devices[stage])
        if key not in self._borrowed:
            if tracked:
                copy = self.stand_in(tensor, stage)
            else:
                copy = countable(self.engine.transport.receive(tensor, self.homes[stage]))
            self._borrowed[key] = self.inherit_dim(tensor, copy)
        return self._borrowed[key]

    def moved(self, tensor: Tensor, sender: int, stage: int, microbatch: int) -> Tensor:
        """``tensor`` on the stage's device, and safe for its layers to write to."""
        ready = self.mail[microbatch].ready.get(tensor.device) if self.has_streams else None
        taken = self.engine.transport.receive(tensor, self.homes[stage], ready)
        if taken is tensor and sender == CALLER and self.copies_inputs:
            return tensor.clone()
        return taken

    def inherit_dim(self, tensor: Tensor, copy: Tensor) -> Tensor:
        """Remember that ``copy`` is a NoChunk or Chunk input, in case it comes out at the end."""
        if id(tensor) in self.dims and copy is not tensor:
            self.dims[id(copy)] = self.dims[id(tensor)]
            self._marked.append(copy)  # An id is unique only while its object lives.
        return copy

    def _on_device(self, perform: Callable[[Action], None], action: Action) -> None:
        device = self.homes[action.stage]
        with torch.cuda.device(device if device.type == "cuda" else -1):
            perform(action)
        self.mail[action.microbatch].ready[device] = self.engine.transport.mark(device)

    def _note_cpu_draws(self, before: Tensor) -> None:
        stock = all(plan.context.traits.stock for plan in self.call.stages)
        if not stock and not torch.equal(before, torch.get_rng_state()):
            self.engine.gpu_stages_draw_on_cpu = True
            warn(
                "A layer on a GPU drew random numbers on the CPU, so this call cannot be repeated "
                "from its seed. Later calls can, at some cost in speed. To avoid both, draw with "
                "device=x.device."
            )


def _named_for_profiler(perform: Callable[[Action], None], action: Action) -> None:
    with torch.profiler.record_function(f"pipe {action}"):
        perform(action)
