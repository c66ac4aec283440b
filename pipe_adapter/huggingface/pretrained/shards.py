"""Share a model's tensors out over the files of a Hugging Face folder."""

import json
import re
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from pipe_adapter.huggingface import is_pretrained, weights
from pipe_adapter.huggingface.pretrained.files import INDEX

_SMALLEST_SHARD, _LARGEST_SHARD = 32 * 10**6, 5 * 10**9
_BLOCK = re.compile(r"(.*?\.)?\d+\.")


def split_into_shards(state: Mapping[str, Any]) -> list[list[str]]:
    """Share a rank's keys out over files. A file may be copied in memory, so each is small."""

    def group(key: str) -> str:  # transformers may join the tensors of a block, or of neighbours.
        return block[0] if (block := _BLOCK.match(key)) else key.rsplit(".", 2)[0]

    limit = min(max(sum(map(size_in_bytes, state.values())) // 8, _SMALLEST_SHARD), _LARGEST_SHARD)
    shards: list[list[str]] = []
    room = 0
    for _, members in groupby(state, group):
        keys = list(members)
        size = sum(size_in_bytes(state[key]) for key in keys)
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1] += keys
        room -= size
    return shards


def size_in_bytes(value: Any) -> int:
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0


def describe(draft: Path, model: Any, index: Mapping[str, Any], dtype: Any) -> None:
    """Write the index of the shards, and the model's configuration."""
    (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    if is_pretrained(model):
        weights.save_configuration(model, draft, dtype)
