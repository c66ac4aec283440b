"""Run one stage on one micro-batch. The engines differ only in how values get here and away."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Binding, Lock, Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.schedules import SPLIT_BACKWARD
from pipe_adapter.split import options
from pipe_adapter.stage import cuts, keywords, randomness
from pipe_adapter.stage.recompute import Recomputation, recompute_now, recomputed
from pipe_adapter.stage.shared_objects import SharedObjectCheck
from pipe_adapter.stage.split_backward import backward_to_inputs
from pipe_adapter.stage.survey import Traits
from pipe_adapter.stage.task import StageContext, Task, as_one_argument, current, inherit_phase
from pipe_adapter.stage.thread_state import ThreadState

Gradients = list[tuple[Any, Tensor | None]]
"""Tensors, each with its gradient."""


def refuse(message: str) -> None:
    raise RuntimeError(message)


@dataclass(slots=True)
class Call:
    """What all stages share in one call of a pipe."""

    batch: Split
    """Each micro-batch is (positional inputs, keywords, target)."""
    batch_dim: int
    stages: int
    state: ThreadState
    checks: DeviceChecks
    checkpoint: str | Sequence[frozenset[int]] = "never"
    """A mode, or for each stage the positions of the layers to recompute."""
    rng: str = "stage"
    arguments: Callable[[Any], tuple[Any, ...]] = as_one_argument
    deferred_batch_norm: bool = False
    on_side_channel: Callable[[str], None] = refuse
    """Gets the message about layers that hand over a tensor in a shared object."""
    loss: BatchLoss | None = None
    """Given in ``train_step``, as are the next two."""
    schedule: str = "1f1b"
    check_leaf: Callable[[Task, Tensor], None] = lambda task, leaf: None
    """Raises if a task must not send a gradient to that leaf."""

    # The engine's choices.
    seed: randomness.Seed = field(default_factory=randomness.Seed)
    task_generators: bool = False
    """Whether each task has a generator of its own in the place of the CPU's."""
    watches_cpu_generator: bool = False
    """Whether stages on GPUs might draw on the CPU, which they have not done so far."""
    alone: bool = True
    """False if stages run side by side in this process."""
    shared_objects: SharedObjectCheck | None = None
    _marked: list[Tensor] = field(default_factory=list)

    def inherit_dim(self, tensor: Tensor, copy: Tensor) -> Tensor:
        """Remember that ``copy`` is a NoChunk or Chunk input, in case it comes out at the end."""
        if id(tensor) in self.batch.dims and copy is not tensor:
            self.mark_dim(copy, self.batch.dims[id(tensor)])
        return copy

    def mark_dim(self, tensor: Tensor, dim: int | None) -> None:
        if self.loss is None:
            self.batch.dims[id(tensor)] = dim
            self._marked.append(tensor)  # An id is unique only while its object lives.


@dataclass(slots=True)
class _Pending:
    """What a micro-batch's forward leaves for its backward."""

    inputs: list[tuple[Any, Tensor]] = field(default_factory=list)
    loss: Gradients = field(default_factory=list)
    recomputation: weakref.ref[Recomputation] | None = None


