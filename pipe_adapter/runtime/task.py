"""One stage's work on one micro-batch, and what a layer may ask about it."""

import contextvars
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.undo import Lock, Undo
from pipe_adapter.runtime.traits import Traits


@dataclass(slots=True)
class ThreadState:
    """The caller's settings, to carry to a worker or to a recomputation."""

    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype | None]
    autocast_cache: bool
    default_device: torch.device | None
    variables: contextvars.Context
    """Run another thread's work with ``variables.copy().run``."""
    kernels: tuple[Any, ...]
    """For recomputation: which kernels torch may choose. That holds for the whole process."""

    @classmethod
    def capture(cls, devices: Iterable[torch.device]) -> "ThreadState":
        """This thread's settings, as far as they bear on ``devices``."""
        kinds = {"cpu", *(device.type for device in devices)}
        grad = torch.is_grad_enabled()
        return cls(
            grad=grad,
            inference=torch.is_inference_mode_enabled(),
            autocast={kind: torch_compat.autocast_dtype(kind) for kind in kinds},
            autocast_cache=torch.is_autocast_cache_enabled(),
            default_device=torch_compat.default_device(),
            variables=contextvars.copy_context(),
            kernels=torch_compat.kernel_choices() if grad else (),
        )

    @property
    def autocasting(self) -> bool:
        return any(self.autocast.values())

    def without_autocast(self) -> "ThreadState":
        return replace(self, autocast=dict.fromkeys(self.autocast))

    def applied(self, *, cache: bool = True) -> AbstractContextManager[Any]:
        """Switch this thread to these settings until the context ends."""
        with ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            if self.grad != torch.is_grad_enabled():
                stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                if dtype is not None or torch_compat.autocast_dtype(kind) is not None:
                    cached = cache and self.autocast_cache
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cached))
            if self.default_device is not None:
                stack.enter_context(torch_compat.using_default_device(self.default_device))
            return stack.pop_all()


class DroppedActivations(Protocol):
    """What a forward has left for backward to compute again."""

    on_first_use: Callable[[], None] | None

    def refill(self, undo: Undo, *, restore: bool = True) -> None: ...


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
    layers: range | None = None
    """The positions of the layers that run in this call, if not all do."""
    arguments: Callable[[Any], tuple[Any, ...]] = as_one_argument
    """Turns one layer's output into the next one's positional arguments."""
    single_threaded: bool = True
    """False if other workers run at the same time, and may draw from the CPU's generator."""
    runs_backward: bool = False
    """True in ``train_step``, where backward is ours and comes within the call."""
    layer_seed: Callable[[], int] | None = None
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
    recomputation: "weakref.ref[DroppedActivations] | None" = None
    """The one that backward will need first. Only the autograd graph keeps it alive."""

    def __str__(self) -> str:
        again = "recomputing " if self.phase == "recomputing" else ""
        return f"stage {self.stage.index} on {self.stage.device}, {again}micro-batch {self.index}"


class _Current(threading.local):
    task: Task | None = None
    is_probing = False
    """Whether this thread is running the check of ``exact=True``."""
    draws_nothing = False
    """Whether an observer stands in for this thread's random numbers."""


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
