"""What a pipe keeps between calls: its workers, locks and side streams."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from pipe_adapter.engine.trace import Trace
from pipe_adapter.engine.transfer import CudaStreams, Transport
from pipe_adapter.engine.workers import Workers
from pipe_adapter.schedules import Action, Schedule
from pipe_adapter.stage.thread_state import ThreadState


class Engine:
    def __init__(self, devices: Sequence[torch.device]) -> None:
        self.devices = list(devices)
        self.locks = {device: threading.RLock() for device in devices}
        self.transport = Transport(CudaStreams())
        self.trace: Trace | None = None
        self.gpu_stages_draw_on_cpu = False
        self._workers: Workers | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Engine, (self.devices,)  # A copy or an unpickled pipe starts its own workers.

    @property
    def has_several_workers(self) -> bool:
        return len(self.locks) > 1

    def is_called_by_worker(self) -> bool:
        return self._workers is not None and self._workers.include_current_thread()

    def paused(self) -> AbstractContextManager[Any]:
        """Hold off other callers' tasks, which rebind parts of the model while they run."""
        with ExitStack() as stack:
            for lock in self.locks.values():
                stack.enter_context(lock)
            return stack.pop_all()

    def run_on_workers(
        self, schedule: Schedule, perform: Callable[[Action], None], state: ThreadState
    ) -> None:
        if self._workers is None or self._workers.forked:
            self._workers = Workers(self.devices)
        streams = self.transport.streams
        current = [streams.current(device) for device in self.locks if streams.handles(device)]

        @contextmanager
        def settings() -> Iterator[None]:
            with state.applied(), ExitStack() as stack:
                for stream in current:
                    stack.enter_context(streams.using(stream))
                yield

        self._workers.run(schedule, perform, settings)
