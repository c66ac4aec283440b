"""``train_step``: the graph is cut between stages, and each runs its own backward."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from pipe_adapter import schedules
from pipe_adapter._utils.torch_compat import has_gradient_hooks
from pipe_adapter.engine.data_parallel import refuse_ddp
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.gradients import GradientGuard
from pipe_adapter.engine.microbatch import CALLER, StageInputs
from pipe_adapter.engine.run import Run
from pipe_adapter.engine.transfer import Transfer
from pipe_adapter.engine.workers import Steps
from pipe_adapter.schedules import Action
from pipe_adapter.split.ties import Slot
from pipe_adapter.stage import cuts
from pipe_adapter.stage.runner import Call
from pipe_adapter.stage.task import Task


class TrainingRun(Run):
    def __init__(self, engine: Engine, stages: Sequence[nn.Module], call: Call) -> None:
        super().__init__(engine, stages, call)
        refuse_ddp(tensor for tensor, _ in self.survey.tensors)
        call.check_leaf = partial(_check_leaf, self.survey.holders)
        self._senders: dict[tuple[int, int], list[int]] = defaultdict(list)
        """For each task, who sent each of its inputs that need a gradient."""
        self._gradients: dict[tuple[int, int], list[tuple[Tensor, Transfer]]] = defaultdict(list)
        """For each task, its outputs whose gradients are on their way back."""
        self._stand_ins: list[list[tuple[Tensor, Tensor]]] = [[] for _ in self.runners]
        self._gradient_guard = GradientGuard(tensor for tensor, _ in self.survey.tensors)

    def run(self) -> Tensor:
        """Add the gradients, and return the loss of the whole batch."""
        call, engine = self.call, self.engine
        assert call.loss is not None
        schedule = schedules.training(call.schedule, tuple(engine.devices), len(self.microbatches))
        call.loss.fetch = partial(self.borrow, call.stages - 1)
        try:
            with self._gradient_guard:
                self.execute(schedule, Steps(self._perform, self._prepare))
                self._backward_to_caller()
        finally:
            call.loss.fetch = None  # No cycle may keep the step's tensors alive.
        return call.loss.total(self.homes[-1])

    def _prepare(self, action: Action) -> None:
        if action.kind == "backward":
            self.runners[action.stage].recompute(action.microbatch)

    def _perform(self, action: Action) -> None:
        kind, stage, microbatch = action
        if kind == "forward":
            self.forward(stage, microbatch)
        elif kind == "backward":
            self._backward(stage, microbatch)
        else:
            self.runners[stage].backward_weights(microbatch)

    def _backward(self, stage: int, microbatch: int) -> None:
        self._gradient_guard.backward_began = True
        found = self.runners[stage].backward(microbatch, self._collect(stage, microbatch))
        senders = self._senders.pop((stage, microbatch), [])
        for sender, (source, gradient) in reversed(list(zip(senders, found, strict=True))):
            if gradient is not None:
                transfer = self.engine.transport.send(gradient, source.device)
                self._gradients[sender, microbatch].append((source, transfer))

    def _collect(self, stage: int, microbatch: int) -> list[tuple[Tensor, Tensor | None]]:
        """A task's outputs with their gradients, in the order in which they were sent."""
        under_way = reversed(self._gradients.pop((stage, microbatch), []))
        return [(output, transfer.receive()) for output, transfer in under_way]

    def _backward_to_caller(self) -> None:
        """One backward for all that came from outside, in an order that timing does not change."""
        found = [pair for i in range(len(self.microbatches)) for pair in self._collect(CALLER, i)]
        shared = [
            (tensor, self.engine.transport.send(leaf.grad, tensor.device))
            for stand_ins in self._stand_ins
            for tensor, leaf in stand_ins
            if leaf.grad is not None
        ]
        if found := found + [(tensor, transfer.receive()) for tensor, transfer in shared]:
            tensors, gradients = zip(*found, strict=True)
            with self.call.state.without_autocast().applied():
                torch.autograd.backward(tensors, gradients)

    # How tensors get across a cut.

    def lent_tensors(self) -> Sequence[tuple[Tensor, list[Slot]]]:
        # Lent parameters get their whole gradient at the end, so a hook on one fires once.
        tied = {id(tensor) for tensor, _ in self.survey.tied}
        return [p for p in self.survey.tensors if id(p[0]) in tied or has_gradient_hooks(p[0])]

    def send(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        sender = CALLER if task is None else task.stage.index
        for receiver, tensor in self.leaving(sent, microbatch):
            transfer = self.engine.transport.send(tensor.detach(), self.homes[receiver])
            self.states[microbatch].transfers[sender, receiver, id(tensor)] = transfer

    def receiver(self, stage: int, microbatch: int) -> Callable[[int, Tensor], Tensor]:
        return partial(self._receive, stage, microbatch)

    def _receive(self, stage: int, microbatch: int, sender: int, tensor: Tensor) -> Tensor:
        copy = self.arrived(sender, stage, microbatch, tensor)
        if copy is None:
            copy = tensor.detach() if tensor.requires_grad else tensor
            copy = copy.clone() if sender == CALLER and self.copies_inputs else copy
        if not tensor.requires_grad:
            return copy
        self._senders[stage, microbatch].append(sender)
        return self.runners[stage].as_input(copy, microbatch, tensor)

    def share(self, tensor: Tensor, stages: list[int]) -> list[Transfer]:
        return [self.engine.transport.send(tensor.detach(), self.homes[s]) for s in stages]

    def stand_in(self, tensor: Tensor, received: Tensor, stage: int) -> Tensor:
        leaf = cuts.make_leaf(received, stage, None, tensor)
        self._stand_ins[stage].append((tensor, leaf))
        return leaf


def _check_leaf(holders: dict[int, set[int]], task: Task, leaf: Tensor) -> None:
    if id(leaf) in holders and task.stage.index not in holders[id(leaf)]:
        raise cuts.side_channel_error(task)
