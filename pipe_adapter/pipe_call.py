"""One call or step of a ``Pipe``: find out what may be split, run it, and join the outputs."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch.loss import LossOptions, LossRule, check_options
from pipe_adapter.batch.microbatch import Batch, Split, mean_by_rows
from pipe_adapter.batch.weighing import BatchLoss, LossCheck
from pipe_adapter.exact.checker import Checker
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.exact.probe import Findings
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.sequences import LayerSequence
from pipe_adapter.exact.training import TrainingCall
from pipe_adapter.exact.verdict import Verdict
from pipe_adapter.keys.layouts import LayerKey
from pipe_adapter.model import options
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.executor import StageExecutor
from pipe_adapter.runtime.runner import StageOptions
from pipe_adapter.runtime.step import ProbeHooks, Step
from pipe_adapter.runtime.training import TrainingExecutor


class SequentialPipe(Protocol):
    """What a call needs of ``Pipe``."""

    balance: list[int]
    devices: list[torch.device]
    chunks: int
    checkpoint: Any
    batch_dim: int
    deferred_batch_norm: bool
    schedule: str
    rng: str
    exact: bool
    training: bool
    _engine: Engine

    @property
    def _checker(self) -> Checker: ...

    def _stages(self) -> Sequence[nn.Module]: ...

    def _layer_keys(self) -> list[LayerKey]: ...

    def _refuses_unknown_loss(self) -> bool: ...

    def _split(self, inputs: Any, kwargs: dict[str, Any], target: Any) -> Split: ...

    def _join(self, outputs: list[Any], batch: Split) -> Any: ...

    def _arguments(self, inputs: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]: ...


class PipeCall:
    def __init__(self, pipe: SequentialPipe, explanation: Explanation) -> None:
        self._pipe, self._engine, self._checker = pipe, pipe._engine, pipe._checker
        self._explanation = explanation
        self._stages = pipe._stages()
        self._chunks = options.parse_count(pipe.chunks, "chunks")
        self._all = range(sum(pipe.balance))

    def forward(self, inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        pipe = self._pipe
        if not pipe.exact:
            batch = pipe._split(inputs, kwargs, None)
            self._explanation.add_split([""], len(batch.pieces))
            return pipe._join(self._outputs(batch), batch)

        def batch_for(value: Any) -> Batch:
            return Batch((value, kwargs, None), pipe.batch_dim)

        whole = batch_for(inputs)
        verdict = self._judge(self._all, whole)
        if verdict.reason is None or whole.is_pre_chunked:
            return self._run(self._all, whole, verdict)
        layers = self._layers()
        sequence = LayerSequence(
            list(layers),
            list(layers.values()),
            [stage for stage, size in enumerate(pipe.balance) for _ in range(size)],
            lambda some, value: self._judge(some, batch_for(value)),
            lambda some, value, verdict: (self._run(some, batch_for(value), verdict),),
        )
        return sequence(inputs, verdict)[0]

    def train_step(self, inputs: Any, kwargs: Any, target: Any, loss: LossOptions) -> Tensor:
        batch, subject = Batch((inputs, kwargs, target), self._pipe.batch_dim), self.subject()
        check_options(loss, has_target=target is not None)
        call = TrainingCall(subject, batch, self._chunks, loss, self._explanation)
        return call.run(self, self._checker, is_checked=self._pipe.exact)

    def split_step(self, call: TrainingCall, rule: LossRule | LossCheck | None) -> Tensor:
        pipe, batch, verdict = self._pipe, call.batch, call.verdict
        cut = pipe._split(*batch.value) if verdict is None else verdict.cut(batch, call.chunks)
        is_strict = pipe._refuses_unknown_loss()
        loss = BatchLoss(cut, self._engine.checks, call.loss, rule, is_strict=is_strict)
        executor = self._executor(cut, verdict, loss=loss)
        with loss.fetching(executor.fetch):
            executor.step.run(executor)
        self._explanation.add_run([""], len(cut.pieces), verdict.reason if verdict else None)
        return loss.total(self._engine.physical_devices[-1])

    def whole_output(self, call: TrainingCall, reason: str) -> Any:
        inputs, kwargs, _ = call.batch.value
        if self._pipe.exact:
            return self.forward(inputs, kwargs)
        cut = self._pipe._split(inputs, kwargs, None)
        self._explanation.add_split([""], len(cut.pieces))
        return cut.join(self._outputs(cut), partial(mean_by_rows, cut.rows))

    # Some layers, or all.

    def _judge(self, layers: range, batch: Batch) -> Verdict:
        verdict = self._checker.verdict(self._subject(layers), batch, self._chunks)
        self._explanation.add_reason(verdict.reason)
        return verdict

    def _run(self, layers: range, batch: Batch, verdict: Verdict) -> Any:
        """Run ``layers`` as ``verdict`` allows."""
        cut, findings = verdict.cut(batch, self._chunks), verdict.findings or Findings()
        keys = self._pipe._layer_keys()
        names = [""] if layers == self._all else [keys[position].name for position in layers]
        self._explanation.add_run(names, len(cut.pieces), verdict.reason)
        if cut.pre_chunked:
            return self._pipe._join(self._outputs(cut, verdict), cut)
        if len(cut.pieces) == 1:
            return self._outputs(cut, verdict, layers)[0]
        loss = BatchLoss(cut, self._engine.checks, rule=findings.loss)
        executor = self._executor(cut, verdict, layers, watching=loss.watching)
        with loss.fetching(executor.fetch):
            executor.step.run(executor)
        return cut.join(executor.outputs, loss.combine, findings.rules, findings.dependencies)

    def _outputs(self, *given: Any, **settings: Any) -> list[Any]:
        executor = self._executor(*given, **settings)
        executor.step.run(executor)
        return executor.outputs

    def _executor(
        self,
        batch: Split,
        verdict: Verdict | None = None,
        layers: range | None = None,
        **settings: Any,
    ) -> StageExecutor:
        """An executor and its step. ``settings`` are further fields of the step."""
        pipe, verdict = self._pipe, verdict or Verdict()
        in_turn, is_probe = verdict.reason is not None, "probe" in settings
        info = self._engine.model_info(
            self._stages, replicates=len(batch.pieces) > 1 and not in_turn
        )
        step = Step(
            self._engine,
            batch,
            info.traits,
            options.parse_rng(pipe.rng),
            schedule=pipe.schedule,
            in_turn=in_turn,
            draws_on_cpu=verdict.findings.draws_on_cpu if verdict.findings else None,
            **settings,
        )
        checkpoint = pipe.checkpoint if pipe.training else "never"
        if checkpoint not in options.CHECKPOINT_MODES:
            checkpoint = options.positions_to_recompute(
                checkpoint, pipe._layer_keys(), pipe.balance
            )
        stage_options = StageOptions(
            "always" if is_probe and checkpoint == "except_last" else checkpoint,
            pipe._arguments(batch.pieces[0][0]),
            pipe.deferred_batch_norm and not is_probe,
            None if layers is None else self._positions(layers),
        )
        return (StageExecutor if step.loss is None else TrainingExecutor)(step, info, stage_options)

    def _positions(self, layers: range) -> dict[int, range] | None:
        if layers == self._all:
            return None
        bounds = enumerate(pairwise(accumulate(self._pipe.balance, initial=0)))
        found = {
            stage: range(max(layers.start, start) - start, min(layers.stop, stop) - start)
            for stage, (start, stop) in bounds
        }
        return {stage: positions for stage, positions in found.items() if positions}

    # The check.

    def subject(self) -> Subject:
        return self._subject(self._all)

    def _layers(self) -> dict[str, nn.Module]:
        stages = (torch_compat.wrapped_by(stage) or stage for stage in self._stages)
        layers = (layer for stage in stages for layer in torch_compat.child_slots(stage).values())
        return dict(zip((key.name for key in self._pipe._layer_keys()), layers, strict=True))

    def _subject(self, layers: range) -> Subject:
        def run(batch: Split, hooks: ProbeHooks) -> Any:
            return self._outputs(batch, None, layers, probe=hooks)[0]

        name = layers, self._pipe.deferred_batch_norm
        return Subject(
            name, self._layers(), self._engine.physical_devices, run, self._skip_batch_norm
        )

    def _skip_batch_norm(self, undo: Undo) -> None:
        """``deferred_batch_norm`` asks for statistics by micro-batch, so they are no fault."""
        for stage in self._stages if self._pipe.deferred_batch_norm else ():
            norms = (m for m in stage.modules() if isinstance(m, torch_compat.BatchNorm))
            undo.bind((vars(norm), "forward", _unchanged) for norm in norms)


def _unchanged(input: Tensor) -> Tensor:
    return input.clone()
