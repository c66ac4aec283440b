"""What is measured: a case, one rival's trial of it, and the job that the rival makes of that."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor, nn

from pipe_adapter import schedules

MASK = "mask"
PER_RIVAL = ("checkpoint", "schedule", "rng")  # Settings that a rival's label may override.
PIPELINE_ONLY = ("batch", "stages", "balance", "chunks", "backward", *PER_RIVAL)


class Unavailable(Exception):
    """The rival cannot take part here. That is no failure."""


@dataclass(frozen=True)
class Case:
    """Checked settings with every default filled in. docs/bench.md says what each one means."""

    model: str
    sizes: dict[str, Any]
    batch: int
    balance: list[int]
    devices: list[str]
    chunks: int
    checkpoint: str
    schedule: str
    rng: str
    backward: bool
    rivals: list[str]
    baseline: str | None
    threads: list[int]
    warmup: int
    rounds: int
    seconds: float
    memory: bool
    tolerance: float

    @property
    def pipelined(self) -> bool:
        return self.model != MASK

    @property
    def microbatch_rows(self) -> int:
        return -(-self.batch // self.chunks)

    @property
    def microbatches(self) -> int:
        """How many micro-batches ``Tensor.chunk`` makes, which may be fewer than asked."""
        return -(-self.batch // self.microbatch_rows)

    def stages(self) -> tuple[list[int], list[int]]:
        """The balance that ``schedule`` runs, and each stage's place in ``devices``.

        Two schedules need two stages on a device, so they cut each stage in half.
        """
        places = range(len(self.balance))
        if self.schedule not in ("interleaved", "zero_bubble_v"):
            return self.balance, list(places)
        if min(self.balance) < 2:
            raise Unavailable(f"schedule={self.schedule} needs two layers or more in each stage")
        halves = [half for size in self.balance for half in (size - size // 2, size // 2)]
        return halves, schedules.layout(self.schedule, places, 2)

    def settings(self) -> dict[str, Any]:
        """The settings that give this case again."""
        return {
            key: value
            for key, value in asdict(self).items()
            if value is not None and (self.pipelined or key not in PIPELINE_ONLY)
        }

    def work(self) -> dict[str, Any]:
        """The settings that say what is computed. Times compare only where these agree."""
        keys = ("model", "sizes", "batch", "balance", "devices", "chunks", "backward", "warmup")
        return {key: value for key, value in self.settings().items() if key in keys}

    def title(self, chunks: bool = True) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in self.sizes.items())
        parts = [f"{self.model}({sizes})"]
        if self.pipelined:
            even = len(set(self.balance)) == 1
            parts += [
                f"batch {self.batch}",
                f"stages {len(self.balance)}" if even else f"balance {self.balance}",
            ]
        if self.pipelined and chunks:
            parts.append(f"chunks {self.chunks}")
        if not self.backward:
            parts.append("forward only")
        if self.warmup > 1:
            parts.append(f"after {self.warmup} steps")
        return ", ".join(parts)


@dataclass(frozen=True)
class Trial:
    """All that one process needs to set a rival up."""

    case: Case  # With the rival's own settings.
    threads: int
    rank: int
    rendezvous: str  # A file:// URL, new for each start, that the rival's processes share.


@dataclass(frozen=True)
class Job:
    """A rival that is ready to run."""

    step: Callable[[], Tensor | None]  # Returns the loss, or None in a process that lacks it.
    model: nn.Module  # Names the parameters as the plain model does.
