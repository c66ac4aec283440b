"""The process groups that pipes part, from their start to the end of the process."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.undo import Undo
from pipe_adapter.distributed.monitor import Monitor, News, hang_up

_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")

_worlds: "weakref.WeakKeyDictionary[Any, World]" = weakref.WeakKeyDictionary()


def join(*, names_devices: bool) -> "World":
    """The world of the default process group, which is started here if there is none."""
    if torch_compat.TORCH_VERSION < (2, 10) or not dist.is_available():
        raise RuntimeError(
            f"DistributedPipe needs torch 2.10 or later with torch.distributed, and this is torch "
            f"{torch.__version__}.\nUpgrade torch, or use pipe_adapter.Pipe in one process."
        )
    if ours := not dist.is_initialized():
        if missing := [name for name in _LAUNCH_VARIABLES if name not in os.environ]:
            raise RuntimeError(
                f"DistributedPipe runs one process for each stage, but {missing[0]} is not set.\n"
                "Start the script with torchrun --nproc-per-node STAGES script.py, or use "
                "pipe_adapter.Pipe in one process."
            )
        gpu = torch.device(accelerator.kind())
        may_use_gpus = accelerator.count() if names_devices else accelerator.default_count()
        backend = backend_for(gpu) if may_use_gpus else None
        dist.init_process_group(f"cpu:gloo,{gpu.type}:{backend}" if backend else "gloo")
    if dist.group.WORLD not in _worlds:
        _worlds[dist.group.WORLD] = world = World(owns_default_group=ours)
        weakref.finalize(dist.group.WORLD, world.close)  # At exit, at the latest.
    return _worlds[dist.group.WORLD]


def backend_for(device: torch.device) -> str | None:
    """The backend that sends tensors on ``device`` to other ranks, if this torch has one."""
    try:
        backend = accelerator.collective_backend(device)
    except ValueError:
        return None
    if backend == "gloo":  # It sends only the CPU's tensors.
        return backend if device.type == "cpu" else None
    return backend if dist.is_backend_available(backend) else None


class World:
    """Groups of our own, so that a pipe's messages never meet the script's."""

    def __init__(self, *, owns_default_group: bool) -> None:
        self.rank = dist.get_rank()
        self.size = dist.get_world_size()
        self._owns_default_group = owns_default_group
        self._process = os.getpid()
        self._timeout = torch_compat.timeout_of(dist.group.WORLD)
        self._groups: dict[tuple[Any, ...], Any] = {}
        self._aborted = self._timed_out = False
        self._failure: str | None = None
        self._monitor = Monitor(
            dist.new_group(backend="gloo", timeout=self._timeout), self._release
        )

    def start_groups(self, purpose: str, backend: str, members: Sequence[Sequence[int]]) -> None:
        """Start a group for each list of ranks. All ranks ask for all, in the same order."""
        for ranks in members:
            if (key := (purpose, backend, *ranks)) not in self._groups:
                with _without_watchdog():
                    group = dist.new_group(list(ranks), timeout=self._timeout, backend=backend)
                self._groups[key] = group if self.rank in ranks else None

    def group(self, purpose: str, backend: str, ranks: Sequence[int]) -> Any:
        """A group that was started. Ask each time, so that :meth:`close` can free it."""
        return self._groups[(purpose, backend, *ranks)]

    @contextmanager
    def communicating(self, describe: Callable[[int], str]) -> Iterator[None]:
        """An exception in here leaves the ranks out of step, so it must stop them all."""
        if self._failure is not None:
            raise _stopped(self._failure)
        try:
            self._check_not_aborted()
            yield
            self._check_not_aborted()
        except BaseException as error:
            if self._failure is not None:
                raise
            own = f"{describe(self.rank)} raised {type(error).__name__}: {error}"
            self._failure = self._monitor.stop_all(error, own, describe)
            if self._failure == own or not isinstance(error, Exception):
                raise
            raise _stopped(self._failure) from error

    @contextmanager
    def within_timeout(self) -> Iterator[None]:
        """Abort the GPUs' groups if the block outlasts the timeout, as their watchdog is off."""

        def give_up() -> None:
            self._timed_out = True
            self._release(News.LOST)

        timer = threading.Timer(self._timeout.total_seconds(), give_up)
        timer.daemon = True
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def _check_not_aborted(self) -> None:
        if self._timed_out:
            raise RuntimeError("Timed out waiting for the GPUs' process groups")
        if self._aborted:  # An aborted collective returns as if it had done its work.
            raise RuntimeError("the GPUs' process groups were aborted")

    def _release(self, news: News) -> None:
        """End this rank's waits for others, and theirs for it. Any thread may call this."""
        if news == News.STOPPED:  # gloo finds a lost peer itself, if it needs that one.
            for group in self._started(on_gpus=False):
                hang_up(group)
        if not self._aborted and (groups := self._started(on_gpus=True)):
            self._aborted = True
            # All at once: one abort waits for the GPU, which another group's kernel may hold.
            threads = [threading.Thread(target=group.abort) for group in groups]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()

    def _started(self, *, on_gpus: bool) -> list[Any]:
        items = list(self._groups.items())
        return [g for (_, kind, *_), g in items if g is not None and (kind != "gloo") == on_gpus]

    def close(self) -> None:
        """Destroy the groups. A thread of gloo's that outlives Python aborts the process."""
        if os.getpid() != self._process:
            return
        self._monitor.close()
        # After a traceback the other ranks go on, and destroying a GPU's group would wait for them.
        if hasattr(sys, "last_value") and not self._aborted:
            for group in self._started(on_gpus=True):
                group.abort()
        self._failure = self._failure or "its process groups were destroyed"
        while self._groups:
            if (group := self._groups.popitem()[1]) is not None:
                with suppress(ValueError):  # The script has destroyed all groups.
                    dist.destroy_process_group(group)
        if self._owns_default_group and _worlds.get(dist.group.WORLD or self) is self:
            dist.destroy_process_group()


@contextmanager
def _without_watchdog() -> Iterator[None]:
    """NCCL's groups read this when they are made. torch allows us to abort only one that has 0.

    With the 1 that torchrun sets, the watchdog would end the process before it could say why.
    """
    undo = Undo()
    try:
        undo.bind([(os.environ, "TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")])
        yield
    finally:
        undo.unwind()


def _stopped(failure: str) -> RuntimeError:
    return RuntimeError(
        f"The pipeline has stopped, because {failure.rstrip('.')}.\n"
        "See that rank's output, and restart all processes from the last checkpoint."
    )
