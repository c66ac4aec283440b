"""Predict a stage's peak memory from its layers' costs, as the engine runs them.

A step's peak comes in one of three phases::

    first backward   every micro-batch in flight, and the gradients made so far
    later backward   all the gradients, and the micro-batches still in flight
    optimizer step   all the gradients and the optimizer's temporaries, but no activations
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pipe_adapter.planning.costs import Holding, LayerCost

Storage = tuple[int, int, int]
"""The layer that made it, its number there, and its size."""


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

    def in_flight(self, stages_from_end: int) -> int:
        return self.chunks if self.schedule == "gpipe" else min(self.chunks, stages_from_end)


class _Layer(NamedTuple):
    """A layer in its stage, where its inputs and outputs are known by their storage."""

    cost: LayerCost
    taken: set[Storage]
    kept_inputs: set[Storage]
    kept_outputs: set[Storage]
    copied: int
    """What recomputing it keeps for each micro-batch."""
    snapshot: int
    """What recomputing it keeps once: copies of its buffers and keywords."""
    rerun_peak: int
    passing: int
    """Skipped values, and gradients on their way past it to earlier layers."""
    later_gradients: int


class StageModel:
    """The layers of one stage. The last stage's end with the loss."""

    def __init__(
        self, costs: Sequence[LayerCost], training: Training, in_flight: int, batch: int, last: bool
    ) -> None:
        self._training, self._in_flight = training, in_flight
        self._count_holdings(costs, batch)
        self._link(costs)
        self._joined = self._loss_peak = 0
        if last and training.schedule == "gpipe":
            # pipe(x) joins the outputs, and the loss then works on the whole batch at once.
            loss = self._layers.pop().cost
            self._joined = training.chunks * loss.input_size
            self._loss_peak = training.chunks * max(loss.input_size, loss.backward_peak)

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

    def _link(self, costs: Sequence[LayerCost]) -> None:
        """Follow each tensor from the layer that gives it to the one that takes it."""
        storages: dict[tuple[int, int], Storage] = {}
        unclaimed: dict[tuple[int, int], int] = {}  # Each one's gradient's size.
        received: dict[Storage, int] = {}
        passing, gradients = _passing(costs), _new_gradients(costs)
        later = sum(gradients)
        self._layers: list[_Layer] = []
        for index, cost in enumerate(costs):
            own = []
            for taken in cost.takes:
                key = (index - taken.age, taken.slot)
                if key not in storages:
                    storages[key] = (*key, taken.size)
                    received[storages[key]] = taken.size * taken.needs_gradient
                own.append(storages[key])
                unclaimed.pop(key, None)
            inputs = list(own)
            for slot, given in enumerate(cost.gives):
                aliased = given.storage < len(inputs)
                fresh = (index, given.storage, given.storage_size)
                own.append(inputs[given.storage] if aliased else fresh)
                storages[index, slot] = own[-1]
                unclaimed[index, slot] = given.size * given.needs_gradient
            later -= gradients[index]
            self._layers.append(_placed(cost, own, passing[index], later))

        sent = sum(unclaimed.values())
        if self._training.schedule == "gpipe":
            self._at_cuts: set[Storage] = set()
            self._in_transit = sent
        else:
            # train_step holds both ends of a cut until the sender's backward is over. That is one
            # backward after the receiver's, so an input and its gradient linger.
            self._at_cuts = {s for s, gradient in received.items() if gradient}
            self._at_cuts |= {storages[key] for key, gradient in unclaimed.items() if gradient}
            self._in_transit = sent + 2 * sum(received.values())

    def memory(self, recomputed: Collection[int]) -> Memory:
        """The stage's memory if the layers at these positions are recomputed."""
        kept = set(self._at_cuts)
        held = _size(kept)
        first = later = snapshots = 0
        for index, layer in enumerate(self._layers):
            cost, below = layer.cost, held + layer.passing
            forward = _size(layer.taken - kept) + cost.forward_peak
            if index in recomputed:
                held += layer.copied
                snapshots += layer.snapshot
                forward = max(forward + layer.copied, layer.rerun_peak)
                inputs = layer.copied * (1 + cost.writes_input) + cost.cache
            else:
                inputs = _size(layer.kept_inputs - kept)
                kept |= layer.kept_inputs
                held += cost.inner + inputs + _size(layer.kept_outputs - kept)
                kept |= layer.kept_outputs
            later = max(later, below + max(forward, inputs + cost.backward_peak))
            backward = inputs + cost.first_backward_peak + layer.later_gradients
            first = max(first, below + max(forward, backward))
        return self._summed(held, first, later, self._parameters + snapshots)

    def _summed(self, held: int, first: int, later: int, parameters: int) -> Memory:
        """``held`` is what a waiting micro-batch keeps, and the next two are the working one's."""
        flying = self._in_flight
        still_flying = min(flying, self._training.chunks - 1)
        around = self._in_transit + self._joined  # The joined output's gradient.
        phases = [
            flying * held + self._loss_peak,
            (flying - 1) * held + first + around,
            (still_flying - 1) * held + later + around + self._gradients if still_flying else 0,
            self._gradients + self._update,
        ]
        peak = parameters + self._optimizer + self._batch + self._joined + max(phases)
        kinds = (parameters, self._gradients, self._optimizer, flying * held)
        return Memory(peak, *kinds, temporaries=max(0, peak - sum(kinds)))


