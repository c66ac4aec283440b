"""One long-lived thread for each device, and a schedule's run on them."""

import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from pipe_adapter.schedules import Action, Schedule

_Job = tuple[Callable[[], None], threading.Event]


class Workers:
    """The threads end when this object is collected, or when the interpreter exits."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = list(devices)
        self._inboxes: dict[torch.device, SimpleQueue[_Job | None]] = {
            device: SimpleQueue() for device in devices
        }
        self._threads = [
            threading.Thread(target=_serve, args=(inbox,), name=f"pipe-adapter {d}", daemon=True)
            for d, inbox in self._inboxes.items()
        ]
        self._submitting = threading.Lock()
        self._pid = os.getpid()
        for thread in self._threads:
            thread.start()
        weakref.finalize(self, _stop, list(self._inboxes.values()), self._threads)

    @property
    def forked(self) -> bool:
        """Whether this is a child process, to which threads do not carry over."""
        return self._pid != os.getpid()

    def include_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def run(
        self,
        schedule: Schedule,
        perform: Callable[[Action], None],
        settings: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        """Perform every action on its stage's worker, inside ``settings()``; or raise the error."""
        execution = _Execution(schedule, self._devices, perform, settings)
        finished = []
        try:
            # Calls from several threads reach all workers in one order, so none waits in a circle.
            with self._submitting:
                for device, inbox in self._inboxes.items():
                    event = threading.Event()
                    inbox.put((partial(execution.work, device), event))
                    finished.append(event)
            for event in finished:
                event.wait()
        except BaseException as interrupt:
            # A running layer cannot be stopped, and may have state of the model rebound.
            execution.fail(interrupt)
            for event in finished:
                event.wait()
            execution.errors.clear()
            raise
        finally:
            execution.restore_default_thread_count()
        if execution.errors:
            del execution.errors[1:]
            raise execution.errors.pop()  # Popped, so that no cycle keeps activations alive.


def _serve(inbox: SimpleQueue[_Job | None]) -> None:
    while (job := inbox.get()) is not None:
        work, finished = job
        work()
        del job, work  # An idle worker must keep neither the pipe nor its tensors alive.
        finished.set()


def _stop(inboxes: list[SimpleQueue[_Job | None]], threads: list[threading.Thread]) -> None:
    for inbox in inboxes:
        inbox.put(None)
    for thread in threads:
        if thread is not threading.current_thread():
            thread.join(timeout=1)  # A daemon that is still in C++ at exit would abort the process.


class _Execution:
    """One schedule's run. A worker sleeps until its bell rings, then looks at what is done."""

    def __init__(
        self,
        schedule: Schedule,
        devices: Sequence[torch.device],
        perform: Callable[[Action], None],
        settings: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.errors: list[BaseException] = []
        self._failed = False
        self._schedule = schedule
        self._devices = devices
        self._perform = perform
        self._settings = settings
        self._done: set[Action] = set()
        self._bells: dict[torch.device, SimpleQueue[None]] = {d: SimpleQueue() for d in devices}
        self._cores = torch.get_num_threads()
        self._cpu_workers = sum(device.type == "cpu" for device in self._bells)
        self._changed_thread_count = False

    def work(self, device: torch.device) -> None:
        try:
            self._take_share_of_cores(device)
            with self._settings():
                self._follow_schedule(device)
                # Leaving autocast empties a cache that some torch versions share among threads.
                self._wait(device, lambda: len(self._done) == len(self._schedule))
        except BaseException as error:
            self.fail(error)

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self._failed = True
        self._ring_all()

    def _follow_schedule(self, device: torch.device) -> None:
        stages = range(len(self._devices))
        mine = {stage for stage in stages if self._devices[stage] == device}
        for action in self._schedule:
            if action.stage not in mine:
                continue
            needed = action.needs
            if needed.stage in stages:
                self._wait(device, partial(self._done.__contains__, needed))
            if self._failed:
                return
            self._perform(action)
            self._done.add(action)
            if (receiver := 2 * action.stage - needed.stage) in stages:
                self._bells[self._devices[receiver]].put(None)
        self._ring_all()

    def _wait(self, device: torch.device, ready: Callable[[], bool]) -> None:
        while not (self._failed or ready()):
            self._bells[device].get()

    def _ring_all(self) -> None:
        for bell in self._bells.values():
            bell.put(None)

    def _take_share_of_cores(self, device: torch.device) -> None:
        share = max(1, self._cores // self._cpu_workers) if device.type == "cpu" else self._cores
        if torch.get_num_threads() != share:
            self._changed_thread_count = True
            torch.set_num_threads(share)

    def restore_default_thread_count(self) -> None:
        # A thread count belongs to its thread, but the last one set is what new threads start with.
        if self._changed_thread_count:
            torch.set_num_threads(self._cores)
