"""A call from start to end: the ranks agree on it, run it as a step, and share the result."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch.loss import LossRule
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.blocks.replay.errors import refusal
from pipe_adapter.distributed.batches import share_batch, share_whole_batch
from pipe_adapter.distributed.check import combine, judge_stages
from pipe_adapter.distributed.executor import Plan, RankExecutor
from pipe_adapter.distributed.loss import RankLoss, RankVerdict
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.request import CallSummary, Request, check_summaries, keywords_taken
from pipe_adapter.distributed.side_channels import refuse_side_channels
from pipe_adapter.distributed.step import RankEngine, RankStep
from pipe_adapter.exact.checker import Checker, rows_to_check
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.exact.kinds import Switches, kind_of
from pipe_adapter.exact.probe import Findings
from pipe_adapter.runtime import keywords
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.rng import draw_seed

_MOST_VERDICTS = 1024
_UNCHECKED = "the loss has not been checked"


class DistributedEngine:
    """What a pipe keeps from call to call: its schedules, and a verdict for each kind of call."""

    def __init__(self, part: ModelPart, devices: Sequence[torch.device]) -> None:
        self._part = part
        self._comm = part.comm
        self._last = part.comm.rank_of(-1)
        self._engine = RankEngine(part.comm, part.device)
        if len(set(devices)) < part.comm.layout.width:  # Tell ranks apart, as Pipe does workers.
            devices = [torch.device(part.device.type, each) for each in part.comm.layout.positions]
        self.checker = Checker(Engine(devices))
        self._switches: Switches | None = None
        self._verdicts: dict[bool, dict[Hashable, RankVerdict]] = {False: {}, True: {}}
        """By every rank's kind of call; those that all replicas share are apart from the others."""
        self._losses: dict[Hashable, LossRule | str] = {}
        """On the last rank, for each kind of loss that is checked alone: its rule, or why not."""

    def evaluate(self, prepare: Callable[[], Request], explanation: Explanation) -> Any:
        """The model's output, on every rank of this replica."""
        executor = self._run("pipe(...)", prepare, explanation, everywhere=self._part.sharded)
        with self._comm.waiting_for_device():
            return self._comm.broadcast(executor.output, self._last)

    def train(self, prepare: Callable[[], Request], explanation: Explanation) -> Tensor:
        """Add the gradients, and return this replica's loss."""
        executor = self._run("train_step", prepare, explanation, everywhere=True)
        executor.shared.run_callers_backward()
        assert executor.loss is not None
        loss, dtype = executor.loss
        return torch.full((), loss, dtype=dtype, device=self._comm.device)

    def _run(
        self,
        name: str,
        prepare: Callable[[], Request],
        explanation: Explanation,
        *,
        everywhere: bool,
    ) -> RankExecutor:
        comm, part = self._comm, self._part
        request, summaries = self._open(name, prepare, everywhere)
        # For all but the layers' forwards. Frames outlive a call's inference mode.
        between_layers = dataclasses.replace(request.state.without_autocast(), inference=False)
        verdicts = self._verdicts[everywhere]
        kind = tuple(summary.kind for summary in summaries.values())
        is_new = request.exact and kind not in verdicts
        with between_layers.applied(), ExitStack() as stack:
            with comm.communicating():
                stack.enter_context(part.replicas.whole_parameters())
            verdict = verdicts.get(kind, RankVerdict()) if request.exact else RankVerdict()
            if is_new:
                verdict = self._judge(request, summaries, everywhere)
            batch = self._cut(name, request, summaries, verdict, everywhere)
            executor = self._executor(name, request, summaries, verdict, batch, everywhere)
            if is_new or part.replayed:
                self._dry_run(name, request, batch, everywhere)
            executor.step.run(executor)
        if is_new and verdict.is_certain:  # After an error, the input may have been at fault.
            if len(verdicts) >= _MOST_VERDICTS:
                verdicts.clear()
            verdicts[kind] = verdict
        loss = executor.step.loss
        if isinstance(loss, RankLoss) and loss.needs_check and loss.verdict and loss.is_certain:
            self._losses[_kind_of_loss(request, loss)] = loss.verdict
        if executor.has_drawn:
            draw_seed()  # Every rank uses up the call's seed, so that they stay in step.
        explanation.add_split([""], len(batch.pieces))
        if summaries[comm.pp_ranks[0]].microbatches > 1:
            explanation.add_reason(verdict.reason)
        explanation.add_reason(executor.loss_reason)
        return executor

    def _open(
        self, name: str, prepare: Callable[[], Request], everywhere: bool
    ) -> tuple[Request, dict[int, CallSummary]]:
        """Read the arguments on every rank, and go on only if they are good and agree."""
        part = self._part
        request: Request

        def read() -> CallSummary:
            nonlocal request
            part.check_loaded()
            part.replicas.check()
            self._engine.checks.report()
            request = prepare()
            return CallSummary.of(request, part, self._kind(request) if request.exact else 0)

        summaries = self._comm.gather(name, read, everywhere=everywhere)
        check_summaries(summaries, self._comm)
        return request, summaries

    def _kind(self, request: Request) -> int:
        """A number that stands for all that may decide the way that this rank's stages take."""
        roots, batch, loss = self._part.roots(), request.batch, request.loss
        if self._switches is None or not self._switches.follows(roots):
            self._switches = Switches(roots)
        given = batch and (
            kind_of(batch.value, batch.rows, depth=6),
            min(batch.count(request.chunks), 2),
            batch.rows > 1 and len(rows_to_check(batch.rows, request.chunks)[1]),
        )
        losses = loss and (kind_of(loss.loss_fn, -1), loss.has_weights)
        autocast = tuple(sorted(request.state.autocast.items()))
        return hash((self._switches.read(), given, request.batch_dim, losses, autocast))

    def _judge(
        self, request: Request, summaries: Mapping[int, CallSummary], everywhere: bool
    ) -> RankVerdict:
        """Check the model on a few rows. Replicas take one way, as they count labels together."""
        comm, first = self._comm, summaries[self._comm.pp_ranks[0]]
        # Replicas split a loss just as micro-batches do.
        is_split = first.microbatches > 1 or (request.loss is not None and len(comm.dp_ranks) > 1)

        def judge() -> RankVerdict:
            if not is_split or first.rows < 2:
                return RankVerdict()
            batch = share_whole_batch(comm, request.batch, _lacking(summaries), request.batch_dim)
            groups = rows_to_check(batch.rows, request.chunks)
            with request.state.applied():
                return judge_stages(self._part, batch, groups, request.loss)

        return combine(list(comm.gather("the verdict", judge, everywhere=everywhere).values()))

    def _cut(
        self,
        name: str,
        request: Request,
        summaries: Mapping[int, CallSummary],
        verdict: RankVerdict,
        everywhere: bool,
    ) -> Split:
        """This rank's micro-batches: from its own batch, or else from the first rank's."""
        comm, pieces = self._comm, []

        def cut() -> None:
            if (batch := request.batch) is None:
                return
            if not request.exact or batch.is_pre_chunked:
                pieces.append(batch.split(request.chunks))
            elif verdict.findings is None:
                pieces.append(batch.split(1))
            else:
                pieces.append(batch.guessed(verdict.guess).split(request.chunks))

        comm.gather(name, cut, everywhere=everywhere)
        if not (lacking := _lacking(summaries)):
            return pieces[0]
        # Each stage replays the model's forward, and a loss may count labels among the inputs.
        need_inputs = comm.pp_ranks if self._part.replayed else [self._last] if request.loss else []
        own = pieces[0] if pieces else None
        return share_batch(comm, own, lacking, need_inputs, everywhere=everywhere)

    def _executor(
        self,
        name: str,
        request: Request,
        summaries: Mapping[int, CallSummary],
        verdict: RankVerdict,
        batch: Split,
        everywhere: bool,
    ) -> RankExecutor:
        comm, part = self._comm, self._part
        loss, may_repeat = self._agree_on_loss(name, request, verdict, batch, everywhere)
        is_checked, findings = verdict.findings is not None, verdict.findings or Findings()
        own_loss = None  # In an evaluation, it weighs the scalars that the model returns.
        if loss is None and comm.rank == self._last and (is_checked or part.replayed):
            rule = findings.loss if is_checked else None
            own_loss = BatchLoss(batch, self._engine.checks, rule=rule)
        with request.state.applied():
            step = RankStep(
                self._engine,
                batch,
                part.traits(),
                request.rng,
                loss,
                request.schedule,
                watching=own_loss.watching if own_loss else None,
                draws_on_cpu=findings.draws_on_cpu,
                seed=summaries[comm.pp_ranks[0]].seed,
            )

        def join(outputs: list[Any]) -> Any:
            if request.exact and len(outputs) == 1 and not batch.pre_chunked:
                return outputs[0]
            return batch.join(outputs, own_loss.combine if own_loss else None, findings.rules)

        slots = len(batch.pieces) if batch.pre_chunked else request.chunks
        plan = Plan(name, everywhere, slots, request.checkpoint, may_repeat, is_checked)
        return RankExecutor(step, part, plan, join)

    def _agree_on_loss(
        self, name: str, request: Request, verdict: RankVerdict, batch: Split, everywhere: bool
    ) -> tuple[RankLoss | None, bool]:
        """The step's loss, and whether it may need a second pass. Also checks the keywords."""
        comm = self._comm
        loss: RankLoss | None = None

        def prepare() -> tuple[set[str], LossRule | str | None]:
            nonlocal loss
            known = None
            if request.loss is not None:
                loss = RankLoss(batch, self._engine.checks, request.loss, comm, verdict)
                if comm.rank == self._last and loss.needs_check:
                    known = self._losses.get(_kind_of_loss(request, loss), _UNCHECKED)
            return keywords_taken(batch, self._part), known

        found = comm.gather(name, prepare, everywhere=everywhere)
        keywords.check_all_taken(batch.pieces[0][1], set().union(*(k for k, _ in found.values())))
        known = [each for _, each in found.values() if each is not None]
        # The replicas check their losses together, as they must take the same way.
        if loss is not None and len(set(map(type, known))) == 1 and _UNCHECKED not in known:
            loss.verdict = found[comm.rank][1]
        return loss, bool(verdict.loss_reason) or any(isinstance(each, str) for each in known)

    def _dry_run(self, name: str, request: Request, batch: Split, everywhere: bool) -> None:
        """Find out what has to go from rank to rank, and refuse what cannot."""
        part = self._part
        run = partial(part.rehearse, *batch.pieces[0][:2])
        if not part.replayed:
            run = partial(refuse_side_channels, part, batch, request.loss)
        with request.state.applied():
            if everywhere and self._comm.dp_ranks[1:]:  # It may fail in one replica alone.
                self._comm.gather(name, run)
            else:
                run()
        counters = part.replayed.state.needs.counters if part.replayed and request.exact else ()
        if counters and batch.pieces[1:] and len(part.stages) > 1:  # The caller has cut the batch.
            raise refusal(
                f"Every forward changes {min(map(str, counters))}, and a rank's stages take "
                "micro-batches in turns, so they would see each other's values.",
                "Pass the batch whole, give each rank one stage",
            )


def _lacking(summaries: Mapping[int, CallSummary]) -> list[int]:
    return [rank for rank, summary in summaries.items() if summary.batch is None]


def _kind_of_loss(request: Request, loss: RankLoss) -> Hashable:
    return kind_of(loss.options.loss_fn, -1), loss.kind_of_target, request.state.autocasting
