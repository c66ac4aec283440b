"""What schedules are made of."""

from typing import Literal, NamedTuple

Kind = Literal["forward", "backward", "weights"]


class Action(NamedTuple):
    """One stage's work on one micro-batch.

    In a schedule that has ``"weights"`` actions, ``"backward"`` computes only the gradients of the
    stage's inputs, which the stage before waits for. Those of its weights can fill a gap later.
    """

    kind: Kind
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"stage {self.stage} {self.kind} {self.microbatch}"

    @property
    def needs(self) -> "Action":
        """The action that hands this one its input, if the pipe has such a stage."""
        kind, stage, microbatch = self
        if kind == "weights":
            return Action("backward", stage, microbatch)
        return Action(kind, stage - 1 if kind == "forward" else stage + 1, microbatch)


Schedule = tuple[Action, ...]
