"""The private torch names that only this package needs."""

from collections.abc import Sequence

import torch
from torch import overrides
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils.torch_compat import next_sequence_number
from pipe_adapter._utils.undo import Undo


def push_function_modes(undo: Undo, modes: Sequence[TorchFunctionMode]) -> None:
    undo.later(_set_function_modes, torch._C._len_torch_function_stack(), ())
    for mode in modes:
        overrides._push_mode(mode)


def suspend_function_modes(undo: Undo, modes: Sequence[TorchFunctionMode]) -> None:
    """Take ``modes`` off this thread's stack, unless the model has put one of its own on top."""
    depth = torch._C._len_torch_function_stack()
    if modes and depth and torch._C._get_function_stack_at(depth - 1) is modes[-1]:
        undo.later(_set_function_modes, depth - len(modes), modes)
        _set_function_modes(depth - len(modes), ())


def _set_function_modes(depth: int, modes: Sequence[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack() > depth:
        overrides._pop_mode()
    for mode in modes:
        overrides._push_mode(mode)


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
