"""``generate``: each micro-batch runs all of it, with its own cache and beams.

A token takes one round of the schedule. Choosing it is part of the first stage's next task, so
while one micro-batch waits for its logits, the stages have the others' work queued.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.blocks.forward_pass import Function
from pipe_adapter.blocks.microbatch import Microbatch
from pipe_adapter.blocks.run import BlockRun


class GenerationRun(BlockRun):
    def run(self, function: Function) -> list[Any]:
        """What ``function`` returns for each micro-batch."""
        return self.execute(partial(self._generate, function))

    def _generate(self, function: Function, microbatch: Microbatch) -> None:
        args, kwargs = microbatch.bring(self.inputs(microbatch), microbatch.device)
        microbatch.output = function(*args, **kwargs)
        self.resuming(microbatch)

    def run_model(self, microbatch: Microbatch, function: Function, args: Any, kwargs: Any) -> Any:
        output = microbatch.run_part(function, args, kwargs)
        self._go_to(microbatch, 0, output)
        return microbatch.bring(output, microbatch.device)

    def visit(self, microbatch: Microbatch, device: torch.device, operands: list[Tensor]) -> bool:
        """A tied head is far larger than a token's activations, so the token goes to it."""
        if device in self.engine.homes:
            self._go_to(microbatch, self.engine.homes.index(device), operands)
        return True

    def _go_to(self, microbatch: Microbatch, stage: int, needed: Any) -> None:
        if stage != microbatch.stage:
            microbatch.move_to(stage, needed)
        microbatch.seed("token")

    def resuming(self, microbatch: Microbatch) -> None:
        if microbatch.mover is not None:
            microbatch.mover.forget(events=True)

    def collect(self, microbatch: Microbatch) -> Any:
        return microbatch.output
