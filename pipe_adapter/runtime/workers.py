"""One long-lived thread for each device, and a schedule's run on them.

The caller takes no lock. It hands the whole run to the first worker in one step, and then only
waits, so Ctrl-C can land anywhere. That worker passes the run on, which also brings calls from
several threads to all workers in one order: none can wait in a circle.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch

from pipe_adapter.runtime.task import ThreadState
from pipe_adapter.schedules import Action, Schedule

Job = Callable[[], Callable[[], None] | None]
"""Work for a worker. What it returns is called once the worker has let go of the job."""


Perform = Callable[[Action], None]

Setting = Callable[[torch.device], AbstractContextManager[Any]]
"""Gives a device's worker the caller's settings."""


class Workers:
    """The threads end when this object is collected, or when the interpreter exits."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = tuple(devices)
        self._inboxes: dict[torch.device, SimpleQueue[Job | None]] = {
            device: SimpleQueue() for device in devices
        }
        self._threads = [
            threading.Thread(target=serve, args=(inbox,), name=f"pipe-adapter {d}", daemon=True)
            for d, inbox in self._inboxes.items()
        ]
        self._pid = os.getpid()
        weakref.finalize(self, stop, list(self._inboxes.values()), self._threads)
        for thread in self._threads:
            thread.start()

    @property
    def forked(self) -> bool:
        """Whether this is a child process, to which threads do not carry over."""
        return self._pid != os.getpid()

    def include_current_thread(self) -> bool:
        return threading.current_thread() in self._threads

    def submit(self, device: torch.device, job: Job) -> None:
        """Have a worker do ``job``, which must not raise, without waiting for it."""
        self._inboxes[device].put(job)

    def run(
        self,
        schedule: Schedule,
        perform: Perform,
        prepare: Perform | None,
        setting: Setting,
        state: ThreadState,
    ) -> None:
        """Do every action on its stage's worker, or raise the first error.

        ``prepare`` is called before an action waits for its input, and ``perform`` after that.
        """
        execution = _Execution(_assign(schedule, self._devices), perform, prepare, setting, state)
        start = functools.partial(execution.start, self._inboxes)
        try:
            self.submit(self._devices[0], start)
            execution.join()
            execution.restore_default_thread_count()
        except BaseException as interrupt:
            # A running layer cannot be stopped, and may have state of the model rebound.
            execution.fail(interrupt)
            self.submit(self._devices[0], start)  # It may not have been; a second does nothing.
            execution.join()
            execution.restore_default_thread_count()
            execution.errors.clear()
            raise
        if execution.errors:
            del execution.errors[1:]
            raise execution.errors.pop()  # Popped, so that no cycle keeps activations alive.


def serve(inbox: SimpleQueue[Job | None]) -> None:
    while (job := inbox.get()) is not None:
        afterwards = job()
        del job  # An idle worker must keep neither the pipe nor its tensors alive.
        if afterwards is not None:
            afterwards()


def stop(inboxes: list[SimpleQueue[Job | None]], threads: list[threading.Thread]) -> None:
    for inbox in inboxes:
        inbox.put(None)
    for thread in threads:
        if thread.is_alive() and thread is not threading.current_thread():
            thread.join(timeout=1)  # A daemon that is still in C++ at exit would abort the process.


class _Assignment(NamedTuple):
    action: Action
    needs: Action | None
    """What another worker must have done first."""
    wakes: torch.device | None
    """The other worker that needs this."""


@functools.lru_cache(maxsize=64)
def _assign(
    schedule: Schedule, devices: tuple[torch.device, ...]
) -> dict[torch.device, list[_Assignment]]:
    planned = set(schedule)
    crossing = {
        action: action.needs
        for action in schedule
        if action.needs in planned and devices[action.needs.stage] != devices[action.stage]
    }
    wakes = {needed: devices[action.stage] for action, needed in crossing.items()}
    parts: dict[torch.device, list[_Assignment]] = {device: [] for device in devices}
    for action in schedule:
        assignment = _Assignment(action, crossing.get(action), wakes.get(action))
        parts[devices[action.stage]].append(assignment)
    return parts


class _Execution:
    """One schedule's run.

    A worker blocks until another reports a finished task, then checks whether its input is ready.
    """

    def __init__(
        self,
        parts: dict[torch.device, list[_Assignment]],
        perform: Perform,
        prepare: Perform | None,
        setting: Setting,
        state: ThreadState,
    ) -> None:
        self.errors: list[BaseException] = []
        self._parts = parts
        self._perform, self._prepare = perform, prepare
        self._setting = setting
        self._state = state
        self._started = self._failed = False
        self._done: set[Action | torch.device] = set()
        self._wakeups: dict[torch.device, SimpleQueue[None]] = {d: SimpleQueue() for d in parts}
        self._finished: list[torch.device] = []
        self._caller_wakeup: SimpleQueue[None] = SimpleQueue()
        self._cores = torch.get_num_threads()
        self._cpu_workers = sum(device.type == "cpu" for device in parts)
        self._changed_thread_count = False

    def start(
        self, inboxes: dict[torch.device, SimpleQueue[Job | None]]
    ) -> Callable[[], None] | None:
        if self._started:
            return None
        self._started = True
        own, *others = inboxes
        for device in others:
            inboxes[device].put(functools.partial(self._work, device))
        return self._work(own)

    def join(self) -> None:
        while len(self._finished) < len(self._parts):
            self._caller_wakeup.get()

    def fail(self, error: BaseException) -> None:
        self.errors.append(error)
        self._failed = True
        self._wake_all()

    def _work(self, device: torch.device) -> Callable[[], None]:
        try:
            self._take_share_of_cores(device)
            with self._setting(device):
                self._state.variables.copy().run(self._follow_schedule, device)
        except BaseException as error:
            self.fail(error)
        return functools.partial(
            _report, device, self._finished, len(self._parts), self._caller_wakeup
        )

    def _follow_schedule(self, device: torch.device) -> None:
        perform, prepare = self._perform, self._prepare
        done, wakeup = self._done, self._wakeups[device]
        for action, needs, wakes in self._parts[device]:
            if prepare is not None and not self._failed:
                prepare(action)
            while needs is not None and needs not in done and not self._failed:
                wakeup.get()
            if self._failed:
                return
            perform(action)
            if wakes is not None:
                done.add(action)
                self._wakeups[wakes].put(None)
        # Leaving autocast empties a cache that some torch versions share among threads.
        if self._state.autocasting:
            done.add(device)
            self._wake_all()
            while not (done.issuperset(self._parts) or self._failed):
                wakeup.get()

    def _wake_all(self) -> None:
        for wakeup in self._wakeups.values():
            wakeup.put(None)

    def _take_share_of_cores(self, device: torch.device) -> None:
        share = max(1, self._cores // self._cpu_workers) if device.type == "cpu" else self._cores
        if torch.get_num_threads() != share:
            self._changed_thread_count = True
            torch.set_num_threads(share)

    def restore_default_thread_count(self) -> None:
        # A thread count belongs to its thread, but the last one set is what new threads start with.
        if self._changed_thread_count:
            torch.set_num_threads(self._cores)


def _report(
    device: torch.device, finished: list[torch.device], workers: int, wakeup: SimpleQueue[None]
) -> None:
    finished.append(device)
    if len(finished) == workers:
        wakeup.put(None)
