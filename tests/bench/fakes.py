"""Rivals with known faults or known costs. Their processes import this module."""

import os
import sys
import threading
import time
from functools import cache, partial

import torch
import torch.distributed as dist

import pipe_adapter
from pipe_adapter.bench import jobs, rivals
from pipe_adapter.bench.case import Job

BLOCK = 8 << 20


def wrong_gradient(trial):
    job = jobs.plain(trial)
    job.model[1].bias.register_hook(lambda grad: grad * 1.01)
    return job


def raises(trial):
    raise RuntimeError("out of luck")


def dies(trial):
    os._exit(3)


def one_of_two_raises(trial):
    return raises(trial) if trial.rank else time.sleep(600)


def behind_shims(name, trial):
    pipe_adapter.install()
    job = rivals.MODEL_RIVALS[name].setup(trial)
    assert "pipe_adapter.pipe" not in sys.modules, "our own Pipe stood in for the old one"
    return job


def best_on_three_threads(trial):
    job = jobs.plain(trial)

    def step():
        time.sleep(0 if torch.get_num_threads() == 3 else 0.1)
        return job.step()

    return Job(step, job.model)


def allocates_in_a_thread(trial):
    """Keep one block, have two blocks of gradients, and use three more in another thread."""
    model = torch.nn.ParameterList([torch.ones(BLOCK // 4)])
    gradient = partial(torch.ones, 2 * BLOCK, dtype=torch.uint8)

    def step():
        weight = model[0]
        if weight.grad is None:
            weight.grad = gradient()[:BLOCK].view(torch.float32)
        thread = threading.Thread(target=torch.ones, args=(3 * BLOCK // 4,))
        thread.start()
        thread.join()

    return Job(step, model)


@cache
def _join(rendezvous, rank):
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=2)


def two_processes(trial):
    """Each process reports only its own stage's gradients, and the last one the loss."""
    _join(trial.rendezvous, trial.rank)
    job = jobs.plain(trial)
    job.model[2:].requires_grad_(trial.rank == 1)
    job.model[:2].requires_grad_(trial.rank == 0)

    def step():
        dist.barrier()
        loss = job.step()
        return loss if trial.rank else None

    return Job(step, job.model)
