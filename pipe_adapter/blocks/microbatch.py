"""One micro-batch's way through the model, for which it waits its turn at each stage."""

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.blocks import huggingface, internals
from pipe_adapter.blocks.coroutine import Coroutine
from pipe_adapter.blocks.forward_pass import ForwardPass, Function
from pipe_adapter.blocks.survey import Block
from pipe_adapter.schedules import Action, Kind
from pipe_adapter.stage.randomness import Seed, TaskGenerator, seed_layer
from pipe_adapter.stage.recompute import recomputed
from pipe_adapter.stage.task import Task

if TYPE_CHECKING:
    from pipe_adapter.blocks.run import BlockRun


class Microbatch(ForwardPass):
    def __init__(self, run: "BlockRun", index: int) -> None:
        super().__init__(run.pipeline, run.weights)
        self.run = run
        self.index = index
        self.coroutine: Coroutine | None = None
        """None if the micro-batches run one after another, in the caller's thread."""
        self.next_action: Action | None = Action("forward", 0, index)
        """The one that it is performing or waiting for; None once it is done."""
        self.output: Any = None
        self._tasks: dict[int, Task] = {}
        self._blocks_run = 0
        self._latest = ""
        self.cpu_numbers: _OwnCpuNumbers | None = None
        if run.call.watches_cpu_generator:
            # The engine watches the global generator, so it moves on only after the run.
            self.cpu_numbers = _OwnCpuNumbers(Seed(run.call.seed.get(take=False)), index)
            self.modes.insert(0, self.cpu_numbers)

    def perform(self, undo: Undo, work: Callable[["Microbatch"], None]) -> None:
        """Do all of the micro-batch's ``work``, which pauses at each hand-over."""
        self.activate(undo)
        if self.run.call.task_generators:
            TaskGenerator(self.run.call.seed, self.index).activate(undo)
        self._begin_task()
        self.seed("")
        try:
            work(self)
        except Exception as error:
            add_note(error, f"Raised in {self}.")
            raise
        self._end_task()
        self.next_action = None

    def __str__(self) -> str:
        kind, stage, _ = self.next_action or Action("forward", self.stage, self.index)
        where = f"stage {stage} on {self.pipeline.devices[stage]}"
        if kind != "forward":
            return f"the backward of {where}, micro-batch {self.index}"
        return f"{where}, {self._latest or 'before the first block'}, micro-batch {self.index}"

    @property
    def task(self) -> Task:
        if self.stage not in self._tasks:
            self._tasks[self.stage] = Task(self.run.context(self.stage), self.index, {})
        return self._tasks[self.stage]

    def release(self) -> None:
        """Let go of what only the forward needed."""
        self._tasks.clear()
        if self.mover is not None:
            self.mover.forget()

    # Taking turns.

    def hand_over(self, stage: int, needed: Any) -> None:
        self.run.leaving(self, needed)
        self.wait_for("forward", stage)

    def wait_for(self, kind: Kind, stage: int) -> None:
        self._end_task()
        self.next_action = Action(kind, stage, self.index)
        if self.coroutine is not None:
            self.coroutine.pause()
            self._begin_task()

    def _begin_task(self) -> None:
        if self.coroutine is not None and self.next_action is not None:
            worker = self.run.workers[self.next_action.stage]
            if torch.get_num_threads() != worker.cores:
                torch.set_num_threads(worker.cores)
            internals.skip_sequence_numbers(worker.sequence_number)

    def _end_task(self) -> None:
        if self.run.orders_backward and self.next_action is not None:
            worker = self.run.workers[self.next_action.stage]
            worker.sequence_number = torch_compat.next_sequence_number()

    def visit(self, weight: Tensor, operands: list[Tensor]) -> bool:
        return self.run.visit(self, weight.device, operands)

    # One block.

    def run_model(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_idle:
            return function(*args, **kwargs)
        return self.run.run_model(self, function, args, kwargs)

    def run_part(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_idle:
            self.run.resuming(self)
        return super().run_part(function, args, kwargs)

    def compute(self, block: Block, function: Function, args: Any, kwargs: Any, first: bool) -> Any:
        self._latest = f"block {block.name}"
        if first:
            self.run.arrived((args, kwargs))
        self.seed(block.name)
        if self.run.recomputes(block, self.index) and self._can_recompute(block, args, kwargs):
            # Recomputation rebinds its modules, which another worker must not see.
            unshared = self.run.survey.unshared.get(block.module)
            output = recomputed(self.task, block.module, args, kwargs, function, modules=unshared)
        else:
            output = function(*args, **kwargs)
        self._blocks_run += 1
        self._latest = f"after block {block.name}"
        self.seed("")
        return output

    def seed(self, name: str) -> None:
        """With ``rng="layer"``, start the random numbers of a block, or of the code before one."""
        if self.run.call.rng == "layer":
            seed_layer(self.task, f"{name} {self._blocks_run}")

    def _can_recompute(self, block: Block, args: Any, kwargs: dict[str, Any]) -> bool:
        if not torch.is_grad_enabled():
            return False
        if any(map(huggingface.is_cache, (*args, *kwargs.values()))):
            self.pipeline.warn_once(
                "Blocks that are given a cache keep their activations, since recomputing one would "
                "write to the cache twice. Pass use_cache=False."
            )
            return False
        return True


class _OwnCpuNumbers(TorchFunctionMode):
    """For stages on GPUs: many models draw on the CPU between blocks, for LayerDrop.

    Catching that here spares every other operator the dispatch mode that a generator needs.
    """

    _MAY_DRAW = re.compile("rand|bernoulli|multinomial|normal|uniform")

    def __init__(self, seed: Seed, key: int) -> None:
        super().__init__()
        self.is_used = False
        self._generator = TaskGenerator(seed, key)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if self._MAY_DRAW.search(name):
            return undoing(self._draw, partial(func, *args, **kwargs))
        return func(*args, **restore_weight(kwargs) if name == "l1_loss" else kwargs)

    def _draw(self, undo: Undo, function: Callable[[], Any]) -> Any:
        self.is_used = True
        self._generator.activate(undo)
        return function()
