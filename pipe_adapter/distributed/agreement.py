"""Notice ranks that were given different things, before they hang or compute nonsense."""

import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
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
    sampled: defaultdict[torch.device, list[Tensor]] = defaultdict(list)

    def look(leaf: Any) -> Any:
        if isinstance(leaf, int | float | str | None):
            found.append(leaf)
        elif isinstance(leaf, Tensor) and _is_dense(leaf):
            sampled[leaf.device].append(leaf)
        elif isinstance(leaf, Tensor):
            found.append(leaf.dtype)
        return leaf

    tree.map_leaves(look, value, objects=False)
    for tensors in sampled.values():
        for tensor, sample in zip(tensors, _samples(tensors), strict=True):
            found.append((tensor.shape, tensor.dtype, tensor.requires_grad, zlib.crc32(sample)))
    return checksum(sorted(map(repr, found)))  # Keywords may come in any order.


def _is_dense(tensor: Tensor) -> bool:
    odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout == torch.strided and not odd


def _samples(tensors: list[Tensor]) -> Sequence[bytearray]:
    """The bytes of some values of each, read with one wait for their device."""
    spaced = (t.detach().reshape(-1)[:: t.numel() // _SAMPLES | 1] for t in tensors)
    parts = [t.clone(memory_format=torch.contiguous_format).view(torch.uint8) for t in spaced]
    sizes = [len(part) for part in parts]
    if data := bytearray(sum(sizes)):
        torch.frombuffer(data, dtype=torch.uint8).copy_(torch.cat(parts))
    return [data[start:stop] for start, stop in pairwise(accumulate(sizes, initial=0))]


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
