"""Fixes to how a fairseq program starts, trains and ends."""

import ast
import atexit
import os
import threading
import time
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import cache
from queue import Empty
from typing import Any

from omegaconf import DictConfig, open_dict
from torch import Tensor

from pipe_adapter.fairseq.model import is_pipeline_model
from pipe_adapter.fairseq.patching import Original
from pipe_adapter.fairseq.placement import read_numbers
from pipe_adapter.fairseq.settings import LIST_FLAGS, as_flag, flag_for, is_pipeline_arch
from pipe_adapter.model.devices import CPU_VARIABLE, gpus_are_cpus

_SECONDS_TO_FINISH_A_BATCH = 10
_PIPELINE_FLAGS = (*LIST_FLAGS, "pipeline_chunks", "pipeline_checkpoint")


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


def share_pipeline_settings(original: Original, cfg: Any, main: Any, **kwargs: Any) -> Any:
    """Under Hydra, the model and the trainer each see only the keys of their own section."""
    flags, model = cfg.distributed_training, cfg.get("model")
    if isinstance(model, DictConfig) and is_pipeline_arch(model.get("_name")):
        if cfg.common.cpu:
            os.environ[CPU_VARIABLE] = "1"
        cfg.common.cpu = gpus_are_cpus()
        shared = Namespace(**{name: model.get(name) or flags[name] for name in _PIPELINE_FLAGS})
        _tidy_lists(shared)
        flags.update(vars(shared), pipeline_model_parallel=True)
        with open_dict(model):
            model.update(vars(shared))
            model.setdefault("num_embedding_chunks", 1)
            for name in ("max_source_positions", "max_target_positions"):
                model.setdefault(name, getattr(cfg.task, name, 1024))
    if flags.pipeline_model_parallel:  # The trainer takes the last device from it.
        flags.pipeline_devices = read_numbers(flags.pipeline_devices, "--pipeline-devices")
    return original(cfg, main, **kwargs)


def skip_the_gpu_count(original: Original, cfg: Any, *args: Any, **kwargs: Any) -> None:
    """fairseq shares a node's GPUs out among pipelines, even with one pipeline or no GPU."""
    if not cfg.pipeline_model_parallel:
        return original(cfg, *args, **kwargs)
    lists = [read_numbers(cfg[name], flag_for(name)) for name in LIST_FLAGS if "devices" in name]
    devices = len({device for numbers in lists for device in numbers or ()})
    is_launched = cfg.distributed_port > 0 or {"RANK", "WORLD_SIZE"} <= os.environ.keys()
    if not is_launched and cfg.distributed_world_size == devices:  # It counts devices.
        cfg.distributed_world_size = 1
    if not (gpus_are_cpus() or (cfg.distributed_world_size == 1 and cfg.distributed_port <= 0)):
        return original(cfg, *args, **kwargs)
    if not is_launched and cfg.distributed_world_size > 1:
        raise ValueError(
            f"--distributed-world-size {cfg.distributed_world_size} is not one pipeline's devices, "
            "and fairseq starts further pipelines only on GPUs.\nUse --distributed-world-size 1."
        )
    cfg.pipeline_model_parallel = False
    try:
        return original(cfg, *args, **kwargs)
    finally:
        cfg.pipeline_model_parallel = True


def clip_on_every_device(
    original: Original, params: Any, max_norm: float, *args: Any, **kwargs: Any
) -> Tensor:
    """fairseq multiplies the gradients of all devices by a factor that is on one."""
    params = [params] if isinstance(params, Tensor) else list(params)
    gradients = [p.grad for p in params if getattr(p, "grad", None) is not None]
    if max_norm <= 0 or len({gradient.device for gradient in gradients}) < 2:
        return original(params, max_norm, *args, **kwargs)
    norm = original(params, 0, *args, **kwargs)
    factor_on = cache((max_norm / (norm + 1e-6)).clamp(max=1).to)
    for gradient in gradients:
        gradient.detach().mul_(factor_on(gradient.device))
    return norm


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
