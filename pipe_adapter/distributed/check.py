"""The check of ``exact=True`` on ranks, which ends in one verdict for all of them.

Each stage is checked on its own rank, as a ``Pipe`` is, on a few rows whole and in two parts. It
hands its results for those three runs to the next stage's check.
"""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch import microbatch
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.microbatch import Batch, Guess, Split
from pipe_adapter.distributed.dry_run import stage_subject, through_stages
from pipe_adapter.distributed.frames import Received
from pipe_adapter.distributed.loss import RankVerdict
from pipe_adapter.distributed.message import Message, TensorSpec, unpack
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.exact.probe import Findings, Probe
from pipe_adapter.exact.verdict import as_leaves, best_guess, describe_error, verdict_of

_Rows = tuple[int, ...]
_Handed = dict[_Rows, tuple[Received, list[int]]]
"""A stage's message for each run, and the sizes of the groups of its tensors."""


def judge_stages(
    part: ModelPart, batch: Batch, groups: list[list[int]], options: LossOptions | None
) -> RankVerdict:
    """Try each way to cut the inputs, until one passes. All ranks of a replica call this.

    Args:
        groups: The row numbers of the two parts.
        options: Those of ``train_step``, or None for an evaluation.
    """
    inputs = as_leaves(microbatch.map_inputs(lambda t: t.to(part.comm.device), batch.value))

    def judge_cut(cut: Batch) -> RankVerdict:
        try:
            part.rehearse(*cut.take([groups[0] + groups[1]]).pieces[0][:2])
        except Exception as error:  # If the model itself is at fault, the whole run raises it too.
            return RankVerdict(reason=f"the model {describe_error(error)}", has_raised=True)
        verdicts = through_stages(part, judge := partial(_judge_stage, part, cut, groups, options))
        if part.replayed and verdicts[-1].findings is None:
            # A loop over the rows takes another route in each part, which sends needless tensors.
            parts = [piece[:2] for piece in cut.take(groups).pieces]
            if part.replayed.rehearse_new_routes(parts, part.exchange):
                verdicts = through_stages(part, judge)
        return combine(verdicts[-1:], verdicts)

    return best_guess(batch, inputs, Guess.FLATTENED, judge_cut)


def combine(verdicts: Sequence[RankVerdict], stages: Iterable[RankVerdict] = ()) -> RankVerdict:
    """One verdict from those of the replicas' last stages, and of other ``stages`` that passed."""
    for verdict in verdicts:
        if verdict.reason is not None:
            return verdict
    passed = [verdict for verdict in verdicts if verdict.findings is not None]
    if not passed:
        return RankVerdict()
    chosen = next((verdict for verdict in passed if verdict.loss_reason), passed[0])
    assert chosen.findings is not None
    rules = {v.findings.loss for v in passed if v.findings and not chosen.loss_reason}
    if len(rules) > 1 or len({verdict.guess for verdict in passed}) > 1:
        reason = "the replicas' batches take different ways through the model"
        return RankVerdict(reason=reason, is_certain=False)
    draws = any(each.findings and each.findings.draws_on_cpu for each in (*passed, *stages))
    return replace(chosen, findings=replace(chosen.findings, draws_on_cpu=draws))


def _judge_stage(
    part: ModelPart,
    cut: Batch,
    groups: list[list[int]],
    options: LossOptions | None,
    stage: int,
    arrived: _Handed | None,
) -> tuple[RankVerdict, _Handed | None]:
    received = _ReceivedRows(arrived or {}, groups)
    rows_of: dict[int, _Rows] = {}
    sent: _Handed = {}

    def take(chosen: Sequence[Sequence[int]]) -> Split:
        batch = cut.take(chosen)
        rows_of.update(zip(map(id, batch.pieces), map(tuple, chosen), strict=True))
        return batch

    def send(batch: Split, message: Message, sizes: list[int]) -> None:
        # Later runs on the same rows are disturbed on purpose.
        if (rows := rows_of[id(batch.pieces[0])]) in received.runs and rows not in sent:
            sent[rows] = (message.header, message.payload()), sizes

    subject = stage_subject(part, stage, lambda b: received.value(rows_of[id(b.pieces[0])]), send)

    def attempt(options: LossOptions | None) -> RankVerdict:
        probe = _StageProbe(subject, (cut.value, received.leaves), options)

        def check() -> Findings:
            return replace(probe.check_rows(take, groups), dependencies={})

        return RankVerdict(**vars(verdict_of(check, probe, f"stage {stage}")))

    if stage + 1 < part.comm.layout.stages:
        verdict = attempt(None)
        return verdict, sent if verdict.findings else None
    verdict = attempt(options)
    if verdict.findings is None and options and options.loss_fn and not options.has_weights:
        alone = attempt(None)
        if alone.findings is not None and _joins_by_rows(alone.findings, cut.batch_dim):
            verdict = replace(alone, loss_reason=verdict.reason, is_certain=verdict.is_certain)
    return verdict, None


