"""Decide where each task's random numbers come from, and draw them again for recomputation.

The CPU has one generator for the whole process, so tasks that run side by side would take turns
on it in an order that depends on timing. A :class:`TaskGenerator` takes its place for one task.
Random operators get it through a dispatch mode. ``torch.get_rng_state``, ``set_rng_state`` and
``manual_seed``, and so ``fork_rng`` and ``torch.utils.checkpoint``, get it through a proxy.
Each GPU has a generator of its own, and one worker, so it needs none.
"""

import copy
import functools
import hashlib
import random
import sys
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.undo import Lock, ProcessWide, Undo, undoing
from pipe_adapter.runtime.task import Task, current
from pipe_adapter.runtime.traits import Traits

_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Spreads neighbouring keys over all the seed's bits.


class _Active(threading.local):
    generator: "TaskGenerator | None" = None


active = _Active()


@dataclass
class RngHistory:
    """What a pipe's earlier steps have shown."""

    draws_on_cpu: bool = False


class StepRandomness:
    """The one policy for a step's random numbers.

    A task's CPU numbers depend on the step's seed, its stage and its micro-batch; ``by_layer``, on
    the layer and not the stage. Task generators double the time of a small operator, so a step does
    without them if no draw on the CPU is expected. It then watches the global generator.

    Args:
        overlaps: Whether the step's tasks may run side by side.
        draws_on_cpu: What the check has seen. None expects draws from stages on the CPU.
    """

    def __init__(
        self,
        mode: str,
        devices: Sequence[torch.device],
        traits: Sequence[Traits],
        overlaps: bool,
        history: RngHistory,
        draws_on_cpu: bool | None,
    ) -> None:
        self.by_layer = mode == "layer" and not current.draws_nothing
        self.seed = Seed()
        self._devices, self._traits, self._history = devices, traits, history
        is_shared = overlaps or threading.current_thread() is not threading.main_thread()
        wants_own = self.by_layer or (is_shared and active.generator is None)
        wants_own &= not current.draws_nothing
        if draws_on_cpu is None:
            draws_on_cpu = not all(map(accelerator.has_generator, devices))
        self.has_generators = wants_own and (draws_on_cpu or history.draws_on_cpu)
        self._watches = wants_own and not self.has_generators and not all(t.builtin for t in traits)
        self._before: Tensor | None = None
        self.obstacle = ""
        """Why the stages must take turns, if they must."""
        if self.has_generators and any(each.needs_global_generator for each in traits):
            self.has_generators = False
            self.obstacle = "on this torch, compiled layers need the CPU's global generator"

    def begin(self, undo: Undo) -> None:
        if self.by_layer:
            self.seed.get()  # Whichever layers draw, the global generator moves on alike.
            for device in set(self._devices):
                preserve_device_generator(undo, device)
        self._before = torch.get_rng_state() if self._watches else None

    def end(self, single_threaded: bool) -> None:
        if self._before is None or (single_threaded and not self.by_layer):
            return
        if not torch.equal(self._before, torch.get_rng_state()):
            self._history.draws_on_cpu = True
            warn(
                "A layer drew random numbers on the CPU where none were expected, so this call "
                "cannot be repeated from its seed. Later calls can, at some cost in speed. On a "
                "GPU, draw with device=x.device to avoid both."
            )

    def activate(self, undo: Undo, stage: int, microbatch: int, *, backward: bool = False) -> None:
        """Give this thread a task's CPU numbers, until ``undo`` ends."""
        self.generator(stage, microbatch, backward=backward).activate(undo)

    def generator(
        self, stage: int, microbatch: int, *, visit: int = 0, backward: bool = False
    ) -> "TaskGenerator":
        """A task's generator. A micro-batch may ``visit`` a stage more than once."""
        # The CPU's generator reads only the lower 32 bits of a seed.
        key = ((visit << 16) + microbatch) * len(self._devices) + stage
        return TaskGenerator(
            self.seed, ~key if backward else key, builtin=self._traits[stage].builtin
        )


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

    def become(self, other: "TaskGenerator") -> None:
        """Go on as ``other``, in a thread that runs one task after another."""
        vars(self).update(vars(other))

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
        if active.generator is None:
            redirect(undo, builtin=self._builtin)
        undo.set(active, "generator", self)


def _clone(generator: torch.Generator) -> torch.Generator:
    return torch.Generator().set_state(generator.get_state())


def seed_layer(task: Task, name: str) -> None:
    """With ``rng="layer"``: start the random numbers of the layer that is about to run."""
    stage = task.stage
    if stage.layer_seed is None or not stage.traits.uses_rng:
        return
    digest = hashlib.blake2b(f"{task.index} {name}".encode(), digest_size=8).digest()
    key = int.from_bytes(digest, "little")
    if active.generator is not None:
        active.generator.restart(key)
    if accelerator.has_generator(stage.device):
        accelerator.manual_seed(seed_for(key, stage.layer_seed()), stage.device)


def preserve_device_generator(undo: Undo, device: torch.device) -> None:
    if accelerator.has_generator(device):
        undo.later(accelerator.set_rng_state, accelerator.get_rng_state(device), device)


