"""Choose the number of devices and of micro-batches, and compare the schedules."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from pipe_adapter._utils import accelerator
from pipe_adapter.model.balance import Balance, parse_balance
from pipe_adapter.model.options import parse_count, warn_if_time_is_split
from pipe_adapter.planning.assembly import assemble
from pipe_adapter.planning.cublas import default_workspace, parse_workspace
from pipe_adapter.planning.cuts import best_balance, fewest_devices
from pipe_adapter.planning.offloading import OffloadingSearch
from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.profiling.any_model import BlockProfiler
from pipe_adapter.planning.profiling.profiler import LayerError, Profiler
from pipe_adapter.planning.result import Plan, excess, over_limit
from pipe_adapter.planning.solver import check_stages
from pipe_adapter.planning.units import (
    MemoryLimit,
    Size,
    device_limits,
    format_gib,
    format_size,
    parse_limits,
)
from pipe_adapter.planning.workload import INFERENCE, OPTIMIZERS, PipelineWorkload, stage_devices
from pipe_adapter.schedules import SCHEDULES, SPLIT_BACKWARD

PLANNED = (*SCHEDULES, INFERENCE)
MOST_CHUNKS = 4096
# With this many micro-batches for each cut, even stages are idle for a ninth of a step. FLOPs
# alone would always ask for more, but a device runs ever smaller ones less efficiently.
_CHUNKS_PER_CUT = 8


class Planner:
    def __init__(
        self,
        profiler: Profiler,
        schedule: str,
        optimizer: str,
        workspace: Size | None = None,
        offload: bool = False,
    ) -> None:
        self._offload = offload
        self._profiler, self._rows = profiler, profiler.rows
        self._schedule = one_of(PLANNED, schedule, "schedule")
        self._possible = [s for s in SCHEDULES if profiler.is_for_pipe or s not in SPLIT_BACKWARD]
        if self._schedule not in (*self._possible, INFERENCE):
            raise ValueError(
                f"schedule={schedule!r} needs an nn.Sequential in a Pipe, and this plan is for "
                "apply_pipeline.\nUse schedule='1f1b' or 'interleaved'."
            )
        self._optimizer = one_of(OPTIMIZERS, optimizer, "optimizer")
        self._costs = cache(profiler.costs)
        self._problems: dict[PipelineWorkload, Problem] = {}
        self._given_workspace = None if workspace is None else parse_workspace(workspace)
        self._workspace = self._given_workspace or 0

    def best(self, devices: int | None, memory_limit: MemoryLimit, chunks: int | None) -> Plan:
        if chunks is not None:
            chunks = _checked_chunks(_real_count(self._rows, parse_count(chunks, "chunks")))
        if memory_limit is not None:
            memory_limit = parse_limits(memory_limit, None)
        if self._given_workspace is None:
            self._workspace = default_workspace(self._profiler.device, memory_limit or ())
        if devices is None and memory_limit is None:
            raise TypeError(
                "plan needs the number of stages, as in stages=4, or a memory_limit such as "
                "'24GiB' for which to find the fewest."
            )
        if self._offload:
            return self._offloading().best(devices, memory_limit, chunks)
        if devices is None:
            devices, memory_limit = self._fewest(memory_limit, chunks)
        self._check_devices(devices)
        limits = device_limits(memory_limit, int(devices))
        plans = [self._solve(limits, chunks)] if chunks else self._for_likely_chunks(limits)
        fitting = [plan for plan in plans if plan.fits]
        if not fitting:
            why_not = self._why_not(min(plans, key=excess), limits, chunks is not None)
            raise ValueError(why_not + self._whether_offloading_helps(limits, chunks))
        best = min(fitting, key=lambda plan: (plan.step, plan.chunks))
        warn_if_time_is_split(self._profiler.module, best.chunks, best.batch_dim)
        return replace(best, alternatives=tuple(self._alternatives(limits, best.chunks)))

    def judge(self, balance: Balance, beside: Plan) -> Plan:
        """The user's own ``balance``, with the recomputation that it needs. It may not fit."""
        sizes = parse_balance(balance, len(self._profiler.layers))
        limits = [stage.limit or math.inf for stage in beside.stages[: max(beside.devices) + 1]]
        return assemble(self._profiler, self.problem(beside.chunks), sizes, limits)

    def problem(self, chunks: int, schedule: str | None = None) -> Problem:
        workload = self._workload(chunks, schedule)
        if workload not in self._problems:
            costs = self._costs(chunks)
            batch = self._profiler.on_first_stage(workload, costs)
            self._problems[workload] = Problem(costs, workload, batch)
        return self._problems[workload]

    def _workload(self, chunks: int, schedule: str | None = None) -> PipelineWorkload:
        return PipelineWorkload(
            schedule or self._schedule,
            chunks,
            OPTIMIZERS[self._optimizer],
            foreach=accelerator.has_streams(self._profiler.device),
            is_for_pipe=self._profiler.is_for_pipe,
            cublas_workspace=self._workspace,
        )

    def _workspaces_grow(self) -> bool:
        """Whether each micro-batch adds a workspace, so that more of them may need more memory."""
        return self._workload(2).workspaces > self._workload(1).workspaces

    def _chunk_counts(self, limit: float) -> list[int]:
        """The counts to try, without those whose workspaces alone would fill ``limit``."""
        counts = _chunk_counts(self._rows)
        if not self._workspaces_grow():
            return counts
        return [count for count in counts if self._workload(count).workspaces < limit] or [1]

    def _solve(self, limits: Sequence[float], chunks: int, schedule: str | None = None) -> Plan:
        problem = self.problem(chunks, schedule)
        balance = best_balance(problem, limits, quick=schedule is not None)
        return assemble(self._profiler, problem, balance, limits)

    def _alternatives(self, limits: Sequence[float], chunks: int) -> Iterator[Plan]:
        if self._schedule == INFERENCE or len(limits) == 1:
            return
        for other in self._possible:
            stages = len(stage_devices(other, len(limits)))
            if other != self._schedule and stages <= len(self._profiler.layers):
                yield self._solve(limits, chunks, other)

    def _check_devices(self, devices: int) -> None:
        layers = len(self._profiler.layers)
        check_stages(devices, layers)
        if (stages := len(stage_devices(self._schedule, devices))) > layers:
            raise ValueError(
                f"schedule={self._schedule!r} puts two stages on each device, but {layers} "
                f"layer(s) cannot fill {stages}.\nUse fewer devices, or schedule='1f1b'."
            )

    def _fewest(self, memory_limit: MemoryLimit, chunks: int | None) -> tuple[int, list[int]]:
        """The number of devices and their limits. If none fits, one that shows why."""
        limits = parse_limits(memory_limit or (), None)
        if len(limits) > 1:
            return len(limits), limits
        (limit,) = limits
        counts = [chunks] if chunks else self._chunk_counts(limit)
        try:
            self.problem(counts[-1])
        except LayerError:
            if len(counts) == 1:
                raise
            counts.pop()
        # The smallest micro-batches need the least memory, unless each one adds a workspace.
        problem = self.problem(counts.pop())
        fewest = fewest_devices(problem, limit)
        while counts and self._workspaces_grow():
            bound = fewest_devices(problem, limit + problem.workload.workspaces)
            if bound is None or (fewest is not None and bound >= fewest):
                break  # Even with no workspaces, larger micro-batches would do no better.
            problem = self.problem(counts.pop())
            fewest = min(filter(None, (fewest, fewest_devices(problem, limit))), default=None)
        return fewest or 1, limits

    def _for_likely_chunks(self, limits: Sequence[float]) -> list[Plan]:
        """Plans from a good count on: for more while memory is short, or fewer if that pays."""
        counts = self._chunk_counts(min(limits))
        # In generation a stage's time goes into reading its weights, once for each micro-batch.
        inference = self._schedule == INFERENCE
        wanted = len(limits) if inference else _CHUNKS_PER_CUT * (len(limits) - 1)
        fewer = [count for count in counts[:-1] if count < wanted]
        plans: list[Plan] = []
        for count in counts[len(fewer) :]:
            try:
                plans.append(self._solve(limits, count))
            except LayerError:
                if count < self._rows or count == 1:
                    raise
                # Some layers, such as batch norm, refuse a micro-batch of one row.
                plans = plans or [self._solve(limits, fewer.pop())]
            if plans[-1].fits and not plans[-1].checkpoint:
                break
        while fewer and self._workspaces_grow() and not any(plan.fits for plan in plans):
            if excess(plans[0]) > plans[0].workspaces:
                break
            plans.insert(0, self._solve(limits, fewer.pop()))
        while self._profiler.measure and fewer and plans[0].fits:
            plans.insert(0, self._solve(limits, fewer.pop()))
            if plans[0].step > plans[1].step:
                break
        return plans

    def _offloading(self) -> OffloadingSearch:
        return OffloadingSearch(self._profiler, self.problem, self._chunk_counts)

    def _whether_offloading_helps(self, limits: Sequence[float], chunks: int | None) -> str:
        """``Pipe`` cannot offload, but ``apply_pipeline`` may take the same ``nn.Sequential``."""
        own = self._profiler
        if not own.is_for_pipe:
            return f"\n{self._offloading().advice(limits, chunks)}"
        if not own.inference and all(each.requires_grad for each in own.module.parameters()):
            return ""
        try:
            profiler = BlockProfiler(own.module, None, own.batch, own.measure, own.inference)
            schedule = "1f1b" if self._schedule in SPLIT_BACKWARD else self._schedule
            search = Planner(profiler, schedule, self._optimizer, self._workspace)._offloading()
            return f"\nUnder apply_pipeline, {search.advice(limits, chunks)}"
        except (ValueError, LayerError):  # It has no blocks, or layers that only a Pipe can call.
            return ""

    def _why_not(self, nearest: Plan, limits: Sequence[float], chunks_given: bool) -> str:
        index, stage = max(enumerate(nearest.stages), key=lambda pair: over_limit(pair[1]))
        what = "stage" if len(nearest.stages) == len(limits) else "device"
        advice = _more_devices(self.problem(nearest.chunks), nearest, min(limits), what)
        if fitting := [plan for plan in self._alternatives(limits, nearest.chunks) if plan.fits]:
            name = min(fitting, key=lambda plan: plan.step).schedule
            advice = f"It fits with schedule={name!r}. {advice}"
        can_split = chunks_given and nearest.chunks < self._rows
        other_chunks = "more chunks, " * can_split
        if chunks_given and over_limit(stage) <= nearest.workspaces - self._workload(1).workspaces:
            other_chunks = "another number of chunks (each has a cuBLAS workspace), "
        return (
            f"The model does not fit in {len(limits)} {what}(s): it is over by "
            f"{format_gib(over_limit(stage))}. With the most compact split, {nearest.balance}, and "
            f"chunks={nearest.chunks}, {what} {index} needs {format_size(stage.memory.peak)} of "
            f"its {format_size(limits[index])}.\n"
            f"{advice} Or use {other_chunks}a smaller dtype or a smaller input."
        )


