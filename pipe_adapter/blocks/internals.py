"""The private torch names that only this package needs."""

from collections.abc import Callable

import torch

from pipe_adapter._utils.torch_compat import next_sequence_number


def skip_sequence_numbers(until: int) -> None:
    """Number this thread's next autograd nodes from ``until`` on. There is no setter."""
    for _ in range(until - next_sequence_number()):
        torch._C._functions.UndefinedGrad()


def after_backward(function: Callable[[], None]) -> None:
    """Call ``function`` when the backward that is under way has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(function)


def is_in_backward() -> bool:
    try:
        after_backward(lambda: None)
    except RuntimeError:  # torch 1.13 has no other way to tell.
        return False
    return True
