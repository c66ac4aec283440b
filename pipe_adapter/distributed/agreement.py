"""Notice ranks that were given different things, before they hang or compute nonsense."""

import zlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter.batch import tree

_SAMPLES = 1024


def checksum(value: Any) -> int:
    """A number that is the same in every process for the same plain values."""
    return zlib.crc32(repr(value).encode())


def fingerprint(value: Any) -> int:
    """A checksum of the plain values in ``value``, and of a sample of each tensor."""
    found: list[Any] = []

    def look(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            found.append(_sample(leaf))
        elif isinstance(leaf, int | float | str | None):
            found.append(leaf)
        return leaf

    tree.map_leaves(look, value, objects=False)
    return checksum(sorted(map(repr, found)))  # Keywords may come in any order.


def _sample(tensor: Tensor) -> Any:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
        return tensor.dtype
    values = tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLES | 1].tolist()
    # Cheaper than spelling the numbers out. A NaN's hash is its address.
    return tensor.shape, tensor.dtype, tensor.requires_grad, hash((*(v for v in values if v == v),))


def outline(module: nn.Module) -> str:
    """Describe a model well enough to tell it from another."""
    tensors = [*module.named_parameters(), *module.named_buffers()]
    forms = [(n, t.dtype, None if nn.parameter.is_lazy(t) else t.shape) for n, t in tensors]
    kinds = [(name, type(inner).__name__) for name, inner in module.named_modules()]
    return f"a model with checksum {checksum((forms, kinds)):08x}"


def require_same_arguments(given: Mapping[int, Mapping[str, str]]) -> None:
    for rank, arguments in given.items():
        for name, value in arguments.items():
            if value != given[0][name]:
                raise ValueError(
                    f"The ranks disagree on {name}: rank 0 has {given[0][name]}, but rank {rank} "
                    f"has {value}.\nBuild the pipe from the same arguments on every rank."
                )
