"""What a layer may ask about the piece of work that it runs in."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from pipe_adapter.stage.snapshot import Copies
from pipe_adapter.stage.thread_state import ThreadState
from pipe_adapter.stage.traits import Traits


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
    lock: AbstractContextManager[Any] = field(default_factory=threading.RLock)
    """Held while layers run on the device, since recomputation rebinds their state."""
    recompute: frozenset[int] = frozenset()
    """The positions in the stage of the layers that are recomputed on their own."""
    arguments: Callable[[Any], tuple[Any, ...]] = as_one_argument
    """Turns one layer's output into the next one's positional arguments."""
    alone: bool = True
    """False if other workers run at the same time, and may draw from the CPU's generator."""
    keyword_dims: dict[str, list[int | None]] = field(default_factory=dict)
    """Where the batch is in each keyword's tensors, which a nested pipe has to be told."""
    copies: Copies = field(default_factory=Copies)


@dataclass(slots=True)
class Task:
    """One stage's forward on one micro-batch."""

    stage: StageContext
    index: int
    skips: dict[Hashable, Any]
    """Values stashed and not yet popped."""
    phase: Literal["plain", "checkpointing", "recomputing"] = "plain"

    def __str__(self) -> str:
        again = "recomputing " if self.phase == "recomputing" else ""
        return f"stage {self.stage.index} on {self.stage.device}, {again}micro-batch {self.index}"


class _Current(threading.local):
    def __init__(self) -> None:
        self.task: Task | None = None


current = _Current()


def run_as(task: Task, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call ``function`` with ``task`` as this thread's current task."""
    outer, current.task = current.task, task
    if outer is not None and (task.phase == "plain" or outer.phase == "recomputing"):
        task.phase = outer.phase  # A nested pipe is recomputed with the layer that holds it.
    try:
        return function(*args, **kwargs)
    finally:
        current.task = outer


def is_checkpointing() -> bool:
    """Whether this is the first run of a forward that may be run again in backward."""
    return current.task is not None and current.task.phase == "checkpointing"


def is_recomputing() -> bool:
    """Whether this forward is being run again in backward."""
    return current.task is not None and current.task.phase == "recomputing"
