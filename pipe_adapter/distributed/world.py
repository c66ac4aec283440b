"""The process groups that pipes share, and what to do when a process is lost."""

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from pipe_adapter._utils import torch_compat

_UNUSED_TAG = 2**30
_PATIENCE = 0.5  # Seconds.
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_worlds: "WeakKeyDictionary[Any, World]" = WeakKeyDictionary()


def join() -> "World":
    """The world of the default process group, which is started here if there is none."""
    if torch_compat.TORCH_VERSION < (2, 10) or not dist.is_available():
        raise RuntimeError(
            f"DistributedPipe needs torch 2.10 or later with torch.distributed, and this is torch "
            f"{torch.__version__}.\nUpgrade torch, or use pipe_adapter.Pipe in one process."
        )
    if not dist.is_initialized():
        if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
            raise RuntimeError(
                f"DistributedPipe runs one process for each stage, but {missing[0]} is not set.\n"
                "Start the script with torchrun --nproc-per-node STAGES script.py, or use "
                "pipe_adapter.Pipe in one process."
            )
        dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    if dist.group.WORLD not in _worlds:
        _worlds[dist.group.WORLD] = World()
    return _worlds[dist.group.WORLD]


class World:
    """Groups of our own, so that a pipe's messages never meet the script's."""

    def __init__(self) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._timeout = torch_compat.timeout_of(dist.group.WORLD)
        self._groups: dict[tuple[Any, ...], Any] = {}
        self._failure: str | None = None
        # Nothing is ever sent here, so a connection closes only when its process ends.
        self._pulse: Any = dist.new_group(backend="gloo", timeout=self._timeout)

    def group(self, purpose: str, backend: str, teams: Sequence[Sequence[int]]) -> Any:
        """The group of the team that has this rank, or None. All ranks ask in the same order."""
        own = None
        for ranks in teams:
            key = (purpose, backend, *ranks)
            if key not in self._groups:
                made = dist.new_group(list(ranks), timeout=self._timeout, backend=backend)
                self._groups[key] = made if self.rank in ranks else None
            own = self._groups[key] if self.rank in ranks else own
        return own

    @contextmanager
    def communicating(self, describe: Callable[[int], str]) -> Iterator[None]:
        """An exception in here leaves the ranks out of step, so it must stop them all."""
        if self._failure is not None:
            raise _stopped(self._failure)
        try:
            yield
        except BaseException as error:
            if self._failure is not None:
                raise
            lost = self._lost(patience=_PATIENCE if isinstance(error, RuntimeError) else 0)
            own = f"{describe(self.rank)} raised {type(error).__name__}: {error}"
            verdict = f"{' and '.join(map(describe, lost))} exited or was killed" if lost else own
            self._failure = self._first(verdict)
            self._hang_up()
            if self._failure == own or not isinstance(error, Exception):
                raise
            raise _stopped(self._failure) from error

    def _lost(self, patience: float) -> list[int]:
        """The ranks whose processes have ended. Their connections do not all close at once."""
        deadline = time.monotonic() + patience
        while True:
            lost = [rank for rank in range(self.size) if rank != self.rank and self._is_gone(rank)]
            if lost or time.monotonic() >= deadline:
                return lost
            time.sleep(patience / 10)

    def _is_gone(self, rank: int) -> bool:
        try:
            self._listen(self._pulse, rank)
        except RuntimeError:
            return True
        return False

    def _first(self, verdict: str) -> str:
        """The verdict of the rank that noticed first. The others see only its consequences."""
        try:
            return self._pulse.get_group_store().compare_set("failure", "", verdict).decode()
        except RuntimeError:  # The store lived in the process that is gone.
            return verdict

    def _hang_up(self) -> None:
        """Free every rank that waits for this one, even if this process lives on."""
        for (_, backend, *ranks), group in self._groups.items():
            if group is None:
                continue
            if backend != "gloo":
                group.abort()
                continue
            # gloo has no abort, but it closes all of a group's connections when a wait times out.
            for peer in set(ranks) - {self.rank}:
                with suppress(RuntimeError):
                    self._listen(group, peer).wait(timedelta(milliseconds=1))

    @staticmethod
    def _listen(group: Any, rank: int) -> Any:
        return dist.irecv(torch.empty(1, device="cpu"), rank, group, _UNUSED_TAG)


def _stopped(failure: str) -> RuntimeError:
    return RuntimeError(
        f"The pipeline has stopped, because {failure.rstrip('.')}.\n"
        "See that rank's output, and restart all processes from the last checkpoint."
    )
