"""Turn a judged balance into a :class:`Plan`."""

import math
from collections.abc import Sequence
from itertools import accumulate

from pipe_adapter.model.balance import cut
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.memory import Memory
from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.profiling.any_model import BlockProfiler
from pipe_adapter.planning.profiling.profiler import Profiler
from pipe_adapter.planning.result import LayerPlan, Plan, StagePlan
from pipe_adapter.planning.workload import stage_devices
from pipe_adapter.schedules import StageTimes


def assemble(
    profiler: Profiler, problem: Problem, balance: list[int], limits: Sequence[float]
) -> Plan:
    workload, count = problem.workload, len(limits)
    outcomes = problem.outcomes(balance, limits)

    stages = []
    placed = zip(cut(profiler.names, balance), stage_devices(workload.schedule, count), strict=True)
    for index, (names, device) in enumerate(placed):
        outcome = outcomes[device]
        times, recomputed = outcome.stages[index // count]
        again, held = [names[position] for position in recomputed], outcome.parameter_count
        limit = limits[device]
        stages.append(stage_plan(profiler, names, again, held, outcome.memory, limit, times))
    return whole_plan(profiler, problem, stages, problem.simulation(balance, limits).step)


def stage_plan(
    profiler: Profiler,
    layers: Sequence[str],
    recomputed: list[str],
    parameter_count: int,
    memory: Memory,
    limit: float,
    times: StageTimes,
) -> StagePlan:
    shown_limit, time = None if limit == math.inf else int(limit), _in_unit(profiler, sum(times))
    return StagePlan(list(layers), recomputed, parameter_count, memory, shown_limit, time)


def whole_plan(profiler: Profiler, problem: Problem, stages: list[StagePlan], step: float) -> Plan:
    workload, balance = problem.workload, [len(stage.layers) for stage in stages]
    by_blocks = profiler if isinstance(profiler, BlockProfiler) else None
    return Plan(
        balance=balance,
        chunks=workload.chunks,
        checkpoint=[name for stage in stages for name in stage.checkpoint],
        batch_dim=profiler.batch_dim,
        schedule=workload.schedule,
        measured=profiler.measure,
        stages=stages,
        layers=_layers(profiler, problem),
        _simulated_step=_in_unit(profiler, step),
        _module_stages=by_blocks.module_stages(balance) if by_blocks else None,
        _blocks=by_blocks.chosen if by_blocks else None,
        dtypes=profiler.dtypes,
        workspaces=workload.workspaces,
    )


def _in_unit(profiler: Profiler, time: float) -> float:
    return time / 1e9 if profiler.measure else time


def _layers(profiler: Profiler, problem: Problem) -> list[LayerPlan]:
    rows = [*problem.costs[:-1], problem.costs[-1][:-1]]  # Without the loss.
    workload, found = problem.workload, []
    for name, layer, row, crossing in zip(
        profiler.names, profiler.layers, rows, _crossing(rows), strict=True
    ):
        gradients = sum(cost.holds("gradient") for cost in row) * workload.trains
        found.append(
            LayerPlan(
                name=name,
                type=type(layer).__name__,
                parameters=sum(cost.holds("parameter") for cost in row),
                gradients=gradients,
                optimizer=gradients * workload.optimizer.states,
                saved=sum(cost.saved for cost in row),
                temporaries=max((cost.temporaries for cost in row), default=0),
                crossing=crossing,
                flops=sum(cost.flops for cost in row),
            )
        )
    return found


def _crossing(rows: Sequence[Sequence[LayerCost]]) -> list[int]:
    changes = [
        sum(sum(o.size for o in cost.outputs) - sum(i.size for i in cost.inputs) for cost in row)
        for row in rows
    ]
    batch = sum(taken.size for cost in rows[0][:1] for taken in cost.inputs)
    return list(accumulate(changes, initial=batch))[1:]
