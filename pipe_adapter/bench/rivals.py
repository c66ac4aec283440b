"""The ways to run a model, or to make a mask. One entry adds a rival.

A rival's ``setup`` runs in a process of its own, so it may change anything there.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

import pipe_adapter
from pipe_adapter.bench.case import MASK, PER_RIVAL, Job, Trial
from pipe_adapter.bench.distributed import by_hand, distributed_pipe
from pipe_adapter.bench.jobs import our_loop, our_train_step, plain, plain_chunks
from pipe_adapter.bench.libraries import dispatched, old_pipe, torch_pipe
from pipe_adapter.bench.workloads import WORKLOADS


@dataclass(frozen=True)
class Rival:
    setup: Callable[[Trial], Job]  # It is pickled, so no lambda.
    takes: tuple[str, ...] = ()  # Those of PER_RIVAL that mean something to it.
    sequential: bool | None = None  # Whether its model must be an nn.Sequential, or must not be.
    whole_batch: bool = False  # It makes no micro-batches, so batch norm gives other numbers.
    process_per_stage: bool = False
    default: bool = True  # It runs unless the user names the rivals.


_CALL = ("checkpoint", "rng")  # A schedule orders only train_step.
_old = partial(Rival, takes=("checkpoint",), sequential=True)
_in_processes = partial(_old, process_per_stage=True, default=False)

MODEL_RIVALS = {
    "plain": Rival(plain, whole_batch=True),
    "plain-chunks": Rival(plain_chunks, default=False),
    "pipe": Rival(our_loop, _CALL),
    "pipe-serial": Rival(partial(our_loop, serial=True), _CALL),
    "train-step": Rival(our_train_step, PER_RIVAL),
    "train-step-serial": Rival(partial(our_train_step, serial=True), PER_RIVAL),
    "fairscale": _old(partial(old_pipe, "fairscale.nn.pipe", "Pipe")),
    "torchgpipe": _old(partial(old_pipe, "torchgpipe", "GPipe")),
    "torch": _old(torch_pipe),
    "accelerate": Rival(dispatched, sequential=False, whole_batch=True),
    "distributed": _in_processes(distributed_pipe, takes=PER_RIVAL),
    "distributed-gpipe": _in_processes(partial(distributed_pipe, schedule="gpipe"), takes=_CALL),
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
    "torch": Rival(torch_mask),
    "ours": Rival(our_mask),
    "pre-2021": Rival(partial(_mask_job, _two_fills)),
}


def rivals_for(model: str) -> dict[str, Rival]:
    """The rivals that can run ``model``."""
    if model == MASK:
        return MASK_RIVALS
    kinds = (None, WORKLOADS[model].sequential)
    return {name: rival for name, rival in MODEL_RIVALS.items() if rival.sequential in kinds}


def default_rivals(model: str) -> list[str]:
    return [name for name, rival in rivals_for(model).items() if rival.default]


def reference_for(model: str) -> str:
    """The rival whose numbers are right by definition."""
    return "torch" if model == MASK else "plain-chunks"
