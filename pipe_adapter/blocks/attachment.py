"""Put a pipeline on a model, and take it off again."""

from collections.abc import Iterator
from functools import partial

from torch import nn

from pipe_adapter import huggingface
from pipe_adapter.blocks.layout import current_devices, move
from pipe_adapter.blocks.offload.weights import offload
from pipe_adapter.blocks.patches import BLOCK_HANDLER, Patch
from pipe_adapter.blocks.pipeline import ATTRIBUTE, BlockPipeline
from pipe_adapter.huggingface.dispatch import Dispatch, device_map_of
from pipe_adapter.huggingface.empty import complete_empty_model
from pipe_adapter.huggingface.versions import check_versions


class Attachment:
    """Moves the modules and patches their methods. ``outer`` is the model, or peft's around it."""

    def __init__(self, pipeline: BlockPipeline, outer: nn.Module) -> None:
        check_versions(outer)
        model = self._model = pipeline.model
        self._devices_before = current_devices(outer)
        self._dispatch = Dispatch(model)
        self._patches: list[Patch] = []
        try:
            blocks = set(pipeline.blocks.values())
            self._dispatch.take_over(device_map_of(model, pipeline.layout.modules, blocks))
            complete_empty_model(outer)
            place = partial(move, outer, pipeline.layout.modules)
            if pipeline.streamer is None:
                place()
            else:
                offload(model, pipeline.streamer.blocks, place)
            self._patches += _patch(pipeline, blocks)
            vars(model)[ATTRIBUTE] = pipeline
        except BaseException:  # Out of memory, for one.
            self.remove(outer)
            raise

    def upgrade(self, pipeline: BlockPipeline) -> None:
        """Add the patch for ``copy.copy``, which a model from an older pickle lacks."""
        self._patches.append(Patch(pipeline, pipeline.model, "__reduce_ex__", "reduce"))

    def remove(self, outer: nn.Module) -> None:
        for patch in reversed(self._patches):
            patch.remove()
        vars(self._model).pop(ATTRIBUTE, None)
        move(outer if outer in self._devices_before else self._model, self._devices_before)
        self._dispatch.give_back()


def _patch(pipeline: BlockPipeline, blocks: set[nn.Module]) -> Iterator[Patch]:
    model = pipeline.model
    yield Patch(pipeline, model, "forward", "forward")
    yield Patch(pipeline, model, "_call_impl", "call")
    yield Patch(pipeline, model, "_apply", "convert")
    yield Patch(pipeline, model, "__reduce_ex__", "reduce")
    if huggingface.can_generate(model):
        yield Patch(pipeline, model, "generate", "generate")
    for block in pipeline.block_list:
        yield Patch(pipeline, block.module, "forward", BLOCK_HANDLER, block)
    # So that `model.model(x)`, an encoder or the head also work when they are called directly.
    in_blocks = {module for block in blocks for module in block.modules()}
    for part in set(_parts(model, blocks)) - in_blocks:
        yield Patch(pipeline, part, "forward", "forward_part")


def _parts(module: nn.Module, blocks: set[nn.Module]) -> Iterator[nn.Module]:
    """The modules above blocks, and the largest ones beside them that have parameters."""
    for child in module.children():
        if child in blocks:
            continue
        is_above = not blocks.isdisjoint(child.modules())
        has_forward = type(child).forward is not nn.Module.forward
        if has_forward and (is_above or next(child.parameters(), None) is not None):
            yield child
        if is_above or not has_forward:
            yield from _parts(child, blocks)
