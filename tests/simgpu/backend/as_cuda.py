"""A stand-in for CUDA, for fairscale, which asks for it by name."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch


@contextmanager
def as_cuda(package: str) -> Iterator[None]:
    """Let the modules of ``package`` that are already imported take ``sim`` for CUDA.

    To them ``torch.cuda`` is ``torch.sim``, ``torch.device("cuda", i)`` is ``sim:i``, and that
    device's type equals ``"cuda"``. torch itself and all other code still see the truth.
    """
    disguised = _DisguisedTorch("torch")
    real_type = vars(torch.device)["type"]

    def device_type(device: torch.device) -> str:
        name: str = real_type.__get__(device)
        fooled = sys._getframe(1).f_globals.get("torch") is disguised
        return _SimOrCuda(name) if fooled and name == "sim" else name

    with ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if f"{name}.".startswith(f"{package}.") and vars(module).get("torch") is torch:
                stack.enter_context(mock.patch.object(module, "torch", disguised))
        _set_on_builtin(torch.device, "type", property(device_type))
        stack.callback(_set_on_builtin, torch.device, "type", real_type)
        yield


def _set_on_builtin(cls: type, name: str, value: object) -> None:
    """``setattr`` for a type written in C, which allows neither that nor a subclass."""
    (attributes,) = gc.get_referents(vars(cls))
    attributes[name] = value
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(cls))


class _SimOrCuda(str):
    """Passes a test for ``"cuda"``, yet names ``sim`` when it is handed on to torch."""

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return other in ("sim", "cuda")

    def __ne__(self, other: object) -> bool:
        return not self == other


class _DeviceFactory(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        device = torch.device(*args, **kwargs)
        return torch.device("sim", device.index) if device.type == "cuda" else device

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.device)


class _DisguisedTorch(ModuleType):
    device = _DeviceFactory("device", (), {})

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, "sim" if name == "cuda" else name)
