"""One stage's work on one micro-batch, and what a layer may ask about it."""

import threading
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.undo import Lock
from pipe_adapter.stage.survey import Traits
from pipe_adapter.stage.thread_state import ThreadState

if TYPE_CHECKING:
    from pipe_adapter.stage.randomness import Seed, TaskGenerator
    from pipe_adapter.stage.recompute import Recomputation


def as_one_argument(value: Any) -> tuple[Any, ...]:
    return (value,)


@dataclass(slots=True)
class StageContext:
    """What one stage's tasks share for the length of one call."""

    index: int
    device: torch.device
    count: int
    """The number of micro-batches."""
    traits: Traits
    thread_state: ThreadState
    lock: Lock = field(default_factory=Lock)
    """Held while layers run on the device, since tasks rebind parts of the model."""
    checks: DeviceChecks = field(default_factory=DeviceChecks)
    recompute: frozenset[int] = frozenset()
    """The positions in the stage of the layers that are recomputed on their own."""
    arguments: Callable[[Any], tuple[Any, ...]] = as_one_argument
    """Turns one layer's output into the next one's positional arguments."""
    alone: bool = True
    """False if other workers run at the same time, and may draw from the CPU's generator."""
    runs_backward: bool = False
    """True in ``train_step``, where backward is ours and comes within the call."""
    layer_seed: "Seed | None" = None
    """With ``rng="layer"``, what each layer's random numbers are derived from."""
    keyword_dims: dict[str, list[int | None]] = field(default_factory=dict)
    """Where the batch is in each keyword's tensors, which a nested pipe has to be told."""
    running: int | None = None
    """The micro-batch whose forward holds ``lock`` now."""
    copies: dict[Hashable, tuple[Tensor, int, Tensor]] = field(default_factory=dict)
    """Large tensors that recomputation needs: each with its version then, and a copy."""
    not_recomputable: set[int] = field(default_factory=set)
    """The ids of modules that have turned out to refuse saved-tensor hooks."""


@dataclass(slots=True)
class Task:
    """One stage's forward on one micro-batch."""

    stage: StageContext
    index: int
    skips: dict[Hashable, Any]
    """Values stashed and not yet popped."""
    phase: Literal["plain", "checkpointing", "recomputing"] = "plain"
    recomputation: "weakref.ref[Recomputation] | None" = None
    """The one that backward will need first. Only the autograd graph keeps it alive."""

    def __str__(self) -> str:
        again = "recomputing " if self.phase == "recomputing" else ""
        return f"stage {self.stage.index} on {self.stage.device}, {again}micro-batch {self.index}"


class _Current(threading.local):
    task: Task | None = None
    generator: "TaskGenerator | None" = None


current = _Current()


def run_as(task: Task, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call ``function`` with ``task`` as this thread's current task."""
    outer = current.task
    inherit_phase(task, outer)
    try:
        current.task = task
        return function(*args, **kwargs)
    finally:
        current.task = outer


def inherit_phase(task: Task, outer: Task | None) -> None:
    """A nested pipe is recomputed with the layer that holds it."""
    if outer is not None and (task.phase == "plain" or outer.phase == "recomputing"):
        task.phase = outer.phase


def is_checkpointing() -> bool:
    """Whether this is the first run of a forward that may be run again in backward."""
    return current.task is not None and current.task.phase == "checkpointing"


def is_recomputing() -> bool:
    """Whether this forward is being run again in backward."""
    return current.task is not None and current.task.phase == "recomputing"
