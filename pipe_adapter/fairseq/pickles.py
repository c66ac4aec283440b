"""What torch's safe loader must accept to read a fairseq checkpoint. None of it runs code."""

import sys
from argparse import Namespace
from contextlib import AbstractContextManager
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pipe_adapter._utils.torch_compat import allowing_in_pickles

# Early releases saved these as objects.
_METERS = ("AverageMeter", "StopwatchMeter", "TimeMeter")


def plain_values_allowed() -> AbstractContextManager[None]:
    """Let ``torch.load(weights_only=True)`` rebuild settings, meters and BLEU counts."""
    allowed: dict[str, Any] = {"argparse.Namespace": Namespace}
    if meters := sys.modules.get("fairseq.meters"):
        allowed |= {f"fairseq.meters.{name}": getattr(meters, name) for name in _METERS}
    return allowing_in_pickles(allowed | _numpy_values())


def _numpy_values() -> dict[str, Any]:
    if find_spec("numpy") is None:
        return {}
    numpy = import_module("numpy")
    # The loader also asks for the class of each dtype that it builds.
    classes = [numpy.ndarray, numpy.dtype, *(type(numpy.dtype(code)) for code in "ilqfd")]
    builders = [value.__reduce__()[0] for value in (numpy.zeros(1), numpy.float64())]
    return {f"{cls.__module__}.{cls.__name__}": cls for cls in classes} | {
        f"numpy.{package}.multiarray.{builder.__name__}": builder
        for package in ("core", "_core")  # Its names in numpy 1 and 2.
        for builder in builders
    }
