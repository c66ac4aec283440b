"""Keep the ranks in step: they share what they found, and if one failed they all raise."""

import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from pipe_adapter._utils import accelerator
from pipe_adapter.distributed import control
from pipe_adapter.distributed.layout import RankLayout
from pipe_adapter.distributed.message import Message, Take, copied, unpack
from pipe_adapter.distributed.world import World, backend_for

T = TypeVar("T")

_VALUE_TAG = 2**29  # Above those of a schedule's messages.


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


class Communicator:
    """The ranks of one pipe. Tensors go over the device's backend, and all else over gloo."""

    pp_ranks: list[int]
    """The ranks of this replica, for pipeline parallelism."""
    dp_ranks: list[int]
    """The ranks that hold the same stages as this one, for data parallelism."""
    device: torch.device

    def __init__(self, world: World, layout: RankLayout | None = None) -> None:
        """Without a layout, all ranks form one pipeline; that is enough to agree on one."""
        self.world = world
        self.layout = layout or RankLayout(tuple(range(world.size)), 1)
        self.describe = layout.describe if layout else "rank {}".format
        self.rank = world.rank
        self.replica, self.position = divmod(self.rank, self.layout.width)
        self.pp_ranks = self.layout.pipelines()[self.replica]
        self.dp_ranks = self.layout.data_parallel_sets()[self.position]
        self.pending: list[Any] = []
        """Sends to wait for at the end of :meth:`communicating`."""
        self._members = self.layout.pipelines() + (
            self.layout.data_parallel_sets() if self.dp_ranks[1:] else []
        )
        world.start_groups("control", "gloo", [range(world.size), *self._members])

    def connect(self, device: torch.device) -> None:
        """Start the groups for tensors on ``device``."""
        self.device, self.backend = device, str(backend_for(device))
        accelerator.select(device)
        self.world.start_groups("data", self.backend, self._members)
        if accelerator.has_streams(device):
            # NCCL wants all of a group's ranks in its first operation, and a send has two.
            dist.all_reduce(torch.zeros(1, device=device), group=self.pp_group)

    @property
    def world_control(self) -> Any:
        return self.world.group("control", "gloo", range(self.world.size))

    @property
    def pp_control(self) -> Any:
        return self.world.group("control", "gloo", self.pp_ranks)

    @property
    def dp_control(self) -> Any:
        return self.world.group("control", "gloo", self.dp_ranks) if self.dp_ranks[1:] else None

    @property
    def pp_group(self) -> Any:
        return self.world.group("data", self.backend, self.pp_ranks)

    @property
    def dp_group(self) -> Any:
        return self.world.group("data", self.backend, self.dp_ranks) if self.dp_ranks[1:] else None

    def rank_of(self, stage: int) -> int:
        """The rank of this replica that runs ``stage``."""
        return self.pp_ranks[self.layout.positions[stage]]

    @contextmanager
    def communicating(self) -> Iterator[None]:
        """Surrounds every send. An exception in here stops all ranks for good."""
        with self.world.communicating(self.describe):
            yield
            while self.pending:
                self.pending.pop().wait()

    @contextmanager
    def waiting_for_device(self) -> Iterator[None]:
        """As :meth:`communicating`, and then waits for the GPU's share of the block.

        A lost rank is thus an error and not a wrong result, and one that hangs is a timeout.
        """
        on_gpu = accelerator.has_streams(self.device)
        with self.communicating(), self.world.within_timeout() if on_gpu else nullcontext():
            yield
            if on_gpu:
                stream: Any = accelerator.current_stream(self.device)
                stream.synchronize()

    def send(self, value: Any, rank: int) -> None:
        """Start to send any value, or a ``Message``, to another rank of this replica."""
        message = value if isinstance(value, Message) else Message(value, self.device)
        self.pending += control.isend(message.header, rank, self.pp_control, _VALUE_TAG)
        if message.header.payload_size:
            self.pending.append(dist.isend(message.payload(), rank, self.pp_group))

    def recv(self, rank: int, take: Take = copied) -> Any:
        header = control.PendingValue(rank, self.pp_control, _VALUE_TAG).wait()
        payload = torch.empty(header.payload_size, dtype=torch.uint8, device=self.device)
        if header.payload_size:
            dist.recv(payload, rank, self.pp_group)
        return unpack(header, payload, take)

    def broadcast(self, value: Any, source: int) -> Any:
        """A copy of the value, or ``Message``, that the rank ``source`` of this replica passes."""
        header: Any
        if self.rank == source:
            message = value if isinstance(value, Message) else Message(value, self.device)
            header = control.broadcast(message.header, source, self.pp_control)
            payload = message.payload()
        else:
            header = control.broadcast(None, source, self.pp_control)
            payload = torch.empty(header.payload_size, dtype=torch.uint8, device=self.device)
        if header.payload_size:
            dist.broadcast(payload, source, self.pp_group)
        return unpack(header, payload)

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
            reports = control.all_gather(own, self.pp_control)
            if self.dp_ranks[1:] and any(report.everywhere for report in reports):
                replicas = control.all_gather(reports, self.dp_control)
                reports = [report for replica in replicas for report in replica]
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
