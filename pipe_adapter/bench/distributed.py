"""Rivals with a process for each stage: ``DistributedPipe``, and torch's pipelining by hand."""

from collections import OrderedDict
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import pipe_adapter
from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.bench.case import Job, Trial, Unavailable
from pipe_adapter.bench.jobs import data_of, model_of, pipe_options
from pipe_adapter.bench.workloads import WORKLOADS
from pipe_adapter.model.balance import cut
from pipe_adapter.model.devices import physical
from pipe_adapter.model.layers import named_layers
from pipe_adapter.runtime.skip import skippables_in


def distributed_pipe(trial: Trial, schedule: str | None = None) -> Job:
    case = replace(trial.case, schedule=schedule or trial.case.schedule)
    balance, _ = case.stages()
    model, x, target, loss_fn = _start(trial)
    pipe = pipe_adapter.DistributedPipe(model, balance, devices=case.devices, **pipe_options(case))
    return Job(partial(pipe.train_step, x, target=target, loss_fn=loss_fn), pipe)


def by_hand(schedule: str, trial: Trial) -> Job:
    """The least that torch's pipelining needs: fixed shapes, no checks, the loss on one rank."""
    case, rank, stages = trial.case, trial.rank, len(trial.case.balance)
    model, x, target, loss_fn = _start(trial)
    if case.checkpoint != "never":
        raise Unavailable("it does not recompute; give it the checkpoint mode 'never'")
    if case.batch % case.chunks or case.chunks < stages or skippables_in(model):
        raise Unavailable("it needs equal chunks, no fewer than stages, and no skip connections")

    parts = [nn.Sequential(OrderedDict(part)) for part in cut(named_layers(model), case.balance)]
    examples = [x[: case.microbatch_rows].cpu()]
    with torch.no_grad():
        for part in parts[: rank + 1]:
            examples.append(part(examples[-1]))
    given, made = examples[-2].requires_grad_(rank > 0), examples[-1].requires_grad_()

    pipelining: Any = import_module("torch.distributed.pipelining")
    layers = parts[rank].to(x.device)
    stage = pipelining.PipelineStage(layers, rank, stages, x.device, (given,), (made,))
    kind = {"1f1b": pipelining.Schedule1F1B, "gpipe": pipelining.ScheduleGPipe}[schedule]
    steps = kind(stage, case.chunks, loss_fn)
    inputs = (x,) if rank == 0 else ()

    def step() -> Tensor | None:
        losses: list[Tensor] = []
        steps.step(*inputs, target=target, losses=losses, return_outputs=False)
        return torch.stack(losses).mean().detach() if losses else None

    return Job(step, layers)


def _start(trial: Trial) -> tuple[nn.Sequential, Tensor, Tensor, Any]:
    """Join the process group, and make the model, the input, the target and the loss function."""
    case = trial.case
    device = physical(torch.device(case.devices[trial.rank]))
    if TORCH_VERSION < (2, 10):
        raise Unavailable("it needs torch 2.10 or later")
    if not case.backward:
        raise Unavailable("only its training step is measured")
    if accelerator.has_streams(device) and len(set(case.devices)) < len(case.devices):
        raise Unavailable("it needs a GPU for each stage")
    accelerator.select(device)
    if not dist.is_initialized():
        backend, size = accelerator.collective_backend(device), len(case.balance)
        dist.init_process_group(backend, trial.rendezvous, world_size=size, rank=trial.rank)
    return model_of(case), *data_of(case, [device]), WORKLOADS[case.model].loss
