"""Turn off what is random in a model, and leave the rest of it in the mode that it is in.

Dropout has many spellings, so the modules that draw are found by watching a run.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter.stage.randomness import python_generators

_DROPOUTS = {getattr(functional, name) for name in dir(functional) if "dropout" in name}
_MEANS = {torch.randn: 0.0, torch.randn_like: 0.0, torch.rand: 0.5, torch.rand_like: 0.5}


class DropoutSwitch:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._modules = {id(module): module for module in modules}
        self._in_eval: set[nn.Module] = set()
        self._stubborn: set[nn.Module] = set()
        self.left: str | None = None
        """What still draws random numbers, if anything does."""

    def watch(self, run: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the result of ``run``, and whether there is now more to turn off."""
        drawing: set[nn.Module] = set()
        before = python_generators()
        with DrawWatch(lambda: drawing.update(self._caller())):
            result = run()
        known = len(self._in_eval) + len(self._stubborn)
        self._stubborn |= drawing & self._in_eval
        self._in_eval |= drawing
        self.left = next((type(module).__name__ for module in drawing), None)
        if python_generators() != before:  # There is no telling who that was.
            self._in_eval.update(m for m in self._modules.values() if not _needs_training(m))
            self.left = "code that uses Python's or numpy's generator"
        return result, len(self._in_eval) + len(self._stubborn) > known

    def turn_off(self) -> None:
        """The caller takes these changes back."""
        for module in self._in_eval:
            if isinstance(module, nn.RNNBase):
                module.dropout = 0.0  # cuDNN has no backward in eval mode.
            else:
                module.training = False
        for module in self._stubborn:
            for inner in module.modules():  # The children of TorchScript have no frames.
                inner.training = inner.training and _needs_training(inner)
            vars(module)["forward"] = _without_noise(module.forward)

    def _caller(self) -> list[nn.Module]:
        frame: FrameType | None = sys._getframe()
        while frame is not None and id(frame.f_locals.get("self")) not in self._modules:
            frame = frame.f_back
        return [] if frame is None else [self._modules[id(frame.f_locals["self"])]]


def _needs_training(module: nn.Module) -> bool:
    return isinstance(module, torch_compat.BatchNorm | nn.RNNBase)


class DrawWatch(torch_compat.DispatchMode):
    """Reports each operator that draws."""

    supports_higher_order_operators = True

    def __init__(self, report: Callable[[], None]) -> None:
        super().__init__()
        self._report = report

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise torch gives up on compiling a layer, and for good.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            given = {a.name: a.default_value for a in torch_compat.arguments_of(func)}
            given.update(zip(given, args, strict=False), **kwargs or {})
            # Attention and others have that tag even while their dropout is off.
            if all(given.get(name) != 0 for name in ("dropout_p", "dropout", "train", "training")):
                self._report()
        return func(*args, **kwargs or {})


def _without_noise(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        with _NoNoise():
            return forward(*args, **kwargs)

    return call


class _NoNoise(TorchFunctionMode):
    """For a layer that draws in eval mode too, as one that samples does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DROPOUTS:
            return args[0]
        result = func(*args, **kwargs or {})
        return torch.full_like(result, _MEANS[func]) if func in _MEANS else result
