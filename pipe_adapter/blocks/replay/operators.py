"""What replay has to know of torch's operators, modes and modules."""

import functools
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Binding
from pipe_adapter.batch.means import CountedMeans

HOOK = "a forward hook"

ASKS_KIND = frozenset(
    {"device", "get_device", "is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "layout"}
    | {"dtype", "element_size", "is_complex", "is_floating_point", "is_nested", "is_sparse"}
)
"""Each rank answers these for itself."""

ASKS_SHAPE = frozenset({"shape", "size", "dim", "ndim", "ndimension", "numel", "__len__"})
"""A placeholder can answer these."""

TAKES_GRADIENT = (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
INTERCEPTED = ("forward", "_compiled_call_impl")
"""The attributes of a module that :func:`intercept` binds."""

WATCHES_GRADIENT = ("register_hook", "retain_grad")

_WAITS = re.compile(r"item|tolist|equal|allclose|is_nonzero|__(bool|int|float|index|contains)__")
_RANDOM = re.compile(
    r"rand|dropout|bernoulli|nomial|poisson|gumbel|rrelu|_gamma|dirichlet|fractional|attention"
    r"|normal_?$|(uniform|exponential|geometric|cauchy)_"
)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    return function.__self__.__name__ if name == "__get__" else name


@functools.cache
def is_run_once(name: str) -> bool:
    """Whether repeating an operator would draw other random numbers, or wait for the GPU again."""
    return bool(_WAITS.fullmatch(name) or _RANDOM.search(name))


def with_bases(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor, then the one that it is a view of, or else itself again."""
    return [each for t in tensors for each in (t, t if t._base is None else t._base)]


def forward_hooks(module: nn.Module) -> dict[Any, Callable[..., Any]]:
    return module._forward_hooks


def has_full_backward_hooks(module: nn.Module) -> bool:
    return bool(module._backward_pre_hooks or module._get_backward_hooks()[0])


class _Forward:
    def __init__(self, through: Callable[..., Any], forward: Callable[..., Any]) -> None:
        self._through = through
        self.__wrapped__ = forward  # Models read their modules' signatures.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._through(self.__wrapped__, args, kwargs)


def intercept(module: nn.Module, through: Callable[..., Any]) -> Binding:
    """Send a module's calls to ``through(forward, args, kwargs)``, outside any compiled code."""
    name = "_compiled_call_impl" if vars(module).get("_compiled_call_impl") else "forward"
    return vars(module), name, _Forward(through, getattr(module, name))


def packing_unwatched() -> AbstractContextManager[Any]:
    """Hide from function modes the hook that now packs autograd's saved tensors, if any does."""
    if (hooks := torch_compat.current_saved_tensors_hooks()) is None:
        return nullcontext()

    def pack(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return hooks[0](tensor)

    return torch.autograd.graph.saved_tensors_hooks(pack, hooks[1])


def loss_recorder() -> list[TorchFunctionMode]:
    """The mode that watches for a loss, if it is on top of torch's stack. Blocks do without it."""
    mode = torch.overrides._get_current_function_mode()
    return [mode] if isinstance(mode, CountedMeans) else []
