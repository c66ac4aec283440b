"""What ``apply_pipeline`` attaches to a model, and what the model's methods then do."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.blocks import huggingface, internals
from pipe_adapter.blocks.coroutine import Threads
from pipe_adapter.blocks.forward_pass import ForwardPass, Function, active
from pipe_adapter.blocks.generation import GenerationRun
from pipe_adapter.blocks.huggingface.generation import GenerateCall
from pipe_adapter.blocks.huggingface.settings import without_needless_cache
from pipe_adapter.blocks.layout import ModelLayout, with_descendants
from pipe_adapter.blocks.run import BlockRun
from pipe_adapter.blocks.survey import Block, BlockSurvey
from pipe_adapter.blocks.training import BlockTrainingRun
from pipe_adapter.blocks.weights import Weights
from pipe_adapter.engine.engine import Engine
from pipe_adapter.split import options
from pipe_adapter.split.devices import physical
from pipe_adapter.split.placement import without_moves

ATTRIBUTE = "_pipe_adapter"


def pipeline_of(model: nn.Module) -> "BlockPipeline | None":
    """The pipeline that was applied to ``model``, or to the model that it wraps."""
    inner = torch_compat.wrapped_by(model) or model
    return vars(model).get(ATTRIBUTE) or vars(huggingface.base_model(inner)).get(ATTRIBUTE)


@dataclass(eq=False, repr=False)
class BlockPipeline:
    model: nn.Module
    layout: ModelLayout
    block_list: Sequence[Block]
    chunks: int
    checkpoint: str | list[str]
    schedule: str
    rng: str

    def __post_init__(self) -> None:
        self.balance, self.devices = self.layout.balance, self.layout.devices
        self.homes = frozenset(map(physical, (*self.devices, *self.layout.modules.values())))
        """Where the model's tensors are. A device map may give the head a device with no block."""
        self.engine = Engine(self.devices)
        self.threads = Threads()
        self.attachment: Any = None
        self._warned: set[str] = set()
        self._is_unsplit = False
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._survey: BlockSurvey | None = None
        self._lock = Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_survey": None, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_afresh()

    # For the rest of the package.

    @property
    def blocks(self) -> dict[str, nn.Module]:
        return {block.name: block.module for block in self.block_list}

    def device_of(self, module: nn.Module) -> torch.device:
        """Where a module's tensors belong, even if it was added later."""
        found = with_descendants(self.model, self.layout.modules)
        return physical(found.get(module, self.devices[0]))

    @contextlib.contextmanager
    def unsplit(self) -> Iterator[None]:
        """Let calls run the plain forward on the whole batch, with no recomputation."""
        before, self._is_unsplit = self._is_unsplit, True
        try:
            yield
        finally:
            self._is_unsplit = before

    # What the patches call.

    def forward(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if (running := self._running()) is not None:
            return running.run_model(function, args, kwargs)
        if self._is_unsplit:
            return self.forward_part(function, args, kwargs)
        # A step of decoding is too small to gain from a split, which would copy the whole cache.
        has_cache = any(map(huggingface.is_cache, (*args, *kwargs.values())))
        chunks = 1 if has_cache else self.chunks
        batch = microbatch.split((args, self._for_recomputation(kwargs), None), chunks, 0)
        return undoing(self._run, partial(BlockRun, self, batch), function)

    def forward_part(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if (running := self._running()) is not None:
            return running.run_part(function, args, kwargs)
        self.survey()
        return ForwardPass(self, self.weights()).run_whole(function, args, kwargs)

    def forward_block(self, block: Block, function: Function, args: Any, kwargs: Any) -> Any:
        running = self._running()
        if running is not None and not running.is_idle:
            return running.run_block(block, function, args, kwargs)
        return undoing(self._block_alone, block, function, args, kwargs)

    def _block_alone(self, undo: Undo, block: Block, function: Function, *given: Any) -> Any:
        if internals.is_in_backward():
            self._refuse_other_random_numbers(undo, block)
        if len(self.homes) == 1:
            return function(*given[0], **given[1])
        self.survey()
        alone = ForwardPass(self, self.weights(), block.stage)
        alone.activate(undo)
        return alone.run_block(block, function, *given)

    def _refuse_other_random_numbers(self, undo: Undo, block: Block) -> None:
        """A checkpoint around a block saved the generators before the block had its turn."""
        device = self.devices[block.stage]
        if accelerator.has_generator(device) and (len(self.devices) > 1 or self.rng == "layer"):
            read = partial(accelerator.get_rng_state, device)
        elif self.rng == "layer":
            read = partial(torch.get_rng_state)
        else:
            return
        before, pending = read(), [block.name]

        def check() -> None:
            if pending and not torch.equal(before, read()):
                raise RuntimeError(
                    f"The model runs {pending.pop()} inside torch.utils.checkpoint, which cannot "
                    "repeat its random numbers in a pipeline.\nTurn the model's own checkpointing "
                    "off, and use apply_pipeline(..., checkpoint='always')."
                )

        undo.later(check)

    def generate(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._running() is not None:
            return function(*args, **kwargs)
        return undoing(self._generate, GenerateCall(self.model, function, args, kwargs), function)

    def _generate(self, undo: Undo, call: GenerateCall, function: Function) -> Any:
        undo.hold(self._lock)
        call.prepare_model(undo)
        # One micro-batch a device keeps all busy. Each further one would read the weights again.
        chunks = min(self.chunks, len(set(self.devices)))
        chunks = chunks if call.can_split() and not self._is_unsplit else 1
        batch = microbatch.split((call.args, call.inputs, None), chunks, 0)
        run = GenerationRun(self, batch, may_draw=call.samples())
        outputs = run.run(partial(function, **call.settings))
        return self.deliver(outputs[0] if len(outputs) == 1 else call.join(outputs), run.device)

    def convert(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        """What ``.to()``, ``.cuda()`` and their like come down to, here or on a module above."""
        self._survey = None
        return function(without_moves(args[0]), *args[1:], **kwargs)

    def train_step(
        self, model: nn.Module, args: Any, kwargs: Any, target: Any, *loss: Any
    ) -> Tensor:
        batch = microbatch.split((args, self._for_recomputation(kwargs), target), self.chunks, 0)
        return undoing(self._run, partial(BlockTrainingRun, self, batch, *loss), model)

    def _running(self) -> ForwardPass | None:
        running = active.forward_pass
        return running if running is not None and running.pipeline is self else None

    def _for_recomputation(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        trains = self.model.training and torch.is_grad_enabled()
        recomputes = trains and self.checkpoint not in ("never", [])
        return without_needless_cache(self.model, kwargs) if recomputes else kwargs

    def _run(self, undo: Undo, make_run: Any, function: Function) -> Any:
        undo.hold(self._lock)  # Calls share the micro-batches' threads.
        return make_run().run(function)

    # What a run asks.

    def survey(self) -> BlockSurvey:
        if self._survey is None or not self._survey.fingerprint.matches():
            self._survey = BlockSurvey(
                self.model, self.block_list, self.devices, self.layout.modules
            )
        return self._survey

    @property
    def last_survey(self) -> BlockSurvey:
        return self._survey or self.survey()

    def weights(self, cls: type[Weights] = Weights) -> Weights:
        gpus = filter(accelerator.has_streams, self.homes)
        ready = {device: accelerator.current_stream(device).record_event() for device in gpus}
        buffers = self.last_survey.buffers if len(self.homes) > 1 else ()
        return cls(self.engine.transport, buffers, ready)

    def output_device(self, inputs: Any) -> torch.device:
        """That of the first input, as under a ``device_map``."""
        devices = (tensor.device for tensor in tree.tensors(inputs, objects=False) if tensor.dim())
        return next(devices, self.engine.homes[0])

    def deliver(self, output: Any, device: torch.device) -> Any:
        """Move all of ``output`` to ``device``, except a cache, whose layers stay with theirs."""

        def move(tensor: Tensor) -> Tensor:
            is_away = tensor.device != device and tensor.device in self.homes
            return self.engine.transport.send(tensor, device).receive() if is_away else tensor

        if self.homes == {device}:
            return output
        return tree.map_tensors(move, output, objects=False)

    def recomputes(self, block: Block, microbatch: int, count: int) -> bool:
        if self.checkpoint == "never" or not self.model.training or torch_compat.is_transformed():
            return False
        if isinstance(self.checkpoint, list):
            return block.name in self.checkpoint
        return microbatch < options.microbatches_to_recompute(self.checkpoint, count)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            warn(message)
