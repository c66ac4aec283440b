"""``train_step``: each micro-batch's thread runs its own backward, and takes turns in that too.

The graph is not cut, so a tensor may reach a later stage by any way at all. In one thread, autograd
runs nodes in the reverse order of their making. So a node made at a hand-over runs just when the
later stage is through, and can wait there for the earlier one's turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.blocks.plan import BlockPlan
from pipe_adapter.blocks.threaded.forward_pass import active
from pipe_adapter.blocks.threaded.microbatch import Job, Microbatch
from pipe_adapter.runtime.cuts import Alias
from pipe_adapter.runtime.step import Step


class TrainingMicrobatch(Microbatch):
    def __init__(self, step: Step, plan: BlockPlan, job: Job, index: int) -> None:
        super().__init__(step, plan, job, index)
        self._hand_overs: list[Tensor] = []

    def work(self) -> None:
        try:
            roots = undoing(self._forward_to_loss)
            self.release()
            if roots:
                self.wait_for("backward", self.stage)
                undoing(self._backward, *roots[0])
        finally:
            self._hand_overs.clear()

    def _forward_to_loss(self, undo: Undo) -> list[Any]:
        loss, target = self.step.loss, self.step.batch.pieces[self.index][2]
        assert loss is not None
        # A cached cast would belong to the graphs of all micro-batches.
        undo.later(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        inputs, target = tree.map_tensors(self._cut, (self.inputs(), target), objects=False)
        output = self.forward(inputs)
        if loss.options.loss_fn is not None:
            output = self.bring(output, self.device)
            target = self.bring(self.take_inputs(target), self.device)
        return loss.roots(self.index, output, target)

    def _cut(self, tensor: Tensor) -> Tensor:
        """The caller's graph behind an input is common to all, and gets one backward at the end."""
        if not tensor.requires_grad:
            return tensor
        return Alias.apply(self.shared.get(tensor, tensor.device, ("input", self.index)))

    def _backward(self, undo: Undo, loss: Tensor, gradient: Tensor) -> None:
        self.step.gradient_guard.backward_began = True
        undo.set(active, "forward_pass", None)
        undo.set(active, "is_in_backward", True)
        torch_compat.keep_backward_in_thread(undo)
        anchors = self._hand_overs
        with torch_compat.without_autocast():
            torch.autograd.backward([loss, *anchors], [gradient, *map(Tensor.detach, anchors)])

    def leaving(self, outputs: Any) -> None:
        wait = partial(self.wait_for, "backward", self.stage)
        with torch.inference_mode(False), torch.enable_grad():
            anchor = torch.empty(0, device="cpu", requires_grad=True)
            self._hand_overs.append(_HandOver.apply(anchor, wait))


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, wait: Callable[[], None]) -> Tensor:
        ctx.wait = wait
        return anchor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.wait()
        return None, None
