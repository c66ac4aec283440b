"""Choose the micro-batches' sizes, and cut one value to them."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter.batch import packed, tree
from pipe_adapter.batch.joining import Dims


def count_rows(value: Any, batch_dim: int, dims: Dims) -> int | None:
    """The rows of a part of a micro-batch, going by its first tensor; None if it has none."""
    if isinstance(value, PackedSequence):
        return packed.count_rows(value)
    for tensor in tree.tensors(value, objects=False):
        dim = dims.get(id(tensor), batch_dim)
        if dim is not None and tensor.dim():
            return tensor.size(dim if -tensor.dim() <= dim < tensor.dim() else 0)
    return len(value) if isinstance(value, list) else None


def ragged_dim(parts: Sequence[Any], batch_dim: int) -> int | None:
    """A dimension other than the batch's on which the parts' tensors differ in size."""
    for column in zip(*(tree.tensors(part, objects=False) for part in parts), strict=False):
        for dim, sizes in enumerate(zip(*(tensor.shape for tensor in column), strict=False)):
            if dim != batch_dim % column[0].dim() and len(set(sizes)) > 1:
                return dim
    return None


def chunk_sizes(rows: int, chunks: int) -> list[int]:
    """The sizes that ``Tensor.chunk`` gives."""
    if not rows:
        return [0] * chunks
    size = -(-rows // chunks)
    full, rest = divmod(rows, size)
    return [size] * full + [rest] * bool(rest)


def cut(value: Any, sizes: list[int], dim: int | None) -> Sequence[Any]:
    if isinstance(value, PackedSequence):
        return packed.split(value, sizes)
    if dim is None:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [value[start:stop] for start, stop in bounds]
    is_even = len(set(sizes[:-1])) == 1 and 0 < sizes[-1] <= sizes[0]
    parts = value.split(sizes[0] if is_even else sizes, dim)
    # A `.view(...)` that works on the batch must work on a micro-batch.
    return [part.contiguous() for part in parts] if dim and value.is_contiguous() else parts


def take(value: Any, rows: Sequence[int], dim: int | None) -> Any:
    """A copy of the chosen ``rows`` of a tensor, a list or a packed sequence."""
    if isinstance(value, PackedSequence):
        return packed.take(value, rows)
    if dim is None:
        return type(value)(value[row] for row in rows)
    return value.index_select(dim, torch.tensor(rows, device=value.device))


def sizes_like(given: list[list[int | None]], total: int) -> list[int]:
    """How to cut ``total`` rows beside ``PreChunked`` values whose parts have ``given`` rows."""
    count = len(given[0])
    # Parts whose rows add up to the batch's say where it was cut.
    fitting = {tuple(rows) for rows in given if sum(n or 0 for n in rows) == total}
    if len(fitting) > 1 or (not fitting and total < count):
        raise ValueError(
            f"It is not clear where to cut {total} rows to go with PreChunked values whose "
            f"parts have {given} rows.\nCut the other values too, and pass them as PreChunked."
        )
    sizes = [n or 0 for n in fitting.pop()] if fitting else chunk_sizes(total, count)
    if len(sizes) != count:
        sizes = [total // count + (index < total % count) for index in range(count)]
    return sizes
