"""What ``apply_pipeline`` attaches to a model, and what the model's methods then do."""

import copy
import dataclasses
import sys
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.batch.documents import read_call
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.markers import Chunk, NoChunk
from pipe_adapter.batch.microbatch import Batch
from pipe_adapter.blocks.calls import ModelCall
from pipe_adapter.blocks.chunking import ChunkChooser
from pipe_adapter.blocks.patches import Patch, shallow_copy
from pipe_adapter.blocks.plan import Block, BlockPlan
from pipe_adapter.blocks.threaded.forward_pass import ForwardPass, Function, active, running_in
from pipe_adapter.exact.checker import Checker
from pipe_adapter.huggingface import adapters, caches, media
from pipe_adapter.huggingface.settings import without_needless_cache
from pipe_adapter.model.placement import without_moves
from pipe_adapter.runtime.shared import SharedTensors

T = TypeVar("T")

ATTRIBUTE = "_pipe_adapter"


def pipeline_of(model: nn.Module) -> "BlockPipeline | None":
    """The pipeline that was applied to ``model``, or to the model that it wraps."""
    inner = torch_compat.wrapped_by(model) or model
    return vars(model).get(ATTRIBUTE) or vars(huggingface.base_model(inner)).get(ATTRIBUTE)


class BlockPipeline(BlockPlan):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.attachment: Any = None
        self.checker = Checker(self.engine)
        self.chooser = ChunkChooser(self)
        self._lock = Lock()

    def __getstate__(self) -> dict[str, Any]:
        names = (*(field.name for field in dataclasses.fields(self)), "attachment")
        return {name: getattr(self, name) for name in names}

    def __setstate__(self, state: dict[str, Any]) -> None:
        names = state.keys() & {field.name for field in dataclasses.fields(self)}
        vars(self).update({name: state[name] for name in names})
        self.__post_init__()
        self.attachment = state["attachment"]
        if "exact" not in state:
            self.attachment.upgrade(self)

    # What the patches call. Each gets the module that it is on, and the method that it replaces.

    def call(self, model: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        """A library may since have put a forward in front of ours that ends on any stage."""
        output = function(*args, **kwargs)
        if isinstance(vars(model).get("forward"), Patch) or running_in(self) is not None:
            return output
        return self.deliver(output, active.output_device or self.output_device((args, kwargs)))

    def forward(self, model: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        if len(self.physical_devices) > 1:
            for cache in filter(caches.is_cache, kwargs.values()):
                caches.spread(cache, self._cache_devices)
        if (running := running_in(self)) is not None:
            return running.run_model(function, args, kwargs)
        if self._cannot_split():
            return self._unsplit(function, args, kwargs)
        kwargs = self._for_recomputation(kwargs)
        return self._call_module(model, model, function, args, kwargs)

    def forward_part(self, module: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        running = running_in(self)
        if running is not None and not (running.splits_parts and module in self.info.parts):
            return running.run_part(function, args, kwargs)
        if running is None and (module not in self.refresh().parts or self._cannot_split()):
            return self._unsplit(function, args, kwargs)
        model = active.model if running else self.model
        return self._call_module(model, module, function, args, kwargs)

    def forward_block(self, _: nn.Module, block: Block, function: Function, *given: Any) -> Any:
        running = running_in(self)
        if running is not None and not running.is_idle:
            return running.run_block(block, adapters.on_these_rows(function), *given)
        return undoing(self._block_alone, block, function, *given)

    def generate(self, model: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        if running_in(self) is not None:
            return function(*args, **kwargs)
        kwargs = self._with_media_whole(model, args, kwargs)

        def use(undo: Undo, call: ModelCall) -> Any:
            return call.generate(undo, *_with_row_numbers(undo, model, function, args, kwargs))

        return self._calling(model, partial(undoing, use))

    def convert(self, _: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        """What ``.to()``, ``.cuda()`` and their like come down to, here or on a module above."""
        self._info = None
        return function(without_moves(args[0]), *args[1:], **kwargs)

    def reduce(self, model: nn.Module, function: Function, args: Any, kwargs: Any) -> Any:
        """``copy.copy`` would share our patches, which would then run the original."""
        is_shallow_copy = sys._getframe(2).f_code is copy.copy.__code__
        return (shallow_copy, (model,)) if is_shallow_copy else function(*args, **kwargs)

    def train_step(
        self, model: nn.Module, args: Any, kwargs: Any, target: Any, loss: LossOptions
    ) -> Tensor:
        kwargs = self._with_media_whole(model, args, self._for_recomputation(kwargs))
        batch = read_call(args, kwargs, target, is_checked=self.exact)
        base = huggingface.base_model(torch_compat.wrapped_by(model) or model)
        return self._calling(base, lambda call: call.train_step(model, batch, loss))

    def _call_module(
        self, model: nn.Module, module: nn.Module, function: Function, args: Any, kwargs: Any
    ) -> Any:
        kwargs = self._with_media_whole(module, args, kwargs)
        if rows := media.features_by_row(module, kwargs):
            function = partial(media.with_joined_features, function)
            kwargs[media.FEATURES] = Chunk(rows)

        def use(undo: Undo, call: ModelCall) -> Any:
            return call.forward(module, *_with_row_numbers(undo, model, function, args, kwargs))

        return self._calling(model, partial(undoing, use))

    def _calling(self, model: nn.Module, use: Callable[[ModelCall], T]) -> T:
        def call(undo: Undo) -> T:
            undo.hold(self._lock)  # Calls share the micro-batches' threads.
            undo.set(active, "model", model)
            self.begin(undo)
            return self.checker.explaining(
                self.balance,
                lambda explanation: use(
                    ModelCall(self, self.checker, self.chooser, model, explanation)
                ),
            )

        return undoing(call)

    @cached_property
    def _cache_devices(self) -> dict[int, torch.device]:
        """Where each layer of a transformers cache is used."""
        numbers = huggingface.layer_numbers(self.model)
        return {
            numbers[module]: self.engine.physical_devices[block.stage]
            for block in self.block_list
            for module in filter(numbers.__contains__, block.module.modules())
        }

    def _cannot_split(self) -> bool:
        """A step's backward would wait for that very step, and a tracer sees only one thread."""
        return active.is_in_backward or torch_compat.is_exporting()

    def _unsplit(self, function: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        return undoing(lambda undo: self._lone_pass(undo, 0).run_whole(function, args, kwargs))

    def _lone_pass(self, undo: Undo, stage: int) -> ForwardPass:
        if torch_compat.is_in_backward():  # The other GPUs are still at work on their blocks.
            self.refresh()
        else:
            self.begin(undo)
        return ForwardPass(self, self.mark_ready(SharedTensors(self.engine.transport)), stage)

    def _block_alone(self, undo: Undo, block: Block, function: Function, *given: Any) -> Any:
        if torch_compat.is_in_backward():
            self._refuse_other_random_numbers(undo, block)
        if not self.moves_tensors:
            return function(*given[0], **given[1])
        lone_pass = self._lone_pass(undo, block.stage)
        lone_pass.activate(undo)
        return lone_pass.run_block(block, function, *given)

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

    def _with_media_whole(self, module: nn.Module, args: Any, kwargs: Any) -> dict[str, Any]:
        """A verdict on a batch with an image in each row must not serve one that only looks so."""
        names = media.shared_media(module, args, kwargs) if self.exact else ()
        return kwargs | {name: NoChunk(kwargs[name]) for name in names}

    def _for_recomputation(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        trains = self.model.training and torch.is_grad_enabled()
        recomputes = trains and self.checkpoint not in ("never", [])
        return without_needless_cache(self.model, kwargs) if recomputes else kwargs


def _with_row_numbers(
    undo: Undo, model: nn.Module, function: Function, args: Any, kwargs: dict[str, Any]
) -> tuple[Function, Any, dict[str, Any]]:
    """The same call, with what lets a micro-batch find its rows among peft's values, if any."""
    values = adapters.find_row_values(model)
    if not values or not (rows := Batch((args, kwargs), 0).rows):
        return function, args, kwargs
    adapters.add_hooks(undo, values)
    numbers = {adapters.ROW_NUMBERS: Chunk(list(range(rows)))}
    return adapters.WithRowNumbers(function, values, rows), args, kwargs | numbers
