"""Fit parcels of any size into the tensors of fixed size that torch's stages exchange.

A *frame* is such a tensor. A parcel that is too large for its frame goes beside it, and the next
call's frames are larger. So no forward is ever run just to learn a shape.
"""

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipe_adapter.distributed.parcel import PREFIX, Parcel, read_bytes, write_bytes
from pipe_adapter.distributed.team import Team

FRAME_DTYPE = torch.float32  # torch sends a gradient back only for floats.

_SPARE_BYTES = 256  # A header's length varies a little.
_REMEMBERED_CALLS = 16


class FrameSizes:
    """The bytes in a frame at each cut. Cut ``i`` follows stage ``i``."""

    def __init__(self, cuts: int) -> None:
        self.current = (_SPARE_BYTES,) * cuts
        self._needed: deque[list[int]] = deque(maxlen=_REMEMBERED_CALLS)

    def adapt(self, reports: Iterable[Mapping[int, int]]) -> None:
        """Grow to the largest parcel that any rank sent; shrink once half is long unused."""
        reports = list(reports)
        cuts = range(len(self.current))
        self._needed.append([max(report.get(cut, 0) for report in reports) for cut in cuts])
        recent = map(max, zip(*self._needed, strict=True))
        self.current = tuple(
            size if size // 2 - _SPARE_BYTES <= needed <= size else needed + _SPARE_BYTES
            for size, needed in zip(self.current, recent, strict=True)
        )


class Frames:
    """One call's traffic. An empty frame says that its sender has nothing to pass on."""

    def __init__(self, team: Team, sizes: Sequence[int], device: torch.device) -> None:
        self.largest: dict[int, int] = {}
        """The size of the largest parcel that this rank sent over each cut."""
        self._team = team
        self._sizes = sizes
        self._device = device
        self._sending: list[Any] = []

    def wrap(self, parcel: Parcel | None, sender: int, receiver: int, microbatch: int) -> Tensor:
        cut, size = min(sender, receiver), 0 if parcel is None else parcel.size
        self.largest[cut] = max(size, self.largest.get(cut, 0))
        frame = torch.empty(self._sizes[cut], dtype=torch.uint8, device=self._device)
        if parcel is not None and size <= len(frame):
            return parcel.write(frame).view(FRAME_DTYPE)
        write_bytes(frame, PREFIX.pack(size, 0))
        if parcel is not None:
            # On gloo, since NCCL may deadlock if a send is not in the schedule's order.
            data = parcel.write(torch.empty(size, dtype=torch.uint8, device="cpu"))
            tag = self._tag(sender, receiver, microbatch)
            self._sending.append(dist.isend(data, self._rank(receiver), self._group, tag))
        return frame.view(FRAME_DTYPE)

    def unwrap(self, frame: Tensor, sender: int, receiver: int, microbatch: int) -> Tensor | None:
        data = frame.detach().view(torch.uint8)
        size, _ = PREFIX.unpack(read_bytes(data, 0, PREFIX.size))
        if size > len(data):
            data = torch.empty(size, dtype=torch.uint8, device="cpu")
            tag = self._tag(sender, receiver, microbatch)
            dist.recv(data, self._rank(sender), self._group, tag)
        return data if size else None

    def finish(self) -> None:
        while self._sending:
            self._sending.pop().wait()

    @property
    def _group(self) -> Any:
        return self._team.row_control

    def _rank(self, stage: int) -> int:
        return self._team.rank_of(stage)

    def _tag(self, sender: int, receiver: int, microbatch: int) -> int:
        return 2 * (microbatch * self._team.layout.stages + sender) + (receiver < sender)
