"""``train_step``: each micro-batch's thread runs its own backward, and takes turns in that too.

The graph is not cut, so a tensor may reach a later stage by any way at all. In one thread, autograd
runs nodes in the reverse order of their making. So a node made at a hand-over runs just when the
later stage is through, and can wait there for the earlier one's turn.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipe_adapter import schedules
from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.blocks.forward_pass import Function, active
from pipe_adapter.blocks.microbatch import Microbatch
from pipe_adapter.blocks.run import BlockRun
from pipe_adapter.blocks.weights import Weights, is_tracked
from pipe_adapter.engine.data_parallel import refuse_ddp
from pipe_adapter.engine.gradients import GradientGuard
from pipe_adapter.schedules import Schedule
from pipe_adapter.stage.cuts import Alias

if TYPE_CHECKING:
    from pipe_adapter.blocks.pipeline import BlockPipeline

_USE_ONE_GRAPH = "Call the model and run backward() on its loss, which is pipelined too."


class _LeafWeights(Weights):
    """Each copy is a leaf, which gathers all micro-batches' gradients before they go back."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.leaves: list[tuple[Tensor, Tensor]] = []

    def _copy(self, device: torch.device, tensor: Tensor) -> Tensor:
        if not is_tracked(tensor):
            return super()._copy(device, tensor)
        leaf = self.send(device, tensor.detach()).receive().requires_grad_()
        self.leaves.append((tensor, leaf))
        return leaf


class BlockTrainingRun(BlockRun):
    weights: _LeafWeights

    def __init__(self, pipeline: "BlockPipeline", batch: Split, *loss_options: Any) -> None:
        super().__init__(pipeline, batch)
        self._check_possible()
        self._has_loss_fn = loss_options[0] is not None
        self._loss = BatchLoss(batch, self.engine.checks, *loss_options, fetch=self._fetch)
        self.call.loss = self._loss
        # A cached cast would belong to the graphs of all micro-batches.
        self.call.state = replace(self.call.state, autocast_cache=False)
        self.orders_backward = False
        self._hand_overs: list[list[Tensor]] = [[] for _ in batch.pieces]
        self._input_leaves: list[list[tuple[Tensor, Tensor]]] = [[] for _ in batch.pieces]
        self._loss_device = self.engine.homes[-1]
        self._given = set(map(id, tree.tensors(batch.pieces, objects=False)))
        self._gradient_guard = GradientGuard(self.survey.parameters)

    def _check_possible(self) -> None:
        refuse_ddp(self.survey.parameters)
        if any(map(torch_compat.has_gradient_hooks, self.survey.parameters)):
            raise RuntimeError(
                "A parameter has a gradient hook, which train_step would call once for each "
                f"micro-batch.\n{_USE_ONE_GRAPH}"
            )
        if torch_compat.TORCH_VERSION < (2, 3) and any(d.type != "cpu" for d in self.engine.homes):
            raise RuntimeError(
                f"On GPUs, train_step on this model needs torch 2.3.\n{_USE_ONE_GRAPH}"
            )

    def make_weights(self) -> Weights:
        return self.pipeline.weights(_LeafWeights)

    def schedule(self) -> Schedule:
        devices = tuple(self.engine.devices)
        return schedules.training(self.pipeline.schedule, devices, len(self.microbatches))

    def run(self, function: Function) -> Tensor:
        """Add the gradients, and return the loss of the whole batch."""
        with self._gradient_guard:
            with self.call.state.applied():
                self.execute(partial(self._step, function))
            self._backward_to_caller()
        self.batch.finish()
        # Bringing the loss to a batch on the CPU would make the host wait in every step.
        device = self.device if self.device in self.pipeline.homes else self.engine.homes[0]
        return self.pipeline.deliver(self._loss.total(self._loss_device), device)

    def _step(self, function: Function, microbatch: Microbatch) -> None:
        root = self._root(function, microbatch)
        microbatch.release()
        hand_overs = self._hand_overs[microbatch.index]
        try:
            if root is not None:
                microbatch.wait_for("backward", microbatch.stage)
                undoing(self._backward, *root, hand_overs)
        finally:
            hand_overs.clear()

    def _root(self, function: Function, microbatch: Microbatch) -> tuple[Tensor, Tensor] | None:
        cut = partial(self._cut, microbatch.index)
        target = self.batch.pieces[microbatch.index][2]
        inputs, target = tree.map_tensors(cut, (self.inputs(microbatch), target), objects=False)
        output = self.forward(function, self._loss, microbatch, inputs)
        device = self._loss_device = microbatch.device
        if self._has_loss_fn:
            output = microbatch.bring(output, device)
            target = microbatch.bring(microbatch.take_inputs(target), device)
        return self._loss.root(microbatch.index, output, target)

    def _cut(self, microbatch: int, tensor: Tensor) -> Tensor:
        """The caller's graph behind an input is common to all, and gets one backward at the end."""
        if not tensor.requires_grad:
            return tensor
        leaf = tensor.detach().requires_grad_()
        self._input_leaves[microbatch].append((tensor, leaf))
        return Alias.apply(leaf)

    def _fetch(self, tensor: Tensor) -> Tensor:
        if id(tensor) in self._given:
            return self.weights.send(self._loss_device, tensor).receive()
        return self.engine.transport.send(tensor, self._loss_device).receive()

    def _backward(
        self, undo: Undo, loss: Tensor, gradient: Tensor, hand_overs: list[Tensor]
    ) -> None:
        self._gradient_guard.backward_began = True
        undo.set(active, "forward_pass", None)
        torch_compat.keep_backward_in_thread(undo)
        with self.call.state.without_autocast().applied():
            torch.autograd.backward(
                [loss, *hand_overs], [gradient, *map(Tensor.detach, hand_overs)]
            )

    def _backward_to_caller(self) -> None:
        """In an order that timing does not change."""
        weights = sorted(self.weights.leaves, key=lambda pair: str(pair[1].device))
        pairs = [pair for leaves in (*self._input_leaves, weights) for pair in leaves]
        send = self.engine.transport.send
        sent = [(t, send(leaf.grad, t.device)) for t, leaf in pairs if leaf.grad is not None]
        if sent:
            with self.call.state.without_autocast().applied():
                torch.autograd.backward([t for t, _ in sent], [way.receive() for _, way in sent])

    def leaving(self, microbatch: Microbatch, outputs: Any) -> None:
        wait = partial(microbatch.wait_for, "backward", microbatch.stage)
        with torch.inference_mode(False), torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            self._hand_overs[microbatch.index].append(_HandOver.apply(anchor, wait))

    def collect(self, microbatch: Microbatch) -> None:
        return None


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, wait: Callable[[], None]) -> Tensor:
        ctx.wait = wait
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.wait()
        return None, None
