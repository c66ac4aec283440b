"""``train_step`` in one process: a backward for each micro-batch, or else one for all of them."""

from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossOptions, LossRule, backward_whole
from pipe_adapter.batch.microbatch import Batch
from pipe_adapter.batch.weighing import LossCheck
from pipe_adapter.exact.checker import Checker
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.verdict import Verdict
from pipe_adapter.runtime.data_parallel import refuse_ddp
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.step import GradientGuard


class Trainable(Protocol):
    """What ``Pipe`` and ``apply_pipeline`` each do in their own way."""

    def split_step(self, call: "TrainingCall", rule: LossRule | LossCheck | None) -> Tensor:
        """Run a backward for each micro-batch, given the loss's rule or a check that finds it."""

    def whole_output(self, call: "TrainingCall", reason: str) -> Any:
        """Call the model, and leave its output on the last stage's device."""


@dataclass
class TrainingCall:
    """One step of ``subject`` on ``batch``, whose value is ``(inputs, keywords, target)``."""

    subject: Subject
    batch: Batch
    chunks: int
    loss: LossOptions
    explanation: Explanation
    verdict: Verdict | None = None
    """None if the model is not checked."""

    def run(
        self, pipe: Trainable, checker: Checker, *, is_checked: bool, obstacle: str | None = None
    ) -> Tensor:
        """Return the loss. An ``obstacle`` is a reason of the pipe's own for one backward."""
        given, rule = (self.subject, self.batch, self.chunks, self.loss), None
        if is_checked:
            verdict = self.verdict = checker.verdict(*given)
            if not self.batch.is_pre_chunked:  # Of those the check knows only the shared state.
                obstacle = obstacle or verdict.reason
                rule = verdict.findings.loss if verdict.findings else None
        whole = partial(self._whole, pipe, checker.engine)
        if obstacle is not None:
            return whole(obstacle)
        return checker.step(*given, rule, partial(pipe.split_step, self), whole)

    def _whole(self, pipe: Trainable, engine: Engine, reason: str) -> Tensor:
        """``loss_fn(model(x), target).backward()``, with the loss on the last stage's device."""
        parameters = [each for root in self.subject.roots.values() for each in root.parameters()]
        refuse_ddp(parameters)
        self.explanation.hold_all(reason)
        send = partial(engine.transport.send, target=engine.physical_devices[-1])
        with GradientGuard(parameters, backward_began=True):
            output, target = self.batch.for_whole_loss(pipe.whole_output(self, reason), reason)
            target = tree.map_tensors(lambda tensor: send(tensor).receive(), target, objects=False)
            return backward_whole(self.loss, output, target)
