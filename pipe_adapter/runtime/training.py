"""The executor of ``Pipe.train_step``: the graph is cut, and each stage runs its own backward."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torch import Tensor

from pipe_adapter._utils.torch_compat import has_gradient_hooks
from pipe_adapter._utils.undo import Undo
from pipe_adapter.model.ties import Slot
from pipe_adapter.runtime import cuts
from pipe_adapter.runtime.executor import StageExecutor
from pipe_adapter.runtime.mailbox import CALLER, StageInputs
from pipe_adapter.runtime.model_info import ModelInfo
from pipe_adapter.runtime.runner import Gradients, StageOptions
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.task import Task
from pipe_adapter.runtime.transport import Transfer
from pipe_adapter.schedules import Action, Schedule


class TrainingExecutor(StageExecutor):
    def __init__(self, step: Step, info: ModelInfo, options: StageOptions) -> None:
        super().__init__(
            step, info, replace(options, check_leaf=partial(_check_leaf, info.holders))
        )
        self._senders: dict[tuple[int, int], list[int]] = defaultdict(list)
        """For each task, who sent each of its inputs that need a gradient."""
        self._gradients: dict[tuple[int, int], list[tuple[Tensor, Transfer]]] = defaultdict(list)
        """For each task, its outputs whose gradients are on their way back."""

    def rounds(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        yield from super().rounds(undo, schedule)
        for microbatch in range(len(self.mailboxes)):
            for tensor, transfer in reversed(self._gradients.pop((CALLER, microbatch), [])):
                self.step.shared.add_gradient(tensor, transfer)

    def prepare(self, action: Action) -> None:
        if action.kind == "backward":
            self.runners[action.stage].recompute(action.microbatch)

    def perform(self, action: Action) -> None:
        kind, stage, microbatch = action
        if kind == "forward":
            StageExecutor.perform(self, action)
        elif kind == "backward":
            self._backward(stage, microbatch)
        else:
            self.runners[stage].backward_weights(microbatch)

    def _backward(self, stage: int, microbatch: int) -> None:
        self.step.gradient_guard.backward_began = True
        under_way = reversed(self._gradients.pop((stage, microbatch), []))
        arrived: Gradients = [(output, transfer.receive()) for output, transfer in under_way]
        found = self.runners[stage].backward(microbatch, arrived)
        senders = self._senders.pop((stage, microbatch), [])
        for sender, (source, gradient) in zip(senders[::-1], found[::-1], strict=True):
            if gradient is not None:
                transfer = self.step.engine.transport.send(gradient, source.device)
                self._gradients[sender, microbatch].append((source, transfer))

    # How tensors get across a cut.

    def lent_tensors(self) -> list[tuple[Tensor, list[Slot]]]:
        # Lent parameters get their whole gradient at the end, so a hook on one fires once.
        tied = {id(tensor) for tensor, _ in self.info.tied}
        return [p for p in self.info.tensors if id(p[0]) in tied or has_gradient_hooks(p[0])]

    def send(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        sender = CALLER if task is None else task.stage.index
        for receiver, tensor in self.leaving(sent, microbatch):
            transfer = self.step.engine.transport.send(tensor.detach(), self.devices[receiver])
            self.mailboxes[microbatch].transfers[sender, receiver, id(tensor)] = transfer

    def receiver(self, stage: int, microbatch: int) -> Callable[[int, Tensor], Tensor]:
        return partial(self.receive, stage, microbatch)

    def receive(self, stage: int, microbatch: int, sender: int, tensor: Tensor) -> Tensor:
        copy = self.mailboxes[microbatch].arrived(sender, stage, tensor)
        if copy is None:
            copy = tensor.detach() if tensor.requires_grad else tensor
            copy = copy.clone() if sender == CALLER and self.copies_inputs else copy
        if not tensor.requires_grad:
            return copy
        self._senders[stage, microbatch].append(sender)
        return self.runners[stage].as_input(copy, microbatch, tensor)

    def borrow(self, stage: int, tensor: Tensor) -> Tensor:
        copy = super().borrow(stage, tensor)
        is_leaf = copy.requires_grad and id(tensor) in self.step.shared.lent
        return cuts.make_leaf(copy, stage, None, tensor) if is_leaf else copy


def _check_leaf(holders: dict[int, set[int]], task: Task, leaf: Tensor) -> None:
    if id(leaf) in holders and task.stage.index not in holders[id(leaf)]:
        raise cuts.side_channel_error(task)
