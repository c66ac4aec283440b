"""What one layer costs on one micro-batch. Every size is in bytes.

Nothing here names a layer's position, so equal layers have equal costs and are solved once.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple


class Holding(NamedTuple):
    """Memory that a stage needs once, however many of its layers use it."""

    kind: Literal["parameter", "gradient", "buffer", "keyword"]
    size: int
    elements: int = 0
    tie: int | None = None
    """A number that all its users share, if it has more than one."""
    first: bool = True
    """Whether no earlier layer uses it. The first user's stage owns a tied weight."""


class Taken(NamedTuple):
    """A tensor that a layer is given, as its input or through a skip connection."""

    age: int
    """How many layers earlier it was made."""
    slot: int
    """Its place among what that layer gives."""
    size: int
    needs_gradient: bool
    kept: bool


class Given(NamedTuple):
    """A tensor that a layer returns or stashes."""

    storage: int
    """Below ``len(takes)``, it shares memory with that input. Equal numbers share memory."""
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
    holdings: tuple[Holding, ...]
    takes: tuple[Taken, ...]
    gives: tuple[Given, ...]
    inner: int
    """Kept for backward, apart from inputs and outputs."""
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

    @property
    def time(self) -> int:
        return self.forward_time + self.backward_time

    @cached_property
    def saved(self) -> int:
        """All that it keeps for backward. A neighbour may keep the same input or output."""
        return self._saved_own + sum(taken.size for taken in self.takes if taken.kept)

    @property
    def temporaries(self) -> int:
        """The most that it needs at once beyond its inputs and what it keeps."""
        return max(self.forward_peak, self.backward.whole) - self._saved_own

    @property
    def _saved_own(self) -> int:
        fresh = (g for g in self.gives if g.kept and g.storage >= len(self.takes))
        return self.inner + sum({given.storage: given.storage_size for given in fresh}.values())

    @cached_property
    def input_size(self) -> int:
        """What it keeps instead if it is recomputed: a copy of its inputs."""
        return sum(taken.size for taken in self.takes)

    def holds(self, kind: str) -> int:
        return sum(holding.size for holding in self.holdings if holding.kind == kind)
