"""One micro-batch's way through the model, for which it waits its turn at each stage."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipe_adapter import huggingface
from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.blocks.casting import Casts, ProductCasts, SharedCasts
from pipe_adapter.blocks.coroutine import Coroutine
from pipe_adapter.blocks.plan import Block, BlockPlan
from pipe_adapter.blocks.threaded.forward_pass import ForwardPass, Function
from pipe_adapter.blocks.threaded.gathering import Gathering
from pipe_adapter.runtime import rng
from pipe_adapter.runtime.recompute import recomputed
from pipe_adapter.runtime.step import Step
from pipe_adapter.runtime.task import Task
from pipe_adapter.schedules import Action, Kind


@dataclass(slots=True)
class WorkerState:
    """What a micro-batch's thread takes on from the worker whose task it does."""

    cores: int = 1
    sequence_number: int = 0
    """Backward runs the highest nodes first, so each task's must lie above the one before."""


@dataclass(frozen=True)
class Job:
    """What every micro-batch of a step does."""

    function: Function
    device: torch.device
    """Where the output goes."""
    first_stage: int = 0
    splits_parts: bool = False
    """Whether this is the whole batch, and modules inside the one that runs may be split."""
    shared_seed: int | None = None
    """For the draws between blocks that all micro-batches share."""
    goes_back: bool = True
    """Whether a micro-batch may return to an earlier stage for a head whose weight is there.

    It does so after all others have left that stage, so ``train_step`` would hold them all.
    """
    gathering: Gathering | None = None
    """Given if the outputs are to be joined."""
    casts: Casts = field(default_factory=dict)


