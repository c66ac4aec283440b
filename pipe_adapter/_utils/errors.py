"""Add to an exception without changing its type or its traceback, and warn at the user's line."""

import sys
import warnings
from types import FrameType


def add_note(error: BaseException, note: str) -> None:
    """Make ``note`` show when ``error`` is printed."""
    notes = vars(error).setdefault("__notes__", [])
    if note in notes:  # The same exception object may be raised again and again.
        return
    notes.append(note)
    if sys.version_info >= (3, 11):
        return
    if len(error.args) == 1 and str(error) == error.args[0]:
        error.args = (f"{error}\n{note}",)
    elif error.__cause__ is None:
        error.__cause__ = RuntimeError(note)


def warn(message: str, category: type[UserWarning] = UserWarning) -> None:
    """Issue a UserWarning from the first frame outside this package and torch."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith(
        ("pipe_adapter.", "torch.", "contextlib")
    ):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
