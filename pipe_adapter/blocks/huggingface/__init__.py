"""All that we know of transformers, peft and accelerate. None of them is imported unless in use."""

import sys
from typing import Any

from torch import nn


def _is_instance(value: Any, module: str, name: str) -> bool:
    """An object of a library's class can exist only once that library has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pretrained(model: Any) -> bool:
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def is_cache(value: Any) -> bool:
    """Whether ``value`` holds the keys and values of earlier tokens."""
    return _is_instance(value, "transformers.cache_utils", "Cache")


def base_model(model: nn.Module) -> nn.Module:
    """The model inside a ``PeftModel``, whose ``generate`` goes past its own ``forward``."""
    wrapper: Any = model
    return wrapper.get_base_model() if _is_instance(model, "peft", "PeftModel") else model


def output_embeddings(model: nn.Module) -> nn.Module | None:
    """A language model's head."""
    base: Any = base_model(model)
    return base.get_output_embeddings() if is_pretrained(base) else None
