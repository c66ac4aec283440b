"""Run one batch in several ways, each time from the same state and with dropout off."""

import copy
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter.batch import caches, microbatch, tree
from pipe_adapter.batch.loss import checked_loss, own_loss
from pipe_adapter.batch.markers import Marker
from pipe_adapter.pipe import Pipe
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.graph import nodes_behind
from pipe_adapter.stage.stage import Stage
from pipe_adapter.verification.comparison import flattened
from pipe_adapter.verification.dropout import DropoutSwitch
from pipe_adapter.verification.rollback import Rollback
from pipe_adapter.verification.subjects import Inputs, Keywords, Subject


@dataclass
class Invocation:
    """A call to verify."""

    inputs: Inputs
    kwargs: Keywords
    target: Any = None
    step: Keywords | None = None
    """The loss's arguments to ``train_step``; None for a plain call."""
    may_have_loss: bool = False
    """Whether to check ``train_step`` if the model turns out to return its own loss."""


@dataclass
class RunResult:
    outputs: dict[str, Tensor] = field(default_factory=dict)
    loss: dict[str, Tensor] = field(default_factory=dict)
    gradients: dict[str, Tensor] = field(default_factory=dict)


class Runs:
    def __init__(self, subject: Subject, call: Invocation) -> None:
        self.subject, self.call = subject, call
        modules = list(subject.model.modules())
        self.dropout = DropoutSwitch(m for m in modules if not isinstance(m, Pipe | Stage))
        if isinstance(loss_fn := (call.step or {}).get("loss_fn"), nn.Module):
            modules += loss_fn.modules()
        self.rollback = Rollback(modules, subject.devices)
        self.rollback.keep_attribute(subject.settings, "checkpoint")
        self.parameters = dict(subject.model.named_parameters())
        for parameter in self.parameters.values():
            self.rollback.set_gradient_aside(parameter)
        self._leaves: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}  # Of the outputs that a plain call's loss uses.

    def start(self) -> tuple[Inputs, Keywords, Any]:
        """Reset the model, and return a copy of the batch, since layers may write to it."""
        self.rollback.reset()
        self.dropout.turn_off()
        self._leaves = dict(self.parameters)
        copies: dict[int, Tensor] = {}

        def fresh(value: Any) -> Any:
            if isinstance(value, Marker):
                marker = copy.copy(value)
                marker.tensor = tree.map_leaves(fresh, value.tensor, fresh=True)
                return marker
            if not isinstance(value, Tensor):
                return copy.deepcopy(value) if caches.is_cache(value) else value
            if id(value) not in copies:
                leaf = value.detach().requires_grad_(value.requires_grad)
                self._leaves[f"input {len(copies)}"] = leaf
                copies[id(value)] = leaf.clone()
            return copies[id(value)]

        call = self.call
        return tree.map_leaves(fresh, (call.inputs, call.kwargs, call.target), fresh=True)

    def whole(self, noise: tuple[float, int] | None = None) -> RunResult:
        """The plain model. ``noise`` is a relative size and a seed, to disturb its weights by."""
        again = True
        while again:
            batch = microbatch.split(self.start(), 1, self.subject.batch_dim)
            if noise is not None:
                _disturb(self.parameters.values(), *noise)
            outputs, again = self.dropout.watch(partial(self.in_turn, batch))
        result = RunResult()
        with suppress(ValueError):  # train_step takes micro-batches whose outputs do not join.
            output = batch.join(outputs) if batch.pre_chunked else outputs[0]
            result.outputs = flattened(output, "output")
        if (loss := self._loss(batch, outputs)) is not None:
            result.loss = {"loss": loss.reshape(())}
            result.gradients = self._backward([loss], None)
        else:
            # A pipe stacks its micro-batches' scalars, so they have no one plain gradient.
            stacks = isinstance(self.subject.model, Pipe)
            found = result.outputs.items()
            self._shapes = {k: t.shape for k, t in found if t.requires_grad and t.dim() >= stacks}
            result.gradients = self._backward_from(result.outputs)
        return result

    def in_turn(self, batch: microbatch.Split) -> list[Any]:
        """The plain model's output for each micro-batch, one after the other."""
        return [self.subject.call_whole(inputs, kwargs) for inputs, kwargs, _ in batch.pieces]

    def in_order(self) -> RunResult:
        """The pipe's forward, with its stages overlapping in an order that no timing changes."""
        inputs, kwargs, _ = self.start()
        return RunResult(flattened(self.subject.call_overlapping(inputs, kwargs), "output"))

    def piped(self, *, recompute: bool = True, **changes: Any) -> RunResult:
        """The pipe as the user runs it. ``changes`` are to the arguments of ``train_step``."""
        inputs, kwargs, target = self.start()
        if not recompute:
            self.subject.settings.checkpoint = "never"  # Until the next reset.
        if self.call.step is not None:
            kwargs = {**kwargs, **self.call.step, **changes, "target": target}
            loss = self.subject.train_step(inputs, kwargs)
            return RunResult(loss={"loss": loss}, gradients=self._gradients())
        outputs = flattened(self.subject.call(inputs, kwargs), "output")
        return RunResult(outputs, gradients=self._backward_from(outputs))

    def _loss(self, batch: microbatch.Split, outputs: list[Any]) -> Tensor | None:
        call = self.call
        if call.step is None and not (call.may_have_loss and _has_own_loss(outputs[0])):
            return None
        step, call.step = call.step or {}, None
        output, target, loss_fn = outputs[0], batch.pieces[0][2], step.get("loss_fn")
        if batch.pre_chunked:
            targets = [piece[2] for piece in batch.pieces]
            if loss_fn is None or not (joined := _joined(batch, outputs, targets)):
                return None  # The caller's micro-batches make up no one batch with a plain loss.
            output, target = joined
        if loss_fn is None:
            loss = own_loss(output)
        else:
            device = physical(self.subject.devices[-1])
            loss = checked_loss(
                loss_fn(*tree.map_tensors(lambda t: t.to(device), (output, target)))
            )
        call.step = step if loss.requires_grad else None
        return loss if loss.requires_grad else None

    def _backward_from(self, outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        """With no loss, each element of the output counts by a random weight."""
        generator = torch.Generator().manual_seed(0)
        roots, weights = [], []
        for name, shape in self._shapes.items():
            weight = torch.randn(shape, generator=generator, device="cpu")
            if name in outputs and outputs[name].shape == shape and outputs[name].requires_grad:
                roots.append(outputs[name])
                weights.append(weight.to(outputs[name]))
        return self._backward(roots, weights)

    def _backward(self, roots: list[Tensor], weights: list[Tensor] | None) -> dict[str, Tensor]:
        for node in nodes_behind(roots):  # A closure may hold parameters too.
            if (leaf := getattr(node, "variable", None)) is not None:
                self.rollback.set_gradient_aside(leaf)
        torch.autograd.backward(roots, weights)
        return self._gradients()

    def _gradients(self) -> dict[str, Tensor]:
        return {
            name: leaf.new_zeros(()).expand(leaf.shape) if leaf.grad is None else leaf.grad
            for name, leaf in self._leaves.items()
            if leaf.requires_grad
        }


def _has_own_loss(output: Any) -> bool:
    try:
        return own_loss(output).dim() == 0
    except ValueError:
        return False


def _joined(batch: microbatch.Split, *columns: list[Any]) -> list[Any] | None:
    try:
        return [
            microbatch.join(parts, batch.batch_dim, batch.rows, batch.dims) for parts in columns
        ]
    except ValueError:
        return None


def _disturb(parameters: Iterable[Tensor], size: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for parameter in parameters:
        if parameter.is_floating_point():
            noise = torch.rand(parameter.shape, generator=generator, device="cpu").double() * 2 - 1
            parameter.data.copy_(parameter.data.cpu() * (1 + size * noise))