class _StageProbe(Probe):
    """A rank runs one forward at a time, so a change that it takes back disturbs no other."""

    def _forward(self, batch: Split, index: int, loss: Any, observer: Any, _: Any = None) -> Any:
        return super()._forward(batch, index, loss, observer)


def _joins_by_rows(findings: Findings, batch_dim: int) -> bool:
    """Whether the outputs can be joined for a loss without knowing how the model made them."""
    plain = set(findings.rules.values()) <= {batch_dim, "fields", "mean"}
    return plain and not findings.loss.counts_in_model


class _ReceivedRows:
    """What the stage before has sent for all the rows of the check, and for each part of them.

    A part's tensors are cut from the whole's, to which that stage has shown them to add up. So its
    rounding does not count against this stage, and the gradients that go back are compared too.
    """

    def __init__(self, arrived: _Handed, groups: list[list[int]]) -> None:
        self.runs = [tuple(groups[0] + groups[1]), *map(tuple, groups)]
        self._arrived = arrived
        # Each group of tensors as the whole, the first part and the second have it.
        self._groups = list(
            zip(*(_leaves_in(*arrived[r]) for r in self.runs if arrived), strict=True)
        )
        self._ways = {
            id(each[0]): _way_to_join(*each)
            for group in self._groups
            if len(set(map(len, group))) == 1
            for each in zip(*group, strict=True)
        }
        wholes = (tensor for group in self._groups for tensor in group[0])
        self.leaves = [t for t in wholes if self._ways.get(id(t)) not in ("sum", "mean")]

    def value(self, rows: _Rows) -> Any:
        """Any ``rows`` but those of the three runs are copies of the first part."""
        run = self.runs.index(rows) if rows in self.runs else None
        tensors = self._tensors(run, len(rows))
        return unpack(*self._arrived[self.runs[run or 0]][0], lambda *_: next(tensors).clone())

    def _tensors(self, run: int | None, rows: int) -> Iterator[Tensor]:
        for whole, first, second in self._groups:
            if id(whole[0]) in self._ways:
                each = zip(whole, first, second, strict=True)
                yield from (self._tensor(tensors, run, rows) for tensors in each)
            elif run is None:  # The group has items for each row.
                pairs = zip(whole, cycle(whole[: len(first)]))
                yield from (copy if copy.shape == own.shape else own for own, copy in pairs)
            else:
                yield from (whole, whole[: len(first)], whole[len(first) :])[run]

    def _tensor(self, tensors: Sequence[Tensor], run: int | None, rows: int) -> Tensor:
        whole, first, _ = tensors
        way, own = self._ways[id(whole)], tensors[run or 0]
        if way == "same":
            return whole
        if not isinstance(way, int):  # Reduce it again, so that the observer follows its uses.
            each = own.reshape(1).expand(rows)
            return (each.mean() if way == "mean" else (each / rows).sum()).view(own.shape)
        if run is None:
            copies = torch.cat([whole.narrow(way, 0, first.size(way))] * rows, way)
            return copies if copies.shape == whole.shape else whole
        return whole.narrow(way, first.size(way) if run == 2 else 0, own.size(way))


def _leaves_in(received: Received, sizes: Sequence[int]) -> list[list[Tensor]]:
    leaves: list[Tensor] = []

    def take(view: Tensor, spec: TensorSpec) -> Tensor:
        leaves.append(view.clone().requires_grad_(spec.requires_grad))
        return leaves[-1]

    with torch.inference_mode(False):
        unpack(*received, take)
    remaining = iter(leaves)
    return [list(islice(remaining, size)) for size in sizes]


def _way_to_join(whole: Tensor, first: Tensor, second: Tensor) -> Hashable:
    """The dimension of the rows; for a scalar, "sum" or "mean"; or else "same"."""
    for dim, sizes in enumerate(zip(whole.shape, first.shape, second.shape, strict=True)):
        if len(set(sizes)) > 1:
            return dim
    if whole.numel() != 1 or not whole.is_floating_point() or torch.equal(first, second):
        return "same"
    total, *parts = (float(tensor.detach()) for tensor in (whole, first, second))
    return "sum" if abs(math.fsum(parts) - total) < abs(math.fsum(parts) / 2 - total) else "mean"
