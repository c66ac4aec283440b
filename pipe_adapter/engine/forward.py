"""``pipe(x)``: every forward, as one ordinary autograd graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import tree
from pipe_adapter.engine.call import Call, Request
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.mail import VALUE, Letter
from pipe_adapter.engine.run import Run
from pipe_adapter.schedules import forward_only
from pipe_adapter.stage.task import Task


class ForwardRun(Run):
    def __init__(self, engine: Engine, request: Request) -> None:
        super().__init__(engine, request, Call(engine, request))
        self._outputs: list[Any] = [None] * len(self.pieces)
        self._one_home = len(set(self.homes)) == 1
        self._inputs_are_ready = not self.copies_inputs and all(
            tensor.device == self.homes[0] for tensor in tree.tensors(self.pieces[0][0])
        )
        self._branches: dict[tuple[int, int], Tensor] = {}
        if self.call.state.grad and not torch_compat.is_transformed():
            self._branch_shared_tensors()

    def run(self) -> list[Any]:
        """Each micro-batch's output."""
        self.execute(forward_only(self.last + 1, len(self.pieces)))
        return self._outputs

    def taker(self, stage: int, microbatch: int) -> Callable[[Tensor, int], Tensor] | None:
        as_it_is = self._one_home if stage else self._inputs_are_ready
        return None if as_it_is else partial(self._take, stage, microbatch)

    def _take(self, stage: int, microbatch: int, tensor: Tensor, sender: int) -> Tensor:
        taken = self.moved(tensor, sender, stage, microbatch)
        return taken if microbatch else self.inherit_dim(tensor, taken)

    def dispatched(self, letter: Letter, stage: int, receiver: int, microbatch: int) -> Letter:
        def depart(tensor: Tensor) -> Tensor:
            sent = self.engine.transport.send(tensor, self.homes[receiver])
            if VALUE not in letter and sent is not tensor:
                self.mail[microbatch].guard(sent)
            return sent if microbatch else self.inherit_dim(tensor, sent)

        return tree.map_tensors(depart, letter)

    def stand_in(self, tensor: Tensor, stage: int) -> Tensor:
        branch = self._branches.get((id(tensor), stage), tensor)
        return self.engine.transport.receive(branch, self.homes[stage])

    def computed(self, task: Task, output: Any) -> None:
        if self.engine.trace is not None:
            self.engine.trace.follow_backward(task, (output, task.skips))

    def finish(self, task: Task, output: Any) -> None:
        self._outputs[task.index] = output

    def _branch_shared_tensors(self) -> None:
        users: dict[int, tuple[Tensor, set[int]]] = {}
        for stage, plan in enumerate(self.call.stages):
            shared = [loan.tensor for loan in plan.loans]
            if plan.keywords:
                given = [kwargs[name] for _, kwargs, _ in self.pieces for name in plan.keywords]
                shared += tree.tensors(given, objects=False)
            for tensor in shared:
                users.setdefault(id(tensor), (tensor, set()))[1].add(stage)
        for key, (tensor, stages) in users.items():
            if tensor.requires_grad and len({self.engine.devices[s] for s in stages}) > 1:
                branches = _Branch.apply(tensor, len(stages))
                self._branches.update(
                    zip([(key, s) for s in sorted(stages)], branches, strict=True)
                )


class _Branch(torch.autograd.Function):
    """One alias for each stage. Autograd alone would add their gradients in order of arrival."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, count: int) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(tensor.detach() for _ in range(count))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        # Dense ones first: a dense tensor cannot be added to a sparse one.
        found = sorted((g for g in gradients if g is not None), key=lambda g: g.is_sparse)
        return sum(found[1:], found[0]) if found else None, None
