"""A tensor whose values are in another process."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.blocks.replay.errors import refusal


class Placeholder(Tensor):
    """It has a shape, a dtype and a device, and raises if anything computes with it."""

    what: str

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, what: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
    ) -> "Placeholder":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.what = what
        return self

    @classmethod
    def for_value(cls, what: str) -> "Placeholder":
        """One that stands for any Python value."""
        return cls(what, (), torch.float32, torch.device("cpu"))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Placeholder({self.what}, shape={tuple(self.shape)})"

    def error(self) -> RuntimeError:
        return refusal(
            f"This rank uses {self.what}, which only another rank has. The model keeps it outside "
            "its forward's variables, on a module or through a hook.",
            "Pass it in the model's inputs or return it in its output",
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise next(t for t in operands((args, kwargs)) if isinstance(t, cls)).error()


def operands(value: Any) -> list[Tensor]:
    """The tensors among an operator's arguments, repeats included."""
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = tuple(value.values())
    elif isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in operands(item)]
    return []