class Microbatch(ForwardPass):
    """One of a call, whose forwards build one ordinary autograd graph."""

    def __init__(self, step: Step, plan: BlockPlan, job: Job, index: int) -> None:
        super().__init__(plan, step.shared, job.first_stage)
        self.step, self.job, self.index = step, job, index
        self.coroutine: Coroutine | None = None
        """None if the micro-batches run one after another, in the caller's thread."""
        self.workers: Sequence[WorkerState] = ()
        self.next_action: Action | None = Action("forward", self.stage, index)
        """The one that it is performing or waiting for; None once it is done."""
        self.output: Any = None
        self._tasks: dict[int, Task] = {}
        self._visits: Counter[Any] = Counter()
        """How often each action and each block has run."""
        self._latest_block = ""
        self._is_past_blocks = False
        self._generator: rng.TaskGenerator | None = None
        self._started: float | None = None
        if job.shared_seed is not None:
            self.modes.append(_SharedDraws(job.shared_seed))

    def perform(self, undo: Undo) -> None:
        """Do all of the micro-batch's work, which pauses at each hand-over."""
        self.activate(undo)
        if self.step.random.has_generators:
            self._generator = self.step.random.generator(self.stage, self.index)
            self._generator.activate(undo)
        self._begin_task()
        self.seed("the input")
        try:
            self.work()
        except Exception as error:
            add_note(error, f"Raised in {self}.")
            raise
        self._end_task()
        self.next_action = None

    def work(self) -> None:
        self.output = self.forward(self.inputs())
        self.leaving(self.output)
        positions = itertools.count()

        def send(tensor: Tensor) -> Tensor:
            return self._send_output(tensor, next(positions))

        self.output = tree.map_tensors(send, self.output, objects=False)

    def _send_output(self, tensor: Tensor, position: int) -> Tensor:
        if not tensor.dim():  # Scalars stay where they are until they are combined.
            return tensor
        gathering = self.job.gathering
        allocate = gathering.place_for(tensor, position, self.index) if gathering else None
        if tensor.device == self.job.device:
            # A tensor with a graph stays itself, as the loss may have been computed from it.
            return allocate().copy_(tensor) if allocate and not tensor.requires_grad else tensor
        if self.mover is not None:
            self.mover.send(tensor, self.job.device, allocate)
        return tensor

    def inputs(self) -> Any:
        """The positional arguments and keywords."""
        given = self.step.batch.pieces[self.index][:2]
        taken = self.take_inputs(given)
        if taken is not given:
            pairs = (tree.tensors(value, objects=False) for value in (given, taken))
            for tensor, copy in zip(*pairs, strict=True):
                self.step.inherit_dim(tensor, copy)
        self._arrived(taken)
        return taken

    def forward(self, inputs: Any) -> Any:
        watcher = self.step.watching and self.step.watching(self.index, *inputs)
        if isinstance(watcher, TorchFunctionMode):
            self.modes.append(watcher)
        return undoing(self._forward, inputs)

    def _forward(self, undo: Undo, inputs: Any) -> Any:
        step = self.step
        is_one_of_several = len(step.batch.pieces) > 1 or step.probe is not None
        if step.state.autocasting and step.state.grad and is_one_of_several:
            casts = ProductCasts(SharedCasts(self.shared, self.job.casts))
            torch_compat.push_function_modes(undo, [casts])
        return self.run_part(self.job.function, *inputs)

    def collect(self) -> Any:
        """In the caller's thread: the output, where the job wants it."""
        if (mover := self.mover) is None:
            return self.output

        def bring(tensor: Tensor) -> Tensor:
            if not tensor.dim():
                return tensor
            copy, gathering = mover.bring(tensor, self.job.device), self.job.gathering
            return gathering.add_copy(tensor, copy) if gathering and copy.requires_grad else copy

        return tree.map_tensors(bring, self.output, objects=False)

    def release(self) -> None:
        """Let go of what only the forward needed."""
        self._tasks.clear()
        self.output = None
        if self.mover is not None:
            self.mover.forget()

    def __str__(self) -> str:
        kind, stage, _ = self.next_action or Action("forward", self.stage, self.index)
        where = f"stage {stage} on {self.plan.devices[stage]}"
        if kind != "forward":
            return f"the backward of {where}, micro-batch {self.index}"
        return (
            f"{where}, {self._latest_block or 'before the first block'}, micro-batch {self.index}"
        )

    @property
    def task(self) -> Task:
        if self.stage not in self._tasks:
            self._tasks[self.stage] = Task(self.step.context(self.stage), self.index, {})
        return self._tasks[self.stage]

    # Taking turns.

    @property
    def splits_parts(self) -> bool:
        return self.job.splits_parts and self.block is None

    def step_aside(self, undo: Undo) -> int:
        undo.later(self._begin_task)
        self._end_task()
        return super().step_aside(undo)

    def hand_over(self, stage: int, needed: Any) -> None:
        self.leaving(needed)
        self.wait_for("forward", stage)

    def leaving(self, outputs: Any) -> None:
        """A task ends with ``outputs``."""
        if (trace := self.step.engine.trace) is not None:
            trace.follow_backward(self.task, outputs)

    def _arrived(self, inputs: Any) -> None:
        if (trace := self.step.engine.trace) is not None:
            trace.note_inputs(inputs)

    def wait_for(self, kind: Kind, stage: int) -> None:
        self._end_task()
        self.next_action = Action(kind, stage, self.index)
        if self.coroutine is not None:
            self.coroutine.pause()
        self._begin_task()

    def _begin_task(self) -> None:
        if (action := self.next_action) is None:
            return
        if self._generator is not None and not self.step.random.by_layer:
            options = {"visit": self._visits[action], "backward": action.kind != "forward"}
            self._generator.become(self.step.random.generator(*action[1:], **options))  # type: ignore[arg-type]
            self._visits[action] += 1
        if self.coroutine is not None:
            worker = self.workers[action.stage]
            if torch.get_num_threads() != worker.cores:
                torch.set_num_threads(worker.cores)
            torch_compat.skip_sequence_numbers(worker.sequence_number)
        elif (trace := self.step.engine.trace) is not None:  # No worker times this task.
            self._started = trace.now(action.stage)

    def _end_task(self) -> None:
        if (action := self.next_action) is None:
            return
        if self.coroutine is not None and self.step.state.grad and self.step.loss is None:
            self.workers[action.stage].sequence_number = torch_compat.next_sequence_number()
        if (trace := self.step.engine.trace) is not None:
            trace.note_inputs(())
            if self._started is not None:
                trace.record(action, self._started)

    def visit(self, weight: Tensor, operands: list[Tensor]) -> bool:
        """A head runs on its weight's stage, unless the layout has it on another.

        Otherwise one copy of the weight serves all micro-batches, and keeps them out of the
        queue of a stage whose turn it is not.
        """
        devices = self.step.engine.physical_devices
        if weight.device not in devices:
            return True
        if self._is_past_blocks and not self.plan.balance[-1] and weight.device == devices[-1]:
            self.move_to(len(devices) - 1, operands)  # The head has a stage to itself.
            return True
        is_lent = any(weight is tensor for tensor, _ in self.plan.info.tied)
        if self.job.goes_back and self._is_past_blocks and not is_lent:
            self.move_to(devices.index(weight.device), operands)
            return True
        return len(self.step.batch.pieces) == 1

    # One block.

    def at_block(self) -> None:
        if self.step.probe is not None:
            self.step.probe.at_block()

    def compute(self, block: Block, function: Function, args: Any, kwargs: Any, first: bool) -> Any:
        self._latest_block = f"block {block.name}"
        if first:
            self._arrived((args, kwargs))
        self.seed(block.name)
        if self._recomputes(block, args, kwargs):
            # Recomputation rebinds its modules, which another worker must not see.
            unshared = self.plan.info.unshared.get(block.module)
            output = recomputed(self.task, block.module, args, kwargs, function, modules=unshared)
        else:
            output = function(*args, **kwargs)
        self._is_past_blocks = block is self.plan.block_list[-1]
        if self._is_past_blocks:
            self.at_block()  # What follows may be the loss, and the check tells the two apart.
        self._latest_block = f"after block {block.name}"
        self.seed(self._latest_block)
        return output

    def seed(self, name: str) -> None:
        """With ``rng="layer"``, start the random numbers of a block, or of the code after one."""
        if self.step.random.by_layer:
            runs, self._visits[name] = self._visits[name], self._visits[name] + 1
            rng.seed_layer(self.task, f"{name} {runs}" if runs else name)

    def _recomputes(self, block: Block, args: Any, kwargs: dict[str, Any]) -> bool:
        is_chosen = self.plan.recomputes(block, self.index, len(self.step.batch.pieces))
        if not is_chosen or not torch.is_grad_enabled():
            return False
        if any(map(huggingface.is_cache, (*args, *kwargs.values()))):
            self.plan.warn_once(
                "Blocks that are given a cache keep their activations, since recomputing one would "
                "write to the cache twice. Pass use_cache=False."
            )
            return False
        return True


class _SharedDraws(TorchFunctionMode):
    """Gives every micro-batch the same ``torch.rand([])``, so that all drop the same layers."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.rand and (args[0] if args else kwargs["size"]) in ((), []):
            device = torch.device(kwargs.get("device") or torch_compat.default_device() or "cpu")
            kwargs = {"generator": self._generator} | kwargs if device.type == "cpu" else kwargs
        return func(*args, **restore_weight(kwargs) if func is functional.l1_loss else kwargs)
