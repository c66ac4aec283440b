"""What a pipe keeps between calls, and which threads a call's actions run on."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.engine.survey import ModelSurvey
from pipe_adapter.engine.trace import Trace
from pipe_adapter.engine.transfer import Transport
from pipe_adapter.engine.workers import Setting, Steps, Workers
from pipe_adapter.schedules import Action, Schedule
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.runner import Call
from pipe_adapter.stage.survey import Traits
from pipe_adapter.stage.task import current
from pipe_adapter.stage.thread_state import ThreadState

T = TypeVar("T")


class Engine:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.homes = list(map(physical, devices))
        """Where each stage's tensors are."""
        self.locks = {device: Lock() for device in devices}
        self.transport = Transport()
        self.checks = DeviceChecks()
        self.trace: Trace | None = None
        self.workers: Workers | None = None
        self._survey: ModelSurvey | None = None
        self._gpu_stages_draw_on_cpu = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.devices,)  # A copy or an unpickled pipe starts its own workers.

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        outer, trace = self.trace, Trace(self.devices)
        self.trace = trace
        try:
            yield trace
        finally:
            trace.close()
            self.trace = outer

    def survey(self, stages: Sequence[nn.Module]) -> ModelSurvey:
        survey = self._survey
        if survey is None or not survey.is_current(stages):
            survey = self._survey = self.paused(partial(ModelSurvey, stages, self.devices))
        return survey

    def paused(self, function: Callable[[], T]) -> T:
        """Call ``function`` while no task runs. Another caller's may have the model rebound."""

        def call(undo: Undo) -> T:
            for lock in self.locks.values():
                undo.hold(lock)
            return function()

        return undoing(call)

    def choose_threads(self, call: Call, traits: Sequence[Traits]) -> None:
        """Decide whether the stages run side by side, and where their random numbers come from."""
        self.checks.poll()
        several = len(self.locks) > 1
        has_company = several or threading.current_thread() is not threading.main_thread()
        wants_own = call.rng == "layer" or (has_company and current.generator is None)
        on_gpus = all(map(accelerator.has_generator, self.locks))
        call.task_generators = wants_own and (self._gpu_stages_draw_on_cpu or not on_gpus)
        call.watches_cpu_generator = (
            wants_own and not call.task_generators and not all(t.builtin for t in traits)
        )
        if call.rng == "layer":
            call.seed.get()  # Whichever layers draw, the global generator moves on alike.

        observer = several and torch_compat.observer()
        obstacle = f"{observer} sees only the calling thread" if observer else ""
        if call.task_generators and any(t.needs_global_generator for t in traits):
            call.task_generators = False
            obstacle = "on this torch, compiled layers need the CPU's global generator"
        is_nested = self.workers is not None and self.workers.include_current_thread()
        # One micro-batch's forwards follow each other, so workers would only add hand-overs.
        is_serial = len(call.batch.pieces) == 1 and call.loss is None
        call.alone = not several or bool(obstacle) or is_nested or is_serial
        if self.trace is not None and several:
            self.trace.obstacle = obstacle

    def run(self, call: Call, schedule: Schedule, steps: Steps) -> None:
        """Do all actions, after :meth:`choose_threads`; then let the caller's streams go on."""
        if self.trace is not None:
            steps = self.trace.timing(steps)
        if torch_compat.is_profiling():
            steps = steps._replace(perform=partial(_named_for_profiler, steps.perform))
        watched = call.watches_cpu_generator and (call.rng == "layer" or not call.alone)
        before = torch.get_rng_state() if watched else None
        try:
            (self._run_here if call.alone else self._run_on_workers)(call, schedule, steps)
        finally:
            self.transport.settle()
        if before is not None and not torch.equal(before, torch.get_rng_state()):
            self._gpu_stages_draw_on_cpu = True
            warn(
                "A layer on a GPU drew random numbers on the CPU, so this call cannot be repeated "
                "from its seed. Later calls can, at some cost in speed. To avoid both, draw with "
                "device=x.device."
            )

    def _run_here(self, call: Call, schedule: Schedule, steps: Steps) -> None:
        perform, prepare = steps
        if any(map(accelerator.has_streams, self.locks)):
            perform = partial(self._on_device, perform)
            prepare = prepare and partial(self._on_device, prepare)
        for action in schedule:
            if prepare is not None:
                prepare(action)
            perform(action)

    def _on_device(self, step: Callable[[Action], None], action: Action) -> None:
        with accelerator.selected(self.homes[action.stage]):
            step(action)

    def _run_on_workers(self, call: Call, schedule: Schedule, steps: Steps) -> None:
        if self.workers is None or self.workers.forked:
            self.workers = Workers(self.devices)
        # Leaving autocast empties a cache that some torch versions share among threads.
        together = call.state.autocasting
        self.workers.run(schedule, steps, self.caller_setting(call.state), together=together)

    def caller_setting(self, state: ThreadState) -> Setting:
        """What gives another thread ``state``, and the streams that this one has now."""
        streams = list(map(accelerator.current_stream, filter(accelerator.has_streams, self.locks)))

        def setting(device: torch.device, work: Callable[[], None]) -> None:
            with state.applied(), ExitStack() as stack:
                for stream in streams:
                    stack.enter_context(accelerator.using(stream))
                with accelerator.selected(device):
                    state.variables.copy().run(work)

        return setting


def _named_for_profiler(perform: Callable[[Action], None], action: Action) -> None:
    with torch.profiler.record_function(f"pipe {action}"):
        perform(action)
