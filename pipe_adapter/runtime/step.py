"""One call or training step of any pipe: the main loop, and the context of each task in it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import TracebackType
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from pipe_adapter import schedules
from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.runtime.data_parallel import refuse_ddp
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.rng import StepRandomness
from pipe_adapter.runtime.shared import SharedTensors
from pipe_adapter.runtime.task import StageContext, ThreadState, current
from pipe_adapter.runtime.traits import Traits
from pipe_adapter.schedules import Action, Schedule

Watching = Callable[[int, Any, Any], AbstractContextManager[Any]]
"""Gives the context for a forward that may make a loss, from its micro-batch, args and kwargs."""


class ProbeHooks(NamedTuple):
    """What the check of ``exact=True`` asks of a step."""

    watching: Watching
    at_block: Callable[[], None]
    """To be called wherever another micro-batch could get its turn."""


class Executor(Protocol):
    """Knows what it means to run a stage on a micro-batch."""

    @property
    def parameters(self) -> Sequence[Tensor]: ...

    @property
    def outputs(self) -> Sequence[Any]:
        """Each micro-batch's, once a call has run."""

    def rounds(self, undo: Undo, schedule: Schedule) -> Iterator[Schedule]:
        """Hand out the inputs, and yield actions to dispatch until every micro-batch is done."""

    def prepare(self, action: Action) -> None:
        """Do what can be done for a backward before its gradient has arrived."""

    def perform(self, action: Action) -> None:
        """Run one forward, backward or backward for the weights."""


@dataclass(eq=False)
class Step:
    """What all tasks of one call share.

    Args:
        batch: Each micro-batch is (positional inputs, keywords, target).
        traits: Those of each stage's layers.
        loss: Given in ``train_step``, which runs a backward for each micro-batch by ``schedule``.
        in_turn: Whether each micro-batch must be through before the next one starts.
        draws_on_cpu: Whether the model draws from the CPU's generator, if that is known.
    """

    engine: Engine
    batch: Split
    traits: Sequence[Traits]
    rng: str = "stage"
    loss: BatchLoss | None = None
    schedule: str = "1f1b"
    watching: Watching | None = None
    probe: ProbeHooks | None = None
    in_turn: bool = False
    draws_on_cpu: bool | None = None

    def __post_init__(self) -> None:
        engine = self.engine
        self.state = ThreadState.capture(engine.devices)
        # The check's runs report at once, and an observer stands in for their random numbers.
        self.checks = DeviceChecks() if current.draws_nothing else engine.checks
        self.checks.poll()
        overlaps = len(engine.locks) > 1 and not self.is_serial
        self.random = self._randomness(overlaps)
        observer = torch_compat.observer() if overlaps else ""
        obstacle = f"{observer} sees only the calling thread" if observer else self.random.obstacle
        self.single_threaded = not overlaps or bool(obstacle) or engine.includes_current_thread()
        """Whether all tasks run in the calling thread."""
        if engine.trace is not None and overlaps:
            engine.trace.obstacle = obstacle
        self.shared = SharedTensors(engine.transport, cuts_graph=self.loss is not None)
        if self.probe is not None or self.loss is not None:
            self.watching = self.watching or (self.probe or self.loss).watching  # type: ignore[union-attr]
        self._marked: list[Tensor] = []

    def _randomness(self, overlaps: bool) -> StepRandomness:
        engine = self.engine
        return StepRandomness(
            self.rng, engine.devices, self.traits, overlaps, engine.rng_history, self.draws_on_cpu
        )

    @property
    def is_serial(self) -> bool:
        """Whether no two tasks can overlap, so that workers would only add hand-overs."""
        return self.in_turn or len(self.batch.pieces) == 1

    def run(self, executor: Executor) -> None:
        """Run every micro-batch through every stage; with a loss, also back."""
        if self.loss is None:
            undoing(self._run, executor)
            if torch_compat.compiled_backwards_collide():
                self._keep_compiled_nodes_apart(executor.outputs)
        else:
            refuse_ddp(executor.parameters)
            with GradientGuard(executor.parameters) as self.gradient_guard:
                undoing(self._run, executor)
        self.batch.update_caches()
        self.checks.poll()

    def _run(self, undo: Undo, executor: Executor) -> None:
        undo.later(self.engine.transport.settle)
        self.random.begin(undo)
        prepare = None if self.loss is None else executor.prepare
        for actions in executor.rounds(undo, self._actions()):
            self.engine.dispatch(
                actions, executor.perform, prepare, self.state, self.single_threaded
            )
        self.random.end(self.single_threaded)
        self.shared.reduce_gradients()

    def _keep_compiled_nodes_apart(self, outputs: Sequence[Any]) -> None:
        if len(set(self.engine.physical_devices)) > 1 and not self.is_serial:
            inputs = (tensor.grad_fn for tensor in tree.tensors(self.batch.pieces, objects=False))
            for node in nodes_behind(tree.tensors(outputs, objects=False), stop=inputs):
                if type(node).__name__ == "CompiledFunctionBackward":
                    node.register_prehook(torch_compat.copy_backward_context)

    def _actions(self) -> Schedule:
        devices, count = tuple(self.engine.devices), len(self.batch.pieces)
        if self.loss is None:
            actions = schedules.forward(self.schedule, len(devices), count)
        else:
            actions = schedules.training(self.schedule, devices, count)
        return tuple(sorted(actions, key=lambda a: a.microbatch)) if self.in_turn else actions

    def context(self, stage: int, **settings: Any) -> StageContext:
        """What the tasks of ``stage`` share. ``settings`` are further fields of the result."""
        device = self.engine.devices[stage]
        return StageContext(
            stage,
            device,
            len(self.batch.pieces),
            self.traits[stage],
            self.state,
            # The check holds the engine's locks while autograd's threads recompute for it.
            Lock() if current.is_probing else self.engine.locks[device],
            self.checks,
            single_threaded=self.single_threaded,
            runs_backward=self.loss is not None,
            layer_seed=self.random.seed.get if self.random.by_layer else None,
            **settings,
        )

    def inherit_dim(self, tensor: Tensor, copy: Tensor) -> Tensor:
        """Remember that ``copy`` is a NoChunk or Chunk input, in case it comes out at the end."""
        if id(tensor) in self.batch.dims and copy is not tensor:
            self.mark_dim(copy, self.batch.dims[id(tensor)])
        return copy

    def mark_dim(self, tensor: Tensor, dim: int | None) -> None:
        if self.loss is None:
            self.batch.dims[id(tensor)] = dim
            self._marked.append(tensor)  # An id is unique only while its object lives.


class GradientGuard:
    """If the block raises after ``backward_began`` was set, a ``.grad`` that was None is again."""

    def __init__(self, tensors: Iterable[Tensor], *, backward_began: bool = False) -> None:
        self.backward_began = backward_began
        trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._fresh = [tensor for tensor in trained if tensor.grad is None]
        self._accumulates = len(self._fresh) < len(trained)

    def __enter__(self) -> "GradientGuard":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None and self.backward_began:
            for parameter in self._fresh:
                parameter.grad = None
            if self._accumulates:
                add_note(error, "A .grad that existed before this step may now hold part of it.")
