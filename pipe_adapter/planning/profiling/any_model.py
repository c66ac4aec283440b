"""Run any model's own forward, with each block profiled apart from it and from the others."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter.batch import tree
from pipe_adapter.blocks.assignment import assign_stages, nearest_blocks
from pipe_adapter.blocks.finding import Blocks, parents, parse_blocks
from pipe_adapter.blocks.pipeline import pipeline_of
from pipe_adapter.model.ties import tensor_slots
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.profiling.layer_run import LayerRun, as_leaf
from pipe_adapter.planning.profiling.persistent import TensorUse, persistent_tensors
from pipe_adapter.planning.profiling.profiler import Profiler, StandInLoss
from pipe_adapter.planning.profiling.segments import SegmentRecorder
from pipe_adapter.planning.profiling.tracker import MemoryTracker
from pipe_adapter.planning.profiling.writes import call_on_copies, repeat_writes
from pipe_adapter.planning.units import size_of
from pipe_adapter.planning.workload import PipelineWorkload


class BlockProfiler(Profiler):
    """The layers are the model's blocks, as ``apply_pipeline`` counts them."""

    is_for_pipe = False

    def __init__(
        self,
        model: nn.Module,
        blocks: Blocks | None,
        batch: tuple[tuple[Any, ...], dict[str, Any]],
        measure: bool,
        inference: bool,
    ) -> None:
        named = [(name, model.get_submodule(name)) for name in parse_blocks(model, blocks)]
        if any(pipeline_of(module) for module in model.modules()):
            raise ValueError("The model is a pipeline already. Call remove_pipeline on it first.")
        args, kwargs = batch
        if any(map(huggingface.is_cache, (*args, *kwargs.values()))):
            raise ValueError(
                "plan would write to the cache that it was given.\nLeave it out, and make the "
                "sample as long as the prompt and the new tokens together."
            )
        if _takes_use_cache(model):
            kwargs = kwargs | {"use_cache": inference and kwargs.get("use_cache", True)}
        super().__init__(model, named, (args, kwargs), measure, inference)
        self.chosen = blocks if isinstance(blocks, str | None) else self.names
        """What to pass on as ``blocks``."""
        inside = {module for block in self.layers for module in block.modules()}
        self._outside = [module for module in model.modules() if module not in inside]
        self._slots = tensor_slots([model], in_pipes=True)

        # Each block has two entries: for the modules that go with it, and for itself.
        nearest, names = nearest_blocks(model, self.names), set(self.names)
        uses = [
            TensorUse(2 * nearest[next(parents(s.path))] + bool(names & {*parents(s.path)}), tensor)
            for tensor, slots in self._slots
            for s in slots
        ]
        self._persistent = persistent_tensors(uses, 2 * len(named))

    def on_first_stage(self, workload: PipelineWorkload, costs: list[list[LayerCost]]) -> int:
        each = 0
        if not workload.is_train_step:  # The outputs come back here, and are then joined.
            each += 2 * sum(taken.size for taken in costs[-1][-1].inputs)
        if not workload.trains:  # The model's forward holds its embeddings and masks to its end.
            each += sum(given.size for given in costs[0][0].outputs)
        return sum(map(size_of, tree.tensors(self._whole))) + workload.chunks * each

    def module_stages(self, balance: Sequence[int]) -> dict[str, int]:
        """The stage of each module that holds tensors, under the shortest names that tell.

        For a ``PeftModel`` they are the names in its base model, which ``from_pretrained`` loads.
        """
        stages = assign_stages(self.module, self.names, balance)
        below: dict[str, set[int]] = {}
        for _, slots in self._slots:
            stage = min(stages[next(parents(slot.path))] for slot in slots)  # A tie has one home.
            for path in (path for slot in slots for path in (slot.path, *parents(slot.path))):
                below.setdefault(path, set()).add(stage)
        below |= {name: {stages[name]} for name in self.names if name not in below}
        order = {name: index for index, name in enumerate(stages)}
        base = huggingface.base_model(self.module)
        root = next(path for path, module in self.module.named_modules() if module is base)
        below = {path: found for path, found in below.items() if root in (path, *parents(path))}
        return {
            path.removeprefix(root).removeprefix("."): min(below[path])
            for path in sorted(below, key=lambda path: order.get(path, -1))
            if len(below[path]) == 1 and all(len(below.get(p, ())) != 1 for p in parents(path))
        }

    def _costs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[LayerCost]]:
        costs: list[list[LayerCost]] = [[] for _ in self.layers]
        with self._blamed("The model", self.module), self._standing_in(self._outside):
            for block, cost in self._record(args, kwargs).costs():
                costs[block].append(cost)
        for block, own in enumerate(costs):
            # Embeddings run before the first block. Other modules run last, but for the loss.
            beside = max(0, len(own) - 1 - (own is costs[-1])) if block else 0
            itself = next((index for index, cost in enumerate(own) if cost.recomputable), 0)
            for index, tensors in zip(
                (beside, itself), self._persistent[2 * block :], strict=False
            ):
                own[index] = replace(own[index], persistent=own[index].persistent + tensors)
        return costs

    def _record(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> SegmentRecorder:
        run = LayerRun(self.module, self._outside, self.device, args, {}, kwargs)
        tracker = MemoryTracker(run.trained_parameters())
        recorder = SegmentRecorder(tracker, (args, kwargs), run.anchor)

        def call(
            block: int, name: str, layer: nn.Module, forward: Any, /, *a: Any, **k: Any
        ) -> Any:
            with tracker.paused(), self._blamed(name, layer), _having(layer, forward=None):
                inputs = tree.map_tensors(as_leaf, (a, k))
                modules = list(layer.modules())
                alone = LayerRun(
                    partial(call_on_copies, forward), modules, self.device, inputs, {}, {}
                )
                cost, (results, _) = self._profile(alone, [(1, 0)] * len(tree.tensors(inputs)))
            if isinstance(layer, StandInLoss):
                cost = replace(cost, recomputable=False)
            output, writes = recorder.add_block(block, cost, (a, k), results)
            repeat_writes(writes, a, k)
            return output

        def with_loss(*args: Any, **kwargs: Any) -> Any:
            output, loss = self.module(*args, **kwargs), StandInLoss()
            if (own := _own_loss(output)) is None:
                return call(len(self.layers) - 1, "The loss", loss, loss, output)
            rest = tree.map_tensors(Tensor.detach, output)
            return call(len(self.layers) - 1, "The loss", loss, lambda own, _: own, own, rest)

        with ExitStack() as stack:
            if not self.inference:  # In train_step, each micro-batch casts the weights anew.
                stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
                torch.set_autocast_cache_enabled(False)
            for module in self.module.modules():  # What to recompute is the plan's to choose.
                if vars(module).get("gradient_checkpointing") is True:
                    stack.enter_context(_having(module, gradient_checkpointing=False))
            for index, (name, block) in enumerate(zip(self.names, self.layers, strict=True)):
                stub = partial(call, index, f"Block {name!r}", block, block.forward)
                stack.enter_context(_having(block, forward=stub))
            with tracker, tracker.watching_saves():
                _, root = replace(run, function=with_loss).forward()
            recorder.end_forward()
            with tracker:
                run.backward(root)
        return recorder


@contextmanager
def _having(module: nn.Module, **attributes: Any) -> Iterator[None]:
    """Give ``module`` these ``attributes`` of its own for a while. None takes one away."""

    def assign(values: dict[str, Any]) -> None:
        for name, value in values.items():
            if value is None:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = value

    before = {name: vars(module).get(name) for name in attributes}
    try:
        assign(attributes)
        yield
    finally:
        assign(before)


def _own_loss(output: Any) -> Tensor | None:
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", output)
    return loss if isinstance(loss, Tensor) and loss.numel() == 1 else None


def _takes_use_cache(model: nn.Module) -> bool:
    base: Any = huggingface.base_model(model)
    if not huggingface.is_pretrained(base):
        return False
    takes = signature(base.forward).parameters
    has_cache = hasattr(base.config.get_text_config(), "use_cache")
    return "use_cache" in takes or (has_cache and "kwargs" in takes)
