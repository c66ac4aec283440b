"""Separate tensors from the plain values around them, so that the latter can be stored as JSON.

None, booleans, finite numbers, strings and lists are written as they are. Anything else is an
object with one member, which names its kind: ``{"tuple": [0.9, 0.999]}``.
"""

import base64
import copy
import io
import math
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from pipe_adapter._utils.dtensor import local_part


def on_cpu(value: Any, *, copy_all: bool) -> Any:
    """Return ``value`` with its tensors detached and on the CPU. Tied ones stay one tensor."""
    done: dict[Tensor, Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Tensor):
            if item not in done:
                done[item] = item.detach().to("cpu", copy=copy_all)
            return done[item]
        if isinstance(item, dict):
            result = copy.copy(item)  # This keeps a state dict's `_metadata`.
            result.update((key, visit(inner)) for key, inner in item.items())
            return result
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        return item

    return visit(value)


def encode(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Return ``value`` as JSON data. Its tensors go into ``tensors``, under names from ``name``."""
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, Tensor):
        while name in tensors:  # The keys 1 and "1" of one dict are spelt alike.
            name += "'"
        tensors[name] = _storable(value, name)
        return {"tensor": name}
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real):  # A schedule written with numpy gives numpy's floats.
        return float(value) if math.isfinite(value) else {"float": str(float(value))}
    if isinstance(value, list | tuple):
        items = [encode(item, f"{name}/{i}", tensors) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        pairs = [
            [encode(key, name, tensors), encode(item, f"{name}/{key}", tensors)]
            for key, item in value.items()
        ]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}  # As in MultiStepLR.
    if (numpy := sys.modules.get("numpy")) and type(value) is numpy.ndarray and value.dtype != "O":
        numpy.save(file := io.BytesIO(), value, allow_pickle=False)
        return {"array": base64.b64encode(file.getvalue()).decode()}
    if isinstance(value, bytes):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    raise TypeError(
        f'cannot save "{name}": it is a {type(value).__name__}, and a checkpoint holds no pickled '
        "objects.\nKeep it as tensors, arrays, numbers, strings or bytes, in lists, tuples and "
        "dicts; for an object, that is often its state_dict()."
    )


def _storable(tensor: Tensor, name: str) -> Tensor:
    """Return a subclass's data as a plain tensor, since torch's safe loader refuses the class."""
    if tensor.is_meta or is_lazy(tensor):
        raise ValueError(f'cannot save "{name}": it has no values yet. Fill it, or leave it out.')
    if tensor.is_nested:
        raise TypeError(f'cannot save "{name}": it is a nested tensor. Save its unbind() instead.')
    # A class with its own __torch_dispatch__, such as DTensor, keeps its data in other tensors.
    wraps_data = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if wraps_data or type(tensor) in (Tensor, nn.Parameter):
        return tensor
    return Tensor.as_subclass(tensor, Tensor)


def unusual_tensors(tensors: Mapping[str, Tensor]) -> list[str]:
    """Name the tensors that torch may write but not read: sparse, quantized and wrapper ones."""
    parts = {name: local_part(tensor.detach()) for name, tensor in tensors.items()}
    return [
        name
        for name, part in parts.items()
        if type(part) is not Tensor or part.layout != torch.strided or part.is_quantized
    ]


def decode(data: Any, tensor: Callable[[str], Any]) -> Any:
    """Undo :func:`encode`. ``tensor`` looks a tensor up by its name."""
    match data:
        case list():
            return [decode(item, tensor) for item in data]
        case {"tensor": str(name)}:
            return tensor(name)
        case {"tuple": list(items)}:
            return tuple(decode(items, tensor))
        case {"dict": list(pairs)}:
            return dict(decode(pairs, tensor))
        case {"counter": list(pairs)}:
            return Counter(dict(decode(pairs, tensor)))
        case {"array": str(text)}:
            return import_module("numpy").load(io.BytesIO(base64.b64decode(text)))
        case {"float": str(text)}:
            return float(text)
        case {"bytes": str(text)}:
            return base64.b64decode(text)
        case {"dtype": str(name)} if isinstance(getattr(torch, name, None), torch.dtype):
            return getattr(torch, name)
        case dict():
            raise ValueError(f"unknown kind of value {data}")
    return data


def kinds(data: Any) -> set[str]:
    """The kinds of value that encoded ``data`` names."""
    if isinstance(data, dict):
        return {*data, *kinds(list(data.values()))}
    return set().union(*map(kinds, data)) if isinstance(data, list) else set()
