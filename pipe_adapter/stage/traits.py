"""What can be told about layers without running them, so that safeguards cost only where needed."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.stage.code import names_in

# Code that names one of these reads or sets the process-wide generator's state.
GENERATOR_STATE_NAMES = frozenset({"fork_rng", "get_rng_state", "set_rng_state", "manual_seed"})
_CHECKPOINT_NAMES = frozenset({"checkpoint", "checkpoint_fn", "checkpoint_sequential"})
_PYTHON_RANDOM_NAMES = frozenset({"random", "choice", "randint", "shuffle", "uniform"})

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
_ALPHA_DROPOUTS = (nn.AlphaDropout, nn.FeatureAlphaDropout)


class StockContainer(nn.Sequential):
    """A container of ours that adds nothing to what its layers do."""


@dataclass(frozen=True)
class Traits:
    stock: bool
    """Only torch's own layers, with no hooks: they do what their documentation says."""
    may_draw: bool
    may_write_input: bool
    uses_generator_state: bool
    """They save and restore the generator themselves, or must not run under a dispatch mode."""
    may_use_python_random: bool
    scripted: bool


def traits_of(modules: Iterable[nn.Module]) -> Traits:
    """The traits of ``modules``, which must include their descendants."""
    modules = list(modules)
    if not torch_compat.has_global_hooks() and all(map(_is_stock, modules)):
        writes = any(vars(module).get("inplace") for module in modules)
        return Traits(True, any(map(_draws, modules)), writes, False, False, False)
    return Traits(
        stock=False,
        may_draw=True,
        may_write_input=True,
        uses_generator_state=any(map(_uses_generator_state, modules)),
        may_use_python_random=any(_names_used_by(m) & _PYTHON_RANDOM_NAMES for m in modules),
        scripted=any(isinstance(module, torch.jit.ScriptModule) for module in modules),
    )


def _is_stock(module: nn.Module) -> bool:
    state = vars(module)
    activation = state.get("activation")  # A transformer layer takes any function here.
    return (
        (type(module).__module__.startswith("torch.nn.modules.") or _is_ours(type(module)))
        and "forward" not in state
        and (activation is None or activation in (nn.functional.relu, nn.functional.gelu))
        and not torch_compat.has_hooks(module)
        and not torch_compat.is_compiled(module)
    )


def _is_ours(cls: type) -> bool:
    return StockContainer in cls.__bases__


def _draws(module: nn.Module) -> bool:
    if isinstance(module, nn.FractionalMaxPool2d | nn.FractionalMaxPool3d):
        return True
    if isinstance(module, (*_DROPOUTS, *_ALPHA_DROPOUTS)):
        return module.training and module.p > 0
    return module.training and (isinstance(module, nn.RReLU) or bool(vars(module).get("dropout")))


def _uses_generator_state(module: nn.Module) -> bool:
    return bool(
        _names_used_by(module) & (GENERATOR_STATE_NAMES | _CHECKPOINT_NAMES)
        or vars(module).get("gradient_checkpointing")
        or (torch_compat.is_compiled(module) and not torch_compat.COMPILES_UNDER_MODES)
    )


def _names_used_by(module: nn.Module) -> frozenset[str]:
    cls: type = type(module)
    return names_in(cls)
