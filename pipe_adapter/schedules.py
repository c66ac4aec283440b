"""A schedule is a list of actions in an order that one thread could follow.

Each worker follows its own part of the list, and waits only for what an action needs. Since the
whole list is a valid order, workers cannot deadlock, however the stages share them.
"""

import functools
from typing import Literal, NamedTuple

Kind = Literal["forward", "backward"]


class Action(NamedTuple):
    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"stage {self.stage} {self.kind} {self.microbatch}"

    @property
    def needs(self) -> "Action":
        """The action that hands this one its input, if the pipe has such a stage."""
        return self._replace(stage=self.stage + (-1 if self.kind == "forward" else 1))


Schedule = tuple[Action, ...]


def _in_tick_order(ticks: list[tuple[int, Action]]) -> Schedule:
    return tuple(action for _, action in sorted(ticks, key=lambda t: (t[0], t[1].stage)))


@functools.lru_cache(maxsize=64)
def forward_only(stages: int, microbatches: int) -> Schedule:
    """GPipe's clock order.

    ::

        stage 0  F0 F1 F2
        stage 1     F0 F1 F2
    """
    pairs = [(s, i) for s in range(stages) for i in range(microbatches)]
    return _in_tick_order([(s + i, Action("forward", s, i)) for s, i in pairs])


@functools.lru_cache(maxsize=64)
def one_forward_one_backward(stages: int, microbatches: int) -> Schedule:
    """Backward starts as early as it can, so stage ``s`` holds ``stages - s`` micro-batches.

    ::

        stage 0  F0    F1 B0 F2 B1    B2
        stage 1     F0 B0 F1 B1 F2 B2
    """
    pairs = [(s, i) for s in range(stages) for i in range(microbatches)]
    return _in_tick_order(
        [(2 * i + s, Action("forward", s, i)) for s, i in pairs]
        + [(2 * i + 2 * stages - 1 - s, Action("backward", s, i)) for s, i in pairs]
    )
