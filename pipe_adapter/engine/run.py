"""Take each micro-batch through each stage: what ``pipe(x)`` and ``train_step`` have in common."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.microbatch import CALLER, VALUE, MicrobatchState, StageInputs, countable
from pipe_adapter.engine.survey import SharedBuffers
from pipe_adapter.engine.transfer import Transfer
from pipe_adapter.engine.workers import Steps
from pipe_adapter.schedules import Schedule
from pipe_adapter.split.ties import Slot, shared_write_error
from pipe_adapter.stage import keywords
from pipe_adapter.stage.batchnorm import DeferredStatistics
from pipe_adapter.stage.runner import Call, StageRunner
from pipe_adapter.stage.shared_objects import SharedObjectCheck
from pipe_adapter.stage.skip import skip_routes
from pipe_adapter.stage.task import Task


class Run:
    """One call's forwards. Subclasses decide how autograd gets from one stage to another."""

    def __init__(self, engine: Engine, stages: Sequence[nn.Module], call: Call) -> None:
        self.engine, self.call, self.homes = engine, call, engine.homes
        self.microbatches = call.batch.pieces
        self._one_home = len(set(self.homes)) == 1
        self.states = [MicrobatchState() for _ in self.microbatches]
        survey = self.survey = engine.survey(stages)
        engine.choose_threads(call, survey.traits)
        several = len(self.microbatches) > 1
        if (several or any(survey.replicas)) and survey.shared_objects:
            call.shared_objects = SharedObjectCheck(survey.shared_objects, survey.seen_by)
        self._buffers = SharedBuffers(
            survey.shared_buffers if several or len(engine.locks) > 1 else ()
        )
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        self.copies_inputs = several and any(t.may_write_input for t in survey.traits)

        self.runners = [
            StageRunner(
                call, index, stages[index], device, survey.traits[index], engine.locks[device]
            )
            for index, device in enumerate(engine.devices)
        ]
        taken = {name for runner in self.runners for name in runner.keywords}
        keywords.check_all_taken(self.microbatches[0][1], taken)
        self._batch_norms: list[DeferredStatistics] = []
        for runner, modules, replicas in zip(
            self.runners, survey.modules, survey.replicas, strict=True
        ):
            runner.bindings += replicas
            if call.deferred_batch_norm:
                found = engine.paused(partial(DeferredStatistics.for_each_in, modules))
                runner.bindings += [statistics.binding for statistics in found]
                self._batch_norms += found
        routes = skip_routes(stages) if survey.has_skips else ()
        self._poppers: dict[Hashable, int] = {key: receiver for key, _, receiver in routes}

        self._lent: list[list[tuple[Slot, Tensor]]] = [[] for _ in stages]
        self._shared: dict[tuple[int, int], Transfer] = {}
        self._borrowed: dict[tuple[int, int], Tensor] = {}
        self._watched: list[tuple[str, Tensor, int]] = []

    # How autograd gets across.

    def lent_tensors(self) -> Sequence[tuple[Tensor, list[Slot]]]:
        """The parameters and buffers in whose place each stage uses a copy or an alias."""
        return self.survey.tied

    def send(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        """Start the transfers for what a task, or else the caller, has for each receiver."""
        raise NotImplementedError

    def receiver(self, stage: int, microbatch: int) -> Callable[[int, Tensor], Tensor] | None:
        """What turns a sender's tensor into the stage's own; None if it can be used as it is."""
        raise NotImplementedError

    def share(self, tensor: Tensor, stages: list[int]) -> list[Transfer]:
        """Start sending a tensor that needs a gradient to each of the stages that use it."""
        raise NotImplementedError

    def stand_in(self, tensor: Tensor, received: Tensor, stage: int) -> Tensor:
        """What the stage uses for a tensor that :meth:`share` sent."""
        return received

    def computed(self, task: Task, output: Any) -> None:
        """Look at a stage's output."""

    # The call.

    def execute(self, schedule: Schedule, steps: Steps) -> None:
        # All that the caller has goes out first, or it would queue behind the first stage's work.
        self._send_shared()
        for microbatch, (inputs, _, _) in enumerate(self.microbatches):
            self._post(None, {0: {VALUE: inputs}}, microbatch)
        self.engine.run(self.call, schedule, steps)
        if self._batch_norms or self.survey.shared_buffers:
            self.engine.paused(self._update_buffers)
        check = self.call.shared_objects
        if check is not None and (fault := check.fault(len(self.microbatches))):
            self.call.on_side_channel(fault)
        for name, tensor, seen in self._watched:
            if version(tensor) != seen:
                raise shared_write_error(f"the {name} of shape {tuple(tensor.shape)}")
        self.engine.checks.poll()

    def _update_buffers(self) -> None:
        for statistics in self._batch_norms:
            statistics.commit()
        self._buffers.check(self.engine.checks)

    # One task.

    def forward(self, stage: int, microbatch: int) -> None:
        runner, state = self.runners[stage], self.states[microbatch]
        skips = state.collect(stage, self.receiver(stage, microbatch))
        value = skips.pop(VALUE)
        if microbatch == 0:
            self._bind_lent(stage)
        _, given, target = self.microbatches[microbatch]
        kwargs = {name: self._borrow_all(given[name], stage) for name in runner.keywords}
        if target is not None:
            target = self._borrow_all(target, stage) if runner.is_last else None
        if (trace := self.engine.trace) is not None:
            trace.note_inputs((value, kwargs, skips, [bound for *_, bound in runner.bindings]))

        task = Task(runner.context, microbatch, skips)
        output = runner.forward(task, value, kwargs, target)
        self.computed(task, output)
        state.guard.check(stage)

        if runner.is_last:
            self.states[microbatch] = MicrobatchState()  # Let go of the guarded tensors.
            return
        sent: dict[int, StageInputs] = {stage + 1: {VALUE: output}}
        for key, stashed in skips.items():
            sent.setdefault(self._poppers[key], {})[key] = stashed
        self._post(task, sent, microbatch)

    def _post(self, task: Task | None, sent: dict[int, StageInputs], microbatch: int) -> None:
        if task is None or not self._one_home:
            self.send(task, sent, microbatch)
        for receiver, inputs in sent.items():
            self.states[microbatch].post(
                CALLER if task is None else task.stage.index, receiver, inputs
            )

    def leaving(
        self, sent: dict[int, StageInputs], microbatch: int
    ) -> Iterator[tuple[int, Tensor]]:
        """The tensors in ``sent`` that change device, with their receivers, farthest first."""
        for receiver in sorted(sent, reverse=True):
            for tensor in tree.tensors(sent[receiver]):
                if tensor.device != self.homes[receiver]:
                    if VALUE not in sent[receiver]:  # It is copied before the next stage runs.
                        self.states[microbatch].guard.add(tensor)
                    yield receiver, tensor

    def arrived(self, sender: int, stage: int, microbatch: int, tensor: Tensor) -> Tensor | None:
        """The stage's copy of ``tensor``; None if the stage can use the original's memory."""
        transfer = self.states[microbatch].transfers.pop((sender, stage, id(tensor)), None)
        return None if transfer is None else transfer.receive()

    # What all of a stage's tasks use: tied weights, keywords and the target.

    def _send_shared(self) -> None:
        users: dict[int, tuple[Tensor, dict[int, None]]] = {}
        for tensor, slots in self.lent_tensors():
            for slot in slots:
                self._lent[slot.stage].append((slot, tensor))
        for stage, runner in enumerate(self.runners):
            given = [kwargs[name] for _, kwargs, _ in self.microbatches for name in runner.keywords]
            given += [tensor for _, tensor in self._lent[stage]]
            if runner.is_last and self.call.loss is not None:
                given += [target for _, _, target in self.microbatches]
            for tensor in tree.tensors(given, objects=False) if given else ():
                users.setdefault(id(tensor), (tensor, {}))[1][stage] = None
        devices = self.engine.devices
        for key, (tensor, stages) in users.items():
            if self._is_tracked(tensor):
                transfers = self.share(tensor, list(stages))
            else:  # One copy serves all of a worker's stages.
                homes = {devices[stage]: self.homes[stage] for stage in stages}
                copies = {d: self.engine.transport.send(tensor, home) for d, home in homes.items()}
                transfers = [copies[devices[stage]] for stage in stages]
            self._shared.update(zip([(key, stage) for stage in stages], transfers, strict=True))

    def _is_tracked(self, tensor: Tensor) -> bool:
        return tensor.requires_grad and self.call.state.grad

    def _bind_lent(self, stage: int) -> None:
        for slot, tensor in self._lent[stage]:
            borrowed = self.borrow(stage, tensor)
            self.runners[stage].bindings.append((slot.table, slot.name, borrowed))
            self._watched.append((slot.name, borrowed, version(borrowed)))

    def _borrow_all(self, value: Any, stage: int) -> Any:
        return tree.map_tensors(partial(self.borrow, stage), value, objects=False)

    def borrow(self, stage: int, tensor: Tensor) -> Tensor:
        """The stage's own version of a tied weight, or of a tensor in a keyword or the target."""
        key = id(tensor), stage
        if key not in self._borrowed:
            # Not all is known ahead: a layer may put a tensor in a keyword's list or dict.
            if (transfer := self._shared.pop(key, None)) is None:
                return self.engine.transport.send(tensor, self.homes[stage]).receive()
            copy = transfer.receive()
            copy = (
                self.stand_in(tensor, copy, stage) if self._is_tracked(tensor) else countable(copy)
            )
            self._borrowed[key] = self.call.inherit_dim(tensor, copy)
        return self._borrowed[key]
