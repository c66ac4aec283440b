"""Take one micro-batch through an ``nn.Sequential``, and note what each layer costs."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torch import nn

from pipe_adapter.batch import tree
from pipe_adapter.model.layers import splittable_layers
from pipe_adapter.model.ties import tensor_slots
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.profiling.layer_run import LayerRun
from pipe_adapter.planning.profiling.persistent import TensorUse, persistent_tensors
from pipe_adapter.planning.profiling.profiler import Profiler, StandInLoss, no_sample_error
from pipe_adapter.runtime import keywords
from pipe_adapter.runtime.skip import skip_routes, skippables_in

_VALUE = "value"  # The key of a layer's input, beside those of the skip connections.
_Made = tuple[Any, int, list[int]]
"""A value, the layer that made it, and each of its tensors' place among that layer's outputs."""


class SequentialProfiler(Profiler):
    """The model and the sample are checked as ``Pipe`` checks them."""

    def __init__(
        self,
        module: nn.Module,
        batch: tuple[tuple[Any, ...], dict[str, Any]],
        measure: bool,
        inference: bool,
    ) -> None:
        super().__init__(module, splittable_layers(module), batch, measure, inference)
        args, kwargs = self._whole
        if not args:
            raise no_sample_error()
        skip_routes(self.layers)
        keywords.check_all_taken(kwargs, keywords.taken_by_any(self.layers, kwargs, len(args)))
        held = tensor_slots(self.layers, in_pipes=True)
        uses = [TensorUse(slot.stage, tensor) for tensor, slots in held for slot in slots]
        for index, layer in enumerate(self.layers):
            _, taken = keywords.route(layer, kwargs, 1 if index else len(args))
            uses += [TensorUse(index, t, True) for t in tree.tensors(taken, objects=False)]
        self._persistent = persistent_tensors(uses, len(self.layers))

    def _costs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[LayerCost]]:
        waiting = _made({_VALUE: args}, -1)
        costs = []
        for index, layer in enumerate(self.layers):
            with self._blamed(f"Layer {self.names[index]!r}", layer):
                cost = self._run(index, layer, waiting, kwargs)
            costs.append([replace(cost, persistent=self._persistent[index])])
        with self._blamed("The loss", loss := StandInLoss()):
            costs[-1].append(replace(self._run(len(costs), loss, waiting, {}), recomputable=False))
        return costs

    def _run(
        self, index: int, layer: nn.Module, waiting: dict[Hashable, _Made], kwargs: dict[str, Any]
    ) -> LayerCost:
        """Take the layer's inputs out of ``waiting``, and put its results in."""
        pops = [key for part in skippables_in(layer) for key in part.poppable() if key in waiting]
        arrived = {key: waiting.pop(key) for key in (_VALUE, *pops)}
        origins = {
            id(tensor): (index - maker, slot)
            for value, maker, slots in arrived.values()
            for tensor, slot in zip(tree.tensors(value), slots, strict=True)
        }
        values = {key: value for key, (value, _, _) in arrived.items()}
        # The layer may change the containers, which equal layers share.
        popped, kwargs = tree.map_tensors(lambda tensor: tensor, (values, kwargs), fresh=True)
        args = popped.pop(_VALUE)
        target, chosen = keywords.route(layer, kwargs, len(args))
        run = LayerRun(target, list(target.modules()), self.device, args, popped, chosen)
        cost, (output, stashed) = self._profile(run, list(origins.values()))
        waiting.update(_made({_VALUE: (output,), **stashed}, index))
        return cost


def _made(values: dict[Hashable, Any], maker: int) -> dict[Hashable, _Made]:
    slots = {id(tensor): slot for slot, tensor in enumerate(tree.tensors(values))}
    return {
        key: (value, maker, [slots[id(tensor)] for tensor in tree.tensors(value)])
        for key, value in values.items()
    }
