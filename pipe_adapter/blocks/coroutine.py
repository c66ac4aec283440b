"""Run a function on a thread of its own, a step at a time.

Greenlets would be lighter, but torch keeps grad mode, autocast and much else for each thread.
"""

import os
import threading
import weakref
from collections.abc import Callable
from queue import SimpleQueue

from pipe_adapter.runtime.workers import Job, serve, stop


class Cancelled(BaseException):
    """Unwinds a paused function. The model's own ``except Exception`` must not catch it."""


class Coroutine:
    """``function`` runs only while some other thread waits in :meth:`resume`."""

    def __init__(self, function: Callable[[], None], threads: "Threads", index: int) -> None:
        self._function: Callable[[], None] | None = function
        self._jobs = threads.jobs(index)
        # Repeated interrupts may have cut short the closing of the last one on this thread.
        if (earlier := threads.coroutines.get(index)) is not None:
            earlier.close()
        threads.coroutines[index] = self
        self._resumed: SimpleQueue[None] = SimpleQueue()
        self._paused: SimpleQueue[BaseException | None] = SimpleQueue()
        self._is_started = self._is_cancelled = False

    def resume(self) -> None:
        """Let the function go on until it pauses or ends, and raise what it raises."""
        if self._is_started:
            self._resumed.put(None)
        else:
            self._is_started = True
            self._jobs.put(self._run)
        errors = [self._paused.get()]
        if errors[0] is not None:
            raise errors.pop()  # type: ignore[misc]  # No local keeps a cycle of activations alive.

    def pause(self) -> None:
        """Called by the function, to wait for the next :meth:`resume`."""
        if not self._is_cancelled:
            self._paused.put(None)
            self._resumed.get()
        if self._is_cancelled:
            raise Cancelled

    def close(self) -> None:
        """Unwind the function if it has not ended, and wait until its thread is free."""
        self._is_cancelled = True
        if self._is_started and self._function is not None:
            self._resumed.put(None)
            is_free = threading.Event()
            self._jobs.put(is_free.set)
            is_free.wait()
        self._function = None
        self._paused = SimpleQueue()

    def _run(self) -> None:
        assert self._function is not None
        try:
            self._function()
        except BaseException as error:
            self._paused.put(error)
        else:
            self._paused.put(None)


_Jobs = SimpleQueue[Job | None]


class Threads:
    """A thread for each micro-batch. They outlive a call, as cuDNN keeps its plans by thread."""

    def __init__(self) -> None:
        self._queues: list[_Jobs] = []
        self._threads: list[threading.Thread] = []
        self.coroutines: weakref.WeakValueDictionary[int, Coroutine] = weakref.WeakValueDictionary()
        self._pid = os.getpid()
        weakref.finalize(self, stop, self._queues, self._threads)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Threads, ()

    def jobs(self, index: int) -> _Jobs:
        if self._pid != os.getpid():  # Threads do not carry over to a forked child.
            self._pid = os.getpid()
            del self._queues[:], self._threads[:]
            self.coroutines.clear()
        while len(self._queues) <= index:
            queue: _Jobs = SimpleQueue()
            name = f"pipe-adapter micro-batch {len(self._queues)}"
            self._threads.append(threading.Thread(None, serve, name, (queue,), daemon=True))
            self._threads[-1].start()
            self._queues.append(queue)
        return self._queues[index]
