"""Let ``torch.compile`` reach a block's own forward through the patch that is in front of it.

A compiled function turns on a callback, which compiles each Python frame that starts in its thread.
The patch turns it off for the pipeline's code, which waits for other threads and must not be
traced, and on again for the forward. So the forward is compiled with the caller's own options.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from pipe_adapter._utils.torch_compat import SKIPS_FRAMES, TORCH_VERSION

F = TypeVar("F", bound=Callable[..., Any])

_FRAMES: Any = torch._C._dynamo.eval_frame if TORCH_VERSION >= (2, 3) else None

swap_callback: Callable[[Any], Any] = _FRAMES.set_eval_frame if _FRAMES else lambda _: None
"""Set this thread's callback, and return the one before. None turns compiling off."""


def skip_frame(function: F) -> F:
    """Keep the callback from compiling ``function``. It still compiles what that calls."""
    if SKIPS_FRAMES:
        actions = _FRAMES._FrameAction
        strategy = _FRAMES._FrameExecStrategy(actions.SKIP, actions.DEFAULT)
        _FRAMES.set_code_exec_strategy(function.__code__, strategy)
    elif _FRAMES:
        _FRAMES.skip_code(function.__code__)
    return function


@skip_frame
def stop_tracing() -> None:
    """If a compiled function is being traced into the caller, make it call the caller instead."""
    if _FRAMES and torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break()


def compiled_by(callback: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    """``function``, with ``callback`` on whenever it runs, also in a recomputation."""
    if torch._dynamo.trace_rules.check(function):  # A frame in torch's own files is never compiled.
        function = torch._dynamo.external_utils.wrap_inline(function)

    def run(*args: Any, **kwargs: Any) -> Any:
        before = swap_callback(callback)
        try:
            return function(*args, **kwargs)
        finally:
            swap_callback(before)

    return run