class RngState:
    """Where the generators that a task on ``device`` draws from stand now."""

    def __init__(self, device: torch.device, *, single_threaded: bool) -> None:
        self._device = device
        self._single_threaded = single_threaded
        self._own = active.generator and active.generator.copy()
        self._cpu = None if self._own else torch.get_rng_state()
        self._gpu = accelerator.get_rng_state(device) if accelerator.has_generator(device) else None
        if self._gpu is not None:
            # cuDNN's RNNs keep a dropout state of their own, which only this makes them derive
            # from the generator again, as they will for the second run.
            accelerator.set_rng_state(self._gpu, device)

    def is_lost(self) -> bool:
        """Whether numbers were drawn since from a generator that other workers use too."""
        if self._single_threaded or self._cpu is None:
            return False
        return not torch.equal(self._cpu, torch.get_rng_state())

    def rewind(self) -> None:
        """Go back to here for good, from within the same task."""
        if self._gpu is not None:
            accelerator.set_rng_state(self._gpu, self._device)
        if self._own:
            assert active.generator is not None
            active.generator.become(self._own.copy())
        elif self._single_threaded and self._cpu is not None:
            torch.set_rng_state(self._cpu)

    def revisit(self, undo: Undo) -> None:
        """Draw from here again, until ``undo`` puts the generators back."""
        preserve_device_generator(undo, self._device)
        if self._own:
            self._own.copy().activate(undo)
        elif self._single_threaded:
            undo.later(torch.set_rng_state, torch.get_rng_state())
        self.rewind()


def python_generators() -> object:
    """A value that changes whenever ``random`` or ``numpy.random`` is drawn from."""
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else ()
    return random.getstate(), [
        part.tobytes() if hasattr(part, "tobytes") else part for part in state
    ]


# Handing the task's generator to all that would use the global one.

GLOBAL_GENERATOR = Lock()
"""Held while we draw from the CPU's global generator, or have swapped its state."""


def redirect(undo: Undo, *, builtin: bool) -> None:
    """Let this thread use ``active.generator``. torch's ``builtin`` layers need no proxy."""
    torch_compat.push_dispatch_mode(undo, _MODE)
    if not builtin:
        _DEFAULT_GENERATOR.hold(undo, _PROXY)


class _GeneratorProxy:
    def __getattr__(self, name: str) -> Any:
        # The compiler saves and restores the state, but only in the call that compiles.
        if (own := active.generator) is None or torch_compat.is_in_compiler():
            return getattr(torch.default_generator, name)
        own.is_exposed = own.used_global = True
        return getattr(own.get(drawing=False), name)


class _RedirectMode(torch_compat.UncompiledDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code gets its seeds from an ordinary operator, which we do see.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_random(func):
            return _call_random(func, args, kwargs or {})
        return torch_compat.redispatch(func, args, kwargs)


# They hold no state of their own, so all threads can share them.
_MODE, _PROXY = _RedirectMode(), _GeneratorProxy()
_DEFAULT_GENERATOR = ProcessWide(
    functools.partial(getattr, torch.random, "default_generator"),
    functools.partial(setattr, torch.random, "default_generator"),
)


def _call_random(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (own := active.generator) is None or not _draws_on_cpu(operator, args, kwargs):
        return operator(*args, **kwargs)
    # Whoever has seen the state may replay it outside the pipe, and must get the same numbers.
    is_dropout = operator is torch.ops.aten.bernoulli_.float and len(args) == 2
    if is_dropout and not own.is_exposed and _suits_fast_mask(*args):
        return _fast_mask(args[0], args[1], own.get())
    if (seeded := _with_generator(operator)) is not None:
        return seeded(*args, **{**kwargs, "generator": own.get()})
    return undoing(_call_with_swapped_state, own, functools.partial(operator, *args, **kwargs))


def _call_with_swapped_state(undo: Undo, own: TaskGenerator, call: Any) -> Any:
    generator, shared = own.get(), torch.default_generator
    own.used_global = True
    undo.hold(GLOBAL_GENERATOR)
    undo.later(shared.set_state, shared.get_state())
    shared.set_state(generator.get_state())
    result = call()
    generator.set_state(shared.get_state())
    return result


def _suits_fast_mask(mask: Tensor, p: float) -> bool:
    plain = type(mask) is Tensor and mask.device.type == "cpu" and not mask.is_nested
    return plain and mask.numel() >= 4096 and 1e-3 < p < 1 - 1e-3


def _fast_mask(mask: Tensor, p: float, generator: torch.Generator) -> Tensor:
    """Dropout's ``bernoulli_`` from 32 random bits a value, as on a GPU; torch's CPU takes 64."""
    count = mask.numel()
    words = torch.empty((count + 1) // 2, dtype=torch.int64, device="cpu")
    bits = words.random_(-(2**63), None, generator=generator).view(torch.int32)[:count]
    return torch.lt(bits.view(mask.shape), round(p * 2**32) - 2**31, out=mask)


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
    return device is None or not accelerator.has_generator(device)
