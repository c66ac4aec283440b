"""What a pipe keeps from step to step: its locks, side streams and worker threads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.model.devices import physical
from pipe_adapter.runtime.model_info import ModelInfo
from pipe_adapter.runtime.rng import RngHistory
from pipe_adapter.runtime.task import ThreadState, current
from pipe_adapter.runtime.trace import Trace
from pipe_adapter.runtime.transport import Transport
from pipe_adapter.runtime.workers import Perform, Setting, Workers
from pipe_adapter.schedules import Action, Schedule

T = TypeVar("T")


class Engine:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.physical_devices = list(map(physical, devices))
        """Where each stage's tensors are: the workers ``cpu:0`` and ``cpu:1`` share the CPU."""
        self.locks = {device: Lock() for device in devices}
        self.transport = Transport()
        self.checks = DeviceChecks()
        self.rng_history = RngHistory()
        self.workers: Workers | None = None
        self._model_infos: dict[bool, ModelInfo] = {}
        self._trace: Trace | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.devices,)  # A copy or an unpickled pipe starts its own workers.

    @property
    def trace(self) -> Trace | None:
        """The one that is being recorded. The check's runs are no part of it."""
        return None if current.draws_nothing else self._trace

    @contextmanager
    def tracing(self) -> Iterator[Trace]:
        outer, trace = self._trace, Trace(self.devices)
        self._trace = trace
        try:
            yield trace
        finally:
            trace.close()
            self._trace = outer

    def paused(self, function: Callable[[], T]) -> T:
        """Call ``function`` while no task runs. Another caller's may have the model rebound."""

        def call(undo: Undo) -> T:
            for lock in self.locks.values():
                undo.hold(lock)
            return function()

        return undoing(call)

    def model_info(self, stages: Sequence[nn.Module], *, replicates: bool) -> ModelInfo:
        info = self._model_infos.get(replicates)
        if info is None or not info.is_current(stages):
            find = partial(ModelInfo, stages, self.devices, replicates=replicates)
            info = self._model_infos[replicates] = self.paused(find)
        return info

    def includes_current_thread(self) -> bool:
        """Whether a task has called its own pipe, and would wait for itself on the workers."""
        return self.workers is not None and self.workers.include_current_thread()

    def dispatch(
        self,
        schedule: Schedule,
        perform: Perform,
        prepare: Perform | None,
        state: ThreadState,
        single_threaded: bool,
    ) -> None:
        """Prepare and perform every action, each on its stage's worker or all in this thread."""
        if self.trace is not None:
            perform, prepare = self.trace.timing(perform, prepare)
        if torch_compat.is_profiling():
            perform = partial(_named_for_profiler, perform)
        if not single_threaded:
            if self.workers is None or self.workers.forked:
                self.workers = Workers(self.devices)
            self.workers.run(schedule, perform, prepare, self.caller_setting(state), state)
            return
        if any(map(accelerator.has_streams, self.locks)):
            perform = partial(self._on_device, perform)
            prepare = prepare and partial(self._on_device, prepare)
        for action in schedule:
            if prepare is not None:
                prepare(action)
            perform(action)

    def _on_device(self, perform: Perform, action: Action) -> None:
        with accelerator.selected(self.physical_devices[action.stage]):
            perform(action)

    def caller_setting(self, state: ThreadState) -> Setting:
        """What gives another thread ``state``, and the streams that this one has now."""
        streams = list(map(accelerator.current_stream, filter(accelerator.has_streams, self.locks)))

        def setting(device: torch.device) -> AbstractContextManager[Any]:
            with ExitStack() as stack:
                stack.enter_context(state.applied())
                for stream in streams:
                    stack.enter_context(accelerator.using(stream))
                stack.enter_context(accelerator.selected(device))
                return stack.pop_all()

        return setting


def _named_for_profiler(perform: Perform, action: Action) -> None:
    with torch.profiler.record_function(f"pipe {action}"):
        perform(action)
