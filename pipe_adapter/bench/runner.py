"""Start a rival in processes of its own, and ask it for its numbers, its time or its memory.

Rivals in one process would share a heap, thread pools and the garbage collector, and a thread
keeps the thread count that it first saw.
"""

import multiprocessing
import sys
import tempfile
from contextlib import suppress
from dataclasses import astuple
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from torch import Tensor

from pipe_adapter._utils.torch_compat import LATE_IMPORTS
from pipe_adapter.bench import child
from pipe_adapter.bench.case import Case, Trial
from pipe_adapter.bench.child import Failed
from pipe_adapter.bench.labels import find_rival
from pipe_adapter.bench.memory import MemoryUse


def _context() -> Any:
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    # The server imports torch once and computes nothing, so each fork is quick and clean.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([child.__name__, *LATE_IMPORTS])
    return context


class Runner:
    """A started rival. Its requests raise ``Unavailable`` or ``Failed``; then close it."""

    def __init__(self, case: Case, label: str, threads: int) -> None:
        rival, case = find_rival(case, label)
        self.threads = threads
        self._folder = tempfile.TemporaryDirectory(prefix="pipe-adapter-bench-")
        self._processes: dict[Any, Any] = {}  # By connection.
        rendezvous = Path(self._folder.name, "rendezvous").as_uri()
        context = _context()
        for rank in range(len(case.balance) if rival.process_per_stage else 1):
            ours, theirs = context.Pipe()
            trial = Trial(case, threads, rank, rendezvous)
            process = context.Process(target=child.serve, args=(theirs, rival, trial), daemon=True)
            process.start()
            theirs.close()
            self._processes[ours] = process

    def values(self) -> dict[str, Tensor]:
        """The loss and the gradients of one step."""
        return {name: value for part in self._ask("values") for name, value in part.items()}

    def time(self, steps: int) -> float:
        """The seconds that ``steps`` steps take."""
        return max(self._ask("time", steps))

    def memory(self) -> MemoryUse:
        """Ask a new runner, and ask it nothing else."""
        return MemoryUse(*map(sum, zip(*map(astuple, self._ask("memory")), strict=True)))

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()
        while self._processes:
            connection, process = self._processes.popitem()
            process.join()
            connection.close()
        self._folder.cleanup()

    def _ask(self, name: str, *arguments: int) -> list[Any]:
        for connection in self._processes:
            with suppress(OSError):  # If the process has died, the answer says so.
                connection.send((name, arguments))
        # Take answers as they come: after one process's error, the others may wait for ever.
        answers: dict[Any, Any] = {}
        while pending := [c for c in self._processes if c not in answers]:
            for connection in wait(pending):
                answers[connection] = self._receive(connection)
        return [answers[connection] for connection in self._processes]

    def _receive(self, connection: Any) -> Any:
        try:
            answer = connection.recv()
        except (EOFError, OSError):
            process = self._processes[connection]
            process.join()
            hint = ", as when memory runs out" if process.exitcode == -9 else ""
            raise Failed(f"its process ended with status {process.exitcode}{hint}") from None
        if isinstance(answer, Exception):
            raise answer
        return answer
