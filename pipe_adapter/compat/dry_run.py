"""``pipe-adapter run --cpu``: let a script that was written for GPUs run on the CPU.

Only that flag loads this file, right after torch. Whatever is sent to a GPU stays on the CPU, and
a layer remembers which GPU it was meant for, so that a pipe forms the same stages.
"""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from inspect import signature
from itertools import chain
from types import FrameType, ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import rpc

_COUNT = int(os.environ["PIPE_ADAPTER_CPU_DEVICES"])
_MEMORY = 80 * 2**30
_LIKE = ("empty", "full", "ones", "rand", "randint", "randn", "zeros")
_FACTORIES = (*_LIKE, "arange", "as_tensor", "eye", "linspace", "randperm", "tensor")
_current = 0


def start() -> None:
    """Redirect torch, for the rest of this process."""
    torch.cuda.is_available = lambda: False  # Also on a machine that has GPUs.
    _pretend(torch.cuda, _CUDA)
    _pretend(torch, {"device": _Device})
    _redirect_tensors()
    _wrap(nn.Module, "to", _move_module)
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, where: storage if "cuda" in where else None
    )
    _put(nn.Module, cuda=lambda self, device=None: _remember(self, _named(device)))
    if dist.is_available():
        _redirect_communication()


def _gpu(device: Any) -> int | None:
    """The number of the GPU that ``device`` names. None if it is anything else."""
    if isinstance(device, str | torch.device) and torch.device(device).type == "cuda":
        index = torch.device(device).index
        device = _current if index is None else index
    if type(device) is not int:
        return None
    if device >= _COUNT:
        raise RuntimeError(
            f"The script names GPU {device}, but --cpu pretends that there are {_COUNT}.\n"
            f"Set PIPE_ADAPTER_CPU_DEVICES={device + 1} or more."
        )
    return device if device >= 0 else _current  # A CPU tensor's get_device() is -1.


def _named(device: Any) -> int:
    """As :func:`_gpu`, where a GPU must be meant: a pipe's ``cpu:1`` stands for GPU 1."""
    index = _gpu(device if isinstance(device, int | str) else getattr(device, "index", None))
    return _current if index is None else index


def _put(owner: Any, **values: Any) -> None:
    for name, value in values.items():
        setattr(owner, name, value)


