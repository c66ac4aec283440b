"""Predict a stage's peak memory from its layers' costs, as the engine runs them.

A step's peak comes in one of three phases::

    first backward   every micro-batch in flight, and the gradients made so far
    later backward   all the gradients, and the micro-batches still in flight
    optimizer step   all the gradients and the optimizer's temporaries, but no activations
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.flow import Flow, Storage


@dataclass(frozen=True)
class Memory:
    """One stage's memory in bytes: the peak, and the most that it holds of each kind."""

    peak: int
    parameters: int
    """With buffers, copies of tied weights, and autocast's copies."""
    gradients: int
    optimizer: int
    activations: int
    """What is kept for backward, for all micro-batches in flight."""
    temporaries: int
    """What the peak has beyond the other kinds."""


class Optimizer(NamedTuple):
    states: int
    """Tensors that it keeps for each trained parameter."""
    temporaries: int
    """Tensors that it makes while it updates one."""


OPTIMIZERS = {
    "adam": Optimizer(2, 2),
    "adamw": Optimizer(2, 2),
    "adagrad": Optimizer(1, 1),
    "rmsprop": Optimizer(1, 1),
    "momentum": Optimizer(1, 0),
    "sgd": Optimizer(0, 0),
}


class Training(NamedTuple):
    """How the model is trained, as far as memory goes."""

    schedule: str
    chunks: int
    optimizer: Optimizer
    foreach: bool
    """Whether the optimizer updates all parameters at once, as it does on a GPU."""

    def in_flight(self, depth: int) -> int:
        return self.chunks if self.schedule == "gpipe" else min(self.chunks, depth)


class Position(NamedTuple):
    """What a stage's place in the pipe adds to the costs of its layers."""

    depth: int
    """The stages from this one to the end, or the micro-batches if those are fewer."""
    last: bool
    batch: int
    """The size of the whole input, on the first stage."""
    lingering: int
    """Skipped values and their gradients that distant stages have yet to release."""


class StageModel:
    """The layers of one stage. The last stage's end with the loss."""

    def __init__(self, costs: Sequence[LayerCost], training: Training, position: Position) -> None:
        self._training, self._in_flight = training, training.in_flight(position.depth)
        self._count_holdings(costs, position.batch)
        self._flow = Flow(costs, holds_cuts=training.schedule == "1f1b", lead=position.depth - 1)
        self._in_transit = self._flow.in_transit + position.lingering
        self._layers = self._flow.layers
        self._joined = self._loss_peak = 0
        if position.last and training.schedule == "gpipe":
            # pipe(x) joins the outputs, and the loss then works on the whole batch at once.
            loss = self._layers.pop().cost
            self._joined = training.chunks * loss.input_size
            self._loss_peak = training.chunks * max(loss.input_size, loss.backward.whole)

    def _count_holdings(self, costs: Sequence[LayerCost], batch: int) -> None:
        held = [holding for cost in costs for holding in cost.holdings]
        ties = {holding.tie: holding for holding in reversed(held) if holding.tie is not None}
        held = [holding for holding in held if holding.tie is None] + list(ties.values())

        def total(*kinds: str) -> int:
            return sum(holding.size for holding in held if holding.kind in kinds)

        optimizer = self._training.optimizer
        trained = [h for h in held if h.kind == "gradient" and h.first]
        owned = sum(holding.size for holding in trained)
        self.parameter_count = sum(holding.elements for holding in held)
        self._parameters = total("parameter", "buffer") + sum(cost.cache for cost in costs)
        self._gradients = total("gradient")
        self._optimizer = optimizer.states * owned
        self._batch = batch + total("keyword")
        self._update = max(
            optimizer.temporaries * max((holding.size for holding in trained), default=0),
            owned if self._training.foreach and optimizer.temporaries else 0,
            # A tied weight's owner receives the other stages' gradients, and sums them.
            2 * sum(holding.size for holding in trained if holding.tie is not None),
        )

    def memory(self, recomputed: Collection[int]) -> Memory:
        """The stage's memory if the layers at these positions are recomputed."""
        kept = set(self._flow.received)
        held = _size(kept)
        first = later = snapshots = 0
        for index, layer in enumerate(self._layers):
            cost = layer.cost
            forward = held + _size(layer.around - kept) + cost.forward_peak
            below = held + layer.waiting
            if index in recomputed and cost.saves_anything:
                held += cost.input_size
                snapshots += layer.snapshot
                # The second run makes its own outputs, and its own casts of the weights.
                below += cost.input_size * (1 + cost.writes_input) + cost.cache + layer.sent
                forward = max(forward + cost.input_size, below + layer.incoming + cost.forward_peak)
                edge = layer.returned
            else:
                inputs = _size(layer.kept_inputs - kept)
                below += inputs
                held += cost.inner + inputs + _size(layer.kept_outputs - kept - layer.kept_inputs)
                kept |= layer.kept_inputs | layer.kept_outputs
                edge = layer.returned + layer.sent
            if layer.held_outputs:
                held += _size(layer.held_outputs - kept)
                kept |= layer.held_outputs
            later = max(later, forward, below + cost.backward.given(edge) + layer.summing)
            below += layer.later_gradients
            first = max(first, forward, below + cost.first_backward.given(edge))
        return self._summed(held, first, later, self._parameters + snapshots)

    def _summed(self, held: int, first: int, later: int, parameters: int) -> Memory:
        """``held`` is what a waiting micro-batch keeps, and the next two are the working one's."""
        flying = self._in_flight
        still_flying = min(flying, self._training.chunks - 1)
        around = self._in_transit + self._joined  # The joined output has a gradient too.
        phases = [
            flying * held + self._loss_peak,
            (flying - 1) * held + first + around,
            (still_flying - 1) * held + later + around + self._gradients if still_flying else 0,
            self._gradients + self._update,
        ]
        peak = parameters + self._optimizer + self._batch + self._joined + max(phases)
        kinds = (parameters, self._gradients, self._optimizer, flying * held)
        return Memory(peak, *kinds, temporaries=max(0, peak - sum(kinds)))


def _size(storages: set[Storage]) -> int:
    return sum(size for _, _, size in storages) if storages else 0
