"""Run a test's body on every rank of a group of real processes."""

import functools
import gc
import importlib
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

from pipe_adapter._utils.torch_compat import TORCH_VERSION

needs_pipelining = pytest.mark.skipif(TORCH_VERSION < (2, 10), reason="needs torch 2.10 or later")
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if os.uname().sysname == "Darwin" else "lo"}

# Forked from a server that has imported these, a rank starts in milliseconds.
_PRELOAD = [
    "pipe_adapter.distributed.torch_schedule",
    "torch.distributed.checkpoint",
    "torch._dynamo",
    __name__,
]
_shared = {}


class Ranks:
    def __init__(self, size):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_PRELOAD)
        self._folder = tempfile.TemporaryDirectory()
        self._lines, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (rank, size, f"{self._folder.name}/store", theirs)
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._lines.append(ours)
            theirs.close()

    def run(self, function, **kwargs):
        """Each rank's result, or None if it died. An exception on any rank fails the test."""
        for line in self._lines:
            line.send((function.__module__, function.__name__, kwargs))
        results, faults, deadline = {}, [], time.monotonic() + 120
        while waiting := [line for line in self._lines if line not in results]:
            ready = wait(waiting, max(0, deadline - time.monotonic()))
            if not ready:
                faults.append(f"ranks {[self._lines.index(line) for line in waiting]} hang")
                break
            for line in ready:
                try:
                    results[line], fault = line.recv()
                except (EOFError, ConnectionError):
                    results[line] = fault = None
                if fault:
                    faults.append(f"rank {self._lines.index(line)}: {fault}")
                    deadline = min(deadline, time.monotonic() + 2)
        if faults:
            pytest.fail("\n".join(faults), pytrace=False)
        return [results[line] for line in self._lines]

    def close(self):
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
        self._folder.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()


def run_on(size, function, **kwargs):
    """Run ``function`` on the lasting group of that size, which is replaced after a failure."""
    ranks = _shared.pop(size, None) or Ranks(size)
    try:
        results = ranks.run(function, **kwargs)
        assert None not in results, "a rank died"
    except BaseException:
        ranks.close()
        raise
    _shared[size] = ranks
    return [value for (value,) in results]


def on_ranks(size):
    def decorate(body):
        @functools.wraps(body)
        def test(**kwargs):
            run_on(size, body, **kwargs)

        return needs_pipelining(pytest.mark.slow(test))

    return decorate


def close_all():
    while _shared:
        _shared.popitem()[1].close()


def _serve(rank, size, store, line):
    os.environ.update(LOOPBACK, CUDA_VISIBLE_DEVICES="")
    torch.set_num_threads(1)
    if hasattr(os, "SCHED_BATCH"):  # gloo's thread spins if it preempts the one holding its lock.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    warnings.filterwarnings("error", module="tests|pipe_adapter")
    dist.init_process_group(
        "gloo", f"file://{store}", timedelta(seconds=100), world_size=size, rank=rank
    )
    while True:
        module, name, kwargs = line.recv()
        try:
            function = getattr(importlib.import_module(module), name)
            gc.collect()
            gc.freeze()  # As in conftest.py.
            torch.manual_seed(0)
            line.send(((getattr(function, "__wrapped__", function)(**kwargs),), None))
        except BaseException:
            line.send((None, traceback.format_exc()))
