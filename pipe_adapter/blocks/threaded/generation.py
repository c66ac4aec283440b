"""``generate``: each micro-batch runs all of it, with its own cache and beams.

A token takes one round of the schedule. Choosing it is part of the first stage's next task, so
while one micro-batch waits for its logits, the stages have the others' work queued.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor

from pipe_adapter.blocks.threaded.forward_pass import Function
from pipe_adapter.blocks.threaded.microbatch import Microbatch


class GeneratingMicrobatch(Microbatch):
    def work(self) -> None:
        args, kwargs = self.bring(self.inputs(), self.device)
        self.output = self.job.function(*args, **kwargs)
        self._forget_moves()

    def collect(self) -> Any:
        return self.output

    def run_model(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_idle:
            return function(*args, **kwargs)
        return self.next_logits(function, args, kwargs)

    def next_logits(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        output = self.run_part(function, args, kwargs)
        self._go_to(0, output)
        return self.bring(output, self.device)

    def run_part(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_idle:
            self._forget_moves()
        return super().run_part(function, args, kwargs)

    def visit(self, weight: Tensor, operands: list[Tensor]) -> bool:
        """A tied head is far larger than a token's activations, so the token goes to it."""
        devices = self.step.engine.physical_devices
        if weight.device in devices:
            self._go_to(devices.index(weight.device), operands)
        return True

    def _go_to(self, stage: int, needed: Any) -> None:
        if stage != self.stage:
            self.move_to(stage, needed)
        self.seed("token")

    def _forget_moves(self) -> None:
        """``generate``'s own code has run, which our modes did not see."""
        if self.mover is not None:
            self.mover.forget()
            self.mover.forget_events()


class _Stop(BaseException):
    """Ends ``generate``. Its own ``except Exception`` must not catch this."""


class FirstLogits(GeneratingMicrobatch):
    """For the check: all that ``generate`` does up to its first logits, which are the output."""

    def work(self) -> None:
        with suppress(_Stop):
            super().work()

    def next_logits(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        self.output = super().next_logits(function, args, kwargs).logits
        raise _Stop
