"""Follow the model's own forward from stage to stage, in the thread that runs it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter import huggingface
from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.blocks.offload.saving import run_offloaded
from pipe_adapter.blocks.plan import Block, BlockPlan
from pipe_adapter.blocks.threaded.moving import Mover
from pipe_adapter.runtime.shared import SharedTensors

Function = Callable[..., Any]


class _Active(threading.local):
    forward_pass: "ForwardPass | None" = None
    model: Any = None
    """The model that this thread has called."""
    output_device: torch.device | None = None
    """Where a call's output is wanted, if not on its input's device."""
    is_in_backward = False
    """Whether this thread is running a micro-batch's backward in ``train_step``."""


active = _Active()


def running_in(plan: BlockPlan) -> "ForwardPass | None":
    """This thread's pass through the model of ``plan``, if it is in one."""
    running = active.forward_pass
    return running if running is not None and running.plan is plan else None


class ForwardPass:
    """On its own, this runs a whole batch with one device at work at a time."""

    def __init__(self, plan: BlockPlan, shared: SharedTensors, stage: int = 0) -> None:
        self.plan, self.shared = plan, shared
        self.stage = stage
        self.block: Block | None = None
        """The one that is running."""
        self.mover: Mover | None = None
        self.modes: list[TorchFunctionMode] = []
        """On between blocks. Inside them each operator would pay for a call into Python."""
        self._is_between_blocks = False
        if plan.moves_tensors:
            devices = plan.physical_devices
            self.mover = Mover(shared, devices, self.device, self.visit, plan.streamer)
            self.modes.append(self.mover)

    @property
    def device(self) -> torch.device:
        return self.plan.engine.physical_devices[self.stage]

    def activate(self, undo: Undo) -> None:
        undo.set(active, "forward_pass", self)
        selected = accelerator.selected(self.device)
        selected.__enter__()
        undo.later(selected.__exit__, None, None, None)

    def run_whole(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the model or a part of it, and return the output where the input was."""

        def run(undo: Undo) -> Any:
            self.activate(undo)
            undo.later(self.shared.transport.settle)
            output = self.run_part(function, *self.take_inputs((args, kwargs)))
            return self.plan.deliver(output, self.plan.output_device((args, kwargs)))

        return undoing(run)

    @property
    def splits_parts(self) -> bool:
        """Whether a module that is called now, and holds several blocks, may be split."""
        return False

    def step_aside(self, undo: Undo) -> int:
        """Let another run use this thread until ``undo`` ends, and return the stage to start in."""
        torch_compat.suspend_function_modes(undo, self.modes)
        undo.set(active, "forward_pass", None)
        return self.stage

    def rejoin(self, stage: int) -> None:
        """Go on after another run, which has left its output in ``stage``."""
        if stage != self.stage:
            self.move_to(stage, ())
        if self.mover is not None:
            self.mover.forget_events()

    def take_inputs(self, inputs: Any) -> Any:
        """Put on this stage's device what the caller has on none of the model's.

        A caller who has moved only some inputs keeps the others on the CPU, where lengths and
        offsets may have to be. A transformers model gets them all, as under a ``device_map``.
        """
        devices, device = self.plan.physical_devices, self.device
        tensors = tree.tensors(inputs, objects=False)
        away = [tensor for tensor in tensors if tensor.device not in devices]
        if not away:
            return inputs
        is_placed = len(away) < len(tensors) and not huggingface.is_pretrained(self.plan.model)

        def take(tensor: Tensor) -> Tensor:
            stays = tensor.device in devices or (is_placed and tensor.device.type == "cpu")
            return tensor if stays else self.shared.send(tensor, device).receive()

        return tree.map_tensors(take, inputs, objects=False)

    def bring(self, value: Any, device: torch.device) -> Any:
        if self.mover is None:
            return value
        return tree.map_tensors(partial(self.mover.bring, device=device), value, objects=False)

    # What the patched forwards call.

    def run_model(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.run_part(function, args, kwargs)

    def run_part(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run code that is outside the blocks, and may call some."""
        if not self.is_idle:
            return function(*args, **kwargs)
        return undoing(self._run_part, function, args, kwargs)

    def _run_part(self, undo: Undo, function: Function, args: Any, kwargs: Any) -> Any:
        undo.set(self, "_is_between_blocks", True)
        torch_compat.push_function_modes(undo, self.modes)
        return function(*args, **kwargs)

    @property
    def is_idle(self) -> bool:
        return not self._is_between_blocks and self.block is None

    def run_block(self, block: Block, function: Function, args: Any, kwargs: Any) -> Any:
        if self.block is not None:
            return function(*args, **kwargs)
        return undoing(self._run_block, block, function, args, kwargs)

    def _run_block(
        self, undo: Undo, block: Block, function: Function, args: Any, kwargs: Any
    ) -> Any:
        torch_compat.suspend_function_modes(undo, self.modes)
        self.at_block()
        is_handed_over = block.stage != self.stage
        if is_handed_over:
            self.move_to(block.stage, (args, kwargs))
        undo.set(self, "block", block)
        if self.mover is None:
            return self.compute(block, function, args, kwargs, is_handed_over)
        args, kwargs = self.mover.bring_arguments(undo, args, kwargs)
        if block.module in self.plan.info.borrowers:
            mover = partial(Mover, self.shared, self.plan.physical_devices, self.device)
            function = partial(_borrowing, mover, function)
        if (streamer := self.plan.streamer) is not None and block.module in streamer.blocks:
            function = partial(run_offloaded, streamer, block.module, function)
        output = self.compute(block, function, args, kwargs, is_handed_over)
        self.mover.after(output)
        return output

    def at_block(self) -> None:
        """A block is about to get its arguments, or the last one has ended."""

    def compute(self, block: Block, function: Function, args: Any, kwargs: Any, first: bool) -> Any:
        """Run a block on its device. It is the ``first`` of a task if the pass has just moved."""
        return function(*args, **kwargs)

    # From stage to stage.

    def move_to(self, stage: int, needed: Any) -> None:
        """Go on in ``stage``, and start sending it what is ``needed`` there."""
        if self.mover is not None:
            target = self.plan.engine.physical_devices[stage]
            self.mover.send(needed, target)
            self.mover.leave_for(target)
        self.hand_over(stage, needed)
        self.stage = stage
        accelerator.select(self.device)

    def hand_over(self, stage: int, needed: Any) -> None:
        """Wait until ``stage`` is free."""

    def visit(self, weight: Tensor, operands: list[Tensor]) -> bool:
        """Whether an operator is to run where ``weight`` is, and not on a copy of it."""
        return True


def _borrowing(
    make_mover: Callable[[], Mover], function: Function, /, *args: Any, **kw: Any
) -> Any:
    """Run a block with a mode of its own, which its recomputation gets too."""
    with make_mover():
        return function(*args, **kw)
