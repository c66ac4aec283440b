"""Run-time fixes for fairseq's pipeline transformer, and conversion of its checkpoints.

``fixes.py`` lists the fixes. ``command.py`` converts a checkpoint file, and needs no fairseq.
This file imports no torch.
"""

import warnings
from contextlib import ExitStack
from types import ModuleType


def patch(fairseq: ModuleType, undo: ExitStack) -> None:
    """Apply the fixes to fairseq, which has just been imported."""
    try:
        from pipe_adapter.fairseq import fixes
    except ImportError as error:
        warnings.warn(
            f"pipe-adapter's fixes do not fit {fairseq!r}, and are all off: {error}\n"
            "They are written for fairseq 0.12.2 and 0.12.3. Install one of those.",
            stacklevel=1,
        )
    else:
        fixes.apply(fairseq, undo)
