"""``plan``: choose the number of micro-batches, then the cuts and what to recompute."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.planning.memory import OPTIMIZERS, Training
from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.result import Plan, StagePlan, assemble
from pipe_adapter.planning.solver import check_stages
from pipe_adapter.planning.survey import LayerError, Survey
from pipe_adapter.planning.units import Size, format_gib, format_size, parse_limits
from pipe_adapter.split.balance import Balance, parse_balance
from pipe_adapter.split.options import parse_count, warn_if_time_is_split

SCHEDULES = ("1f1b", "gpipe")
# With this many micro-batches for each cut, even stages are idle for a ninth of a step. FLOPs
# alone would always ask for more, but a device runs ever smaller ones less efficiently.
_CHUNKS_PER_CUT = 8


def plan(
    module: nn.Sequential,
    *sample: Any,
    stages: int,
    memory_limit: Size | Iterable[Size] | None = None,
    chunks: int | None = None,
    schedule: str = "1f1b",
    optimizer: str = "adam",
    measure: bool = False,
    **kwargs: Any,
) -> Plan:
    """Find the ``balance``, ``chunks`` and ``checkpoint`` with the shortest step that fits.

    The layers run on meta tensors, and ``module`` stays as it was::

        p = plan(model, tokens, stages=4, memory_limit="24GiB")
        pipe = Pipe(model, p.balance, chunks=p.chunks, checkpoint=p.checkpoint)

    Args:
        module: The layers in order, real or on the meta device.
        sample: One whole batch, as the pipe will get it. It may be on the meta device.
        stages: The number of stages.
        memory_limit: Bytes or text such as ``"40GiB"``: one value, or one for each stage.
        chunks: The number of micro-batches. None chooses it.
        schedule: ``"1f1b"`` for ``pipe.train_step``, or ``"gpipe"`` for ``pipe(x)``.
        optimizer: ``"adam"``, ``"adamw"``, ``"adagrad"``, ``"rmsprop"``, ``"sgd"``, or
            ``"momentum"`` for SGD with momentum.
        measure: Run and time the real layers, one at a time, instead of counting FLOPs.
        kwargs: Keywords for the layers, as the pipe will get them.

    Raises:
        ValueError: If nothing fits. It says by how much, and how many stages would do.
    """
    check_torch()
    survey = Survey(module, sample, kwargs, bool(measure))
    return Planner(survey, stages, memory_limit, schedule, optimizer).best(chunks)


def check_torch() -> None:
    if torch_compat.TORCH_VERSION < (2, 3):
        raise RuntimeError(
            f"plan needs torch 2.3 or later, but this is torch {torch.__version__}.\n"
            "Make the plan with a newer torch, on any machine. Its Pipe(...) line works here too."
        )


class Planner:
    def __init__(
        self,
        survey: Survey,
        stages: int,
        memory_limit: Size | Iterable[Size] | None,
        schedule: str,
        optimizer: str,
    ) -> None:
        check_stages(stages, len(survey.layers))
        self._survey, self._stages = survey, int(stages)
        self._limits = None if memory_limit is None else parse_limits(memory_limit, self._stages)
        self._bounds: Sequence[float] = self._limits or [math.inf] * self._stages
        self._schedule = _one_of(SCHEDULES, schedule, "schedule")
        self._optimizer = OPTIMIZERS[_one_of(OPTIMIZERS, optimizer, "optimizer")]
        self._problems: dict[int, Problem] = {}

    def best(self, chunks: int | None) -> Plan:
        if chunks is None:
            plans = self._for_likely_chunks()
        else:
            plans = [self._solve(_pieces(self._survey.rows, parse_count(chunks, "chunks")))]
        fitting = [plan for plan in plans if _excess(plan) <= 0]
        if not fitting:
            raise ValueError(self._why_not(min(plans, key=_excess), chunks is not None))
        best = min(fitting, key=lambda plan: (plan.step, plan.chunks))
        warn_if_time_is_split(self._survey.module, best.chunks, best.batch_dim)
        return best

    def judge(self, balance: Balance, chunks: int) -> Plan:
        """The user's own ``balance``, with the recomputation that it needs. It may not fit."""
        sizes = parse_balance(balance, len(self._survey.layers))
        return assemble(self._survey, self.problem(chunks), sizes, self._limits)

    def problem(self, chunks: int) -> Problem:
        if chunks not in self._problems:
            survey = self._survey
            foreach = survey.device.type == "cuda"
            training = Training(self._schedule, chunks, self._optimizer, foreach)
            self._problems[chunks] = Problem(survey.costs(chunks), training, survey.batch_size)
        return self._problems[chunks]

    def _solve(self, chunks: int) -> Plan:
        problem = self.problem(chunks)
        return assemble(self._survey, problem, problem.best_balance(self._bounds), self._limits)

    def _for_likely_chunks(self) -> list[Plan]:
        """Plans from a good count on: for more while memory is short, or fewer if that pays."""
        rows = self._survey.rows
        counts = _chunk_counts(rows)
        wanted = min(rows, _CHUNKS_PER_CUT * (self._stages - 1))
        fewer = [count for count in counts if count < wanted]
        plans: list[Plan] = []
        for count in counts[len(fewer) :]:
            try:
                plans.append(self._solve(count))
            except LayerError:
                if count < rows or count == 1:
                    raise
                # Some layers, such as batch norm, refuse a micro-batch of one row.
                plans = plans or [self._solve(fewer.pop())]
            if _excess(plans[-1]) <= 0 and not plans[-1].checkpoint:
                break
        while self._survey.measure and fewer and _excess(plans[0]) <= 0:
            plans.insert(0, self._solve(fewer.pop()))
            if plans[0].step > plans[1].step:
                break
        return plans

    def _why_not(self, nearest: Plan, chunks_given: bool) -> str:
        index, stage = max(enumerate(nearest.stages), key=lambda pair: _over(pair[1]))
        advice = _more_stages(self.problem(nearest.chunks), nearest, min(self._bounds))
        can_split = chunks_given and nearest.chunks < self._survey.rows
        return (
            f"The model does not fit in {self._stages} stage(s): it is over by "
            f"{format_gib(_over(stage))}. With the most compact split, {nearest.balance}, and "
            f"chunks={nearest.chunks}, stage {index} needs {format_size(stage.memory.peak)} of "
            f"its {format_size(self._bounds[index])}.\n"
            f"{advice} Or use {'more chunks, ' * can_split}a smaller dtype or a smaller input."
        )


