"""Remember a model and the generators as they are, and bring that back before each run."""

import random
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import accumulation_hooks
from pipe_adapter.stage.snapshot import equality


class Rollback:
    """It holds a copy of the modules' tensors in CPU memory."""

    def __init__(self, modules: Iterable[nn.Module], devices: Sequence[torch.device]) -> None:
        self._steps: list[Callable[[], Any]] = []
        self._seen: set[int] = set()
        self._leaves: dict[Tensor, tuple[Tensor | None, dict[int, Any]]] = {}
        for module in modules:
            self._keep(vars(module))
            for value in (
                *vars(module).values(),
                *module.parameters(False),
                *module.buffers(False),
            ):
                self._keep(value)
            self.keep_attribute(module, "training")  # TorchScript has it elsewhere.

        self._steps.append(partial(torch.set_rng_state, torch.get_rng_state()))
        for device in set(filter(accelerator.has_generator, devices)):
            state = accelerator.get_rng_state(device)
            self._steps.append(partial(accelerator.set_rng_state, state, device))
        self._steps.append(partial(random.setstate, random.getstate()))
        if numpy := sys.modules.get("numpy.random"):
            self._steps.append(partial(numpy.set_state, numpy.get_state()))

    def keep_attribute(self, holder: Any, name: str) -> None:
        self._steps.append(partial(setattr, holder, name, getattr(holder, name)))

    def _keep(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, Tensor):
            self._steps.append(partial(_refill, value, value.detach().to("cpu", copy=True)))
        elif isinstance(value, torch.Generator):
            self._steps.append(partial(value.set_state, value.get_state()))
        elif isinstance(value, dict):
            self._steps.append(partial(_put_back, value, dict(value)))
        elif isinstance(value, list):
            self._steps.append(partial(list.__setitem__, value, slice(None), list(value)))

    def set_gradient_aside(self, leaf: Tensor) -> None:
        """Do this before a backward reaches it. A hook after accumulation may step an optimizer."""
        if leaf not in self._leaves:
            hooks = accumulation_hooks(leaf)
            self._leaves[leaf] = leaf.grad, dict(hooks)
            leaf.grad = None
            hooks.clear()

    def reset(self) -> None:
        """Go back to the start, but with no gradients."""
        for step in self._steps:
            step()
        for leaf in self._leaves:
            leaf.grad = None

    def finish(self) -> None:
        self.reset()
        for leaf, (gradient, hooks) in self._leaves.items():
            leaf.grad = gradient
            accumulation_hooks(leaf).update(hooks)


def _refill(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape != values.shape:
        tensor.data = values.to(tensor.device, copy=True)
    elif not equality(tensor.detach().cpu(), values):
        tensor.data.copy_(values)  # Unseen by the graphs that saved it.


def _put_back(table: dict[Any, Any], content: dict[Any, Any]) -> None:
    for key in table.keys() - content.keys():
        del table[key]
    for key, value in content.items():
        if key not in table or table[key] is not value:  # A configuration may refuse all writes.
            table[key] = value