def one_of(choices: Iterable[str], value: Any, name: str) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        found = repr(value) if isinstance(value, str | None) else f"a {type(value).__name__}"
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {found}.")
    return value.lower()


def _more_devices(problem: Problem, nearest: Plan, limit: float, what: str) -> str:
    """Say how many would do, or why none would."""
    enough = fewest_devices(problem, limit, more_than=max(nearest.devices) + 1)
    if enough is not None:
        return f"{enough} {what}s of {format_size(limit)} would do."
    peaks = [problem.outcome_alone(1, i, i + 1, 0).memory.peak for i in range(problem.layers)]
    if max(peaks) > limit:
        largest = nearest.layers[peaks.index(max(peaks))]
        return (
            f"No number of {what}s would do: layer {largest.name!r} ({largest.type}) alone needs "
            f"{format_size(max(peaks))} or more. Split it into smaller layers."
        )
    if not problem.workload.goes_by_depth:
        return f"More {what}s did not help under this schedule."
    return (
        "No number of stages would do, as each one added makes the earlier ones hold more "
        "micro-batches. Give the first stages more memory."
    )


def _real_count(rows: int, chunks: int) -> int:
    """How many micro-batches ``Tensor.chunk`` really makes."""
    return -(-rows // -(-rows // chunks))


def _checked_chunks(chunks: int) -> int:
    if chunks > MOST_CHUNKS:
        raise ValueError(
            f"plan takes at most {MOST_CHUNKS} micro-batches, but this batch would be cut into "
            f"{chunks}.\nUse fewer chunks, or plan for a part of the batch and add up gradients."
        )
    return chunks


def _chunk_counts(rows: int) -> list[int]:
    """Counts that roughly double from 1 to ``rows``, and that divide it where one does."""
    most = _real_count(rows, MOST_CHUNKS)
    counts = {most}
    for power in range(most.bit_length()):
        near = range(2**power, min(2 ** (power + 1), most + 1))
        divisor = next((count for count in near if rows % count == 0), None)
        counts.add(divisor or _real_count(rows, near[0]))
    return sorted(counts)
