"""A vision-language model's inputs that go with some of its tokens, and not with each row."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter.huggingface import base_model, is_pretrained

_PLACEHOLDERS = {"pixel_values": "image_token_id", "pixel_values_videos": "video_token_id"}
"""For each keyword, the setting that names the token which stands for it in the text."""

FEATURES, _MASK = "deepstack_visual_embeds", "visual_pos_masks"
"""Qwen3-VL's decoder gets a tensor for some layers, with an item for each true value of a mask."""


def shared_media(model: nn.Module, args: Any, kwargs: dict[str, Any]) -> list[str]:
    """The keywords with as many images or videos as there are rows, but not one for each row."""
    base: Any = base_model(model)
    ids = kwargs.get("input_ids", args[0] if args else None)
    if not is_pretrained(base) or not isinstance(ids, Tensor) or ids.dim() != 2:
        return []
    return [
        name
        for name, setting in _PLACEHOLDERS.items()
        if isinstance(kwargs.get(name), Tensor) and kwargs[name].shape[:1] == ids.shape[:1]
        if (token := getattr(base.config, setting, None)) is not None
        if not (ids == token).any(1).all()
    ]


def features_by_row(model: nn.Module, kwargs: dict[str, Any]) -> list[tuple[Tensor, ...]]:
    """For each row, its part of each of the image ``FEATURES``. Empty if the call has none."""
    features, mask = kwargs.get(FEATURES), kwargs.get(_MASK)
    if not (is_pretrained(model) and type(features) is list and isinstance(mask, Tensor)):
        return []
    counts = mask.flatten(1).sum(1).tolist()
    if any(len(tensor) != sum(counts) for tensor in features):
        return []
    return list(zip(*(tensor.split(counts) for tensor in features), strict=True))


def with_joined_features(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a decoder whose ``FEATURES`` are some of the rows from :func:`features_by_row`."""
    kwargs[FEATURES] = list(map(torch.cat, zip(*kwargs[FEATURES], strict=True)))
    return function(*args, **kwargs)