def _wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Send calls of ``owner.name`` to ``around(original, *arguments)``."""
    original = getattr(owner, name)
    wrapper = wraps(original)(lambda *args, **kwargs: around(original, *args, **kwargs))
    if isinstance(owner, ModuleType):  # Pickle finds a function by these.
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    setattr(owner, name, wrapper)


# Tensors and modules.


def _redirect_tensors() -> None:
    # TorchScript and `with torch.device(...)` know torch's factories by identity.
    if hasattr(torch, "set_default_device"):
        with torch.device("cpu"):
            torch.empty(0)
    for name in (*_FACTORIES, *(f"{name}_like" for name in _LIKE)):
        _wrap(torch, name, _create)
        torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
    for name in ("empty", "full", "ones", "tensor", "zeros"):
        _wrap(Tensor, f"new_{name}", _create)
    _wrap(Tensor, "to", _move)
    _put(Tensor, cuda=lambda self, device=None, *_, **__: self.to(_named(device)))
    _put(Tensor, pin_memory=lambda self, device=None: self)


def _create(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _gpu(kwargs.get("device")) is not None:
        kwargs["device"] = "cpu"
    kwargs.pop("pin_memory", None)
    return original(*args, **kwargs)


def _move(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
    if args and _gpu(args[0]) is not None:
        args = ("cpu", *args[1:])
    return _create(original, self, *args, **kwargs)


def _move_module(original: Any, self: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
    index = _gpu(args[0] if args else kwargs.get("device"))
    _move(original, self, *args, **kwargs)
    return self if index is None else _remember(self, index)


def _remember(root: nn.Module, index: int) -> nn.Module:
    # Not at the top: that module may be the one that is importing torch.
    from pipe_adapter.model.placement import record_stage, recorded_names

    for module in root.modules():
        if any(True for _ in chain(module.parameters(), module.buffers())):
            record_stage(module, torch.device("cpu", index), recorded_names(module) or [])
    return root


# Process groups and RPC.


def _redirect_communication() -> None:
    for name in ("init_process_group", "new_group", "barrier"):
        _wrap(dist, name, _without_gpus)
    _wrap(nn.parallel.DistributedDataParallel, "__init__", _without_gpus)
    if rpc.is_available():
        _wrap(rpc.TensorPipeRpcBackendOptions, "__init__", _without_gpus)
        _put(rpc.TensorPipeRpcBackendOptions, set_device_map=_nothing, set_devices=_nothing)


def _without_gpus(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = signature(original).bind(*args, **kwargs)
    if "nccl" in str(call.arguments.get("backend")).lower():
        call.arguments["backend"] = "gloo"
    for name in ("device_id", "device_ids", "device_maps", "devices", "output_device"):
        call.arguments.pop(name, None)
    if "cuda" in str(call.arguments.get("_channels")):
        call.arguments.update(_channels=None, _transports=None)
    return original(*call.args, **call.kwargs)


# What only the script sees.


class _DeviceType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        is_number = len(args) == 1 and type(args[0]) is int
        return torch.device("cuda", *args) if is_number else torch.device(*args, **kwargs)

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, torch.device)


class _Device(metaclass=_DeviceType):
    """``torch.device``, which takes a bare number only where there is a GPU."""


def _nothing(*args: Any, **kwargs: Any) -> None:
    """There is no queue to wait for, and no statistic to reset."""


def _set_device(device: Any) -> None:
    global _current
    _current = _named(device)


@contextmanager
def _device(device: Any) -> Iterator[None]:
    before = _current
    try:
        _set_device(device)
        yield
    finally:
        _set_device(before)


class _Timer:
    """An event or a stream. Work on the CPU is done when its call returns."""

    __init__ = synchronize = wait = wait_event = wait_stream = _nothing

    def record(self, stream: Any = None) -> None:
        self._time = time.perf_counter()

    def elapsed_time(self, end: "_Timer") -> float:
        return (end._time - self._time) * 1000


_NAME = "CPU (pipe-adapter run --cpu)"
_BYTES = ("memory_allocated", "memory_cached", "memory_reserved")
_RESETS = ("max_memory_allocated", "max_memory_cached", "peak_memory_stats")
_TYPES = ("Bool", "Byte", "Double", "Float", "Half", "Int", "Long")
_CUDA: dict[str, Any] = {
    "device_count": lambda: _COUNT,
    "current_device": lambda: _current,
    "set_device": _set_device,
    "device": _device,
    "stream": nullcontext,
    **dict.fromkeys(["Event", "Stream", "current_stream", "default_stream"], _Timer),
    **dict.fromkeys(["init", "synchronize", *(f"reset_{name}" for name in _RESETS)], _nothing),
    **dict.fromkeys([*_BYTES, *(f"max_{name}" for name in _BYTES)], lambda device=None: 0),
    "memory_stats": lambda device=None: defaultdict(int),
    "memory_summary": lambda device=None, abbreviated=False: _NAME,
    "mem_get_info": lambda device=None: (_MEMORY, _MEMORY),
    "get_device_name": lambda device=None: _NAME,
    "get_device_capability": lambda device=None: (8, 0),
    "get_device_properties": lambda device=None: SimpleNamespace(
        name=_NAME, total_memory=_MEMORY, major=8, minor=0
    ),
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "set_rng_state": _nothing,
    **{f"{name}Tensor": getattr(torch, f"{name}Tensor") for name in _TYPES},
}


def _pretend(module: ModuleType, names: dict[str, Any]) -> None:
    """Libraries get the truth, as torch, fairseq and transformers act on the GPUs they count."""

    def attribute(name: str) -> property:
        return property(
            lambda _: names[name] if _is_script(sys._getframe(1)) else vars(module).get(name),
            lambda _, value: vars(module).update({name: value}),
        )

    module.__class__ = type("module", (ModuleType,), {name: attribute(name) for name in names})


def _is_script(frame: FrameType) -> bool:
    """Whether the code is not installed, or is of the package that was started with ``-m``."""
    package = _package(frame.f_globals)
    # torch.compile looks names up with `eval`, which is in no package.
    if package in ("", "fairseq", "fairseq_cli", "pipe_adapter", "torch"):
        return False
    is_installed = any(f"{kind}-packages" in frame.f_code.co_filename for kind in ("site", "dist"))
    return not is_installed or package == _package(vars(sys.modules["__main__"]))


def _package(scope: dict[str, Any]) -> str:
    return (scope.get("__package__") or scope.get("__name__", "")).partition(".")[0]
