"""The old libraries' ``checkpoint`` function, on our own recomputation."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from pipe_adapter.batch import tree
from pipe_adapter.model.devices import CPU
from pipe_adapter.runtime.recompute import recomputed
from pipe_adapter.runtime.task import StageContext, Task, ThreadState, current
from pipe_adapter.runtime.traits import traits_of


def checkpoint(function: Callable[..., Any], input: Any) -> Any:
    """Return ``function(input)``, and run it again in backward instead of keeping activations."""
    return _checkpoint(function, (input,))


def torch_checkpoint(function: Callable[..., Any], input: Any) -> Any:
    """As :func:`checkpoint`, but a tuple or list is unpacked into arguments, as torch's did."""
    return _checkpoint(function, tuple(input) if isinstance(input, tuple | list) else (input,))


class _Call(nn.Module):
    """A function as a module. It holds a method's module, whose state recomputation restores."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function
        self.owner = getattr(function, "__self__", None)

    def forward(self, *args: Any) -> Any:
        output = self.function(*args)
        return tree.map_tensors(lambda t: _Saving.apply(t) if t.requires_grad else t, output)


class _Saving(torch.autograd.Function):
    """Asks for a saved tensor, so that a function that saves none is run again too, as of old."""

    @staticmethod
    def forward(ctx: Any, tensor: torch.Tensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(torch.empty(0, device="cpu"))
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        ctx.saved_tensors  # noqa: B018
        return gradient


def _checkpoint(function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if not torch.is_grad_enabled():
        return function(*args)
    module = _Call(function)
    device = next((tensor.device for tensor in tree.tensors(args)), CPU)
    traits, state = traits_of(module.modules()), ThreadState.capture([device])
    if (outer := current.task) is None:
        # Outside a pipe, nothing says how many micro-batches there are.
        task = Task(StageContext(0, device, sys.maxsize, traits, state), 0, {})
    else:
        stage = dataclasses.replace(outer.stage, traits=traits, thread_state=state)
        task = Task(stage, outer.index, outer.skips)
    return recomputed(task, module, args, {})
