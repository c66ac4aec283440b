"""Calls, steps and ``generate`` of a pipelined model: split what the check allows.

A module that fails the check runs once, on the whole batch and in the caller's thread. Each module
inside it that holds several blocks is then checked in its turn, when the forward calls it.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch.documents import read_call
from pipe_adapter.batch.loss import (
    LossOptions,
    LossRule,
    NeedsWholeBatch,
    check_options,
)
from pipe_adapter.batch.microbatch import Batch, Split
from pipe_adapter.batch.weighing import BatchLoss, LossCheck
from pipe_adapter.blocks.chunking import ChunkChooser, Work
from pipe_adapter.blocks.plan import BlockPlan
from pipe_adapter.blocks.threaded.executor import ThreadExecutor
from pipe_adapter.blocks.threaded.forward_pass import Function, active, running_in
from pipe_adapter.blocks.threaded.gathering import Gathering
from pipe_adapter.blocks.threaded.generation import FirstLogits, GeneratingMicrobatch
from pipe_adapter.blocks.threaded.microbatch import Job, Microbatch
from pipe_adapter.blocks.threaded.training import TrainingMicrobatch
from pipe_adapter.blocks.workload import Workload, count_workload
from pipe_adapter.exact.checker import Checker
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.exact.probe import Findings
from pipe_adapter.exact.runs import Subject
from pipe_adapter.exact.sequences import LayerSequence
from pipe_adapter.exact.training import TrainingCall
from pipe_adapter.exact.verdict import Verdict
from pipe_adapter.huggingface.generation import GenerateCall
from pipe_adapter.runtime.step import ProbeHooks, Step


class Part(NamedTuple):
    """The model, a module in it or some layers of one, as something to split."""

    names: tuple[str, ...]
    function: Function
    last_stage: int
    chunks: int


class ModelCall:
    """One use of ``model``, which is the pipeline's own or a shallow copy of it."""

    def __init__(
        self,
        plan: BlockPlan,
        checker: Checker,
        chooser: ChunkChooser,
        model: nn.Module,
        explanation: Explanation,
    ) -> None:
        self._plan, self._checker, self._chooser = plan, checker, chooser
        self._model, self._explanation = model, explanation
        self._outer = model
        """What a step calls: the model, or peft's around it."""
        explanation.offloaded = len(plan.layout.offloaded)

    def forward(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        """Call the model, or a module in it that holds several blocks."""
        plan, is_model = self._plan, module is self._model
        name, last_stage = ("", len(plan.devices) - 1) if is_model else plan.info.parts[module]
        part = Part((name,), function, last_stage, plan.chunks)
        batch = read_call(args, kwargs, is_checked=plan.exact)
        # A step of decoding is too small to gain from a split, which would copy the whole cache.
        # In training, a cache holds a learned prefix.
        is_training = self._model.training and torch.is_grad_enabled()
        if not is_training and any(map(huggingface.is_cache, (*args, *kwargs.values()))):
            return self._run(part, batch, Verdict())
        if not (plan.exact or is_model):
            return self._run(part, batch, Verdict())
        subject = partial(self._part_subject, part)
        part = part._replace(chunks=self._choose(Work("call", name), batch, subject))
        if not plan.exact:
            return self._run(part, batch, None)
        verdict = self._judge(part, batch)
        is_sequence = getattr(function, "__func__", None) is nn.Sequential.forward
        if verdict.reason is not None and is_sequence and not (kwargs or batch.is_pre_chunked):
            part = part._replace(function=partial(self._sequence, part, module, verdict))
        return self._run(part, batch, verdict)

    def _sequence(self, whole: Part, module: Any, verdict: Verdict, value: Any) -> Any:
        (name,) = whole.names
        names = [f"{name}.{slot}".lstrip(".") for slot in torch_compat.child_slots(module)]
        layers, stages = list(module), self._plan.stages_of(module)

        def some(positions: range, value: Any) -> tuple[Part, Batch]:
            chosen = slice(positions.start, positions.stop)
            function = partial(_in_turn, layers[chosen])
            part = Part(tuple(names[chosen]), function, stages[positions[-1]], whole.chunks)
            return part, Batch(((value,), {}, None), 0)

        return LayerSequence(
            names,
            layers,
            stages,
            lambda positions, value: self._judge(*some(positions, value)),
            lambda positions, value, verdict: self._run(*some(positions, value), verdict),
        )(value, verdict)

    def _choose(self, work: Work, batch: Batch, subject: Callable[[Undo], Subject]) -> int:
        """The number of micro-batches to use, if the check allows a split."""

        def count(undo: Undo) -> Workload | None:
            return self._plan.engine.paused(
                partial(count_workload, self._plan, subject(undo), batch)
            )

        chunks, reason = self._chooser.choose(work, batch, partial(undoing, count))
        if reason is not None:
            self._explanation.choice = f"chunks=None chose {chunks}, because {reason}."
        return chunks

    def _judge(self, part: Part, batch: Batch) -> Verdict:
        def judge(undo: Undo) -> Verdict:
            return self._checker.verdict(self._part_subject(part, undo), batch, part.chunks)

        verdict = undoing(judge)
        self._explanation.add_reason(verdict.reason)
        return verdict

    def _run(self, part: Part, batch: Batch, verdict: Verdict | None) -> Any:
        """Run ``part`` as ``verdict`` allows. With None it is split unchecked."""
        plan, outer = self._plan, running_in(self._plan)
        cut = _cut(batch, verdict, part.chunks)
        is_whole = len(cut.pieces) == 1 and not cut.pre_chunked
        if is_whole and outer is not None:
            return outer.run_part(part.function, *cut.pieces[0][:2])
        self._explanation.add_run(part.names, len(cut.pieces), verdict.reason if verdict else None)
        device = active.output_device or plan.output_device(cut.pieces[0][:2])
        device = device if outer is None else plan.engine.physical_devices[part.last_stage]

        def run(undo: Undo) -> Any:
            splits_parts = is_whole and plan.exact and part.chunks > 1
            job = Job(part.function, device, self._step_aside(undo), splits_parts)
            step, findings = self._step(cut, verdict), _findings(cut, verdict)
            if len(cut.pieces) == 1 or not cut.joinable:
                outputs = self._execute(step, job, findings)
                return outputs[0] if cut.joinable else outputs
            rule = findings.loss if findings else None
            loss = BatchLoss(cut, step.checks, rule=rule, is_strict=plan.exact)
            step.watching, joining = loss.watching, findings or Findings()
            with loss.fetching(step.shared.get):
                gathering = Gathering(cut, device)
                outputs = self._execute(step, replace(job, gathering=gathering), findings)
                return cut.join(
                    outputs,
                    loss.combine,
                    joining.rules,
                    joining.dependencies,
                    gathering.concatenate,
                )

        output = plan.deliver(undoing(run), device)
        if outer is not None:
            outer.rejoin(part.last_stage)
        return output

    def _step(self, batch: Split, verdict: Verdict | None, **settings: Any) -> Step:
        plan, findings = self._plan, _findings(batch, verdict)
        settings.setdefault("draws_on_cpu", findings.draws_on_cpu if findings else None)
        in_turn = verdict is not None and verdict.reason is not None
        traits = [plan.info.traits] * len(plan.devices)
        return Step(
            plan.engine,
            batch,
            traits,
            plan.rng,
            schedule=plan.schedule,
            in_turn=in_turn,
            **settings,
        )

    def _execute(
        self, step: Step, job: Job, findings: Findings | None, kind: type[Microbatch] = Microbatch
    ) -> list[Any]:
        """Run the step, and return each micro-batch's output."""
        if findings is not None and findings.shares_draws:
            job = replace(job, shared_seed=step.random.seed.get())
        executor = ThreadExecutor(step, self._plan, partial(kind, step, self._plan, job))
        step.run(executor)
        return executor.outputs

    def _step_aside(self, undo: Undo) -> int:
        """Suspend the whole-batch forward that has called a part, if any, and return its stage."""
        outer = running_in(self._plan)
        return 0 if outer is None else outer.step_aside(undo)

    def _part_subject(self, part: Part, undo: Undo) -> Subject:
        return self._subject(part.names, part.function, first_stage=self._step_aside(undo))

    def _subject(
        self,
        name: Hashable,
        function: Function,
        kind: type[Microbatch] = Microbatch,
        **settings: Any,
    ) -> Subject:
        """``settings`` are further fields of the micro-batches' job."""
        plan = self._plan
        job = Job(function, plan.engine.physical_devices[-1], **settings)

        def probe(batch: Split, hooks: ProbeHooks) -> Any:
            (output,) = self._execute(self._step(batch, None, probe=hooks), job, None, kind)
            return plan.deliver(output, job.device)

        def is_between_blocks() -> bool:
            running = running_in(plan)
            return running is not None and running.block is None

        def prepare(undo: Undo) -> None:
            undo.later(job.casts.clear)

        devices = list(plan.physical_devices)
        return Subject(name, {"": self._model}, devices, probe, prepare, is_between_blocks)

    # train_step.

    def train_step(self, outer: nn.Module, batch: Batch, loss: LossOptions) -> Tensor:
        plan = self._plan
        check_options(loss, has_target=batch.value[2] is not None)
        self._outer, subject = outer, self.subject(outer)
        chunks = self._choose(Work("train_step"), batch, lambda _: subject)
        call = TrainingCall(subject, batch, chunks, loss, self._explanation)
        obstacle = _needs_one_backward(outer, plan.engine.physical_devices)
        total = call.run(self, self._checker, is_checked=plan.exact, obstacle=obstacle)
        return plan.deliver(total, plan.loss_device(batch.value[:2]))

    def split_step(self, call: TrainingCall, rule: LossRule | LossCheck | None) -> Tensor:
        plan, verdict = self._plan, call.verdict
        cut = _cut(call.batch, verdict, call.chunks)
        loss = BatchLoss(cut, plan.engine.checks, call.loss, rule, is_strict=plan.exact)
        step = self._step(cut, verdict, loss=loss)
        job = Job(self._outer, plan.loss_device(call.batch.value[:2]), goes_back=False)
        with loss.fetching(step.shared.get):
            self._execute(step, job, _findings(cut, verdict), TrainingMicrobatch)
        self._explanation.add_run([""], len(cut.pieces), verdict.reason if verdict else None)
        return loss.total(plan.engine.physical_devices[-1])

    def whole_output(self, call: TrainingCall, reason: str) -> Any:
        if call.batch.is_pre_chunked and call.loss.loss_fn is None:
            raise NeedsWholeBatch(
                f"train_step needs one loss for the whole batch, because {reason}. But the model "
                "makes one for each PreChunked part.\nCall the model, and add up its losses."
            )

        def forward(undo: Undo) -> Any:
            undo.set(active, "output_device", self._plan.engine.physical_devices[-1])
            args, kwargs, _ = call.batch.value
            return self._outer(*args, **kwargs)

        return undoing(forward)

    def subject(self, outer: nn.Module) -> Subject:
        subject = self._subject(None, outer.forward, goes_back=False)
        if outer is not self._model:
            subject.roots = {**subject.roots, type(outer).__name__: outer}
        return subject

    # generate.

    def generate(self, undo: Undo, function: Function, args: Any, kwargs: Any) -> Any:
        plan = self._plan
        call = GenerateCall(self._model, function, args, kwargs)
        call.prepare_model(undo)
        function = partial(function, **call.settings)
        batch = Batch((call.args, call.inputs, None), 0)
        subject, chunks, verdict = self._subject("generate", function, FirstLogits), 1, None
        with torch.no_grad():
            if call.can_split():
                work = Work("generate", new_tokens=call.most_new_tokens())
                chunks = self._choose(work, batch, lambda _: subject)
            if plan.exact and not batch.is_pre_chunked:
                verdict = self._checker.verdict(subject, batch, chunks)
                self._explanation.add_reason(verdict.reason)
                chunks = 1 if verdict.findings is None else chunks
        cut = batch.split(chunks)
        self._explanation.add_split([""], len(cut.pieces))
        samples_on_cpu = call.samples() and not accelerator.has_generator(plan.devices[0])
        step = self._step(cut, verdict, **{"draws_on_cpu": True} if samples_on_cpu else {})
        job = Job(function, plan.output_device(cut.pieces[0][:2]))
        outputs = self._execute(step, job, None, GeneratingMicrobatch)
        return plan.deliver(outputs[0] if len(outputs) == 1 else call.join(outputs), job.device)


def _cut(batch: Batch, verdict: Verdict | None, chunks: int) -> Split:
    return batch.split(chunks) if verdict is None else verdict.cut(batch, chunks)


def _findings(batch: Split, verdict: Verdict | None) -> Findings | None:
    """Of the caller's own micro-batches, the check knows only that they share no state."""
    return None if verdict is None or batch.pre_chunked else verdict.findings


def _in_turn(layers: Sequence[nn.Module], value: Any) -> Any:
    for layer in layers:
        value = layer(value)
    return value


def _needs_one_backward(model: nn.Module, devices: Sequence[torch.device]) -> str | None:
    if torch_compat.TORCH_VERSION < (2, 3) and any(device.type != "cpu" for device in devices):
        return "before torch 2.3, a micro-batch's thread cannot run its own backward on a GPU"
    if not any(map(torch_compat.has_gradient_hooks, model.parameters())):
        return None
    name = next(n for n, p in model.named_parameters() if torch_compat.has_gradient_hooks(p))
    return f"the parameter {name} has a gradient hook, which must see its whole gradient"
