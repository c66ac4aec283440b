"""Take one micro-batch through the layers, one layer at a time, and note what each costs."""

from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.holdings import holdings_of
from pipe_adapter.planning.ledger import size_of
from pipe_adapter.planning.likeness import likeness
from pipe_adapter.planning.observe import Origin, observe
from pipe_adapter.planning.standins import standing_in
from pipe_adapter.planning.trial import Trial
from pipe_adapter.split.devices import parse_devices, physical
from pipe_adapter.split.layers import splittable_layers
from pipe_adapter.stage import keywords
from pipe_adapter.stage.skip import skip_routes, skippables_in

_VALUE = "value"  # The key of a layer's input, beside those of the skip connections.
_Made = tuple[Any, int, list[int]]
"""A value, the layer that made it, and each of its tensors' place among what that layer gave."""


class LayerError(RuntimeError):
    """A layer failed on the sample."""


class Survey:
    """A model and a sample batch, checked as ``Pipe`` checks them."""

    def __init__(
        self, module: nn.Sequential, sample: tuple[Any, ...], kwargs: dict[str, Any], measure: bool
    ) -> None:
        named = splittable_layers(module)
        self.names = [name for name, _ in named]
        self.layers = [layer for _, layer in named]
        self.device = physical(parse_devices(None, 1)[0])
        self.measure = measure
        self.module = module
        self._batch = (sample, kwargs)
        _refuse_lazy(module)
        skip_routes(self.layers)
        keywords.check_all_taken(kwargs, keywords.taken_by_any(self.layers, kwargs, len(sample)))

        whole = microbatch.split(self._batch, 1, 0)
        inputs, given = whole.pieces[0]
        if not sample or not tree.tensors(whole.pieces) or not whole.rows[0]:
            raise ValueError(
                "plan needs a sample batch of at least one row, as the pipe will get it.\n"
                "For example: plan(module, torch.empty(32, 512, device='meta'), stages=2)."
            )
        self.rows = whole.rows[0]
        self.batch_dim = next((dim for dim in whole.dims_in(inputs, 0) if dim is not None), 0)
        self.batch_size = sum(map(size_of, tree.tensors(inputs)))
        taken = [
            keywords.route(layer, given, 1 if index else len(sample))[1]
            for index, layer in enumerate(self.layers)
        ]
        self._holdings = holdings_of(self.layers, taken)
        self._seen: dict[Hashable, tuple[LayerCost, Any]] = {}

    def costs(self, chunks: int) -> list[LayerCost]:
        """Each layer's cost on the first of ``chunks`` micro-batches, and last the loss's."""
        batch = microbatch.split(self._batch, chunks, 0).pieces[0]
        costs = []
        with self._surroundings():
            args, kwargs = tree.map_tensors(self._input, batch, fresh=True)
            waiting: dict[Hashable, _Made] = _made({_VALUE: args}, -1)
            layers = zip([*self.layers, _Loss()], [*self._holdings, ()], strict=True)
            for index, (layer, holdings) in enumerate(layers):
                try:
                    cost = self._run(index, layer, waiting, kwargs)
                except Exception as error:
                    raise self._failure(index, layer, error) from error
                costs.append(replace(cost, holdings=holdings))
        return costs

    def _run(
        self,
        index: int,
        layer: nn.Module,
        waiting: dict[Hashable, _Made],
        kwargs: dict[str, Any],
    ) -> LayerCost:
        """Take the layer's inputs out of ``waiting``, and put its results in."""
        pops = [key for part in skippables_in(layer) for key in part.poppable() if key in waiting]
        arrived = {key: waiting.pop(key) for key in (_VALUE, *pops)}
        origins = {
            id(tensor): (index - maker, slot)
            for value, maker, slots in arrived.values()
            for tensor, slot in zip(tree.tensors(value), slots, strict=True)
        }
        popped: dict[Hashable, Any] = {key: value for key, (value, _, _) in arrived.items()}
        args = popped.pop(_VALUE)
        target, chosen = keywords.route(layer, kwargs, len(args))
        trial = Trial(target, self.device, args, popped, chosen)
        key = likeness((target, args, popped, chosen, tuple(origins.values())))
        if self.measure or key not in self._seen:
            cost, results = self._try(trial, list(origins.values()))
            if not (self.measure or cost.writes_input):
                self._seen[key] = cost, results
        else:
            cost, results = self._seen[key]
        waiting.update(_made({_VALUE: (results[0],), **results[1]}, index))
        return cost

    def _try(self, trial: Trial, origins: list[Origin]) -> tuple[LayerCost, Any]:
        with standing_in(trial.layer, self._stand_in), _countable(trial.layer, self.measure):
            if not self.module.training:
                _train(trial.layer)
            spare = trial.copy() if self.measure else None
            cost, results = observe(trial, origins)
            if spare is not None:
                forward, backward = spare.nanoseconds()
                cost = replace(cost, forward_time=forward, backward_time=backward)
            torch.clear_autocast_cache()
        return cost, results

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        gpus = [self.device] if self.device.type == "cuda" and self.measure else []
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            if torch_compat.default_device() is not None:  # Such as the model's `meta`.
                stack.enter_context(torch_compat.using_default_device(self.device))
            if not self.measure:
                stack.enter_context(torch_compat.meta_tensors())
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self._seen.clear)
            yield

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.detach()
        if self.measure and not tensor.is_meta:
            return tensor.detach().to(self.device, copy=True)
        blank = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device
        )
        if not self.measure:
            return blank
        # Values that keep sums small and variances positive, and indices that are always valid.
        blank = torch.zeros_like(blank)
        return blank.uniform_(0, 1 / max((1, *blank.shape))) if blank.is_floating_point() else blank

    def _input(self, tensor: Tensor) -> Tensor:
        return self._stand_in(tensor).clone().requires_grad_(tensor.requires_grad)

    def _failure(self, index: int, layer: nn.Module, error: Exception) -> LayerError:
        who = f"Layer {self.names[index]!r}" if index < len(self.names) else "The stand-in loss"
        cause = f"{type(error).__name__}: {error}"
        check = "check the sample's shapes and dtypes"
        if self.measure:
            return LayerError(
                f"{who} ({type(layer).__name__}) failed on the sample.\n{cause}\n"
                f"Pass a real batch, and {check}."
            )
        return LayerError(
            f"{who} ({type(layer).__name__}) cannot run on meta tensors.\n{cause}\n"
            "If it needs values, as .item() does, pass measure=True (--measure) to run the real "
            f"layers one at a time. Otherwise {check}."
        )


