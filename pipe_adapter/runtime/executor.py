"""The executor of ``Pipe``: a stage is some layers, and ``pipe(x)`` builds one autograd graph."""

from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.model.ties import Slot, shared_write_error
from pipe_adapter.runtime import keywords
from pipe_adapter.runtime.batchnorm import DeferredStatistics
from pipe_adapter.runtime.lookahead import Lookahead
from pipe_adapter.runtime.mailbox import CALLER, VALUE, Mailbox, StageInputs
from pipe_adapter.runtime.model_info import ModelInfo, SharedBuffers
from pipe_adapter.runtime.recompute import recompute_now
from pipe_adapter.runtime.runner import StageOptions, StageRunner
from pipe_adapter.runtime.skip import skip_routes
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.task import Task
from pipe_adapter.runtime.transport import Receive, Transfer
from pipe_adapter.schedules import Action, Schedule


class StageExecutor:
    def __init__(self, step: Step, info: ModelInfo, options: StageOptions) -> None:
        self.step, self.info, self.options = step, info, options
        self.parameters = info.parameters
        self.outputs: list[Any] = [None] * len(step.batch.pieces)
        self.mailboxes = [Mailbox() for _ in step.batch.pieces]
        self.runners = [
            StageRunner(step, index, stage, options) for index, stage in enumerate(info.stages)
        ]
        self.devices = step.engine.physical_devices
        self._active = [runner for runner in self.runners if runner.is_active]
        self._has_one_memory = len(set(self.devices)) == 1
        several = len(step.batch.pieces) > 1
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        self.copies_inputs = several and any(traits.may_write_input for traits in info.traits)
        # In one thread and one memory, a shared tensor changes just as it does in the plain model.
        self.shares_as_plain = step.is_serial and self._has_one_memory
        routes = skip_routes(info.stages) if info.has_skips else ()
        self._poppers: dict[Hashable, int] = {key: receiver for key, _, receiver in routes}
        self._lent: list[list[tuple[Slot, Tensor]]] = [[] for _ in info.stages]
        self._watched: list[tuple[str, Tensor, int]] = []
        has_lookahead = not step.single_threaded and step.loss is None
        self._lookahead = Lookahead(step.engine) if has_lookahead else None
        taken = {name for runner in self.runners for name in runner.keywords}
        keywords.check_all_taken(step.batch.pieces[0][1], taken)

    def rounds(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        engine, info = self.step.engine, self.info
        batch_norms = self._bind_modules()
        buffers = SharedBuffers(() if self.shares_as_plain else info.shared_buffers)
        # All that the caller has goes out first, or it would queue behind the first stage's work.
        self._distribute()
        for microbatch, (inputs, _, _) in enumerate(self.step.batch.pieces):
            self._post(None, {self._active[0].context.index: {VALUE: inputs}}, microbatch)
        if len(self._active) < len(self.runners):
            schedule = tuple(action for action in schedule if self.runners[action.stage].is_active)

        yield schedule

        for statistics in batch_norms:
            engine.paused(statistics.commit)
        if info.shared_buffers:
            engine.paused(partial(buffers.check, self.step.checks))
        for name, tensor, seen in self._watched:
            if version(tensor) != seen:
                raise shared_write_error(f"the {name} of shape {tuple(tensor.shape)}")

    def prepare(self, action: Action) -> None:
        """A call has no backward."""

    def perform(self, action: Action) -> None:
        """Run a stage's forward on a micro-batch, and send its results on."""
        _, stage, microbatch = action
        step, runner, mailbox = self.step, self.runners[stage], self.mailboxes[microbatch]
        if self._lookahead is not None:
            self._lookahead.start(stage)
        skips = mailbox.collect(stage, self.receiver(stage, microbatch))
        value = skips.pop(VALUE)
        if microbatch == 0:
            self._bind_lent(stage)
        _, given, target = step.batch.pieces[microbatch]
        kwargs = {name: self._borrow_all(given[name], stage) for name in runner.keywords}
        if target is not None:
            target = self._borrow_all(target, stage) if runner.is_last else None
        trace = step.engine.trace
        if trace is not None:
            trace.note_inputs((value, kwargs, skips, [bound for *_, bound in runner.bindings]))

        task = Task(runner.context, microbatch, skips)
        output = runner.forward(task, value, kwargs, target)

        if trace is not None and step.loss is None:
            trace.follow_backward(task, (output, task.skips))
        if self._lookahead is not None and task.recomputation is not None:
            self._lookahead.add(task)
        runner.copies.clear()
        mailbox.guard.check(stage)
        if runner.is_last:
            self.outputs[microbatch] = output if step.loss is None else None
            self.mailboxes[microbatch] = Mailbox()  # Let go of the guarded tensors.
            return
        if step.probe is not None:
            step.probe.at_block()
        sent: dict[int, StageInputs] = {stage + 1: {VALUE: output}}
        for key, stashed in skips.items():
            sent.setdefault(self._poppers[key], {})[key] = stashed
        self._post(task, sent, microbatch)

    def fetch(self, tensor: Tensor, device: torch.device) -> Tensor:
        """For the loss: a tensor of any micro-batch, which was sent to the last stage ahead."""
        return self.borrow(self._active[-1].context.index, tensor).to(device)

    # From stage to stage.

    def _post(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        sender = CALLER if task is None else task.stage.index
        if task is None or not self._has_one_memory:
            self.send(task, sent, microbatch)
        for receiver, inputs in sent.items():
            self.mailboxes[microbatch].post(sender, receiver, inputs)

    def send(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        """Start the transfers for what a task, or else the caller, has for each receiver."""
        sender = CALLER if task is None else task.stage.index
        # Queued in front of the wait for the gradient, recomputation fills that idle time.
        dropped = None if task is None else task.recomputation
        recompute = None if dropped is None else partial(recompute_now, dropped)
        skips: list[Transfer] = []
        for receiver, tensor in self.leaving(sent, microbatch):
            is_skip = VALUE not in sent[receiver]
            transfer = self.step.engine.transport.send(
                tensor, self.devices[receiver], recompute, () if is_skip else skips
            )
            self.mailboxes[microbatch].transfers[sender, receiver, id(tensor)] = transfer
            if is_skip and _can_wait_for(tensor, sent[sender + 1]):
                skips.append(transfer)

    def leaving(
        self, sent: dict[int, StageInputs], microbatch: int
    ) -> Iterator[tuple[int, Tensor]]:
        """The tensors in ``sent`` that change device, with their receivers, farthest first."""
        for receiver in sorted(sent, reverse=True):
            for tensor in tree.tensors(sent[receiver]):
                if tensor.device != self.devices[receiver]:
                    if VALUE not in sent[receiver]:  # It is copied before the next stage runs.
                        self.mailboxes[microbatch].guard.add(tensor)
                    yield receiver, tensor

    def receiver(self, stage: int, microbatch: int) -> Callable[[int, Tensor], Tensor] | None:
        """What turns a sender's tensor into the stage's own; None if it can be used as it is."""
        is_copied = self.copies_inputs and self.runners[stage].is_first
        if not is_copied and not self.mailboxes[microbatch].transfers:
            return None
        return partial(self.receive, stage, microbatch)

    def receive(self, stage: int, microbatch: int, sender: int, tensor: Tensor) -> Tensor:
        copy = self.mailboxes[microbatch].arrived(sender, stage, tensor)
        if copy is None:
            copy = tensor.clone() if sender == CALLER and self.copies_inputs else tensor
        self._note_copy(stage, tensor, copy)
        return copy if microbatch else self.step.inherit_dim(tensor, copy)

    def _note_copy(self, stage: int, tensor: Tensor, copy: Tensor) -> None:
        """A split call has passed the check, whose runs are on one micro-batch each."""
        is_watched = len(self.mailboxes) == 1 and self.step.loss is None and stage > 0
        if (
            is_watched
            and copy is not tensor
            and copy.requires_grad
            and not self.info.traits[stage].builtin
        ):
            self.runners[stage].copies.append((tensor, copy))

    # What all of a stage's tasks use: tied weights, keywords and the target.

    def _bind_modules(self) -> list[DeferredStatistics]:
        batch_norms = []
        for runner, modules, replicas in zip(
            self.runners, self.info.modules, self.info.replicas, strict=True
        ):
            runner.bindings += replicas
            if self.options.deferred_batch_norm:
                found = self.step.engine.paused(partial(DeferredStatistics.for_each_in, modules))
                runner.bindings += [statistics.binding for statistics in found]
                batch_norms += found
        return batch_norms

    def lent_tensors(self) -> list[tuple[Tensor, list[Slot]]]:
        """The parameters and buffers in whose place each stage uses a copy or an alias."""
        return [] if self.shares_as_plain else self.info.tied

    def _distribute(self) -> None:
        step = self.step
        for tensor, slots in self.lent_tensors():
            for slot in slots:
                self._lent[slot.stage].append((slot, tensor))
        users: dict[int, tuple[Tensor, dict[Hashable, torch.device]]] = {}
        for runner in self._active:
            stage, pieces = runner.context.index, step.batch.pieces
            given = [kwargs[name] for _, kwargs, _ in pieces for name in runner.keywords]
            if self._has_one_memory and step.loss is None and torch.is_grad_enabled():
                given = []  # A derivative by a keyword must also go through the earlier stages.
            given += [tensor for _, tensor in self._lent[stage]]
            if runner.is_last and step.loss is not None:
                given += [target for _, _, target in pieces]
            for tensor in tree.tensors(given, objects=False) if given else ():
                users.setdefault(id(tensor), (tensor, {}))[1][stage] = self.devices[stage]
        for tensor, stages in users.values():
            step.shared.distribute(tensor, stages)

    def _bind_lent(self, stage: int) -> None:
        for slot, tensor in self._lent[stage]:
            borrowed = self.borrow(stage, tensor)
            self.runners[stage].bindings.append((slot.table, slot.name, borrowed))
            self._watched.append((slot.name, borrowed, version(borrowed)))

    def _borrow_all(self, value: Any, stage: int) -> Any:
        return tree.map_tensors(partial(self.borrow, stage), value, objects=False)

    def borrow(self, stage: int, tensor: Tensor) -> Tensor:
        """The stage's own version of a tied weight, or of a tensor in a keyword or the target."""
        shared, device = self.step.shared, self.devices[stage]
        if id(tensor) not in shared.lent:  # A layer may put a tensor in a keyword's list or dict.
            return shared.send(tensor, device).receive()
        copy = shared.get(tensor, device, stage)
        self._note_copy(stage, tensor, copy)
        return self.step.inherit_dim(tensor, copy)


def _can_wait_for(skip: Tensor, onward: Mapping[Hashable, Any]) -> bool:
    """Whether backward may take up a skip's gradient only after that of the stage's output.

    It arrives long before, and the stream would wait for it in front of other micro-batches' work.
    But that order is an edge in the graph, along which backward gets to the skip even if nothing
    used it. torch's own nodes then do nothing, while a custom function would make up zeros.
    """
    if not skip.requires_grad:
        return False
    anyway = nodes_behind(tree.tensors(onward), last=Receive)
    own = nodes_behind([skip], stop=anyway)
    return not any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in own)
