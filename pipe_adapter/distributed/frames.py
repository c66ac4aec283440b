"""Fit messages of any size into the tensors of fixed size that torch's stages exchange.

A *frame* is such a tensor, and carries a message's payload. A payload that is too large for it goes
over gloo, and the next call's frames are larger. So no forward is ever run just to learn a shape.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipe_adapter.distributed import control
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.message import Header, Message
from pipe_adapter.schedules import Action

FRAME_DTYPE = torch.float32  # torch sends a gradient back only for floats.

_SMALLEST_BYTES = 64
_REMEMBERED_CALLS = 16

Received = tuple[Header, Tensor]


class FrameSizes:
    """The bytes in a frame at each cut. Cut ``i`` follows stage ``i``."""

    def __init__(self, cuts: int) -> None:
        self.current = (_SMALLEST_BYTES,) * cuts
        self._needed: deque[list[int]] = deque(maxlen=_REMEMBERED_CALLS)

    def adapt(self, reports: Iterable[Mapping[int, int]]) -> None:
        """Grow to the largest payload that any rank sent; shrink once half is long unused."""
        reports = list(reports)
        cuts = range(len(self.current))
        self._needed.append([max(report.get(cut, 0) for report in reports) for cut in cuts])
        recent = map(max, zip(*self._needed, strict=True))
        self.current = tuple(
            size if size // 2 <= needed <= size else max(needed, _SMALLEST_BYTES)
            for size, needed in zip(self.current, recent, strict=True)
        )


class Frames:
    """The messages between stages in one pass. None says that the sender has failed."""

    def __init__(
        self, comm: Communicator, sizes: Sequence[int], microbatches: int, *, training: bool
    ) -> None:
        self.largest: dict[int, int] = {}
        """The size of the largest payload that this rank sent over each cut."""
        self.incoming: Received | None = None
        """What has arrived for the action that is being performed."""
        self.outgoing: Message | None = None
        """Where that action leaves its result."""
        self.sender_has_failed = False
        self._comm = comm
        self._sizes = sizes
        self._microbatches = microbatches
        self._within_rank: dict[int, Received | None] = {}
        self._expected = {
            (tag := self._tag(sender, stage, microbatch)): control.PendingValue(
                comm.rank_of(sender), comm.pp_control, tag
            )
            for stage in comm.layout.stages_of(comm.rank)
            for sender in ((stage - 1, stage + 1) if training else (stage - 1,))
            if 0 <= sender < comm.layout.stages and comm.rank_of(sender) != comm.rank
            for microbatch in range(microbatches)
        }

    def relay(
        self, perform: Callable[[Action], None], action: Action, frame: Tensor | None
    ) -> Tensor | None:
        """Perform ``action`` on what came with ``frame``, and return the frame of its result."""
        kind, stage, microbatch = action
        stages, step = range(self._comm.layout.stages), 1 if kind == "forward" else -1
        if microbatch < self._microbatches:  # torch's schedule may have slots to spare.
            if frame is not None and stage - step in stages:
                self.incoming = self._receive(frame, stage - step, stage, microbatch)
                self.sender_has_failed |= self.incoming is None
            perform(action)
        message, self.incoming, self.outgoing = self.outgoing, None, None
        if frame is None or stage + step not in stages:
            return None
        return self._send(message, stage, stage + step, microbatch)

    def _send(self, message: Message | None, sender: int, receiver: int, microbatch: int) -> Tensor:
        """Send the header, and return the frame for torch to send."""
        comm, cut, tag = self._comm, min(sender, receiver), self._tag(sender, receiver, microbatch)
        if (rank := comm.rank_of(receiver)) == comm.rank:
            self._within_rank[tag] = (message.header, message.payload()) if message else None
        elif microbatch < self._microbatches:
            comm.pending += control.isend(message and message.header, rank, comm.pp_control, tag)
            if message is not None:
                size = message.header.payload_size
                self.largest[cut] = max(size, self.largest.get(cut, 0))
                if size <= self._sizes[cut]:
                    return message.payload(self._sizes[cut]).view(FRAME_DTYPE)
                # On gloo, since NCCL may deadlock if a send is not in the schedule's order.
                comm.pending.append(dist.isend(message.payload().cpu(), rank, comm.pp_control, tag))
        frame = torch.empty(self._sizes[cut], dtype=torch.uint8, device=comm.device)
        return frame.view(FRAME_DTYPE)

    def _receive(
        self, frame: Tensor, sender: int, receiver: int, microbatch: int
    ) -> Received | None:
        comm, tag = self._comm, self._tag(sender, receiver, microbatch)
        if tag in self._within_rank:
            return self._within_rank.pop(tag)
        header: Any = self._expected.pop(tag).wait()
        if header is None:
            return None
        payload = frame.detach().view(torch.uint8)
        if header.payload_size > len(payload):
            payload = torch.empty(header.payload_size, dtype=torch.uint8, device="cpu")
            dist.recv(payload, comm.rank_of(sender), comm.pp_control, tag)
        return header, payload.to(comm.device)

    def _tag(self, sender: int, receiver: int, microbatch: int) -> int:
        return 2 * (microbatch * self._comm.layout.stages + sender) + (receiver < sender)
