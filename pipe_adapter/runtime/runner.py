"""Run one stage on one micro-batch. Executors differ only in how values get here and away."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Binding, Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.model import options
from pipe_adapter.runtime import cuts, keywords, rng
from pipe_adapter.runtime.recompute import recompute_now, recomputed
from pipe_adapter.runtime.split_backward import backward_to_inputs
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.task import (
    DroppedActivations,
    Task,
    as_one_argument,
    current,
    inherit_phase,
)
from pipe_adapter.schedules import SPLIT_BACKWARD

Gradients = list[tuple[Any, Tensor | None]]
"""Tensors, each with its gradient."""


@dataclass(frozen=True)
class StageOptions:
    """How stages that are made of layers run."""

    checkpoint: str | Sequence[frozenset[int]] = "never"
    """A mode, or for each stage the positions of the layers to recompute."""
    arguments: Callable[[Any], tuple[Any, ...]] = as_one_argument
    """Turns one layer's output into the next one's positional arguments."""
    deferred_batch_norm: bool = False
    layers: Mapping[int, range] | None = None
    """If only some layers are to run: their positions, for each stage that has any."""
    check_leaf: Callable[[Task, Tensor], None] = lambda task, leaf: None
    """In ``train_step``: raises if a task must not send a gradient to that leaf."""


@dataclass(slots=True)
class _Pending:
    """What a micro-batch's forward leaves for its backward."""

    inputs: list[tuple[Any, Tensor]] = field(default_factory=list)
    loss: Gradients = field(default_factory=list)
    recomputation: weakref.ref[DroppedActivations] | None = None


