"""The ways to run a model, or to make a mask. One entry adds a rival.

A rival's ``setup`` runs in a process of its own, so it may change anything there.
"""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import pipe_adapter
from pipe_adapter.bench.case import MASK, Case, Job, Trial, Unavailable
from pipe_adapter.bench.distributed import by_hand, distributed_pipe
from pipe_adapter.bench.workloads import WORKLOADS
from pipe_adapter.split.balance import cut
from pipe_adapter.split.devices import physical


@dataclass(frozen=True)
class Rival:
    setup: Callable[[Trial], Job]  # It is pickled, so no lambda.
    pipeline: bool = True  # It has a checkpoint mode.
    whole_batch: bool = False  # It makes no micro-batches, so batch norm gives other numbers.
    process_per_stage: bool = False
    default: bool = True  # It runs unless the user names the rivals.


def _model(trial: Trial, skip: ModuleType | None = None) -> nn.Sequential:
    return WORKLOADS[trial.case.model].make_model(trial.case.sizes, skip)


def _data(trial: Trial, devices: list[str]) -> tuple[Tensor, Tensor, Callable[..., Tensor]]:
    """The input on the first device, the target on the last, and the loss function."""
    workload = WORKLOADS[trial.case.model]
    x, target = workload.make_data(trial.case.batch, trial.case.sizes)
    return x.to(devices[0]), target.to(devices[-1]), workload.loss


def _loop(trial: Trial, model: nn.Module, call: Callable[..., Tensor], devices: list[str]) -> Job:
    """The step that users write, whichever Pipe they call."""
    x, target, loss_fn = _data(trial, devices)

    def step() -> Tensor:
        loss = loss_fn(call(x), target)
        if trial.case.backward:
            loss.backward()
        return loss

    return Job(step, model)


def plain(trial: Trial) -> Job:
    model = _model(trial).to(trial.case.devices[0])
    return _loop(trial, model, model, trial.case.devices[:1])


def plain_chunks(trial: Trial) -> Job:
    case = trial.case
    model = _model(trial).to(case.devices[0])
    x, target, loss_fn = _data(trial, case.devices[:1])

    def accumulate(rows: Tensor, wanted: Tensor) -> Tensor:
        loss = loss_fn(model(rows), wanted) * (len(rows) / case.batch)
        if case.backward:
            loss.backward()
        return loss.detach()

    def step() -> Tensor:
        losses = map(accumulate, x.chunk(case.chunks), target.chunk(case.chunks))
        return torch.stack(list(losses)).sum()

    return Job(step, model)


def _wrap(pipe_class: Any, trial: Trial, model: nn.Sequential, devices: list[str]) -> Any:
    case = trial.case
    return pipe_class(
        model, case.balance, devices=devices, chunks=case.chunks, checkpoint=trial.checkpoint
    )


def _devices(trial: Trial, serial: bool) -> list[str]:
    devices = trial.case.devices
    return devices[:1] * len(devices) if serial else devices


def our_loop(trial: Trial, serial: bool = False) -> Job:
    model, devices = _model(trial), _devices(trial, serial)
    return _loop(trial, model, _wrap(pipe_adapter.Pipe, trial, model, devices), devices)


def our_train_step(trial: Trial, serial: bool = False) -> Job:
    if not trial.case.backward:
        raise Unavailable("it has no forward-only form")
    model, devices = _model(trial), _devices(trial, serial)
    pipe = _wrap(pipe_adapter.Pipe, trial, model, devices)
    x, target, loss_fn = _data(trial, devices)
    return Job(partial(pipe.train_step, x, target=target, loss_fn=loss_fn), model)


def _real_library(name: str, pipe_class: str) -> tuple[Any, ModuleType]:
    """Import an old library's Pipe and its skip module, and never our stand-ins for them."""
    if "pipe_adapter.compat.hook" in sys.modules:
        pipe_adapter.uninstall()
    warnings.filterwarnings("ignore", module=r"torch\.distributed\.")  # Deprecations, each start.
    try:
        found = getattr(import_module(name), pipe_class)
        skip = import_module(f"{name}.skip")
    except Exception as error:  # A frozen library can break in any way on a new torch.
        raise Unavailable(f"cannot import {name} ({error})") from None
    if any(base.__module__.startswith("pipe_adapter.") for base in found.__mro__):
        raise Unavailable(f"{name} is served by pipe_adapter, not by the real library")
    return found, skip