class _Loss(nn.Module):
    """Stands for the user's loss, which is not known: cross entropy on the largest output."""

    def forward(self, output: Any) -> Tensor | None:
        tracked = [t for t in tree.tensors(output) if t.requires_grad and t.is_floating_point()]
        scores = max(tracked, key=size_of, default=None)
        if scores is None or scores.numel() <= 1 or scores.layout != torch.strided:
            return None
        scores = scores.reshape(-1, scores.shape[-1])
        return nn.functional.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.long))


def _made(values: dict[Hashable, Any], maker: int) -> dict[Hashable, _Made]:
    slots = {id(tensor): slot for slot, tensor in enumerate(tree.tensors(values))}
    return {
        key: (value, maker, [slots[id(tensor)] for tensor in tree.tensors(value)])
        for key, value in values.items()
    }


def _train(layer: nn.Module) -> None:
    """A model in eval mode will be put in training mode before it is trained."""
    for module in layer.modules():
        if not isinstance(module, torch.jit.ScriptModule):  # Its flag could not be put back.
            module.training = True


@contextmanager
def _countable(layer: nn.Module, measure: bool) -> Iterator[None]:
    """Fused recurrent kernels have no FLOP formula and hide their memory, so use the plain ones."""
    backends: list[Any] = []
    if not measure and any(isinstance(module, nn.RNNBase) for module in layer.modules()):
        backends = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def _refuse_lazy(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy layer, and has no shape yet.\n"
                "Run the model once first; on the meta device that takes no memory."
            )
