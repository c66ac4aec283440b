"""Fixes to how a fairseq program starts, trains and ends."""

import ast
import atexit
import os
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from queue import Empty
from typing import Any

from pipe_adapter.fairseq.model import is_pipeline_model
from pipe_adapter.fairseq.patching import Original
from pipe_adapter.fairseq.placement import read_numbers
from pipe_adapter.fairseq.settings import LIST_FLAGS, as_flag, flag_for
from pipe_adapter.split.devices import CPU_VARIABLE, gpus_are_cpus

_SECONDS_TO_FINISH_A_BATCH = 10


def read_pipeline_flags(
    original: Original, parser: ArgumentParser, *args: Any, **kwargs: Any
) -> Any:
    """fairseq builds a loaded model from its saved flags alone, on the GPUs that trained it."""
    result = original(parser, *args, **kwargs)
    flags = result[0] if isinstance(result, tuple) else result
    try:
        given = _tidy_lists(flags)
    except ValueError as error:
        parser.error(str(error))
    if getattr(flags, "cpu", False):
        os.environ[CPU_VARIABLE] = "1"
    if getattr(flags, "pipeline_model_parallel", False):
        given["pipeline_model_parallel"] = True
        if gpus_are_cpus():
            flags.cpu = True
    if given and getattr(flags, "path", None):
        _override_saved_flags(flags, given)
    return result


def _tidy_lists(flags: Namespace) -> dict[str, Any]:
    """Check the lists, which fairseq hands to ``eval``, and return those that are there."""
    lists = {
        name: numbers
        for name in LIST_FLAGS
        if (numbers := read_numbers(getattr(flags, name, None), flag_for(name)))
    }
    if "pipeline_balance" in lists:
        lists.setdefault("pipeline_devices", list(range(len(lists["pipeline_balance"]))))
    given = {name: as_flag(numbers) for name, numbers in lists.items()}
    vars(flags).update(given)
    return given


def _override_saved_flags(flags: Namespace, given: dict[str, Any]) -> None:
    if all(any(half in name for name in given) for half in ("encoder", "decoder")):
        given = dict.fromkeys(LIST_FLAGS) | given  # Together they replace the saved placement.
    own = ast.literal_eval(getattr(flags, "model_overrides", "{}"))
    flags.model_overrides = repr(given | own)


def skip_the_gpu_count(original: Original, cfg: Any, *args: Any, **kwargs: Any) -> None:
    """fairseq shares a node's GPUs out among pipelines, even with one process or no GPU."""
    alone = cfg.distributed_world_size == 1 and cfg.distributed_port <= 0
    if not (cfg.pipeline_model_parallel and (alone or gpus_are_cpus())):
        return original(cfg, *args, **kwargs)
    cfg.pipeline_devices = read_numbers(cfg.pipeline_devices, "--pipeline-devices")
    cfg.pipeline_model_parallel = False
    try:
        return original(cfg, *args, **kwargs)
    finally:
        cfg.pipeline_model_parallel = True


def update_every_stage_in_fp16(original: Original, self: Any) -> None:
    """``--fp16`` flattens the parameters onto one GPU, and then updates only that GPU's."""
    if self.cfg.common.fp16 and is_pipeline_model(self.get_model()):
        self.cfg.common.fp16_no_flatten_grads = True
    original(self)


def stop_prefetching_at_exit(
    original: Original, self: Any, queue: Any, source: Any, max_len: int, *args: Any, **kwargs: Any
) -> None:
    """The thread that prefetches batches is a daemon, and aborts the process if exit finds it busy.

    Python ends such a thread by unwinding its stack when it next asks for the GIL. Within a torch
    call it asks in a C++ destructor, where unwinding calls ``std::terminate``.
    """
    # Registered late, so that it runs early: before the data loader's worker processes are ended.
    atexit.unregister(_stop_prefetching)
    atexit.register(_stop_prefetching, type(self))
    original(self, queue, source, max_len, *args, **kwargs)


def _stop_prefetching(kind: Any) -> None:
    deadline = time.monotonic() + _SECONDS_TO_FINISH_A_BATCH
    for thread in threading.enumerate():
        if isinstance(thread, kind):
            _stop(thread, deadline)


def _stop(consumer: Any, deadline: float) -> None:
    consumer._max_len = 0
    while consumer.is_alive() and time.monotonic() < deadline:
        with suppress(Empty):
            consumer._queue.get(timeout=0.01)  # It may be waiting for room.