class StageRunner:
    """One stage, for one call. In ``train_step`` a micro-batch goes through its methods in order::

    as_input, forward, recompute, backward, backward_weights
    """

    def __init__(
        self,
        call: Call,
        index: int,
        module: nn.Module,
        device: torch.device,
        traits: Traits,
        lock: Lock,
    ) -> None:
        inputs, kwargs, _ = call.batch.pieces[0]
        count = len(call.batch.pieces)
        can_recompute = call.state.grad and not torch_compat.is_transformed()
        checkpoint = call.checkpoint if can_recompute else "never"
        self.context = StageContext(
            index,
            device,
            count,
            traits,
            call.state,
            lock,
            call.checks,
            recompute=frozenset() if isinstance(checkpoint, str) else checkpoint[index],
            arguments=call.arguments,
            alone=call.alone,
            runs_backward=call.loss is not None,
            layer_seed=call.seed if call.rng == "layer" else None,
            keyword_dims={k: call.batch.dims_in(v, call.batch_dim) for k, v in kwargs.items()},
        )
        taken = keywords.taken(module, kwargs, 1 if index else len(inputs)) if kwargs else ()
        self.keywords = [name for name in kwargs if name in taken]
        """The call's keywords that this stage's layers take."""
        self.bindings: list[Binding] = []
        """In force while the layers run, such as this stage's copies of tied weights."""
        self.is_last = index == call.stages - 1
        self.recomputed_microbatches = options.microbatches_to_recompute(checkpoint, count)
        if self.is_last and call.loss is not None and call.schedule != "gpipe":
            self.recomputed_microbatches = 0  # Its backward follows at once: nothing to save.
        self._call = call
        self._on_cpu = device.type == "cpu"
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
        needs_history = self.context.traits.may_write_input or self._call.state.autocasting
        return cuts.Alias.apply(leaf) if needs_history else leaf

    def enter(self, undo: Undo, task: Task) -> None:
        """Make this thread the one that runs ``task``, until ``undo`` ends it."""
        call, context = self._call, self.context
        undo.hold(context.lock)
        undo.set(context, "running", task.index)
        inherit_phase(task, current.task)
        undo.set(current, "task", task)
        if task.index == 0 and call.shared_objects is not None:
            call.shared_objects.watch(undo, context.index)
        undo.bind(self.bindings)
        if call.task_generators and context.traits.may_draw:
            self._generator(task.index * call.stages + context.index).activate(undo)
        if not self._on_cpu:
            # One of autograd's own threads would wait for the lock that this one holds.
            torch_compat.keep_backward_in_thread(undo)
            if context.layer_seed is not None:
                randomness.preserve_device_generator(undo, context.device)

    def forward(self, task: Task, value: Any, kwargs: dict[str, Any], target: Any = None) -> Any:
        """The stage's output. ``value`` is the last one's, or the call's positional inputs."""
        return undoing(self._forward, task, value, kwargs, target)

    def _forward(self, undo: Undo, task: Task, value: Any, kwargs: Any, target: Any) -> Any:
        context, loss = self.context, self._call.loss
        args = context.arguments(value) if context.index else value
        self.enter(undo, task)
        if loss is None:
            return self._run_layers(task, args, kwargs)

        runs_custom_code = not context.traits.builtin or (self.is_last and not loss.is_builtin)
        if runs_custom_code:
            given = (args, task.skips, kwargs, target, [value for *_, value in self.bindings])
            cuts.watch_derivatives(undo, task, given, partial(cuts.refuse_derivative, task))
        pending = self._pending[task.index]
        if self.is_last:
            with loss.watching(task.index, (args, kwargs)):
                output = self._run_layers(task, args, kwargs)
            pending.loss = self._loss(task, loss, output, target)
        else:
            output = self._run_layers(task, args, kwargs)
        if runs_custom_code:
            results = [root for root, _ in pending.loss] if self.is_last else (output, task.skips)
            cuts.check_self_contained(task, tree.tensors(results), self._call.check_leaf)
        pending.recomputation = task.recomputation
        return output

    def _run_layers(self, task: Task, args: Any, kwargs: dict[str, Any]) -> Any:
        watched = [
            (name, tensor, version(tensor))
            for name, value in kwargs.items()
            for tensor in tree.tensors(value, objects=False)
        ]
        if task.index < self.recomputed_microbatches:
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

    def _loss(self, task: Task, loss: BatchLoss, output: Any, target: Any) -> Gradients:
        randomness.seed_layer(task, "")  # No layer has that name.
        try:
            root = loss.root(task.index, output, target)
        except Exception as error:
            add_note(error, f"Raised in loss_fn, after {task}.")
            raise
        return [] if root is None else [root]

    def _generator(self, key: int) -> randomness.TaskGenerator:
        return randomness.TaskGenerator(self._call.seed, key, builtin=self.context.traits.builtin)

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
            if self._call.schedule in SPLIT_BACKWARD:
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
        call, context = self._call, self.context
        if call.task_generators and not context.traits.builtin:
            self._generator(~(microbatch * call.stages + context.index)).activate(undo)
        if not self._on_cpu:
            torch_compat.keep_backward_in_thread(undo)  # The worker is the device's thread.
        try:
            if not call.state.autocasting:
                return work()
            with call.state.without_autocast().applied():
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
