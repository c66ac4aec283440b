"""What ``plan`` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from pipe_adapter.planning import report
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.memory import Memory
from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.survey import Survey
from pipe_adapter.split.balance import cut


@dataclass(frozen=True)
class LayerPlan:
    """One layer's costs, in bytes and FLOPs. From ``saved`` on they are for one micro-batch."""

    name: str
    type: str
    parameters: int
    gradients: int
    optimizer: int
    saved: int
    """What it keeps for backward. A neighbour may keep the same input or output."""
    temporaries: int
    crossing: int
    """What a cut after it would have to send, skip connections included."""
    flops: int
    """Forward and backward."""


@dataclass(frozen=True)
class StagePlan:
    layers: list[str]
    checkpoint: list[str]
    parameter_count: int
    memory: Memory
    limit: int | None
    time: float
    """For one micro-batch, with recomputation, in the unit of :attr:`Plan.step`."""

    @property
    def fits(self) -> bool:
        return self.limit is None or self.memory.peak <= self.limit


@dataclass(frozen=True, repr=False)
class Plan:
    """A way to cut a model, and what it is predicted to cost. Print it for a table.

    ``balance``, ``chunks`` and ``checkpoint`` are the arguments of ``Pipe`` by those names.
    """

    balance: list[int]
    chunks: int
    checkpoint: list[str]
    batch_dim: int
    schedule: str
    measured: bool
    stages: list[StagePlan]
    layers: list[LayerPlan]

    @property
    def step(self) -> float:
        """The predicted length of a step: in seconds if ``measured``, and otherwise in FLOPs."""
        times = [stage.time for stage in self.stages]
        return sum(times) + (self.chunks - 1) * max(times)

    @property
    def idle(self) -> float:
        """The share of a step in which the average stage waits."""
        busy = self.chunks * sum(stage.time for stage in self.stages) / len(self.stages)
        return max(0.0, 1 - busy / self.step)

    def __repr__(self) -> str:
        return report.describe(self)


def assemble(
    survey: Survey, problem: Problem, balance: list[int], limits: Sequence[int] | None
) -> Plan:
    outcomes = problem.outcomes(balance, limits or [float("inf")] * len(balance))
    stages = [
        StagePlan(
            layers=list(names),
            checkpoint=[names[position] for position in sorted(outcome.recomputed)],
            parameter_count=outcome.parameter_count,
            memory=outcome.memory,
            limit=limits[index] if limits else None,
            time=outcome.time / 1e9 if survey.measure else outcome.time,
        )
        for index, (names, outcome) in enumerate(
            zip(cut(survey.names, balance), outcomes, strict=True)
        )
    ]
    return Plan(
        balance=balance,
        chunks=problem.training.chunks,
        checkpoint=[name for stage in stages for name in stage.checkpoint],
        batch_dim=survey.batch_dim,
        schedule=problem.training.schedule,
        measured=survey.measure,
        stages=stages,
        layers=_layers(survey, problem),
    )


def _layers(survey: Survey, problem: Problem) -> list[LayerPlan]:
    costs = problem.costs[:-1]
    rows = zip(survey.names, survey.layers, costs, _crossing(costs), strict=True)
    return [
        LayerPlan(
            name=name,
            type=type(layer).__name__,
            parameters=cost.holds("parameter"),
            gradients=cost.holds("gradient"),
            optimizer=cost.holds("gradient") * problem.training.optimizer.states,
            saved=cost.saved,
            temporaries=cost.temporaries,
            crossing=crossing,
            flops=cost.flops,
        )
        for name, layer, cost, crossing in rows
    ]


def _crossing(costs: Sequence[LayerCost]) -> list[int]:
    changes = [sum(given.size for given in cost.gives) for cost in costs]
    for index, cost in enumerate(costs[1:], 1):
        changes[index] -= cost.input_size
    return list(accumulate(changes))
