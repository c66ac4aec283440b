"""Run one layer's forward and backward on its own, cut off from its neighbours."""

import copy
import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from pipe_adapter.huggingface import is_cache
from pipe_adapter.runtime.task import StageContext, Task, ThreadState, run_as
from pipe_adapter.runtime.traits import traits_of

_REPEATS = 3


@dataclass
class LayerRun:
    """A layer and its inputs, which are leaves that need a gradient where the real ones would."""

    function: Callable[..., Any]
    modules: list[nn.Module]
    """All whose tensors it uses, descendants included."""
    device: torch.device
    args: tuple[Any, ...]
    popped: dict[Hashable, Any]
    kwargs: dict[str, Any]
    anchor: Tensor = field(default_factory=lambda: torch.empty(0, requires_grad=True))
    """A leaf that stands for all earlier layers, so that backward goes as far as the inputs."""

    def trained_parameters(self) -> list[nn.Parameter]:
        held = (p for module in self.modules for p in module.parameters(recurse=False))
        return [p for p in dict.fromkeys(held) if p.requires_grad and torch.is_grad_enabled()]

    def forward(self) -> tuple[Any, Tensor | None]:
        """Return the (output, stashed values) as new leaves, and a root for :meth:`backward`."""
        args, skips, kwargs = tree.map_tensors(
            lambda t: _EarlierLayers.apply(self.anchor, t.detach()) if t.requires_grad else t,
            (self.args, self.popped, self.kwargs),
        )
        state = ThreadState.capture([self.device])
        stage = StageContext(0, self.device, 1, traits_of(self.modules), state)
        results = run_as(Task(stage, 0, skips), self.function, args, kwargs), skips
        tracked = [tensor for tensor in tree.tensors(results) if tensor.requires_grad]
        return tree.map_tensors(as_leaf, results), _LaterLayers.apply(*tracked) if tracked else None

    def backward(self, root: Tensor | None) -> None:
        if root is None:
            return
        own = [self.anchor, *self.trained_parameters()]
        leaves = {node.variable for node in nodes_behind([root]) if hasattr(node, "variable")}
        # A weight that the layer uses without holding it has no stand-in, and must get no
        # gradient. `inputs` is for that case alone, as reentrant checkpoints refuse it.
        inputs = own if leaves.difference(own) else None
        with ThreadState.capture([self.device]).without_autocast().applied():
            root.backward(torch.empty(0), inputs=inputs)

    def copy(self) -> "LayerRun":
        """The same run on copies of the inputs, which the layer may overwrite."""
        inputs = tree.map_tensors(
            lambda t: as_leaf(t.clone()), (self.args, self.popped), fresh=True
        )
        args, popped = tree.map_leaves(lambda v: copy.deepcopy(v) if is_cache(v) else v, inputs)
        return replace(self, args=args, popped=popped)

    def nanoseconds(self) -> tuple[int, int]:
        """The forward's and the backward's time, each the least of a few runs."""
        forward = backward = math.inf
        for _ in range(_REPEATS):
            run = self.copy()
            start = self._now()
            _, root = run.forward()
            middle = self._now()
            run.backward(root)
            forward, backward = min(forward, middle - start), min(backward, self._now() - middle)
        return int(forward), int(backward)

    def _now(self) -> int:
        accelerator.synchronize(self.device)
        return time.perf_counter_ns()


def as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


class _EarlierLayers(torch.autograd.Function):
    """Stands for the earlier layers: its result may be written in place, unlike a leaf."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None]:
        ctx.gradients = gradients  # They live on until the earlier layers use them.
        return None, None


class _LaterLayers(torch.autograd.Function):
    """Stands for the later layers: it makes the gradients, and only autograd holds them."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.outputs = [output.detach() for output in outputs]
        return torch.empty(0)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.ones_like, ctx.outputs))
