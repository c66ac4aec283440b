"""Hand a task's own generator to all that would use the CPU's global one.

Random operators get it through a dispatch mode. ``torch.get_rng_state``, ``set_rng_state`` and
``manual_seed``, and so ``fork_rng`` and ``torch.utils.checkpoint``, get it through a proxy.
"""

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.undo import Lock, ProcessWide, Undo, undoing
from pipe_adapter.stage.task import current

if TYPE_CHECKING:
    from pipe_adapter.stage.randomness import TaskGenerator

GLOBAL_GENERATOR = Lock()
"""Held while we draw from the CPU's global generator, or have swapped its state."""

_DETACH = torch.ops.aten.detach.default


def redirect(undo: Undo, *, builtin: bool) -> None:
    """Let this thread use ``current.generator``. torch's ``builtin`` layers need no proxy."""
    torch_compat.push_dispatch_mode(undo, _MODE)
    if not builtin:
        _DEFAULT_GENERATOR.hold(undo, _PROXY)


class _GeneratorProxy:
    def __getattr__(self, name: str) -> Any:
        # The compiler saves and restores the state, but only in the call that compiles.
        if (own := current.generator) is None or torch_compat.is_in_compiler():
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
        result = func(*args, **kwargs) if kwargs else func(*args)
        if func is _DETACH and not isinstance(result, Tensor):
            # torch 1.13 detaches a scalar that a hook has saved, and then refuses its own result.
            return torch.tensor(result, dtype=args[0].dtype, device="cpu")
        return result


# They hold no state of their own, so all threads can share them.
_MODE, _PROXY = _RedirectMode(), _GeneratorProxy()
_DEFAULT_GENERATOR = ProcessWide(
    functools.partial(getattr, torch.random, "default_generator"),
    functools.partial(setattr, torch.random, "default_generator"),
)


def _call_random(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if (own := current.generator) is None or not _draws_on_cpu(operator, args, kwargs):
        return operator(*args, **kwargs)
    # Whoever has seen the state may replay it outside the pipe, and must get the same numbers.
    is_dropout = operator is torch.ops.aten.bernoulli_.float and len(args) == 2
    if is_dropout and not own.is_exposed and _suits_fast_mask(*args):
        return _fast_mask(args[0], args[1], own.get())
    if (seeded := _with_generator(operator)) is not None:
        return seeded(*args, **{**kwargs, "generator": own.get()})
    return undoing(_call_with_swapped_state, own, functools.partial(operator, *args, **kwargs))


def _call_with_swapped_state(undo: Undo, own: "TaskGenerator", call: Any) -> Any:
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
