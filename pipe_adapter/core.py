"""Where pipes that were pickled whole look for classes that have moved since."""

import sys
from importlib import import_module

# Importing `pipe_adapter.core.stage` runs this file first, and then finds that name loaded.
_MOVED = {
    "layouts": "keys.layouts",
    "microbatch": "batch.microbatch",
    "partitioning": "stage.partitioning",
    "skip": "stage.skip",
    "stage": "stage.stage",
}

for _old, _new in _MOVED.items():
    sys.modules[f"{__name__}.{_old}"] = import_module(f"pipe_adapter.{_new}")
