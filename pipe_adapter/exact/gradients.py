"""Sample the gradients of a check's runs, without holding them or touching ``.grad``."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter._utils.undo import Undo
from pipe_adapter.exact.module_state import ModuleState
from pipe_adapter.exact.reach import Place
from pipe_adapter.exact.rounding import Sample

_VALUES = 1021


class GradientSamples:
    """Sets the gradients and gradient hooks of the state's leaves aside, until ``undo`` ends."""

    def __init__(self, undo: Undo, state: ModuleState) -> None:
        self.places: dict[Hashable, Place] = {}
        self._leaves: list[Tensor] = []
        self._samples: dict[Hashable, Sample] = {}
        for place, tensor in state.reach.tensors:
            if not torch.nn.parameter.is_lazy(tensor) and tensor.requires_grad and tensor.is_leaf:
                self.places[id(tensor)] = place
                self._leaves.append(tensor)
                undo.set(tensor, "grad", None)
                for hooks in torch_compat.gradient_hooks(tensor):
                    undo.later(hooks.update, dict(hooks))
                    hooks.clear()
        undo.later(self._remove_hooks)
        self._add_hooks()

    def _add_hooks(self) -> None:
        for leaf in self._leaves:
            leaf.register_hook(partial(self._sample, id(leaf)))
            if hasattr(leaf, "register_post_accumulate_grad_hook"):
                leaf.register_post_accumulate_grad_hook(_drop_gradient)

    def _remove_hooks(self) -> None:
        """This needs no handles, one of which Ctrl-C could keep from being noted."""
        for leaf in self._leaves:
            for hooks in torch_compat.gradient_hooks(leaf):
                hooks.clear()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Let gradients add up in ``.grad`` as usual, and sample them afterwards."""
        self._remove_hooks()
        yield
        for leaf in self._leaves:
            self._sample(id(leaf), leaf.grad)
            leaf.grad = None
        self._add_hooks()

    def backward(self, roots: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
        """The graph is retained, as it may go on into one that the caller has built."""
        if not roots or not self._leaves:
            return
        with torch_compat.without_autocast():
            # `grad` leaves DDP's hooks alone, but a reentrant checkpoint refuses it.
            if any("CheckpointFunction" in node.name() for node in nodes_behind(roots)):
                torch.autograd.backward(roots, gradients, retain_graph=True)
                return
            leaves = [leaf for leaf in self._leaves if leaf.requires_grad]
            found = torch.autograd.grad(roots, leaves, gradients, True, allow_unused=True)
        for leaf, gradient in zip(leaves, found, strict=True):
            if (
                gradient is not None and id(leaf) not in self._samples
            ):  # torch 1.13 has no hook here.
                self._sample(id(leaf), gradient)

    def take(self) -> dict[Hashable, Sample]:
        """The samples since the last time, in the order of the model's parameters."""
        found, self._samples = self._samples, {}
        return {key: found[key] for key in self.places if key in found}

    def _sample(self, key: Hashable, gradient: Tensor | None) -> Tensor | None:
        if gradient is None:
            return None
        with torch_compat.without_dispatch_modes():
            sample = Sample.of(gradient, _VALUES)
            if key in self._samples:
                sample.values.add_(self._samples[key].values)
            self._samples[key] = sample
            is_plain = type(gradient) is Tensor and gradient.layout == torch.strided
            return gradient.new_zeros(()).expand_as(gradient) if is_plain else None


def _drop_gradient(leaf: Tensor) -> None:
    leaf.grad = None
