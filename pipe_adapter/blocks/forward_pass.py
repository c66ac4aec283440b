"""Follow the model's own forward from stage to stage, in the thread that runs it."""

import threading
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.blocks import internals
from pipe_adapter.blocks.moving import Mover
from pipe_adapter.blocks.survey import Block
from pipe_adapter.blocks.weights import Weights

if TYPE_CHECKING:
    from pipe_adapter.blocks.pipeline import BlockPipeline

Function = Callable[..., Any]


class _Active(threading.local):
    forward_pass: "ForwardPass | None" = None


active = _Active()


class ForwardPass:
    """On its own, this runs a whole batch with one device at work at a time."""

    def __init__(self, pipeline: "BlockPipeline", weights: Weights, stage: int = 0) -> None:
        self.pipeline = pipeline
        self.weights = weights
        self.stage = stage
        self.block: Block | None = None
        """The one that is running."""
        self.mover: Mover | None = None
        self.modes: list[TorchFunctionMode] = []
        """On between blocks. Inside them each operator would pay for a call into Python."""
        self._is_between_blocks = False
        if len(pipeline.homes) > 1:
            self.mover = Mover(weights, pipeline.homes, self.device, self.visit)
            self.modes.append(self.mover)

    @property
    def device(self) -> torch.device:
        return self.pipeline.engine.homes[self.stage]

    def activate(self, undo: Undo) -> None:
        undo.set(active, "forward_pass", self)
        selected = accelerator.selected(self.device)
        selected.__enter__()
        undo.later(selected.__exit__, None, None, None)

    def run_whole(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """Call the model or a part of it, and return the output where the input was."""

        def run(undo: Undo) -> Any:
            self.activate(undo)
            undo.later(self.weights.transport.settle)
            output = self.run_part(function, *self.take_inputs((args, kwargs)))
            return self.pipeline.deliver(output, self.pipeline.output_device((args, kwargs)))

        return undoing(run)

    def take_inputs(self, inputs: Any) -> Any:
        """Put on this stage's device what the caller has on none of the model's."""
        homes, device = self.pipeline.homes, self.device

        def take(tensor: Tensor) -> Tensor:
            return tensor if tensor.device in homes else self.weights.send(device, tensor).receive()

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
        internals.push_function_modes(undo, self.modes)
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
        internals.suspend_function_modes(undo, self.modes)
        is_handed_over = block.stage != self.stage
        if is_handed_over:
            self.move_to(block.stage, (args, kwargs))
        undo.set(self, "block", block)
        if self.mover is None:
            return self.compute(block, function, args, kwargs, is_handed_over)
        args, kwargs = self.mover.bring_arguments(undo, (args, dict(kwargs)))
        if block.module in self.pipeline.last_survey.borrowers:
            mover = partial(Mover, self.weights, self.pipeline.homes, self.device)
            function = partial(_borrowing, mover, function)
        output = self.compute(block, function, args, kwargs, is_handed_over)
        self.mover.after(output)
        return output

    def compute(self, block: Block, function: Function, args: Any, kwargs: Any, first: bool) -> Any:
        """Run a block on its device. It is the ``first`` of a task if the pass has just moved."""
        return function(*args, **kwargs)

    # From stage to stage.

    def move_to(self, stage: int, needed: Any) -> None:
        """Go on in ``stage``, and start sending it what is ``needed`` there."""
        if self.mover is not None:
            target = self.pipeline.engine.homes[stage]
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
