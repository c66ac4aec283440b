"""Give a task random numbers of its own, and draw them again for recomputation.

The CPU has one generator for the whole process, so tasks that run side by side would take
turns on it in an order that depends on timing. A :class:`Stream` takes its place for one task.
"""

import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from pipe_adapter._utils import torch_compat
from pipe_adapter.stage.redirect import (
    GLOBAL_GENERATOR,
    Redirect,
    StockRedirect,
    cpu_state,
    device_generator,
)

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Spreads neighbouring keys over all the seed's bits.


def draw_seed() -> int:
    """Take a seed from the CPU's global generator."""
    return int(torch.randint(2**62, (), device="cpu"))


def seed_for(key: int, seed: int) -> int:
    """The seed of one task or rank, among all that share ``seed``."""
    return (seed + key * _GOLDEN_RATIO) % 2**63


class Seed:
    """One call's seed. A model that draws nothing leaves the global generator alone."""

    def __init__(self) -> None:
        self.value: int | None = None

    def get(self) -> int:
        with GLOBAL_GENERATOR:
            if self.value is None:
                self.value = draw_seed()
            return self.value


class Stream:
    """The CPU random numbers of one task, which depend only on the call's seed and ``key``."""

    def __init__(self, seed: Seed, key: int, *, stock: bool = False) -> None:
        self._stock = stock
        self._seed = seed
        self._key = key
        self._generator: torch.Generator | None = None

    @property
    def generator(self) -> torch.Generator:
        if self._generator is None:
            seed = seed_for(self._key, self._seed.get())
            self._generator = torch.Generator().manual_seed(seed)
        return self._generator

    def copy(self) -> "Stream":
        other = Stream(self._seed, self._key, stock=self._stock)
        if self._generator is not None:
            other._generator = torch.Generator().set_state(self._generator.get_state())
        return other

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.stream = _current.stream, self
        try:
            if outer is None:
                with torch_compat.using_dispatch_mode(_MODES[self._stock]):
                    yield
            else:
                yield
        finally:
            _current.stream = outer


class _Current(threading.local):
    stream: Stream | None = None


_current = _Current()


def _current_generator() -> torch.Generator:
    assert _current.stream is not None
    return _current.stream.generator


# They hold no state of their own, so all threads can share them.
_MODES = {True: StockRedirect(_current_generator), False: Redirect(_current_generator)}


def in_stream() -> bool:
    return _current.stream is not None


class Position:
    """Where the generators that a task on ``device`` draws from stand now."""

    def __init__(self, device: torch.device, *, alone: bool) -> None:
        self._device = device
        self._backend = device_generator(device)
        self._state = self._backend.get_rng_state(device) if self._backend else None
        self._stream = _current.stream.copy() if _current.stream else None
        self._cpu = None if self._stream else torch.get_rng_state()
        self._alone = alone

    def is_lost(self) -> bool:
        """Whether numbers were drawn since from a generator that other workers use too."""
        if self._alone or self._cpu is None:
            return False
        return not torch.equal(self._cpu, torch.get_rng_state())

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """Draw from here again, then put the generators back."""
        with ExitStack() as stack:
            if self._backend:
                now = self._backend.get_rng_state(self._device)
                stack.callback(self._backend.set_rng_state, now, self._device)
                self._backend.set_rng_state(self._state, self._device)
            if self._stream:
                stack.enter_context(self._stream.copy().active())
            elif self._alone and self._cpu is not None:
                stack.enter_context(cpu_state(self._cpu))
            yield


def python_generators() -> object:
    """A value that changes whenever ``random`` or ``numpy.random`` is drawn from."""
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else ()
    return random.getstate(), [
        part.tobytes() if hasattr(part, "tobytes") else part for part in state
    ]
