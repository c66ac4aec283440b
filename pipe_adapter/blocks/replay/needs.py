"""What has to travel over each cut, as the ranks learn it from one another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pipe_adapter.blocks.replay.ownership import Ownership, Weight
from pipe_adapter.blocks.replay.places import Place
from pipe_adapter.blocks.replay.transcript import CutKey

_REMEMBERED_CUTS = 4096  # A model that drops layers at random takes ever new routes.


@dataclass
class Needs:
    tensors: dict[CutKey, set[int]] = field(default_factory=dict)
    """The numbers of the tensors that stages after each cut have used."""
    borrowers: dict[str, set[int]] = field(default_factory=dict)
    """The stages that have used a weight that they do not keep."""
    changed: dict[int, set[Place]] = field(default_factory=dict)
    """What each stage's part of the forward sets on the model."""
    replayed: dict[int, set[Place]] = field(default_factory=dict)
    """What the code between blocks has set by the time that each stage gets to its own part."""
    lasting: set[Place] = field(default_factory=set)
    """What a whole forward leaves changed."""
    counters: set[Place] = field(default_factory=set)
    """Those of these that are numbers, and that the code between blocks changes."""

    def update(self, other: "Needs") -> None:
        if len(self.tensors) > _REMEMBERED_CUTS:
            self.tensors.clear()
        for cut, numbers in other.tensors.items():
            self.tensors.setdefault(cut, set()).update(numbers)
        for name, stages in other.borrowers.items():
            self.borrowers.setdefault(name, set()).update(stages)
        for stage, places in other.changed.items():
            self.changed.setdefault(stage, set()).update(places)
        for stage, places in other.replayed.items():
            self.replayed.setdefault(stage, set()).update(places)
        self.lasting |= other.lasting
        self.counters |= other.counters

    def crosses(self, weight: Weight, stage: int) -> bool:
        """Whether ``stage`` passes ``weight`` on, to a borrower with no nearer lender."""
        return any(
            stage < borrower and not any(stage < lender < borrower for lender in weight.stages)
            for borrower in self.borrowers[weight.name]
        )


@dataclass
class ReplayState:
    """What a rank's stages keep from one forward to the next."""

    ownership: Ownership
    own_stages: Sequence[int] = ()
    needs: Needs = field(default_factory=Needs)
    """What all ranks know. It stays the same during a call, so that recomputation repeats."""
    news: Needs = field(default_factory=Needs)
    """What this rank has found since they last spoke."""
    left: dict[str, set[tuple[str, str]]] = field(default_factory=dict)
    """The attributes that each unit sets, as (module, attribute)."""
    after_block: Callable[[], None] = lambda: None
    has_new_route: bool = False
    """Whether a forward has taken a way that was not rehearsed, and so sent all that it held."""
