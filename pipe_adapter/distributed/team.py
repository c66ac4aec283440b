"""Keep the ranks in step: they share what they found, and if one failed they all raise."""

import pickle
import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from pipe_adapter.distributed.layout import Layout
from pipe_adapter.distributed.world import World

T = TypeVar("T")

_LENGTH = struct.Struct("<q")
_FIRST_ROUND_BYTES = 4096


class _Fault(NamedTuple):
    """An exception, in a form that any process can unpickle."""

    kind: bytes
    name: str
    text: str

    @classmethod
    def of(cls, error: Exception) -> "_Fault":
        notes = [note for note in getattr(error, "__notes__", ()) if note not in str(error)]
        try:
            kind = pickle.dumps(type(error))
        except (pickle.PicklingError, AttributeError):
            kind = pickle.dumps(RuntimeError)
        return cls(kind, type(error).__name__, "\n".join([str(error), *notes]))

    def echo(self, who: str) -> Exception:
        """The same type if possible, so that every rank takes the same ``except`` branch."""
        message = f"{self.text}\nThis {self.name} was raised on {who}."
        try:
            error = pickle.loads(self.kind)(message)
            return error if who in str(error) else RuntimeError(message)
        except Exception:  # The class is unknown here, or takes other arguments.
            return RuntimeError(message)


class _Report(NamedTuple):
    rank: int
    call: str
    everywhere: bool
    value: Any
    fault: _Fault | None


class Team:
    """The ranks of one pipe. They talk over gloo, which never waits for a GPU."""

    def __init__(self, world: World, layout: Layout | None = None) -> None:
        """Without a layout, all ranks form one row; that is enough to agree on one."""
        self.world = world
        self.layout = layout or Layout(world.size, world.size, 1)
        self.describe = layout.describe if layout else "rank {}".format
        self.rank = world.rank
        self.replica, self.position = divmod(self.rank, self.layout.width)
        self.row = self.layout.rows()[self.replica]
        self.column = self.layout.columns()[self.position]
        self.everyone = world.group("control", "gloo", [range(world.size)])
        self.row_control = world.group("control", "gloo", self.layout.rows())
        self._column_control = (
            world.group("control", "gloo", self.layout.columns()) if len(self.column) > 1 else None
        )

    def communicating(self) -> AbstractContextManager[None]:
        return self.world.communicating(self.describe)

    def gather(self, call: str, work: Callable[[], T], *, everywhere: bool = True) -> dict[int, T]:
        """Run ``work`` on every rank, or on this replica's, and return the results by rank.

        If it raises on any of them, or they are not all in the same ``call``, they all raise.
        """
        error = value = None
        try:
            value = work()
        except Exception as caught:
            error = caught
        own = _Report(self.rank, call, everywhere, value, _Fault.of(error) if error else None)
        with self.communicating():
            reports = _all_gather(own, self.row_control)
            if self._column_control and any(report.everywhere for report in reports):
                reports = [r for row in _all_gather(reports, self._column_control) for r in row]
        try:
            self._raise_any(reports, error)
        finally:
            del error  # Its traceback holds this frame, and through it the step's tensors.
        return {report.rank: report.value for report in reports}

    def _raise_any(self, reports: Sequence[_Report], error: Exception | None) -> None:
        first = reports[0]
        for report in reports:
            if report.call != first.call:
                raise RuntimeError(
                    f"The ranks are out of step: {self.describe(first.rank)} is in {first.call}, "
                    f"but {self.describe(report.rank)} is in {report.call}.\n"
                    "Make the same calls on every rank, in the same order."
                )
        if error is not None:
            try:
                raise error
            finally:
                del error
        for report in reports:
            if report.fault is not None:
                raise report.fault.echo(self.describe(report.rank))


def _all_gather(value: T, group: Any) -> list[T]:
    """Like ``all_gather_object``, which always takes two rounds. Most values fit in the first."""
    if group.size() == 1:
        return [value]
    content = pickle.dumps(value)
    message = _LENGTH.pack(len(content)) + content
    found = _exchange(message, _FIRST_ROUND_BYTES, group)
    longest = _LENGTH.size + max(_LENGTH.unpack_from(each)[0] for each in found)
    if longest > _FIRST_ROUND_BYTES:
        found = _exchange(message, longest, group)
    return [pickle.loads(each[_LENGTH.size :]) for each in found]


def _exchange(message: bytes, size: int, group: Any) -> list[bytearray]:
    own = bytearray(message[:size].ljust(size))
    found = [bytearray(size) for _ in range(group.size())]
    tensor = partial(torch.frombuffer, dtype=torch.uint8)
    dist.all_gather(list(map(tensor, found)), tensor(own), group)
    return found
