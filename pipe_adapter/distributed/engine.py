"""A call from start to end: the ranks agree on it, run the schedule, and share the result."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss, ReplicaGroup
from pipe_adapter.distributed.batches import share_batch
from pipe_adapter.distributed.frames import Frames, FrameSizes
from pipe_adapter.distributed.gradients import PartialGradients
from pipe_adapter.distributed.message import Message
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.request import CallSummary, Request, check_summaries
from pipe_adapter.distributed.run import RankRun, ReplayedLoss
from pipe_adapter.distributed.seeds import RankSeed
from pipe_adapter.engine.gradients import GradientGuard
from pipe_adapter.stage.randomness import Seed, draw_seed, seed_for
from pipe_adapter.stage.runner import Call

T = TypeVar("T")


class _Closing(NamedTuple):
    largest: dict[int, int]
    drew: bool
    result: Any


class DistributedEngine:
    """What a pipe keeps from call to call: one schedule for training and one for evaluation."""

    def __init__(self, part: ModelPart) -> None:
        self._part = part
        self._comm = part.comm
        self._last = part.comm.rank_of(-1)
        self._checks = DeviceChecks()
        self._sizes = {mode: FrameSizes(self._comm.layout.stages - 1) for mode in (False, True)}
        self._schedules: dict[bool, tuple[Any, Any]] = {}
        self._draws_on_cpu = not accelerator.has_generator(part.comm.device)

    def evaluate(self, prepare: Callable[[], Request]) -> Any:
        """The model's output, on every rank of this replica."""
        comm, output = self._comm, []

        def pack(run: RankRun) -> None:
            if len(run.outputs) == len(run.call.batch.pieces):
                output.append(Message(run.output(), comm.device))

        with self._running("pipe(...)", prepare, pack, everywhere=self._part.sharded):
            pass
        with self._finishing():
            return comm.broadcast(output[0] if output else None, self._last)

    def train(self, prepare: Callable[[], Request]) -> Tensor:
        """Add the gradients, and return this replica's loss."""
        comm, part = self._comm, self._part

        def report(run: RankRun) -> Any:
            if comm.rank != self._last or run.stopped or run.call.loss is None:
                return None, run.gradients.reached()
            loss = run.call.loss.total(comm.device)
            return (loss.item(), loss.dtype), run.gradients.reached()

        with self._running("train_step", prepare, report, everywhere=True) as (run, reports):
            anywhere = {key for _, keys in reports.values() for key in keys}
            reached = {p for p, key in run.gradients.keys.items() if key in anywhere}
            with comm.communicating():
                own, outside = run.gradients.collect([reports[rank][1] for rank in comm.pp_ranks])
                part.replicas.reduce(own, reached)
        with self._finishing():
            part.align_copies()
        if outside:
            torch.autograd.backward(list(outside), list(outside.values()))
        loss, dtype = reports[self._last][0]
        return torch.full((), loss, dtype=dtype, device=comm.device)

    @contextmanager
    def _finishing(self) -> Iterator[None]:
        """Wait for the GPU at the end, so that a lost rank is an error and not a wrong result."""
        with self._comm.communicating():
            yield
            if accelerator.has_streams(self._comm.device):
                stream: Any = accelerator.current_stream(self._comm.device)
                stream.synchronize()

    @contextmanager
    def _running(
        self,
        name: str,
        prepare: Callable[[], Request],
        report: Callable[[RankRun], T],
        *,
        everywhere: bool,
    ) -> Iterator[tuple[RankRun, dict[int, T]]]:
        """Run the schedule, and yield each rank's report while the parameters are still whole."""
        comm, part = self._comm, self._part
        request, call = self._open(name, prepare, everywhere)
        training, count = call.loss is not None, len(call.batch.pieces)
        sizes, seed = self._sizes[training], RankSeed(comm.rank, comm.device)
        # For all but the layers' forwards. Frames outlive a call's inference mode.
        between_layers = dataclasses.replace(call.state.without_autocast(), inference=False)
        with between_layers.applied(), ExitStack() as stack:
            with comm.communicating():
                stack.enter_context(part.replicas.whole_parameters())
            if part.replayed:
                rehearse = partial(part.rehearse, *call.batch.pieces[0][:2])
                with call.state.applied():
                    if everywhere and comm.dp_ranks[1:]:  # It may fail in one replica alone.
                        comm.gather(name, rehearse)
                    else:
                        rehearse()
            with comm.communicating():
                gradients = PartialGradients(part.module, part.ties, comm.device)
                if training:
                    given = tree.tensors(call.batch.pieces, objects=False)
                    gradients.make_proxies(given, comm.pp_group)
                frames = Frames(comm, sizes.current, count, training=training)
                run = RankRun(call, part, frames, gradients)
                guard = GradientGuard(gradients.keys)
                guard.backward_began = training  # The ranks learn of an error only at the end.
                slots = count if call.batch.pre_chunked else request.chunks
                schedule = self._schedule(call.schedule, slots, training=training)
                with gradients.in_force(), seed.in_force():
                    run.follow(schedule)

            def close() -> _Closing:
                gradients.check_writes(replicated=len(comm.dp_ranks) > 1)
                run.finish()
                return _Closing(frames.largest, seed.drew, report(run))

            with guard:
                closings = comm.gather(f"the end of {name}", close, everywhere=everywhere)
            sizes.adapt(closings[rank].largest for rank in comm.pp_ranks)
            if call.rng == "stage" and any(closing.drew for closing in closings.values()):
                draw_seed()  # Every rank uses up the call's seed, so that they stay in step.
            yield run, {rank: closing.result for rank, closing in closings.items()}
        if call.rng == "layer" and seed.drew_on_cpu and not self._draws_on_cpu:
            self._draws_on_cpu = True
            warn(
                "A layer on a GPU drew random numbers on the CPU, so this call's depended on the "
                "balance. Later calls' do not. To avoid that, draw with device=x.device."
            )

    def _open(
        self, name: str, prepare: Callable[[], Request], everywhere: bool
    ) -> tuple[Request, Call]:
        """Read the arguments on every rank, and go on only if they are good and agree."""
        comm, part = self._comm, self._part
        request: Request
        call: Call

        def summarise(batch: Split) -> CallSummary:
            nonlocal call
            call = self._call(request, batch)
            return CallSummary.of(request, batch, part)

        def read() -> CallSummary | None:
            nonlocal request
            part.check_loaded()
            part.replicas.check()
            self._checks.poll()
            request = prepare()
            return None if request.batch is None else summarise(request.batch)

        summaries: dict[int, Any] = comm.gather(name, read, everywhere=everywhere)
        if lacking := [rank for rank, summary in summaries.items() if summary is None]:
            # Each stage replays the model's forward, and a loss may count labels among the inputs.
            need_inputs = comm.pp_ranks if part.replayed else [self._last] if request.loss else []
            batch = share_batch(comm, request.batch, lacking, need_inputs, everywhere=everywhere)
            known = summaries[comm.rank]
            summaries = comm.gather(name, lambda: known or summarise(batch), everywhere=everywhere)
        check_summaries(summaries, comm, call.batch)
        if call.rng == "layer":  # Replica 0 gets the numbers of a Pipe, and the others their own.
            call.seed = Seed(seed_for(comm.replica, summaries[comm.pp_ranks[0]].seed))
        return request, call

    def _call(self, request: Request, batch: Split) -> Call:
        comm, loss = self._comm, None
        if request.loss is not None:
            replicas = None
            if comm.dp_ranks[1:] and comm.rank == self._last:
                add_up = partial(dist.all_reduce, group=comm.dp_group)
                replicas = ReplicaGroup(len(comm.dp_ranks), comm.device, add_up)
            kind = ReplayedLoss if self._part.replayed else BatchLoss
            loss = kind(batch, self._checks, *request.loss, replicas=replicas)
        return Call(
            batch,
            request.batch_dim,
            comm.layout.stages,
            request.state,
            self._checks,
            request.checkpoint,
            rng="stage" if request.seed is None else "layer",
            loss=loss,
            schedule=request.schedule,
            task_generators=request.seed is not None and self._draws_on_cpu,
            shared_objects=self._part.shared_object_check(),
        )

    def _schedule(self, name: str, chunks: int, *, training: bool) -> Any:
        # Importing it takes seconds, and an older torch does not have it.
        from pipe_adapter.distributed.torch_schedule import TorchSchedule

        key = name, chunks, self._sizes[training].current
        if training not in self._schedules or self._schedules[training][0] != key:
            self._schedules[training] = key, TorchSchedule(self._comm, *key, training=training)
        return self._schedules[training][1]
