"""Give a task random numbers of its own, and draw them again for recomputation.

The CPU has one generator for the whole process, so tasks that run side by side would take
turns on it in an order that depends on timing. A :class:`Stream` takes its place for one task.
"""

import functools
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.core import torch_compat
from pipe_adapter.core.task import current, run_as
from pipe_adapter.core.traits import GENERATOR_STATE_NAMES

_GLOBAL_GENERATOR = threading.RLock()
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Spreads neighbouring keys over all the seed's bits.


def device_generator(device: torch.device) -> Any:
    """``torch.cuda`` or its like, if ``device`` has a generator of its own; else None."""
    backend = getattr(torch, device.type, None)
    return backend if hasattr(backend, "get_rng_state") else None


class Seed:
    """One call's seed. A model that draws nothing leaves the global generator alone."""

    def __init__(self) -> None:
        self.value: int | None = None

    def get(self) -> int:
        with _GLOBAL_GENERATOR:
            if self.value is None:
                self.value = int(torch.randint(2**62, (), device="cpu"))
            return self.value


class Stream:
    """The CPU random numbers of one task, which depend only on the call's seed and ``key``."""

    def __init__(self, seed: Seed, key: int) -> None:
        self._seed = seed
        self._key = key
        self._generator: torch.Generator | None = None

    @property
    def generator(self) -> torch.Generator:
        if self._generator is None:
            seed = (self._seed.get() + self._key * _GOLDEN_RATIO) % 2**63
            self._generator = torch.Generator().manual_seed(seed)
        return self._generator

    def copy(self) -> "Stream":
        other = Stream(self._seed, self._key)
        if self._generator is not None:
            other._generator = torch.Generator().set_state(self._generator.get_state())
        return other

    @contextmanager
    def active(self) -> Iterator[None]:
        outer, _current.stream = _current.stream, self
        try:
            if outer is None:
                with torch_compat.using_dispatch_mode(_Redirect()):
                    yield
            else:
                yield
        finally:
            _current.stream = outer


class _Current(threading.local):
    stream: Stream | None = None


_current = _Current()


def in_stream() -> bool:
    return _current.stream is not None


class _Redirect(torch_compat.DispatchMode):
    """Hands the current stream's generator to each operator that would use the global one."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code gets its seeds from an ordinary operator, which we do see.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        stream = _current.stream
        if stream is None or not _is_random(func) or not _draws_on_cpu(func, args, kwargs):
            return func(*args, **kwargs)
        if current.task is not None:
            _refuse_inner_checkpoint()
        generator = stream.generator
        if (seeded := _with_generator(func)) is not None:
            return seeded(*args, **{**kwargs, "generator": generator})
        with _GLOBAL_GENERATOR, _cpu_state(generator.get_state()):
            result = func(*args, **kwargs)
            generator.set_state(torch.get_rng_state())
        return result


@functools.cache
def _is_random(operator: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ())


@functools.cache
def _with_generator(operator: Any) -> Any:
    """The overload of ``operator`` that takes a ``generator`` keyword besides its own arguments."""

    def described(overload: Any) -> set[tuple[str, str, bool]]:
        return {(a.name, str(a.type), a.kwarg_only) for a in torch_compat.arguments_of(overload)}

    wanted = described(operator) | {("generator", "Optional[Generator]", True)}
    overloads = (getattr(operator.overloadpacket, n) for n in operator.overloadpacket.overloads())
    return next((overload for overload in overloads if described(overload) == wanted), None)


def _draws_on_cpu(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    declared = torch_compat.arguments_of(operator)
    given = {a.name: a.default_value for a in declared}
    given.update(zip(given, args, strict=False), **kwargs)
    # Attention and dropout are tagged as random even when they are switched off.
    if given.get("generator") is not None or given.get("dropout_p") == 0:
        return False
    if given.get("train") is False or given.get("training") is False:
        return False
    found = (value.device for value in given.values() if isinstance(value, Tensor))
    device = given.get("device") or next(found, None)
    return device is None or device_generator(device) is None


def _refuse_inner_checkpoint() -> None:
    """Catch what :mod:`traits` missed: a caller that will try to replay the global generator."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code is not run_as.__code__:
        module, code = frame.f_globals.get("__name__"), frame.f_code
        if module == "torch.utils.checkpoint" or GENERATOR_STATE_NAMES.intersection(code.co_names):
            raise RuntimeError(
                f"{module}.{code.co_name} saves or sets the CPU generator's state, but stages that "
                "run side by side each draw from a generator of their own, so it would not get "
                "the numbers it expects.\nLet the pipe recompute with checkpoint=..., or call it "
                "from the main thread with one name for the CPU, such as devices=['cpu', 'cpu']."
            )
        frame = frame.f_back


@contextmanager
def _cpu_state(state: Tensor) -> Iterator[None]:
    before = torch.get_rng_state()
    torch.set_rng_state(state)
    try:
        yield
    finally:
        torch.set_rng_state(before)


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
                stack.enter_context(_cpu_state(self._cpu))
            yield


def python_generators() -> object:
    """A value that changes whenever ``random`` or ``numpy.random`` is drawn from."""
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else ()
    return random.getstate(), [
        part.tobytes() if hasattr(part, "tobytes") else part for part in state
    ]