def _placed(cost: LayerCost, storages: list[Storage], passing: int, later: int) -> _Layer:
    """``storages`` are those of the layer's inputs, followed by those of its outputs."""
    inputs, outputs = storages[: len(cost.takes)], storages[len(cost.takes) :]
    incoming = sum(given.size for given in cost.gives if given.needs_gradient)
    copies = cost.input_size * (1 + cost.writes_input)
    return _Layer(
        cost,
        taken=set(inputs),
        kept_inputs={s for s, taken in zip(inputs, cost.takes, strict=True) if taken.kept},
        kept_outputs={s for s, given in zip(outputs, cost.gives, strict=True) if given.kept},
        copied=cost.input_size,
        snapshot=cost.holds("buffer") + _untied_keywords(cost.holdings),
        rerun_peak=copies + incoming + cost.cache + cost.forward_peak,
        passing=passing,
        later_gradients=later,
    )


def _untied_keywords(holdings: Sequence[Holding]) -> int:
    return sum(h.size for h in holdings if h.kind == "keyword" and h.tie is None)


def _passing(costs: Sequence[LayerCost]) -> list[int]:
    """For each layer, the bytes that wait for other layers of the stage while it runs."""
    passing = [0] * len(costs)
    first_use: dict[int, int] = {}
    waits: dict[int, tuple[int, int]] = {}
    for index, cost in enumerate(costs):
        for taken in cost.takes:
            if taken.age <= index:
                for between in range(index - taken.age + 1, index):
                    passing[between] += taken.size
        for holding in cost.holdings:
            if holding.kind == "gradient" and holding.tie is not None:
                first_use.setdefault(holding.tie, index)
                waits[holding.tie] = (index, holding.size)
    # Autograd holds a tied weight's gradient from its last user until its first has added to it.
    for tie, (last_use, size) in waits.items():
        for between in range(first_use[tie], last_use):
            passing[between] += size
    return passing


def _new_gradients(costs: Sequence[LayerCost]) -> list[int]:
    """For each layer, the gradients that are complete after its backward."""
    seen: set[int | None] = set()
    sizes = []
    for cost in costs:
        gradients = [holding for holding in cost.holdings if holding.kind == "gradient"]
        sizes.append(sum(h.size for h in gradients if h.tie is None or h.tie not in seen))
        seen.update(holding.tie for holding in gradients)
    return sizes


def _size(storages: set[Storage]) -> int:
    return sum(size for _, _, size in storages) if storages else 0
