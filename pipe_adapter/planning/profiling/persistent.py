"""List the parameters, gradients, buffers and keywords that each layer needs."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.huggingface.quantization import element_count
from pipe_adapter.planning.costs import PersistentTensor
from pipe_adapter.planning.units import size_of


class TensorUse(NamedTuple):
    layer: int
    tensor: Tensor
    is_keyword: bool = False


def persistent_tensors(
    uses: Iterable[TensorUse], layers: int
) -> list[tuple[PersistentTensor, ...]]:
    """For each of so many ``layers``, what it needs for the whole step."""
    found: list[dict[Hashable, PersistentTensor]] = [{} for _ in range(layers)]
    for use in uses:
        found[use.layer].update(_needs(use))
    users = Counter(key for held in found for key in held)
    ties: dict[Hashable, int] = {}

    def tied(key: Hashable, tensor: PersistentTensor) -> PersistentTensor:
        if users[key] == 1:
            return tensor
        first = key not in ties
        return tensor._replace(tie=ties.setdefault(key, len(ties)), first=first)

    return [tuple(tied(*item) for item in held.items()) for held in found]


def _needs(use: TensorUse) -> Iterator[tuple[Hashable, PersistentTensor]]:
    tensor, size = use.tensor, size_of(use.tensor)
    if use.is_keyword or not isinstance(tensor, nn.Parameter):
        yield _extent(tensor), PersistentTensor("keyword" if use.is_keyword else "buffer", size)
        return
    elements, frozen = element_count(tensor), not tensor.requires_grad
    yield _extent(tensor), PersistentTensor("parameter", size, elements, frozen=frozen)
    if tensor.requires_grad:
        yield id(tensor), PersistentTensor("gradient", size)


def _extent(tensor: Tensor) -> Hashable:
    """The same for two tensors over the same memory, but not for two slices of a flat buffer."""
    offset = tensor.storage_offset() if tensor.layout == torch.strided else 0
    return storage_id(tensor), offset, size_of(tensor)