class StageRunner:
    """One stage, for one call. In ``train_step`` a micro-batch goes through its methods in order::

    as_input, forward, recompute, backward, backward_weights
    """

    def __init__(self, step: Step, index: int, module: nn.Module, settings: StageOptions) -> None:
        batch, traits, layers = step.batch, step.traits[index], settings.layers
        inputs, kwargs, _ = batch.pieces[0]
        can_recompute = step.state.grad and not torch_compat.is_transformed()
        checkpoint = settings.checkpoint if can_recompute else "never"
        self.context = step.context(
            index,
            recompute=frozenset() if isinstance(checkpoint, str) else checkpoint[index],
            layers=layers.get(index) if layers else None,
            arguments=settings.arguments,
            keyword_dims={name: batch.dims_in(v, batch.batch_dim) for name, v in kwargs.items()},
        )
        taken = keywords.taken(module, kwargs, 1 if index else len(inputs)) if kwargs else ()
        self.keywords = [name for name in kwargs if name in taken]
        """The call's keywords that this stage's layers take."""
        self.bindings: list[Binding] = []
        """In force while the layers run, such as this stage's copies of tied weights."""
        self.copies: list[tuple[Tensor, Tensor]] = []
        """In a call on one micro-batch: each input from another device, with this stage's copy."""
        stages = sorted(layers) if layers else range(len(step.engine.devices))
        self.is_active = index in stages
        self.is_first, self.is_last = index == stages[0], index == stages[-1]
        self._recomputed = options.microbatches_to_recompute(checkpoint, len(batch.pieces))
        if self.is_last and step.loss is not None and step.schedule != "gpipe":
            self._recomputed = 0  # Its backward follows at once, so there is nothing to save.
        self._step = step
        self._check_leaf = settings.check_leaf
        self._on_cpu = self.context.device.type == "cpu"
        self._module = module
        # A builtin stage has no hooks, so going through `__call__` would only take time.
        self._function = module.forward if traits.builtin else module
        self._pending: dict[int, _Pending] = defaultdict(_Pending)
        self._postponed: dict[int, Callable[[], None]] = {}

    # Forward.

    def as_input(self, detached: Tensor, microbatch: int, source: Tensor | None = None) -> Tensor:
        """In ``train_step``: what the layers get for a tensor that needs a gradient."""
        leaf = cuts.make_leaf(detached, self.context.index, microbatch, source)
        self._pending[microbatch].inputs.append((source, leaf))
        # A leaf cannot be written in place, and autocast would cache its cast for the whole step.
        needs_history = self.context.traits.may_write_input or self._step.state.autocasting
        return cuts.Alias.apply(leaf) if needs_history else leaf

    def forward(self, task: Task, value: Any, kwargs: dict[str, Any], target: Any = None) -> Any:
        """The stage's output. ``value`` is the last one's, or the call's positional inputs."""
        context, loss, undo = self.context, self._step.loss, Undo()
        args = value if self.is_first else context.arguments(value)
        is_builtin = context.traits.builtin and (not self.is_last or not loss or loss.is_builtin)
        guards_cuts = loss is not None and not is_builtin
        try:  # As `undoing`, without its two frames under every layer.
            self._enter(undo, task)
            for source, copy in self.copies:
                cuts.mark_copy(undo, copy, context.index, source)
            if guards_cuts or self.copies:
                given = (args, task.skips, kwargs, target, [value for *_, value in self.bindings])
                cuts.watch_derivatives(undo, task, given, partial(cuts.refuse_derivative, task))
            with self._watching(task, args, kwargs):
                output = self._run_layers(task, args, kwargs)
            if loss is not None:
                self._keep_for_backward(task, output, target, guards_cuts)
            undo.unwind()
        except BaseException:
            undo.unwind()
            raise
        return output

    def _enter(self, undo: Undo, task: Task) -> None:
        """Make this thread the one that runs ``task``, until ``undo`` ends it."""
        random, context = self._step.random, self.context
        undo.hold(context.lock)
        undo.set(context, "running", task.index)
        inherit_phase(task, current.task)
        undo.set(current, "task", task)
        undo.bind(self.bindings)
        if random.has_generators and context.traits.uses_rng:
            random.activate(undo, context.index, task.index)
        if not self._on_cpu:
            # One of autograd's own threads would wait for the lock that this one holds.
            torch_compat.keep_backward_in_thread(undo)

    def _keep_for_backward(self, task: Task, output: Any, target: Any, guards_cuts: bool) -> None:
        pending = self._pending[task.index]
        if self.is_last:
            pending.loss = self._loss(task, output, target)
        if guards_cuts:
            results = [root for root, _ in pending.loss] if self.is_last else (output, task.skips)
            cuts.check_self_contained(task, tree.tensors(results), self._check_leaf)
        pending.recomputation = task.recomputation

    def _watching(self, task: Task, args: Any, kwargs: Any) -> AbstractContextManager[Any]:
        if not self.is_last or self._step.watching is None:
            return nullcontext()
        # Positional inputs that have come through other stages are no longer the batch's.
        return self._step.watching(task.index, args if self.is_first else (), kwargs)

    def _run_layers(self, task: Task, args: Any, kwargs: dict[str, Any]) -> Any:
        watched = [
            (name, tensor, version(tensor))
            for name, value in kwargs.items()
            for tensor in tree.tensors(value, objects=False)
        ]
        if task.index < self._recomputed:
            output = recomputed(task, self._module, args, kwargs, self._function)
        else:
            output = self._function(*args, **kwargs)
        for name, tensor, seen in watched:
            if version(tensor) != seen:
                raise RuntimeError(
                    f"Stage {task.stage.index} writes in place to the keyword {name!r}, which "
                    "other stages and micro-batches would not see as in the plain model.\n"
                    "Clone it in that layer, or pass it along with the layers' outputs."
                )
        return output

    def _loss(self, task: Task, output: Any, target: Any) -> Gradients:
        loss = self._step.loss
        assert loss is not None
        rng.seed_layer(task, "")  # No layer has that name.
        try:
            return loss.roots(task.index, output, target)
        except Exception as error:
            add_note(error, f"Raised in loss_fn, after {task}.")
            raise

    # Backward, in `train_step`.

    def recompute(self, microbatch: int) -> None:
        """Do what can be done before the gradient is there."""
        if (reference := self._pending[microbatch].recomputation) is not None:
            undoing(self._in_backward, microbatch, partial(recompute_now, reference))

    def backward(self, microbatch: int, arrived: Gradients) -> Gradients:
        """Go back from the outputs in ``arrived``, or from the loss, to the stage's inputs."""
        pending = self._pending.pop(microbatch)
        if found := [pair for pair in pending.loss or arrived if pair[1] is not None]:
            roots, gradients = zip(*found, strict=True)
            if self._step.schedule in SPLIT_BACKWARD:
                leaves = [leaf for _, leaf in pending.inputs]
                half = partial(backward_to_inputs, roots, gradients, leaves)
                self._postponed[microbatch] = undoing(self._in_backward, microbatch, half)
            else:
                whole = partial(torch_compat.run_backward, roots, gradients)
                undoing(self._in_backward, microbatch, whole)
        for _, leaf in pending.inputs:
            cuts.release_source(leaf)  # Or the sender's activations would outlive its backward.
        return [(source, leaf.grad) for source, leaf in pending.inputs]

    def backward_weights(self, microbatch: int) -> None:
        """The half that a zero-bubble schedule puts off."""
        if (half := self._postponed.pop(microbatch, None)) is not None:
            undoing(self._in_backward, microbatch, half)

    def forget(self) -> None:
        """Let go of the activations of a step that has failed."""
        self._pending.clear()
        self._postponed.clear()

    def _in_backward(self, undo: Undo, microbatch: int, work: Callable[[], Any]) -> Any:
        step, context = self._step, self.context
        if step.random.has_generators and not context.traits.builtin:
            step.random.activate(undo, context.index, microbatch, backward=True)
        if not self._on_cpu:
            torch_compat.keep_backward_in_thread(undo)  # The worker is the device's thread.
        try:
            if not step.state.autocasting:
                return work()
            with step.state.without_autocast().applied():
                return work()
        except Exception as error:
            where = f"stage {context.index} on {context.device}, micro-batch {microbatch}"
            add_note(error, f"Raised in the backward of {where}.")
            if "a second time" in str(error):
                add_note(
                    error,
                    "train_step runs one backward for each micro-batch, so pass a tensor with a "
                    f"graph as an input or a keyword, or {cuts.USE_ONE_GRAPH}.",
                )
            raise
