"""Say what the latest call of a pipe split, and why it did not split the rest."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

_FOR_A_MODEL = "pass exact=False, with which the model sees one micro-batch at a time"
_FOR_A_LOSS = "if the micro-batches' losses do add up, say how with loss_reduction or loss_weight"


class NotSplitWarning(UserWarning):
    """Something ran on the whole batch. That costs speed or memory, and changes no number."""


@dataclass
class Explanation:
    """How a call, a step or ``generate`` ran. ``str()`` gives a few lines for a person."""

    chunks: int = 1
    """The number of micro-batches; 1 if nothing was split."""
    split: list[str] = field(default_factory=list)
    """The modules that ran on micro-batches. ``""`` is the whole model."""
    reason: str | None = None
    """Why something ran on the whole batch, with its class, name and line of code."""
    balance: Sequence[int] = ()
    devices: Sequence[torch.device] = ()
    holds_all: bool = False
    """Whether ``train_step`` held all micro-batches' activations, to take its loss at once."""
    choice: str | None = None
    """How many micro-batches ``chunks=None`` chose, and why."""
    offloaded: int = 0
    """The number of blocks whose frozen weights stay in host memory."""

    def add_split(self, names: Sequence[str], chunks: int) -> None:
        if chunks > 1:
            self.chunks = max(self.chunks, chunks)
            self.split += [name for name in names if name not in self.split]

    def add_run(self, names: Sequence[str], chunks: int, reason: str | None) -> None:
        """With a ``reason``, the caller's own micro-batches ran one after another."""
        self.add_split(names, 1 if reason else chunks)
        self.add_reason(reason)

    def add_reason(self, reason: str | None) -> None:
        self.reason = self.reason or reason

    def hold_all(self, reason: str) -> None:
        self.reason, self.holds_all = reason, True

    @property
    def advice(self) -> str:
        way_out = _FOR_A_LOSS if self.holds_all and "" in self.split else _FOR_A_MODEL
        return f"The numbers are the plain model's. To split all, change that code; or {way_out}."

    def _placement(self) -> str:
        stages = list(zip(self.balance, self.devices, strict=True))
        if not self.offloaded:
            return "Stages: " + ", ".join(f"{size} on {device}" for size, device in stages)
        counts = Counter(device for size, device in stages for _ in range(size))
        blocks = ", ".join(f"{count} on {device}" for device, count in counts.items())
        return f"Blocks: {blocks}. The frozen weights of {self.offloaded} are in host memory."

    def __str__(self) -> str:
        lines = [self._placement()]
        names = ", ".join(name or "the whole model" for name in self.split)
        lines.append(f"In {self.chunks} micro-batches: {names}" if names else "Nothing was split.")
        lines += [self.choice] if self.choice and (names or not self.reason) else []
        if self.reason is not None:
            what = "The rest" if names and "" not in self.split else "The loss" if names else "It"
            lines.append(f"{what} ran on the whole batch, because {self.reason}.")
            lines += ["train_step held all micro-batches' activations."] * self.holds_all
            lines.append(self.advice)
        return "\n".join(lines)
