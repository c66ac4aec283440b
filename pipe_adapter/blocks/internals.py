"""The private torch names that only this package needs."""

import torch

from pipe_adapter._utils.torch_compat import next_sequence_number


def skip_sequence_numbers(until: int) -> None:
    """Number this thread's next autograd nodes from ``until`` on. There is no setter."""
    for _ in range(until - next_sequence_number()):
        torch._C._functions.UndefinedGrad()


def is_in_backward() -> bool:
    try:
        torch.autograd.Variable._execution_engine.queue_callback(lambda: None)
    except RuntimeError:  # torch 1.13 has no other way to tell.
        return False
    return True
