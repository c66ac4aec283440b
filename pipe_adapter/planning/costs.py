"""What one layer costs on one micro-batch. Every size is in bytes.

Nothing here names a layer's position, so equal layers have equal costs and are solved once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


class PersistentTensor(NamedTuple):
    """Memory that a stage needs once, however many of its layers use it."""

    kind: Literal["parameter", "gradient", "buffer", "keyword"]
    size: int
    elements: int = 0
    tie: int | None = None
    """A number that all its users share, if it has more than one."""
    first: bool = True
    """Whether no earlier layer uses it. The first user's stage owns a tied weight."""
    frozen: bool = False
    """Whether it is a parameter that needs no gradient."""


def each_once(tensors: Iterable[PersistentTensor]) -> list[PersistentTensor]:
    """Count a tied tensor once, as its first user has it."""
    tensors = list(tensors)
    ties = {tensor.tie: tensor for tensor in reversed(tensors) if tensor.tie is not None}
    return [tensor for tensor in tensors if tensor.tie is None] + list(ties.values())


def total_size(tensors: Iterable[PersistentTensor], *kinds: str) -> int:
    return sum(tensor.size for tensor in tensors if tensor.kind in kinds)


class LayerInput(NamedTuple):
    """A tensor that a layer is given, as its input or through a skip connection."""

    age: int
    """How many layers earlier it was made."""
    slot: int
    """Its place among that layer's outputs."""
    size: int
    needs_gradient: bool
    kept: bool
    copied: bool = True
    """Whether recomputing the layer takes a copy of it."""


class LayerOutput(NamedTuple):
    """A tensor that a layer returns or stashes."""

    storage: int
    """Below ``len(inputs)``, it shares memory with that input. Equal numbers share memory."""
    storage_size: int
    size: int
    needs_gradient: bool
    kept: bool
    stashed: bool


class BackwardPeak(NamedTuple):
    """The most that is alive at once in a layer's backward, apart from its inputs."""

    whole: int
    bare: int
    """Also apart from its outputs and their gradients, which a stage may hold for longer."""

    def given(self, held: int) -> int:
        """The peak if ``held`` bytes of those stay alive throughout."""
        return max(self.whole, self.bare + held)


@dataclass(frozen=True)
class LayerCost:
    persistent: tuple[PersistentTensor, ...]
    inputs: tuple[LayerInput, ...]
    outputs: tuple[LayerOutput, ...]
    inner: int
    """Kept for backward, apart from inputs and outputs. In inference, its keys and values."""
    cache: int
    """Made in forward and shared by all micro-batches, such as autocast's copies of weights."""
    forward_peak: int
    """The most that is alive at once in forward, apart from the inputs."""
    backward: BackwardPeak
    """If the parameters have gradients to add to."""
    first_backward: BackwardPeak
    """With the parameters' new gradients, as in a step's first backward."""
    saves_anything: bool
    writes_input: bool
    scripted: bool
    flops: int
    forward_time: int
    backward_time: int
    """Both times are in nanoseconds if they were measured, and otherwise in FLOPs."""
    weights_time: int = 0
    """The part of ``backward_time`` that a split backward leaves for its weights' half."""
    postponed: int = 0
    """The gradients that a split backward keeps for that half."""
    pinned: int = 0
    """The part of ``inner`` that a custom function keeps as an attribute, not as a saved tensor.

    Neither recomputation nor the layer's backward frees it, but only the end of the whole graph.
    """
    recomputable: bool = True
    """False for the loss, and for a model's own code between its blocks."""

    @property
    def time(self) -> int:
        return self.forward_time + self.backward_time

    @cached_property
    def saved(self) -> int:
        """All that it keeps for backward. A neighbour may keep the same input or output."""
        return self.saved_own + sum(taken.size for taken in self.inputs if taken.kept)

    @property
    def temporaries(self) -> int:
        """The most that it needs at once beyond its inputs and what it keeps."""
        return max(self.forward_peak, self.backward.whole) - self.saved_own

    @cached_property
    def saved_own(self) -> int:
        """The same without its inputs."""
        fresh = (g for g in self.outputs if g.kept and g.storage >= len(self.inputs))
        return self.inner + sum({given.storage: given.storage_size for given in fresh}.values())

    @cached_property
    def input_size(self) -> int:
        """What it keeps instead if it is recomputed: a copy of its inputs."""
        return sum(taken.size for taken in self.inputs if taken.copied)

    def holds(self, kind: str) -> int:
        return total_size(self.persistent, kind)
