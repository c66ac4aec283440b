"""The oldest releases of transformers, peft and accelerate with which a pipeline is right."""

import re
import sys

from torch import nn

LOWEST = {"transformers": "5.23", "peft": "0.19", "accelerate": "1.3"}
"""The ``huggingface`` extra declares the same."""


def check_versions(model: nn.Module) -> None:
    """Refuse a model that is built with, or dispatched by, an older release."""
    classes: set[type] = {type(module) for module in model.modules()}
    classes |= {type(vars(module).get("_hf_hook")) for module in model.modules()}
    used = {base.__module__.partition(".")[0] for cls in classes for base in cls.__mro__}
    for library in filter(used.__contains__, LOWEST):
        version, lowest = sys.modules[library].__version__, LOWEST[library]
        if _release(version) < _release(lowest):
            raise RuntimeError(
                f"The model uses {library} {version}, but a pipeline needs {lowest} or later.\n"
                f"Upgrade it: pip install '{library}>={lowest}'"
            )


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
