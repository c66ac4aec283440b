"""Give each micro-batch its own rows of a transformers cache, and put them together again.

A cache is a tree of objects, lists and dicts, whose tensors have the batch on dimension 0.
"""

import copy
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_CLASSES = ("Cache", "CacheLayerMixin", "LinearAttentionCacheLayerMixin")


def is_cache(value: Any) -> bool:
    """Whether this is a cache of transformers, or a layer of one. It imports nothing."""
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(
        value, tuple(filter(None, map(vars(module).get, _CLASSES)))
    )


def split(cache: Any, rows: Sequence[int]) -> list[Any]:
    """Copies that share nothing that a layer writes to."""
    bounds = itertools.pairwise(itertools.accumulate(rows, initial=0))
    return [take(cache, range(start, stop), sum(rows)) for start, stop in bounds]


def take(value: Any, rows: Sequence[int], total: int) -> Any:
    """A copy of a cache, or of a part of one, with the chosen ``rows`` out of ``total``."""
    if isinstance(value, Tensor):
        if value.dim() and len(value) == total:
            # A list of row numbers would be copied to the device, which makes the host wait.
            return (
                value[slice(rows.start, rows.stop)].clone()
                if isinstance(rows, range)
                else value[list(rows)]
            )
        if value.dim() > 1 and value.numel():
            raise ValueError(
                f"The batch has {total} rows, but its cache holds a tensor of shape "
                f"{tuple(value.shape)}.\nPass the cache that this batch filled, or a new one."
            )
        return value.clone()
    if isinstance(value, list):
        return [take(item, rows, total) for item in value]
    if isinstance(value, dict):
        return {key: take(item, rows, total) for key, item in value.items()}
    if is_cache(value):
        other = copy.copy(value)
        vars(other).update(_resized(take(vars(value), rows, total), len(rows)))
        return other
    return value


def join(parts: Sequence[Any], rows: Sequence[int], into: Any = None) -> Any:
    """One cache with the rows of all ``parts``: the caller's own, if it is given as ``into``."""
    first = parts[0]
    if isinstance(first, Tensor):
        if first.dim() < 2 and [part.shape for part in parts] != [(n,) for n in rows]:
            return first  # A length or a setting.
        if len({part.shape[1:] for part in parts}) > 1:
            raise ValueError(
                f"The micro-batches' caches have shapes {[tuple(p.shape) for p in parts]}, which "
                "cannot be joined.\nPad them to one length, or pass use_cache=False."
            )
        return torch.cat(list(parts))
    if isinstance(first, list):
        olds = itertools.chain(into if isinstance(into, list) else (), itertools.repeat(None))
        columns = zip(*parts, strict=True)
        return [join(column, rows, old) for column, old in zip(columns, olds, strict=False)]
    if isinstance(first, dict):
        old = into if isinstance(into, dict) else {}
        return {key: join([part[key] for part in parts], rows, old.get(key)) for key in first}
    if is_cache(first):
        whole = into if type(into) is type(first) else copy.copy(first)
        state = join([vars(part) for part in parts], rows, vars(into) if whole is into else None)
        vars(whole).update(_resized(state, sum(rows)))
        return whole
    return first


def spread(cache: Any, devices: Mapping[int, torch.device]) -> None:
    """Move each layer of a cache that was filled on one GPU, as a prefix is, to its own device."""
    cache = getattr(cache, "self_attention_cache", cache)
    layers = enumerate(getattr(cache, "layers", ()))
    filled = {n: layer for n, layer in layers if isinstance(getattr(layer, "keys", None), Tensor)}
    if getattr(cache, "offloading", False) or len({x.keys.device for x in filled.values()}) > 1:
        return
    for number in filled.keys() & devices.keys():
        layer, device = filled[number], devices[number]
        layer.keys, layer.values = layer.keys.to(device), layer.values.to(device)
        layer.device = device


def _resized(state: dict[str, Any], rows: int) -> dict[str, Any]:
    """A static cache notes its number of rows."""
    return state | {name: rows for name in ("batch_size", "max_batch_size") if state.get(name)}
