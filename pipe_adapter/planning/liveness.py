"""Follow each tensor through one stage, from the layer that makes it to the one that takes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from pipe_adapter.planning.costs import LayerCost, LayerInput, LayerOutput

Storage = tuple[int, int, int]
"""The position of the layer that made it, its number there, and its size."""


@dataclass
class LiveTensors:
    """A layer, and what the rest of its stage has alive while it works on a micro-batch."""

    cost: LayerCost
    around: set[Storage] = field(default_factory=set)
    """Alive in its forward: its inputs, and skipped values on their way past it."""
    kept_inputs: set[Storage] = field(default_factory=set)
    kept_outputs: set[Storage] = field(default_factory=set)
    held_outputs: set[Storage] = field(default_factory=set)
    """Made here, sent on, and held until the stage's backward is over."""
    sent: int = 0
    """The size of those."""
    returned: int = 0
    """The gradients of its outputs that come back from later stages, and are held as long."""
    incoming: int = 0
    """The gradients of all its outputs."""
    waiting: int = 0
    """Alive in its backward for other layers' sake."""
    later_gradients: int = 0
    """The later layers' parameters' gradients."""
    summing: int = 0
    """The temporary with which a later micro-batch's gradient is added to a weight's."""
    snapshot: int = 0
    """What recomputing it keeps once for all micro-batches: its buffers and own keywords."""


class Liveness:
    """With ``holds_cuts``, both ends of a cut live until backward is over, as in train_step.

    Otherwise each later stage sends gradients at once, a micro-batch ahead of the one before it.
    ``lead`` is how far ahead the last stage is.
    """

    def __init__(self, costs: Sequence[LayerCost], holds_cuts: bool, lead: int) -> None:
        self.layers = [LiveTensors(cost) for cost in costs]
        self.received: set[Storage] = set()
        """The stage's inputs, if it holds them."""
        self.arriving = 0
        """The size of all the stage's inputs."""
        self.in_transit = 0
        """Other micro-batches' gradients that have come early."""
        self._holds_cuts, self._lead = holds_cuts, lead
        self._untaken: dict[tuple[int, int], tuple[Storage, LayerOutput]] = {}
        for index, layer in enumerate(self.layers):
            self._give(index, [self._take(index, taken) for taken in layer.cost.inputs])
            own = (h for h in layer.cost.persistent if h.kind == "keyword" and h.tie is None)
            layer.snapshot = layer.cost.holds("buffer") + sum(tensor.size for tensor in own)
        for (index, _), (storage, given) in self._untaken.items():
            self._send(index, storage, given)
        self._follow_gradients()

    def _take(self, index: int, taken: LayerInput) -> Storage:
        maker = index - taken.age
        if (maker, taken.slot) in self._untaken:
            storage, _ = self._untaken.pop((maker, taken.slot))
        else:
            storage = (maker, -1 - taken.slot, taken.size)
            self.arriving += taken.size
            if self._holds_cuts and taken.needs_gradient:
                self.received.add(storage)
        self._pass(max(0, maker + 1), index, storage, taken)
        self.layers[index].around.add(storage)
        if taken.kept:
            self.layers[index].kept_inputs.add(storage)
        return storage

    def _give(self, index: int, inputs: list[Storage]) -> None:
        layer = self.layers[index]
        for slot, given in enumerate(layer.cost.outputs):
            aliased = given.storage < len(inputs)
            storage = (
                inputs[given.storage] if aliased else (index, given.storage, given.storage_size)
            )
            self._untaken[index, slot] = (storage, given)
            layer.incoming += given.size * given.needs_gradient
            if given.kept:
                layer.kept_outputs.add(storage)

    def _send(self, index: int, storage: Storage, given: LayerOutput) -> None:
        self._pass(index + 1, len(self.layers), storage, given)
        if not given.needs_gradient:
            return
        if not self._holds_cuts:
            self.in_transit += given.size * (self._lead if given.stashed else min(self._lead, 1))
            return
        self.layers[index].returned += given.size
        self._wait(0, index, given.size)
        maker, _, size = storage
        if maker >= 0 and storage not in self.layers[maker].held_outputs:
            self.layers[maker].held_outputs.add(storage)
            self.layers[maker].sent += size
            self._wait(0, maker, size)

    def _pass(
        self, start: int, stop: int, storage: Storage, tensor: LayerInput | LayerOutput
    ) -> None:
        """The value goes past these layers in forward, and its gradient in backward."""
        for layer in self.layers[start:stop]:
            layer.around.add(storage)
        self._wait(start, stop, tensor.size * tensor.needs_gradient)

    def _wait(self, start: int, stop: int, size: int) -> None:
        for layer in self.layers[start:stop]:
            layer.waiting += size

    def _follow_gradients(self) -> None:
        latest_user: dict[int | None, int] = {}
        new = [0] * len(self.layers)
        for index, layer in enumerate(self.layers):
            for tensor in (h for h in layer.cost.persistent if h.kind == "gradient"):
                if tensor.tie is None or tensor.tie not in latest_user:
                    new[index] += tensor.size
                else:  # Autograd holds a tied weight's gradient until its first user adds to it.
                    self._wait(latest_user[tensor.tie], index, tensor.size)
                latest_user[tensor.tie] = index
                if not self._holds_cuts:  # Within one graph, autograd may add out of place.
                    layer.summing = max(layer.summing, tensor.size)
        later = sum(new)
        for layer, size in zip(self.layers, new, strict=True):
            layer.later_gradients = later = later - size
