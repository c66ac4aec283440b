"""Leave as little as can be of a ``train_step`` that fails."""

from collections.abc import Iterable
from types import TracebackType

from torch import Tensor

from pipe_adapter._utils.errors import add_note


class GradientGuard:
    """If the block raises after ``backward_began`` was set, a ``.grad`` that was None is again."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.backward_began = False
        trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._fresh = [tensor for tensor in trained if tensor.grad is None]
        self._accumulates = len(self._fresh) < len(trained)

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: TracebackType | None) -> None:
        if error is not None and self.backward_began:
            for parameter in self._fresh:
                parameter.grad = None
            if self._accumulates:
                add_note(error, "A .grad that existed before this step may now hold part of it.")
