"""The keywords and settings that decide what a transformers model's forward does."""

import functools
import inspect
from typing import Any

from torch import nn

from pipe_adapter.huggingface import base_model, is_cache, is_pretrained


def without_cache(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """``kwargs`` for a call that builds no cache, unless the caller asked for one."""
    base: Any = base_model(model)
    if not is_pretrained(base) or kwargs.get("use_cache") is not None:
        return kwargs
    keywords = _keywords(base.__class__.forward)
    caches = "use_cache" in keywords or (
        "kwargs" in keywords and hasattr(base.config.get_text_config(), "use_cache")
    )
    return kwargs | {"use_cache": False} if caches else kwargs


def without_needless_cache(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """As :func:`without_cache`, only where that cannot change the numbers."""
    # Without a cache, transformers reads `position_ids` as marking packed sequences too.
    matters = kwargs.get("position_ids") is not None or any(map(is_cache, kwargs.values()))
    return kwargs if matters else without_cache(model, kwargs)


def output_settings(model: nn.Module) -> dict[str, Any]:
    """Those of the configuration, such as ``output_hidden_states``."""
    base: Any = base_model(model)
    settings = vars(base.config) if is_pretrained(base) else {}
    return {name: value for name, value in settings.items() if isinstance(value, bool)}


def input_embeddings(model: nn.Module) -> nn.Module | None:
    """The token embeddings, if they may run before all blocks, even those of a vision tower."""
    base: Any = base_model(model)
    if not is_pretrained(base) or getattr(base.config, "is_encoder_decoder", False):
        return None
    try:
        return base.get_input_embeddings()
    except NotImplementedError:
        return None


@functools.cache
def _keywords(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)
