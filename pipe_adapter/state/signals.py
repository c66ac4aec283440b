"""Postpone the program's signal handlers, which often save a checkpoint, to a safe moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]


@contextmanager
def deferring_signals() -> Iterator[None]:
    """Run the Python handlers of the signals that arrive in this block when the block ends.

    A handler's save would otherwise store a half-loaded model, or put its collectives in the middle
    of other ones. Ctrl-C still raises ``KeyboardInterrupt`` at once.
    """
    if threading.current_thread() is not threading.main_thread():
        yield  # Handlers interrupt only the main thread.
        return
    with ExitStack() as arrived, ExitStack() as replaced:

        def defer(handler: _Handler, number: int, frame: FrameType | None) -> None:
            arrived.callback(handler, number, frame)

        for number in signal.valid_signals():
            handler = signal.getsignal(number)
            if callable(handler) and handler is not signal.default_int_handler:
                replaced.callback(signal.signal, number, handler)
                signal.signal(number, partial(defer, handler))
        yield
