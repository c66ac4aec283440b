"""The inside of a rival's process: it answers requests until the other end closes."""

import os
import pickle
import signal
import sys
import time
import traceback
from functools import cached_property
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter.bench.case import Job, Trial, Unavailable
from pipe_adapter.bench.memory import MemoryUse, gpus_among, measure_memory
from pipe_adapter.bench.rivals import Rival


class Failed(Exception):
    """A rival raised an error, died or computed something else."""


class Requests:
    def __init__(self, rival: Rival, trial: Trial) -> None:
        self._setup = rival.setup
        self._trial = trial
        self._case = trial.case
        # A process of one stage must not start up the other stages' GPUs.
        own = trial.case.devices[trial.rank : trial.rank + 1 if rival.process_per_stage else None]
        self._gpus = gpus_among(own)

    @cached_property
    def _job(self) -> Job:
        _age_the_allocator()
        return self._setup(self._trial)

    def values(self) -> dict[str, Tensor]:
        """One step's loss and gradients, as far as this process has them."""
        found = {"the loss" if self._case.pipelined else "the mask": self._job.step()}
        for name, parameter in self._job.model.named_parameters():
            found[f"the gradient of {name}"] = parameter.grad
        return {name: value.detach().cpu() for name, value in found.items() if value is not None}

    def time(self, steps: int) -> float:
        step, parameters = self._job.step, list(self._job.model.parameters())
        start = self._clock()
        for _ in range(steps):
            for parameter in parameters:
                parameter.grad = None
            step()
        elapsed = self._clock() - start
        _wait_until_idle()
        return elapsed

    def memory(self) -> MemoryUse:
        return measure_memory(self._setup, self._trial, self._gpus)

    def _clock(self) -> float:
        for gpu in self._gpus:
            accelerator.synchronize(gpu)
        return time.perf_counter()


def _age_the_allocator() -> None:
    """Free one large block, as any long run soon has, so that glibc keeps freed memory for reuse.

    Until then it gives memory back or not by the luck of the heap's layout, and an unlucky
    rival pays for page faults in every step. glibc adapts only to blocks below 32 MiB.
    """
    torch.empty(31 << 20, dtype=torch.uint8)


def _wait_until_idle(pause: float = 0.005, tries: int = 60) -> None:
    """OpenMP's threads spin for up to 0.2 s after their work, which would slow the next rival."""
    for _ in range(tries):
        before = time.process_time()
        time.sleep(pause)
        if time.process_time() - before < pause / 5:
            return


def _answer(requests: Requests, name: str, arguments: tuple[int, ...]) -> object:
    try:
        return getattr(requests, name)(*arguments)
    except Unavailable as error:
        return error
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return Failed(f"{type(error).__name__}: {error} ({place.filename}:{place.lineno})")


def serve(connection: Connection, rival: Rival, trial: Trial) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles Ctrl-C, and ends us.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, TP_SOCKET_IFNAME=loopback)
    torch.set_num_threads(trial.threads)
    torch.set_grad_enabled(trial.case.backward)
    requests = Requests(rival, trial)
    try:
        while True:
            # send() would pass tensors through /dev/shm, which is tiny in a container.
            connection.send_bytes(pickle.dumps(_answer(requests, *connection.recv())))
    except (EOFError, OSError):
        os._exit(0)  # The parent is gone, and an old Pipe may hang in an orderly exit.
