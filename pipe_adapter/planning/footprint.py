"""Add up what one micro-batch takes on one stage, in each of the schedule's actions."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from pipe_adapter.planning.costs import LayerCost, each_once, total_size
from pipe_adapter.planning.liveness import Liveness, Storage
from pipe_adapter.planning.workload import PipelineWorkload


class StagePosition(NamedTuple):
    """What a stage's place in the pipe adds to the costs of its layers."""

    depth: int
    """The stages from this one to the end, or the micro-batches if those are fewer."""
    last: bool
    batch: int
    """The size of the whole input, on the first stage."""
    lingering: int
    """Skipped values and their gradients that distant stages have yet to release."""


class Footprint(NamedTuple):
    """The peak of each action, and what stays between them.

    A ``first_`` peak is that of a stage with no gradients yet, and includes those that it makes.
    """

    forward: int
    held: int
    backward: int = 0
    first_backward: int = 0
    postponed: int = 0
    weights: int = 0
    first_weights: int = 0
    snapshots: int = 0
    """What recomputation keeps once for all micro-batches."""


class StageModel:
    """The layers of one stage. The last stage's end with the loss."""

    def __init__(
        self, costs: Sequence[LayerCost], workload: PipelineWorkload, position: StagePosition
    ) -> None:
        self.costs, self._workload, self.batch = costs, workload, position.batch
        self.persistent = each_once(tensor for cost in costs for tensor in cost.persistent)
        self.gradients = total_size(self.persistent, "gradient") * workload.trains
        self._live = Liveness(costs, holds_cuts=workload.is_train_step, lead=position.depth - 1)
        self._layers = self._live.layers
        self._recomputes_early = workload.recomputes_early and (
            workload.is_train_step or not position.last
        )
        self.joined = self.loss_peak = 0
        if position.last and not workload.is_train_step:
            # pipe(x) joins the outputs, and the loss then works on the whole batch at once.
            loss = self._layers.pop().cost
            self.joined = workload.chunks * sum(taken.size for taken in loss.inputs)
            self.loss_peak = max(self.joined, workload.chunks * loss.backward.whole)
        # The joined output has a gradient too.
        self.in_transit = self._live.in_transit + position.lingering + self.joined

    def footprint(self, recomputed: Collection[int]) -> Footprint:
        """If the layers at these positions are ``recomputed``."""
        if not self._workload.trains:
            return self._without_backward()
        dropped = {index for index in recomputed if self.costs[index].saves_anything}
        whole = self._with_whole_backward(dropped)
        return (
            self._with_split_backward(whole, dropped) if self._workload.splits_backward else whole
        )

    def _without_backward(self) -> Footprint:
        # Nothing holds the earlier stages back, so every micro-batch's input may be waiting. One
        # that has passed leaves only its cache.
        waiting = most = 0 if self.batch else self._live.arriving
        cache = 0
        for layer in self._layers:
            most = max(most, waiting + cache + _size(layer.around) + layer.cost.forward_peak)
            cache += layer.cost.inner
        return Footprint(most, max(waiting, cache))

    def _with_whole_backward(self, dropped: Collection[int]) -> Footprint:
        kept = set(self._live.received)
        held = _size(kept)
        forward = first = later = snapshots = refilled = refilling = 0
        pinned_later = sum(layer.cost.pinned for layer in self._layers)
        for index, layer in enumerate(self._layers):
            cost = layer.cost
            pinned_later -= cost.pinned
            running = held + _size(layer.around - kept) + cost.forward_peak
            below, again = held + layer.waiting + refilled + pinned_later, 0
            if index in dropped:
                held += cost.input_size + cost.pinned
                running += cost.input_size
                snapshots += layer.snapshot
                # The second run makes its own outputs, and its own casts of the weights.
                below += cost.input_size * (1 + cost.writes_input) + cost.cache + layer.sent
                below += cost.pinned
                again = below + layer.incoming + cost.forward_peak
                edge = layer.returned
                if self._recomputes_early and index == max(dropped):
                    # Backward needs this one first, so it is recomputed before the gradient comes.
                    refilled, refilling = _refilled(cost), cost.forward_peak + cost.cache
            else:
                inputs = _size(layer.kept_inputs - kept)
                below += inputs
                held += cost.inner + inputs + _size(layer.kept_outputs - kept - layer.kept_inputs)
                kept |= layer.kept_inputs | layer.kept_outputs
                edge = layer.returned + layer.sent
            if layer.held_outputs:
                held += _size(layer.held_outputs - kept)
                kept |= layer.held_outputs
            forward = max(forward, running)
            later = max(later, again, below + cost.backward.given(edge) + layer.summing)
            below += layer.later_gradients
            first = max(first, again, below + cost.first_backward.given(edge))
        early = held + refilling
        return Footprint(forward, held, max(later, early), max(first, early), snapshots=snapshots)

    def _with_split_backward(self, whole: Footprint, dropped: Collection[int]) -> Footprint:
        """The inputs' half frees nothing, so its gradients and what it recomputes pile up."""
        if not self._live.received:  # No stage waits for it, so all the backward is postponed.
            arrived = whole.held + sum(layer.returned for layer in self._layers)
            arrived += _refilled(self.costs[max(dropped)]) if dropped else 0
            return whole._replace(
                backward=arrived,
                first_backward=arrived,
                postponed=arrived,
                weights=whole.backward,
                first_weights=whole.first_backward,
            )
        postponed = most = whole.held
        for index, layer in reversed(list(enumerate(self._layers))):
            cost = layer.cost
            if index in dropped:
                most = max(most, postponed + layer.incoming + cost.forward_peak)
                postponed += _refilled(cost)
            temporaries = max(cost.backward.whole - cost.saved_own, cost.postponed)
            most = max(most, postponed + layer.waiting + temporaries)
            postponed += cost.postponed
        postponed += _size(self._live.received)  # The gradients stay on the inputs.
        # A weight's new gradient exists beside the old one until it is added.
        largest = max((t.size for t in self.persistent if t.kind == "gradient"), default=0)
        return whole._replace(
            backward=max(most, postponed),
            first_backward=max(most, postponed),
            postponed=postponed,
            weights=postponed + largest,
            first_weights=postponed + self.gradients,
        )


def _refilled(cost: LayerCost) -> int:
    """What a recomputed layer holds from its second run until its backward is over."""
    return cost.saved_own + cost.cache + cost.input_size * cost.writes_input


def _size(storages: set[Storage]) -> int:
    return sum(size for _, _, size in storages) if storages else 0
