"""The caller's settings, to carry to a worker or to a recomputation."""

import contextvars
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch

from pipe_adapter._utils import torch_compat


@dataclass(slots=True)
class ThreadState:
    grad: bool
    inference: bool
    autocast: dict[str, torch.dtype | None]
    autocast_cache: bool
    default_device: torch.device | None
    variables: contextvars.Context
    """Run another thread's work with ``variables.copy().run``."""
    kernels: tuple[Any, ...]
    """For recomputation: which kernels torch may choose. That holds for the whole process."""

    @classmethod
    def capture(cls, devices: Iterable[torch.device]) -> "ThreadState":
        """This thread's settings, as far as they bear on ``devices``."""
        kinds = {"cpu", *(device.type for device in devices)}
        grad = torch.is_grad_enabled()
        return cls(
            grad=grad,
            inference=torch.is_inference_mode_enabled(),
            autocast={kind: torch_compat.autocast_dtype(kind) for kind in kinds},
            autocast_cache=torch.is_autocast_cache_enabled(),
            default_device=torch_compat.default_device(),
            variables=contextvars.copy_context(),
            kernels=torch_compat.kernel_choices() if grad else (),
        )

    @property
    def autocasting(self) -> bool:
        return any(self.autocast.values())

    def without_autocast(self) -> "ThreadState":
        return replace(self, autocast=dict.fromkeys(self.autocast))

    def applied(self, *, cache: bool = True) -> AbstractContextManager[Any]:
        """Switch this thread to these settings until the context ends."""
        with ExitStack() as stack:
            if self.inference != torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(self.inference))
            if self.grad != torch.is_grad_enabled():
                stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast.items():
                if dtype is not None or torch_compat.autocast_dtype(kind) is not None:
                    cached = cache and self.autocast_cache
                    stack.enter_context(torch.autocast(kind, dtype, dtype is not None, cached))
            if self.default_device is not None:
                stack.enter_context(torch_compat.using_default_device(self.default_device))
            return stack.pop_all()
