"""torch's stages and schedules, which decide what runs when and carry the frames.

torch sees each stage as a module from one frame to the next, with no parameters. The layers'
autograd graph stays apart from that, so a gradient that is None stays None across a cut.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import pipelining

from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.frames import FRAME_DTYPE
from pipe_adapter.schedules import SPLIT_BACKWARD, Action

Work = Callable[[Action, Tensor | None], Tensor | None]
"""Performs an action, from frame to frame. The backward for the weights has neither."""


class TorchSchedule:
    """A schedule for frames of these ``sizes``. Without ``training``, it runs only forwards."""

    def __init__(
        self, comm: Communicator, name: str, chunks: int, sizes: Sequence[int], *, training: bool
    ) -> None:
        layout, device = comm.layout, comm.device
        # torch's V cannot leave its backwards out, so in evaluation they run and do nothing.
        self._has_backward = training or name == "zero_bubble_v"
        if not self._has_backward:
            name = "interleaved" if layout.stages > layout.width else "gpipe"
        self._slots = _slots(name, chunks, layout.width)
        self._relay = _Relay(training)

        def form(size: int) -> Tensor:
            length = size // FRAME_DTYPE.itemsize
            empty = torch.empty(length, dtype=FRAME_DTYPE, device="meta")
            return empty.requires_grad_(self._has_backward)

        forms = [form(size) for size in (FRAME_DTYPE.itemsize, *sizes, FRAME_DTYPE.itemsize)]
        self._stages = [
            _TorchStage(
                _Shell(self._relay, index),
                index,
                layout.stages,
                device,
                input_args=(forms[index],),
                output_args=(forms[index + 1],),
                group=comm.pp_group,
                dw_builder=self._relay.postponed if name in SPLIT_BACKWARD else None,
            )
            for index in layout.stages_of(comm.rank)
        ]
        kind: Any = {
            "gpipe": pipelining.ScheduleGPipe,
            "1f1b": pipelining.Schedule1F1B,
            "interleaved": pipelining.ScheduleInterleaved1F1B,
            "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
            "zero_bubble_v": pipelining.ScheduleZBVZeroBubble,
        }[name]
        self._schedule = kind(
            self._stages[0] if name in ("gpipe", "1f1b") else self._stages,
            self._slots,
            loss_fn=(lambda output, _: output.sum()) if self._has_backward else None,
            scale_grads=False,
        )
        self._device = device

    def run(self, work: Work) -> None:
        """Call ``work`` for each slot, of which there may be more than micro-batches."""
        indices = torch.arange(self._slots, device="cpu")
        starts = torch.zeros(self._slots, dtype=FRAME_DTYPE, device=self._device)
        inputs = (starts,) if self._stages[0].is_first else ()
        self._relay.work = work
        try:
            with torch.set_grad_enabled(self._has_backward):
                self._schedule.step(*inputs, index=indices, target=indices, return_outputs=False)
        finally:
            del self._relay.work
            for stage in self._stages:
                stage.clear_runtime_states()


def _slots(name: str, chunks: int, width: int) -> int:
    """The fewest micro-batches, from ``chunks`` up, that torch's schedule accepts."""
    slots = max(chunks, width)
    while name in ("interleaved", "zero_bubble") and slots % (slots // width):
        slots += 1
    return slots


class _TorchStage(pipelining.PipelineStage):
    def _get_init_p2p_neighbors_ops(self) -> list[Any]:
        # torch 2.10 greets each neighbour, also the one at the tip of a V, which is this rank.
        greetings = super()._get_init_p2p_neighbors_ops()
        return [greeting for greeting in greetings if greeting.group_peer != self.group_rank]


class _Relay:
    """Leads from the stages, which last, to the work of the current step."""

    work: Work

    def __init__(self, training: bool) -> None:
        self.training = training
        self._latest = 0, 0

    def backward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        self._latest = stage, microbatch
        return self.work(Action("backward", stage, microbatch), frame)

    def postponed(self) -> Callable[[], Any]:
        """What the latest backward has left for later."""
        if not self.training:
            return lambda: None
        return partial(self.work, Action("weights", *self._latest), None)


class _Shell(nn.Module):
    def __init__(self, relay: _Relay, stage: int) -> None:
        super().__init__()
        self._relay = relay
        self._stage = stage

    def forward(self, frame: Tensor, *, index: Tensor) -> Tensor:
        microbatch = int(index)
        result = self._relay.work(Action("forward", self._stage, microbatch), frame)
        if self._stage == 0:
            frame = frame.detach().requires_grad_()  # Or torch would see no need for a backward.
        backward: Any = partial(self._relay.backward, self._stage, microbatch)
        if not self._relay.training:
            backward = partial(_nothing_like, frame.shape)
        return _Handover.apply(frame, [frame.new_zeros(1) if result is None else result], backward)


def _nothing_like(shape: torch.Size, frame: Tensor) -> Tensor:
    return frame.new_empty(shape)


class _Handover(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: Tensor, result: list[Tensor], backward: Any) -> Tensor:
        ctx.run_backward = backward
        return result[0].detach()

    @staticmethod
    def backward(ctx: Any, frame: Tensor) -> Any:
        run_backward, ctx.run_backward = ctx.run_backward, None
        return run_backward(frame), None, None