def _more_stages(problem: Problem, nearest: Plan, limit: float) -> str:
    """Say how many stages would do, or why none would."""
    enough = problem.stages_that_fit(limit, more_than=len(nearest.stages))
    if enough is not None:
        return f"{enough} stages of {format_size(limit)} would do."
    peaks = [problem.outcome(1, i, i + 1, 0).memory.peak for i in range(problem.layers)]
    if max(peaks) <= limit:
        return (
            "No number of stages would do, as each one added makes the earlier ones hold more "
            "micro-batches. Give the first stages more memory."
        )
    largest = nearest.layers[peaks.index(max(peaks))]
    return (
        f"No number of stages would do: layer {largest.name!r} ({largest.type}) alone needs "
        f"{format_size(max(peaks))} or more. Split it into smaller layers."
    )


def _over(stage: StagePlan) -> int:
    return 0 if stage.limit is None else stage.memory.peak - stage.limit


def _excess(plan: Plan) -> int:
    return max(map(_over, plan.stages))


def _pieces(rows: int, chunks: int) -> int:
    """How many micro-batches ``Tensor.chunk`` really makes."""
    return math.ceil(rows / math.ceil(rows / chunks))


def _chunk_counts(rows: int) -> list[int]:
    """Counts that roughly double from 1 to ``rows``, and that divide it where one does."""
    counts = {rows}
    for power in range(rows.bit_length()):
        near = range(2**power, 2 ** (power + 1))
        counts.add(next((count for count in near if rows % count == 0), _pieces(rows, near[0])))
    return sorted(counts)


def _one_of(choices: Iterable[str], value: Any, name: str) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        found = repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {found}.")
    return value.lower()
