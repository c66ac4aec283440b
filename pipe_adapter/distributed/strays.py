"""Notice tensors with gradients that no other rank can see."""

import gc
import weakref
from collections.abc import Callable
from typing import NoReturn

from torch import Tensor, nn

from pipe_adapter.runtime.task import Task


class StrayLeaves:
    """Refuses a leaf that only this rank would give a gradient.

    One that a forward makes for itself is harmless, and shows that by not outliving the step.
    """

    def __init__(self, is_known: Callable[[Tensor], bool]) -> None:
        self._is_known = is_known
        self._suspects: list[tuple[weakref.ref[Tensor], str]] = []

    def see(self, task: Task, leaf: Tensor) -> None:
        if self._is_known(leaf):
            return
        if isinstance(leaf, nn.Parameter) or leaf.grad is not None:
            _refuse(str(task), leaf)
        self._suspects.append((weakref.ref(leaf), str(task)))

    def check(self) -> None:
        """After the last backward."""
        if self._survivors():
            gc.collect()
        if survivors := self._survivors():
            self.forget()
            _refuse(*survivors[0])

    def forget(self) -> None:
        """After a failure: take back the gradients that the suspects got."""
        for _, leaf in self._survivors():
            leaf.grad = None

    def _survivors(self) -> list[tuple[str, Tensor]]:
        found = ((task, reference()) for reference, task in self._suspects)
        return [(task, leaf) for task, leaf in found if leaf is not None and leaf.grad is not None]


def _refuse(task: str, leaf: Tensor) -> NoReturn:
    raise RuntimeError(
        f"In {task}, a layer or loss_fn uses a tensor of shape {tuple(leaf.shape)} "
        "that needs a gradient, but that is neither a parameter of this rank's layers "
        "nor part of this micro-batch. The ranks would not agree on it.\nRegister it "
        "on a layer that uses it, or pass it as a keyword or with the layers' outputs."
    )
