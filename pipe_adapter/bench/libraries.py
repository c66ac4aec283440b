"""Other libraries' ways to split a model in one process, each set up as a job."""

import logging
import sys
import warnings
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import nn

import pipe_adapter
from pipe_adapter.bench.case import Job, Trial, Unavailable
from pipe_adapter.bench.jobs import loop, model_of
from pipe_adapter.blocks.assignment import assign_stages
from pipe_adapter.blocks.finding import find_blocks, parents
from pipe_adapter.model.balance import cut
from pipe_adapter.model.devices import physical


def _imported(name: str) -> Any:
    try:
        return import_module(name)
    except Exception as error:  # A frozen library can break in any way on a new torch.
        raise Unavailable(f"cannot import {name} ({error})") from None


def _real_library(name: str, pipe_class: str) -> tuple[Any, ModuleType]:
    """Import an old library's Pipe and its skip module, and never our stand-ins for them."""
    if "pipe_adapter.compat.hook" in sys.modules:
        pipe_adapter.uninstall()
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.")  # Deprecations, each start.
    skip, found = _imported(f"{name}.skip"), getattr(_imported(name), pipe_class)
    if any(base.__module__.startswith("pipe_adapter.") for base in found.__mro__):
        raise Unavailable(f"{name} is served by pipe_adapter, not by the real library")
    return found, skip


def old_pipe(library: str, name: str, trial: Trial) -> Job:
    pipe_class, skip = _real_library(library, name)
    case, model = trial.case, model_of(trial.case, skip)
    pipe = pipe_class(
        model, case.balance, devices=case.devices, chunks=case.chunks, checkpoint=case.checkpoint
    )
    return loop(case, model, pipe, case.devices)


@cache
def _start_rpc(rendezvous: str) -> None:
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, num_worker_threads=1)
    rpc.init_rpc("bench", rank=0, world_size=1, rpc_backend_options=options)


def torch_pipe(trial: Trial) -> Job:
    pipe_class, skip = _real_library("torch.distributed.pipeline.sync", "Pipe")
    with_device = import_module(pipe_class.__module__).WithDevice
    _start_rpc(trial.rendezvous)
    case, model = trial.case, model_of(trial.case, skip)
    stages = [nn.Sequential(*layers) for layers in cut(list(model), case.balance)]
    devices = [physical(torch.device(device)) for device in case.devices]
    placed = nn.Sequential(*map(with_device, stages, devices))
    pipe = pipe_class(placed, chunks=case.chunks, checkpoint=case.checkpoint)
    return loop(case, model, lambda x: pipe(x).local_value(), case.devices)


def dispatched(trial: Trial) -> Job:
    """What ``device_map`` does: the whole batch goes through one device after another."""
    accelerate = _imported("accelerate")
    case, model = trial.case, model_of(trial.case)
    blocks = find_blocks(model)
    stages = assign_stages(model, blocks, case.balance)
    above = {"", *(parent for block in blocks for parent in parents(block))}
    device_map = {
        name: str(physical(torch.device(case.devices[stage])))
        for name, stage in stages.items()
        if name not in above and name.rpartition(".")[0] in above
    }
    # With one device, as on the CPU, it would leave out the hooks that it has on several.
    logging.getLogger("accelerate").setLevel(logging.ERROR)  # It would call the CPU offloading.
    accelerate.dispatch_model(model, device_map, force_hooks=True)
    return loop(case, model, model, case.devices)
