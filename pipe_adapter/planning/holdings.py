"""List the parameters, gradients, buffers and keywords that each layer needs."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import tree
from pipe_adapter.planning.costs import Holding
from pipe_adapter.planning.ledger import size_of


def holdings_of(
    layers: Sequence[nn.Module], keywords: Sequence[dict[str, Any]]
) -> list[tuple[Holding, ...]]:
    """For each layer, what it holds; ``keywords`` has the whole batch's that it takes."""
    found = [dict(_held(*pair)) for pair in zip(layers, keywords, strict=True)]
    users = Counter(key for held in found for key in held)
    ties: dict[Hashable, int] = {}

    def tied(key: Hashable, holding: Holding) -> Holding:
        if users[key] == 1:
            return holding
        first = key not in ties
        return holding._replace(tie=ties.setdefault(key, len(ties)), first=first)

    return [tuple(tied(*item) for item in held.items()) for held in found]


def _held(layer: nn.Module, keywords: dict[str, Any]) -> Iterator[tuple[Hashable, Holding]]:
    for parameter in layer.parameters():
        size = size_of(parameter)
        yield _extent(parameter), Holding("parameter", size, parameter.numel())
        if parameter.requires_grad:
            yield id(parameter), Holding("gradient", size)
    for buffer in layer.buffers():
        yield _extent(buffer), Holding("buffer", size_of(buffer))
    for tensor in tree.tensors(keywords, objects=False):
        yield _extent(tensor), Holding("keyword", size_of(tensor))


def _extent(tensor: Tensor) -> Hashable:
    """The same for two tensors over the same memory, but not for two slices of a flat buffer."""
    offset = tensor.storage_offset() if tensor.layout == torch.strided else 0
    return storage_id(tensor), offset, size_of(tensor)
