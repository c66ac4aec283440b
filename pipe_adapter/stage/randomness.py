"""Give a task random numbers of its own, and draw them again for recomputation.

The CPU has one generator for the whole process, so tasks that run side by side would take turns
on it in an order that depends on timing. A :class:`TaskGenerator` takes its place for one task.
Each GPU has a generator of its own, and one worker, so it needs none.
"""

import copy
import hashlib
import random
import sys

import torch

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.stage.redirect import GLOBAL_GENERATOR, redirect
from pipe_adapter.stage.task import Task, current

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Spreads neighbouring keys over all the seed's bits.


def draw_seed(generator: torch.Generator | None = None) -> int:
    """Take a seed from ``generator``, or else from the CPU's own."""
    return int(torch.randint(2**62, (), device="cpu", generator=generator))


def seed_for(key: int, seed: int) -> int:
    """The seed of one task or rank, among all that share ``seed``."""
    return (seed + key * _GOLDEN_RATIO) % 2**63


class Seed:
    """One call's seed. A model that draws nothing leaves the global generator alone."""

    def __init__(self, value: int | None = None) -> None:
        self._value = value
        self._is_taken = value is not None

    def get(self, *, take: bool = True) -> int:
        """The seed. Only with ``take`` does the global generator move on from it."""
        if not self._is_taken:
            undoing(self._draw, take)
        assert self._value is not None
        return self._value

    def _draw(self, undo: Undo, take: bool) -> None:
        undo.hold(GLOBAL_GENERATOR)
        if not self._is_taken:
            source = torch.default_generator
            value = draw_seed(source if take else _clone(source))
            self._value = value if self._value is None else self._value
            self._is_taken = take


class TaskGenerator:
    """The CPU random numbers of one task, which depend only on the call's seed and ``key``."""

    def __init__(self, seed: Seed, key: int, *, builtin: bool = False) -> None:
        self._seed = seed
        self._builtin = builtin
        self.used_global = False
        """Whether a layer's operator or its use of the state has involved the global generator."""
        self.restart(key)

    def restart(self, key: int) -> None:
        self._key = key
        self._generator: torch.Generator | None = None
        self.is_exposed = False
        """Whether a layer has read or set the state, and so may draw from it elsewhere."""

    def get(self, *, drawing: bool = True) -> torch.Generator:
        seed = self._seed.get(take=drawing)
        if self._generator is None:
            self._generator = torch.Generator().manual_seed(seed_for(self._key, seed))
        return self._generator

    def copy(self) -> "TaskGenerator":
        other = copy.copy(self)
        other._generator = self._generator and _clone(self._generator)
        return other

    def activate(self, undo: Undo) -> None:
        """Make this thread's random operators on the CPU draw from here."""
        if current.generator is None:
            redirect(undo, builtin=self._builtin)
        undo.set(current, "generator", self)


def _clone(generator: torch.Generator) -> torch.Generator:
    return torch.Generator().set_state(generator.get_state())


def seed_layer(task: Task, name: str) -> None:
    """With ``rng="layer"``: start the random numbers of the layer that is about to run."""
    stage = task.stage
    if stage.layer_seed is None or not stage.traits.may_draw:
        return
    digest = hashlib.blake2b(f"{task.index} {name}".encode(), digest_size=8).digest()
    key = int.from_bytes(digest, "little")
    if current.generator is not None:
        current.generator.restart(key)
    if accelerator.has_generator(stage.device):
        accelerator.manual_seed(seed_for(key, stage.layer_seed.get()), stage.device)


def preserve_device_generator(undo: Undo, device: torch.device) -> None:
    if accelerator.has_generator(device):
        undo.later(accelerator.set_rng_state, accelerator.get_rng_state(device), device)


class RngState:
    """Where the generators that a task on ``device`` draws from stand now."""

    def __init__(self, device: torch.device, *, alone: bool) -> None:
        self._device = device
        self._alone = alone
        self._own = current.generator and current.generator.copy()
        self._cpu = None if self._own else torch.get_rng_state()
        self._gpu = accelerator.get_rng_state(device) if accelerator.has_generator(device) else None
        if self._gpu is not None:
            # cuDNN's RNNs keep a dropout state of their own, which only this makes them derive
            # from the generator again, as they will for the second run.
            accelerator.set_rng_state(self._gpu, device)

    def is_lost(self) -> bool:
        """Whether numbers were drawn since from a generator that other workers use too."""
        if self._alone or self._cpu is None:
            return False
        return not torch.equal(self._cpu, torch.get_rng_state())

    def rewind(self) -> None:
        """Go back to here for good, from within the same task."""
        if self._gpu is not None:
            accelerator.set_rng_state(self._gpu, self._device)
        if self._own:
            vars(current.generator).update(vars(self._own.copy()))
        elif self._alone and self._cpu is not None:
            torch.set_rng_state(self._cpu)

    def revisit(self, undo: Undo) -> None:
        """Draw from here again, until ``undo`` puts the generators back."""
        preserve_device_generator(undo, self._device)
        if self._own:
            self._own.copy().activate(undo)
        elif self._alone:
            undo.later(torch.set_rng_state, torch.get_rng_state())
        self.rewind()


def python_generators() -> object:
    """A value that changes whenever ``random`` or ``numpy.random`` is drawn from."""
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else ()
    return random.getstate(), [
        part.tobytes() if hasattr(part, "tobytes") else part for part in state
    ]
