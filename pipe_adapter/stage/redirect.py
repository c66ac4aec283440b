"""A dispatch mode that hands random operators on the CPU another generator than the global one."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter.stage.task import current, run_as
from pipe_adapter.stage.traits import GENERATOR_STATE_NAMES

GLOBAL_GENERATOR = threading.RLock()
"""Held while we draw from the CPU's global generator, or have swapped its state."""


def device_generator(device: torch.device) -> Any:
    """``torch.cuda`` or its like, if ``device`` has a generator of its own; else None."""
    backend = getattr(torch, device.type, None)
    return backend if hasattr(backend, "get_rng_state") else None


@contextmanager
def cpu_state(state: Tensor) -> Iterator[None]:
    before = torch.get_rng_state()
    torch.set_rng_state(state)
    try:
        yield
    finally:
        torch.set_rng_state(before)


class StockRedirect(torch_compat.UncompiledDispatchMode):
    """For torch's own layers, which neither compile nor look at the generator."""

    def __init__(self, generator: Callable[[], torch.Generator]) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _is_random(func) and _draws_on_cpu(func, args, kwargs):
            return _draw(func, args, kwargs, self._generator())
        return func(*args, **kwargs)


class Redirect(torch_compat.DispatchMode):
    """For any layer, at about twice the cost for each operator."""

    supports_higher_order_operators = True

    def __init__(self, generator: Callable[[], torch.Generator]) -> None:
        super().__init__()
        self._generator = generator

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Compiled code gets its seeds from an ordinary operator, which we do see.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not (_is_random(func) and _draws_on_cpu(func, args, kwargs)):
            return func(*args, **kwargs)
        if current.task is not None:
            _refuse_inner_checkpoint()
        return _draw(func, args, kwargs, self._generator())


def _draw(operator: Any, args: Any, kwargs: dict[str, Any], generator: torch.Generator) -> Any:
    if operator is torch.ops.aten.bernoulli_.float and len(args) == 2 and _suits_fast_mask(*args):
        return _fast_mask(args[0], args[1], generator)
    if (seeded := _with_generator(operator)) is not None:
        return seeded(*args, **{**kwargs, "generator": generator})
    with GLOBAL_GENERATOR, cpu_state(generator.get_state()):
        result = operator(*args, **kwargs)
        generator.set_state(torch.get_rng_state())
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
