"""Copies of a pipe's state on the CPU, which the plain model and its optimizer can load."""

from collections import OrderedDict
from typing import Any

from torch import nn
from torch.optim import Optimizer

from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.optimizer import named_state_dict
from pipe_adapter.state.ranks import rank_state
from pipe_adapter.state.values import on_cpu


def full_state_dict(pipe: nn.Module) -> OrderedDict[str, Any]:
    """Return a copy of the weights and buffers on the CPU, under the plain model's keys.

    ``pipe`` may also be wrapped in DDP or ``torch.compile``, or be a model that holds pipes.
    Tied weights are one tensor under several keys. For a ``DistributedPipe``, every rank calls
    this; rank 0 gets the state, and the others an empty dict.
    """
    if part := rank_state(pipe):
        return part.full_state_dict()
    return on_cpu(PlainNames(pipe).state_dict(), copy_all=True)


def full_optimizer_state_dict(pipe: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Return a copy of ``optimizer.state_dict()`` on the CPU, with names in place of indices.

    The names are those of the plain model's ``named_parameters()``.
    """
    if part := rank_state(pipe):
        return part.full_optimizer_state_dict(optimizer)
    return on_cpu(named_state_dict(optimizer, PlainNames(pipe).parameters()), copy_all=True)