def old_pipe(library: str, name: str, trial: Trial) -> Job:
    pipe_class, skip = _real_library(library, name)
    model, devices = _model(trial, skip), trial.case.devices
    return _loop(trial, model, _wrap(pipe_class, trial, model, devices), devices)


@cache
def _start_rpc(rendezvous: str) -> None:
    from torch.distributed import rpc

    options = rpc.TensorPipeRpcBackendOptions(init_method=rendezvous, num_worker_threads=1)
    rpc.init_rpc("bench", rank=0, world_size=1, rpc_backend_options=options)


def torch_pipe(trial: Trial) -> Job:
    pipe_class, skip = _real_library("torch.distributed.pipeline.sync", "Pipe")
    with_device = import_module(pipe_class.__module__).WithDevice
    _start_rpc(trial.rendezvous)
    case, model = trial.case, _model(trial, skip)
    stages = [nn.Sequential(*layers) for layers in cut(list(model), case.balance)]
    devices = [physical(torch.device(device)) for device in case.devices]
    placed = nn.Sequential(*map(with_device, stages, devices))
    pipe = pipe_class(placed, chunks=case.chunks, checkpoint=trial.checkpoint)
    return _loop(trial, model, lambda x: pipe(x).local_value(), case.devices)


_in_processes = partial(Rival, process_per_stage=True, default=False)

MODEL_RIVALS = {
    "plain": Rival(plain, pipeline=False, whole_batch=True),
    "plain-chunks": Rival(plain_chunks, pipeline=False, default=False),
    "pipe": Rival(our_loop),
    "pipe-serial": Rival(partial(our_loop, serial=True)),
    "train-step": Rival(our_train_step),
    "train-step-serial": Rival(partial(our_train_step, serial=True)),
    "fairscale": Rival(partial(old_pipe, "fairscale.nn.pipe", "Pipe")),
    "torchgpipe": Rival(partial(old_pipe, "torchgpipe", "GPipe")),
    "torch": Rival(torch_pipe),
    "distributed": _in_processes(partial(distributed_pipe, "1f1b")),
    "distributed-gpipe": _in_processes(partial(distributed_pipe, "gpipe")),
    "pipelining": _in_processes(partial(by_hand, "1f1b")),
    "pipelining-gpipe": _in_processes(partial(by_hand, "gpipe")),
}


def _mask_job(make: Callable[..., Tensor], trial: Trial) -> Job:
    size, device = trial.case.sizes["size"], torch.device(trial.case.devices[0])
    return Job(partial(make, size, device), nn.Module())


def our_mask(trial: Trial) -> Job:
    return _mask_job(pipe_adapter.generate_square_subsequent_mask, trial)


def torch_mask(trial: Trial) -> Job:
    return _mask_job(nn.Transformer.generate_square_subsequent_mask, trial)


def _two_fills(size: int, device: torch.device) -> Tensor:
    allowed = (torch.ones(size, size, device=device).triu() == 1).transpose(0, 1)
    return allowed.float().masked_fill(allowed == 0, -torch.inf).masked_fill(allowed == 1, 0.0)


MASK_RIVALS = {
    "torch": Rival(torch_mask, pipeline=False),
    "ours": Rival(our_mask, pipeline=False),
    "pre-2021": Rival(partial(_mask_job, _two_fills), pipeline=False),
}


def rivals_for(model: str) -> dict[str, Rival]:
    return MASK_RIVALS if model == MASK else MODEL_RIVALS


def reference_for(model: str) -> str:
    """The rival whose numbers are right by definition."""
    return "torch" if model == MASK else "plain-chunks"


def find_rival(model: str, label: str) -> tuple[Rival, str | None]:
    """The rival and the checkpoint mode that a label such as ``"pipe:never"`` names."""
    name, _, checkpoint = label.partition(":")
    return rivals_for(model)[name], checkpoint or None


def full_label(model: str, label: str, checkpoint: str) -> str:
    """Add ``checkpoint`` to the label of a pipeline that has no mode of its own."""
    rival, own = find_rival(model, label)
    return f"{label}:{checkpoint}" if rival.pipeline and not own else label


def labels(case: Case) -> list[str]:
    """The case's rivals, each once and with its checkpoint mode."""
    return list(dict.fromkeys(full_label(case.model, r, case.checkpoint) for r in case.rivals))
