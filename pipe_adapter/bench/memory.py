"""Measure a job's memory, over all the threads of this process."""

import ctypes
import gc
import os
import re
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from pipe_adapter._utils import accelerator
from pipe_adapter.bench.case import Job, Trial, Unavailable

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # From glibc's malloc.h.
_SMALL_BYTES = 16 << 10
_PROBE_BYTES = 16 << 20


@dataclass(frozen=True)
class MemoryUse:
    """Bytes."""

    activations: int  # The most that a step adds to the weights, the gradients and the batch.
    total: int  # The most that a step holds, those included.
    idle: int  # What stays between steps, once the gradients are dropped.


class CpuMeter:
    """The kernel's count of resident pages, with malloc told to give freed tensors back at once.

    torch's profiler and dispatch modes would see tensors exactly, but they are blind to other
    threads or make ``Pipe`` run in one, and so they would measure another program.
    """

    def __init__(self) -> None:
        # MKL would keep its scratch space, so each thread's would count long after its use.
        os.environ["MKL_DISABLE_FAST_MM"] = "1"
        try:
            self._libc = ctypes.CDLL("libc.so.6")
            self._libc.mallopt(_M_MMAP_THRESHOLD, _SMALL_BYTES)
            self._libc.mallopt(_M_TRIM_THRESHOLD, _SMALL_BYTES)
            self._check()
        except OSError as error:
            raise Unavailable(f"on the CPU that needs Linux with glibc ({error})") from None

    def _check(self) -> None:
        before = self.restart()
        torch.ones(_PROBE_BYTES, dtype=torch.uint8)
        rise = self.peak() - before
        fall = self.peak() - self.restart()
        if min(rise, fall) < 0.9 * _PROBE_BYTES:
            raise Unavailable("this process's allocator does not give freed tensors back")

    def restart(self) -> int:
        """Forget the peak so far, and return what is in use now."""
        gc.collect()
        self._libc.malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
        return self._read("VmRSS")

    def peak(self) -> int:
        return self._read("VmHWM")

    @staticmethod
    def _read(name: str) -> int:
        found = re.search(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())
        if not found:
            raise OSError(f"/proc/self/status has no {name}")
        return int(found[1]) << 10


class GpuMeter:
    """torch's own count of allocated bytes, summed over the GPUs."""

    def __init__(self, gpus: Sequence[torch.device]) -> None:
        self._gpus = gpus

    def restart(self) -> int:
        gc.collect()
        for gpu in self._gpus:
            accelerator.reset_peak(gpu)
        return sum(map(accelerator.allocated_bytes, self._gpus))

    def peak(self) -> int:
        return sum(map(accelerator.peak_bytes, self._gpus))


def gpus_among(devices: Sequence[str]) -> list[torch.device]:
    return list(filter(accelerator.has_streams, map(torch.device, dict.fromkeys(devices))))


def _rehearse(setup: Callable[[Trial], Job], trial: Trial) -> None:
    """First steps import modules and page code in. Have that done, and leave nothing else."""
    case = trial.case
    chunks = min(case.microbatches, max(2, len(case.balance)))  # A few run the same code as all.
    short = replace(case, chunks=chunks, batch=chunks * case.microbatch_rows)
    job = setup(replace(trial, case=short))
    job.step()
    job.step()  # Adding to gradients is other code than making them.
    # A worker thread holds its last task, and so the layers, until it ends. That takes a moment,
    # and the workers of torch's old Pipe never end. So empty the layers, and wait a little.
    job.model.zero_grad(set_to_none=True)
    with torch.no_grad():
        for tensor in (*job.model.parameters(), *job.model.buffers()):
            tensor.set_()  # type: ignore[call-overload]  # torch's stubs lack this form.
    layers = weakref.WeakSet(job.model.modules())
    del job
    for _ in range(20):
        gc.collect()
        time.sleep(0.02)
        if not layers:
            return


def measure_memory(
    setup: Callable[[Trial], Job], trial: Trial, gpus: Sequence[torch.device]
) -> MemoryUse:
    """Call this in a new process: it slows the allocator down for good."""
    gc.freeze()  # Each collection would walk all of torch's objects.
    meter = GpuMeter(gpus) if gpus else CpuMeter()
    _rehearse(setup, trial)
    floor = meter.restart()

    job = setup(trial)
    for _ in range(trial.case.warmup):
        job.model.zero_grad(set_to_none=True)
        job.step()
    job.model.zero_grad(set_to_none=True)
    idle = meter.restart()
    job.step()
    total = meter.peak()

    with_gradients = meter.restart()
    job.step()
    activations = meter.peak() - with_gradients
    return MemoryUse(max(activations, 0), max(total - floor, 0), max(idle - floor, 0))
