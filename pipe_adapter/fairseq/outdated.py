"""Let today's fairseq read the ``args`` that releases up to 0.10 saved.

It checks every one of them against its own config, also those that only the old training run used.
"""

import logging
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any, get_args

from fairseq.dataclass.configs import FairseqConfig
from fairseq.registry import REGISTRIES
from fairseq.tasks import TASK_DATACLASS_REGISTRY

from pipe_adapter.fairseq.patching import Original
from pipe_adapter.fairseq.settings import LIST_FLAGS, as_flag, flag_for

logger = logging.getLogger("fairseq.checkpoint_utils")

_TRAINING_PARTS = ("criterion", "lr_scheduler", "optimizer")


def drop_outdated_settings(original: Original, state: dict[str, Any]) -> Any:
    """A value that fairseq has since dropped ends in a Hydra traceback. The model's are kept."""
    args = state.get("args")
    if isinstance(args, Namespace):
        saved = vars(args)
        saved |= {n: as_flag(saved[n]) for n in LIST_FLAGS if isinstance(saved.get(n), list)}
        for name in dict.fromkeys(_outdated(saved)):
            logger.warning(
                f"ignoring the checkpoint's {flag_for(name)} {saved.pop(name)}, which this fairseq "
                "does not know"
            )
    return original(state)


def _outdated(saved: dict[str, Any]) -> Iterator[str]:
    configs = [field.type for field in fields(FairseqConfig)]
    configs.append(TASK_DATACLASS_REGISTRY.get(saved.get("task")))
    for part in _TRAINING_PARTS:
        if (name := saved.get(part)) is not None and name not in REGISTRIES[part]["registry"]:
            yield part
        configs.append(REGISTRIES[part]["dataclass_registry"].get(name))
    for config in filter(is_dataclass, configs):
        for field in fields(config):
            if field.name in saved and not _fits(saved[field.name], field.type):
                yield field.name


def _fits(value: Any, annotation: Any) -> bool:
    kinds = (annotation, *get_args(annotation))
    if value is None:
        return Any in kinds or type(None) in kinds
    choices = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Enum)]
    return all(str(value) in kind.__members__ for kind in choices if not isinstance(value, list))
