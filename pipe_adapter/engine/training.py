"""``pipe.train_step``: the graph is cut between stages, and each runs its own backward."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.torch_compat import has_gradient_hooks
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossFn, scalar_loss
from pipe_adapter.engine.call import Call, Request
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.graph import nodes_behind
from pipe_adapter.engine.mail import CALLER
from pipe_adapter.engine.run import Run
from pipe_adapter.schedules import Action, one_forward_one_backward
from pipe_adapter.stage.task import Task

_Cut = tuple[Tensor, Tensor]
"""A sender's tensor, and the receiver's leaf in which its gradient arrives."""


class TrainingRun(Run):
    def __init__(
        self, engine: Engine, request: Request, loss_fn: LossFn, shares: list[float]
    ) -> None:
        # Lent parameters get their whole gradient at the end, so a hook on one fires once.
        super().__init__(engine, request, Call(engine, request, also_lend=has_gradient_hooks))
        # Its backward follows at once, so recomputing the whole last stage would save nothing.
        self.call.stages[-1].recomputed_microbatches = 0
        self._loss_fn = loss_fn
        self._shares = shares
        self._losses: dict[int, Tensor] = {}
        self._cuts: dict[tuple[int, int], list[_Cut]] = defaultdict(list)
        self._outer_cuts: list[list[_Cut]] = [[] for _ in self.homes]
        self._without_autocast = self.call.state.without_autocast()
        self._fresh = [p for stage in request.stages for p in stage.parameters() if p.grad is None]
        self._backward_began = False

    def run(self) -> Tensor:
        """Add the gradients, and return the loss of the whole batch."""
        try:
            self.execute(one_forward_one_backward(self.last + 1, len(self.pieces)))
            # In the order of the stages, whichever finished first.
            self._backward_from([cut for cuts in self._outer_cuts for cut in cuts], None)
        except BaseException as error:
            if self._backward_began:
                for parameter in self._fresh:
                    parameter.grad = None
                add_note(error, "A .grad that existed before this step may now hold part of it.")
            raise
        if not self._losses:
            return torch.zeros((), device=self.homes[-1])
        losses = torch.stack(list(self._losses.values()))
        precise = losses.to(torch.promote_types(losses.dtype, torch.float32))
        shares = torch.tensor([self._shares[i] for i in self._losses], dtype=precise.dtype)
        return (precise * shares.to(precise.device)).sum().to(losses.dtype)

    def perform(self, action: Action) -> None:
        _, stage, microbatch = action
        if action.kind == "forward":
            self.forward(stage, microbatch)
            return
        self._backward_began = True
        try:
            if stage < self.last:
                self._backward_from(self._cuts.pop((stage, microbatch), []), action)
            elif (loss := self._losses.get(microbatch)) is not None:
                self._losses[microbatch] = loss.detach()
                self._backward([loss], [torch.full_like(loss, self._shares[microbatch])])
        except Exception as error:
            device = self.engine.devices[stage]
            note = f"Raised in the backward of stage {stage} on {device}, micro-batch {microbatch}."
            if "a second time" in str(error):
                note += (
                    " train_step runs one backward for each micro-batch, so pass a tensor with a "
                    "graph as an input or a keyword, or use loss_fn(pipe(x), target).backward()."
                )
            add_note(error, note)
            raise

    def _backward_from(self, cuts: list[_Cut], action: Action | None) -> None:
        arrived = [(tensor, leaf.grad) for tensor, leaf in cuts if leaf.grad is not None]
        ready = {} if action is None else self.mail[action.microbatch].ready
        receive = self.engine.transport.receive
        gradients = [receive(g, tensor.device, ready.get(g.device)) for tensor, g in arrived]
        roots = [tensor for tensor, _ in arrived]
        # The receiver's device needs its memory back now, not when this backward is over.
        del cuts[:], arrived
        if roots:
            self._backward(roots, gradients)

    def _backward(self, roots: list[Tensor], gradients: list[Tensor]) -> None:
        if not self.call.state.autocasting:
            torch.autograd.backward(roots, gradients)
            return
        with self._without_autocast.applied():
            torch.autograd.backward(roots, gradients)

    def taker(self, stage: int, microbatch: int) -> Callable[[Tensor, int], Tensor]:
        return partial(self._take, stage, microbatch)

    def _take(self, stage: int, microbatch: int, tensor: Tensor, sender: int) -> Tensor:
        source = tensor.detach() if tensor.requires_grad else tensor
        taken = self.moved(source, sender, stage, microbatch)
        if not tensor.requires_grad:
            return taken
        cuts = self._outer_cuts[stage] if sender == CALLER else self._cuts[sender, microbatch]
        cuts.append((tensor, _leaf(taken, stage, microbatch)))
        # A leaf cannot be written in place, and autocast would cache its cast for the whole step.
        traits = self.call.stages[stage].context.traits
        needs_history = traits.may_write_input or self.call.state.autocasting
        return _Alias.apply(taken) if needs_history else taken

    def stand_in(self, tensor: Tensor, stage: int) -> Tensor:
        leaf = _leaf(self.engine.transport.receive(tensor.detach(), self.homes[stage]), stage, None)
        self._outer_cuts[stage].append((tensor, leaf))
        return leaf

    def computed(self, task: Task, output: Any) -> None:
        if not task.stage.traits.stock and task.stage.index < self.last:
            self._check_self_contained(task, tree.tensors((output, task.skips)))

    def finish(self, task: Task, output: Any) -> None:
        if not self._shares[task.index]:
            return
        borrow = partial(self.borrow, stage=self.last)
        target = tree.map_tensors(borrow, self.pieces[task.index][2], objects=False)
        try:
            loss = scalar_loss(self._loss_fn(output, target))
        except Exception as error:
            add_note(error, f"Raised in loss_fn, after {task}.")
            raise
        self._check_self_contained(task, [loss])
        self._losses[task.index] = loss

    def _check_self_contained(self, task: Task, results: list[Tensor]) -> None:
        stage, holders = task.stage.index, self.call.sharing.holders
        for node in nodes_behind(results):
            if (leaf := getattr(node, "variable", None)) is None:
                continue
            owner = getattr(leaf, "pipe_task", (stage, None))
            ours = owner in ((stage, None), (stage, task.index))
            if not ours or stage not in holders.get(id(leaf), (stage,)):
                raise RuntimeError(
                    f"In {task}, a layer or loss_fn uses a tensor that belongs to another stage or "
                    "micro-batch and that did not come with the input, such as a side loss kept "
                    "on a layer. train_step would pair it with the wrong micro-batch.\n"
                    "Pass it along with the layers' outputs or as a skip connection, register a "
                    "shared weight on each layer that uses it, give a penalty on all weights a "
                    "backward() of its own, or use loss_fn(pipe(x), target).backward()."
                )


def _leaf(tensor: Tensor, stage: int, microbatch: int | None) -> Tensor:
    vars(tensor)["pipe_task"] = (stage, microbatch)
    return tensor.requires_grad_()


class _Alias(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient
