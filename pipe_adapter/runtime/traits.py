"""Find the traits of layers without running them, and tell whether they have changed since."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ALPHA_DROPOUTS = (nn.AlphaDropout, nn.FeatureAlphaDropout)


class BuiltinContainer(nn.Sequential):
    """A container of ours that adds nothing to what its layers do."""


@dataclass(frozen=True)
class Traits:
    """Lets each safeguard cost time only where it is needed."""

    builtin: bool
    """Only torch's own layers, with no hooks: they do what their documentation says."""
    uses_rng: bool = True
    may_write_input: bool = True
    needs_global_generator: bool = False
    """They cannot run under the dispatch mode that gives a task a generator of its own."""
    scripted: bool = False


def traits_of(modules: Iterable[nn.Module]) -> Traits:
    """The traits of ``modules``, which must include their descendants."""
    modules = list(modules)
    if not torch_compat.has_global_hooks() and all(map(_is_builtin, modules)):
        writes = any(vars(module).get("inplace") for module in modules)
        return Traits(True, uses_rng=any(map(_draws, modules)), may_write_input=writes)
    compiled = any(map(torch_compat.is_compiled, modules))
    return Traits(
        False,
        needs_global_generator=compiled and not torch_compat.COMPILES_UNDER_MODES,
        scripted=any(isinstance(module, torch.jit.ScriptModule) for module in modules),
    )


def _is_builtin(module: nn.Module) -> bool:
    state = vars(module)
    activation = state.get("activation")  # A transformer layer takes any function here.
    return (
        _has_builtin_class(module)
        and "forward" not in state
        and (activation is None or activation in (nn.functional.relu, nn.functional.gelu))
        and not torch_compat.has_hooks(module)
        and not torch_compat.is_compiled(module)
    )


def _has_builtin_class(module: nn.Module) -> bool:
    cls = type(module)
    return cls.__module__.startswith("torch.nn.modules.") or BuiltinContainer in cls.__bases__


def _draws(module: nn.Module) -> bool:
    if isinstance(module, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return True
    if isinstance(module, (*_DROPOUTS, *_ALPHA_DROPOUTS)):
        return module.training and module.p > 0
    return module.training and (isinstance(module, nn.RReLU) or bool(vars(module).get("dropout")))


def _affects_traits(module: nn.Module, value: Any) -> bool:
    """A layer's own counters and cached tensors change with every call, and tell nothing."""
    is_counter = type(value) in (int, float) and not _has_builtin_class(module)
    return not is_counter and not isinstance(value, Tensor)


class Fingerprint:
    """The attributes, children, tensors and hooks of some modules, by identity.

    ``matters(module, value)`` chooses among the attributes. Comparing runs no Python for each
    module, so it costs a small part of even the lightest layer's forward.
    """

    def __init__(
        self,
        modules: Sequence[nn.Module],
        matters: Callable[[nn.Module, Any], bool] = _affects_traits,
    ) -> None:
        self._modules = modules
        self._classes = list(map(type, modules))
        self._states = list(map(vars, modules))
        self._global_hooks = torch_compat.has_global_hooks()
        # A TorchScript module's tables are views of its C++ state, made anew each time.
        self._is_blind = any(isinstance(module, torch.jit.ScriptModule) for module in modules)
        tables = [] if self._is_blind else [t for m in modules for t in torch_compat.tables_of(m)]
        self._empty = [table for table in tables if not table]
        self._filled = self._states + [table for table in tables if table]
        self._lengths = list(map(len, self._filled))
        places = [(table, key) for table in tables for key in table] + [
            (state, name)
            for module, state in zip(modules, self._states, strict=True)
            for name in state.keys() - torch_compat.MODULE_INTERNALS | {"training"}
            if matters(module, state.get(name))
        ]
        self._tables = [table for table, _ in places]
        self._keys = [key for _, key in places]
        self._values = list(map(dict.get, self._tables, self._keys))

    def matches(self) -> bool:
        return (
            not self._is_blind
            and not any(self._empty)
            and list(map(len, self._filled)) == self._lengths
            and list(map(type, self._modules)) == self._classes
            and all(map(is_, map(vars, self._modules), self._states))
            and all(map(is_, map(dict.get, self._tables, self._keys), self._values))
            and torch_compat.has_global_hooks() == self._global_hooks
        )
