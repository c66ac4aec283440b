"""A call from start to end: the ranks agree on it, run the schedule, and share the result."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipe_adapter._utils.errors import add_note
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.distributed import parcel
from pipe_adapter.distributed.frames import Frames, FrameSizes
from pipe_adapter.distributed.loans import Loans
from pipe_adapter.distributed.request import Request, Summary, check_summaries, gradient_scale
from pipe_adapter.distributed.run import Run
from pipe_adapter.distributed.seeds import RankSeed
from pipe_adapter.distributed.share import Share
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.thread_state import ThreadState

T = TypeVar("T")


class _Closing(NamedTuple):
    largest: dict[int, int]
    drew: bool
    result: Any


class Calls:
    """What a pipe keeps from call to call: one schedule for training and one for evaluation."""

    def __init__(self, share: Share) -> None:
        self._share = share
        self._team = share.team
        self._device = physical(share.device)
        self._sizes = {mode: FrameSizes(self._team.layout.stages - 1) for mode in (False, True)}
        self._schedules: dict[bool, tuple[Any, Any]] = {}

    def evaluate(self, prepare: Callable[[], Request]) -> Any:
        """The model's output, on every rank of this replica."""
        team = self._team
        sent: list[parcel.Parcel] = []

        def pack(run: Run, _: Loans) -> int:
            batch, dim = run.request.batch, run.request.batch_dim
            if len(run.outputs) == len(batch.pieces):
                outputs = [output for _, output in sorted(run.outputs.items())]
                sent.append(parcel.Parcel(microbatch.join(outputs, dim, batch.rows, batch.dims)))
            return sent[0].size if sent else 0

        with self._running("pipe(...)", prepare, pack, everywhere=self._share.sharded) as (
            _,
            sizes,
        ):
            data = torch.empty(sizes[team.row[-1]], dtype=torch.uint8, device=self._device)
        with team.communicating():
            dist.broadcast(sent[0].write(data) if sent else data, team.row[-1], self._share.row)
        return parcel.unpack(data, partial(parcel.copied, device=self._device))

    def train(self, prepare: Callable[[], Request]) -> Tensor:
        """Add the gradients, and return this replica's loss."""
        team, share = self._team, self._share

        def report(run: Run, loans: Loans) -> Any:
            return _total_loss(run), loans.reached()

        with self._running("train_step", prepare, report, everywhere=True) as (loans, reports):
            anywhere = {key for _, keys in reports.values() for key in keys}
            with team.communicating():
                own, outside = loans.collect([reports[rank][1] for rank in team.row])
                share.replicas.reduce(own, {p for p, key in loans.keys.items() if key in anywhere})
        with team.communicating():
            share.align_copies()
        if outside:
            torch.autograd.backward(list(outside), list(outside.values()))
        loss, dtype = reports[team.row[-1]][0]
        return torch.tensor(loss, dtype=dtype, device=self._device)

    @contextmanager
    def _running(
        self,
        call: str,
        prepare: Callable[[], Request],
        report: Callable[[Run, Loans], T],
        *,
        everywhere: bool,
    ) -> Iterator[tuple[Loans, dict[int, T]]]:
        """Run the schedule, and yield each rank's report while the parameters are still whole."""
        team, share = self._team, self._share
        request, summaries = self._open(call, prepare, everywhere)
        training = request.loss_fn is not None
        scale = gradient_scale(summaries, team) if training else 1.0
        sizes = self._sizes[training]
        frames, seed = Frames(team, sizes.current, self._device), RankSeed(team.rank, self._device)
        with _between_layers(request.state).applied(), ExitStack() as stack:
            with team.communicating():
                stack.enter_context(share.replicas.whole_parameters())
                loans = Loans(share.layers, share.ties, self._device)
                if training:
                    loans.lend(tree.tensors(request.batch.pieces, objects=False), share.row)
                run = Run(request, share, frames, loans, scale)
                fresh = [p for p in loans.keys if p.grad is None]
                with loans.in_force(), seed.in_force(), torch.autograd.set_detect_anomaly(False):
                    self._schedule(request).run(run)
                frames.finish()

            def close() -> _Closing:
                loans.check_writes(replicated=len(team.column) > 1)
                run.raise_error()
                return _Closing(frames.largest, seed.used, report(run, loans))

            try:
                closings = team.gather(f"the end of {call}", close, everywhere=everywhere)
            except Exception as error:
                for parameter in fresh:
                    parameter.grad = None
                if training and len(fresh) < len(loans.keys):
                    add_note(
                        error, "A .grad that existed before this step may now hold part of it."
                    )
                raise
            sizes.adapt(closings[rank].largest for rank in team.row)
            if any(closing.drew for closing in closings.values()):
                seed.move_on()
            yield loans, {rank: closing.result for rank, closing in closings.items()}

    def _open(
        self, call: str, prepare: Callable[[], Request], everywhere: bool
    ) -> tuple[Request, dict[int, Summary]]:
        prepared: list[Request] = []

        def summarise() -> Summary:
            self._share.check_loaded()
            self._share.replicas.check()
            prepared.append(prepare())
            return Summary.of(prepared[0], self._share)

        summaries = self._team.gather(call, summarise, everywhere=everywhere)
        check_summaries(summaries, self._team, prepared[0])
        return prepared[0], summaries

    def _schedule(self, request: Request) -> Any:
        # Importing it takes seconds, and an older torch does not have it.
        from pipe_adapter.distributed.torch_schedule import TorchSchedule

        training = request.loss_fn is not None
        key = request.chunks, self._sizes[training].current
        if training not in self._schedules or self._schedules[training][0] != key:
            self._schedules[training] = (
                key,
                TorchSchedule(
                    request.schedule,
                    self._team,
                    self._share.row,
                    self._device,
                    chunks=key[0],
                    sizes=key[1],
                    training=training,
                ),
            )
        return self._schedules[training][1]


def _between_layers(state: ThreadState) -> ThreadState:
    """The settings for all but the layers' forwards. Frames outlive a call's inference mode."""
    return dataclasses.replace(state.without_autocast(), inference=False)


def _total_loss(run: Run) -> tuple[float, torch.dtype | None]:
    assert run.loss is not None
    total = run.loss.total(torch.device("cpu"))
    return float(total), total.dtype
