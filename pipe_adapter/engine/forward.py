"""``pipe(x)``: every forward, as one ordinary autograd graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter.batch import tree
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.lookahead import Lookahead
from pipe_adapter.engine.microbatch import CALLER, StageInputs
from pipe_adapter.engine.run import Run
from pipe_adapter.engine.transfer import Receive, Transfer
from pipe_adapter.engine.workers import Steps
from pipe_adapter.schedules import Action, forward_only
from pipe_adapter.stage.graph import nodes_behind
from pipe_adapter.stage.recompute import recompute_now
from pipe_adapter.stage.runner import Call
from pipe_adapter.stage.task import Task


class ForwardRun(Run):
    def __init__(self, engine: Engine, stages: Sequence[nn.Module], call: Call) -> None:
        super().__init__(engine, stages, call)
        self._outputs: list[Any] = [None] * len(self.microbatches)
        self._lookahead = None if call.alone else Lookahead(engine)

    def run(self) -> list[Any]:
        """Each micro-batch's output."""
        schedule = forward_only(len(self.runners), len(self.microbatches))
        self.execute(schedule, Steps(self._perform))
        return self._outputs

    def _perform(self, action: Action) -> None:
        if self._lookahead is not None:
            self._lookahead.start(action.stage)
        self.forward(action.stage, action.microbatch)

    def computed(self, task: Task, output: Any) -> None:
        if self.engine.trace is not None:
            self.engine.trace.follow_backward(task, (output, task.skips))
        if self._lookahead is not None and task.recomputation is not None:
            self._lookahead.add(task)
        if task.stage.index == len(self.runners) - 1:
            self._outputs[task.index] = output

    def send(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        sender = CALLER if task is None else task.stage.index
        # Queued in front of the wait for the gradient, recomputation fills that idle time.
        dropped = None if task is None else task.recomputation
        recompute = None if dropped is None else partial(recompute_now, dropped)
        skips: list[Transfer] = []
        for receiver, tensor in self.leaving(sent, microbatch):
            is_skip = receiver > sender + 1
            transfer = self.engine.transport.send(
                tensor, self.homes[receiver], recompute, () if is_skip else skips
            )
            self.states[microbatch].transfers[sender, receiver, id(tensor)] = transfer
            if is_skip and _can_wait_for(tensor, sent[sender + 1]):
                skips.append(transfer)

    def receiver(self, stage: int, microbatch: int) -> Callable[[int, Tensor], Tensor] | None:
        as_it_is = not self.states[microbatch].transfers and (stage or not self.copies_inputs)
        return None if as_it_is else partial(self._receive, stage, microbatch)

    def _receive(self, stage: int, microbatch: int, sender: int, tensor: Tensor) -> Tensor:
        copy = self.arrived(sender, stage, microbatch, tensor)
        if copy is None:
            copy = tensor.clone() if sender == CALLER and self.copies_inputs else tensor
        return copy if microbatch else self.call.inherit_dim(tensor, copy)

    def share(self, tensor: Tensor, stages: list[int]) -> list[Transfer]:
        transport, homes = self.engine.transport, [self.homes[stage] for stage in stages]
        if len({self.engine.devices[stage] for stage in stages}) > 1:
            return transport.broadcast(tensor, homes)
        return [transport.send(tensor, homes[0])] * len(stages)


def _can_wait_for(skip: Tensor, onward: StageInputs) -> bool:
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
