"""Split a batch into micro-batches, and join their outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import tree

_HOW_TO_SPLIT = (
    "Wrap a tensor that every micro-batch needs whole, such as an attention mask, in "
    "NoChunk(tensor), and one whose batch is on another dimension in Chunk(tensor, dim). "
    "If the batch is on another dimension in all of them, set batch_dim."
)

# Where a tensor's batch is, by id(tensor), for those that depart from `batch_dim`. None is nowhere.
Dims = dict[int, int | None]


class _Marked:
    __slots__ = ("dim", "tensor")

    def __init__(self, tensor: Tensor, dim: int | None) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"{type(self).__name__} takes a tensor, not a {type(tensor).__name__}. Wrap each "
                "tensor on its own; other values go whole to every micro-batch as they are."
            )
        self.tensor = tensor
        self.dim = dim


class NoChunk(_Marked):
    """Give every micro-batch the whole of ``tensor``, such as an attention mask."""

    __slots__ = ()

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, None)

    def __repr__(self) -> str:
        return f"NoChunk({self.tensor!r})"


class Chunk(_Marked):
    """Split ``tensor`` on ``dim`` instead of the pipe's ``batch_dim``."""

    __slots__ = ()

    def __init__(self, tensor: Tensor, dim: int) -> None:
        super().__init__(tensor, dim)
        if not isinstance(dim, int):
            raise TypeError(f"Chunk's dim must be an int, but it is {dim!r}.")

    def __repr__(self) -> str:
        return f"Chunk({self.tensor!r}, {self.dim})"


@dataclass
class Split:
    """A value cut into micro-batches."""

    pieces: list[Any]
    rows: list[int]
    dims: Dims

    def dims_in(self, value: Any, batch_dim: int) -> list[int | None]:
        """Where the batch is in each tensor of ``value``, which is part of a piece."""
        return [self.dims.get(id(t), batch_dim) for t in tree.tensors(value, objects=False)]


def with_dims(value: Any, dims: Sequence[int | None]) -> Any:
    """Wrap the tensors in ``value`` so that a nested pipe splits them on ``dims``."""
    if not dims:
        return value
    remaining = iter(dims)

    def mark(tensor: Tensor) -> _Marked:
        dim = next(remaining)
        return NoChunk(tensor) if dim is None else Chunk(tensor, dim)

    return tree.map_tensors(mark, value, objects=False)


def split(value: Any, chunks: int, batch_dim: int, *, same_rows: bool = True) -> Split:
    """Cut the tensors in ``value`` as ``Tensor.chunk`` does; all else goes whole to each piece.

    Without ``same_rows``, tensors of different lengths pass if they give as many pieces.
    """
    batched: dict[tuple[int, int], Tensor] = {}

    def find(leaf: Any) -> Any:
        tensor, dim = _unmark(leaf, batch_dim)
        if dim is not None:
            _check_dim(tensor, dim)
            batched[id(tensor), dim] = tensor
        return leaf

    tree.map_leaves(find, value, objects=False)
    cuts = {key: _cut(tensor, chunks, key[1]) for key, tensor in batched.items()}
    lengths = {batched[key].shape[key[1]] if same_rows else len(cuts[key]) for key in cuts}
    if len(lengths) > 1:
        sizes = ", ".join(
            f"{tensor.shape[dim]} (dimension {dim} of shape {tuple(tensor.shape)})"
            for (_, dim), tensor in batched.items()
        )
        raise ValueError(f"The inputs disagree on the batch size: {sizes}.\n{_HOW_TO_SPLIT}")
    rows = next(([piece.shape[dim] for piece in cut] for (_, dim), cut in cuts.items()), [1])
    dims: Dims = {}

    def piece(index: int) -> Any:
        def pick(leaf: Any) -> Any:
            tensor, dim = _unmark(leaf, batch_dim)
            part = tensor if dim is None else cuts[id(tensor), dim][index]
            if dim != batch_dim and isinstance(part, Tensor):
                dims[id(part)] = dim
            return part

        return tree.map_leaves(pick, value, objects=False)

    return Split([piece(index) for index in range(len(rows))], rows, dims)


def _cut(tensor: Tensor, chunks: int, dim: int) -> Sequence[Tensor]:
    if chunks == 1:
        return (tensor,)
    pieces = tensor.chunk(chunks, dim)
    # A `.view(...)` that works on the batch must work on a micro-batch.
    return [piece.contiguous() for piece in pieces] if dim and tensor.is_contiguous() else pieces


def _unmark(leaf: Any, batch_dim: int) -> tuple[Any, int | None]:
    if isinstance(leaf, _Marked):
        return leaf.tensor, leaf.dim
    return leaf, batch_dim if isinstance(leaf, Tensor) and leaf.dim() else None


def _check_dim(tensor: Tensor, dim: int) -> None:
    if not -tensor.dim() <= dim < tensor.dim():
        raise ValueError(
            f"A tensor of shape {tuple(tensor.shape)} has no dimension {dim} to split.\n"
            f"{_HOW_TO_SPLIT}"
        )


def common_value(values: Sequence[Any]) -> Any:
    """The one value that all micro-batches returned in a place that holds no tensor."""
    first = values[0]
    for value in values:
        same: Any = value is first or value == first
        if not (same.all() if hasattr(same, "all") else same):
            raise ValueError(
                f"The micro-batches returned different values in one place: {first!r} and "
                f"{value!r}. Only tensors can be joined.\nReturn a tensor there, or use chunks=1."
            )
    return first


def join(
    outputs: Sequence[Any],
    batch_dim: int,
    rows: Sequence[int],
    dims: Dims,
    join_others: Callable[[Sequence[Any]], Any] = common_value,
) -> Any:
    """Put the micro-batches' outputs together; ``join_others`` does so for all but tensors."""
    first = outputs[0]
    if all(isinstance(output, Tensor) for output in outputs):
        return _join_tensors(outputs, dims.get(id(first), batch_dim), rows)
    items = [tree.children(output) or {} for output in outputs]
    if not any(map(tree.tensors, outputs)) and not (isinstance(first, tuple) and items[0]):
        return join_others(outputs)
    for output, held in zip(outputs, items, strict=True):
        if type(output) is not type(first) or held.keys() != items[0].keys():
            raise ValueError(
                f"The micro-batches' outputs differ in form: {_form(first)} and {_form(output)}.\n"
                "Return the same fields for every input, or use chunks=1."
            )
    joined = {
        key: join([held[key] for held in items], batch_dim, rows, dims, join_others)
        for key in items[0]
    }
    return tree.rebuild(first, joined)


def _form(value: Any) -> str:
    items = tree.children(value)
    return type(value).__name__ + ("" if items is None else f" of {list(items)}")


def _join_tensors(pieces: Sequence[Tensor], dim: int | None, rows: Sequence[int]) -> Tensor:
    first = pieces[0]
    if dim is None:
        return first
    if first.dim() == 0:
        return torch.stack(list(pieces))
    if len(pieces) == 1:
        return first
    try:
        joined = torch.cat(list(pieces), dim)
    except (IndexError, RuntimeError) as error:
        shapes = [tuple(piece.shape) for piece in pieces]
        if len(set(shapes)) == 1 and not isinstance(error, IndexError):
            raise  # Not the shapes' fault: out of memory, for one.
        raise ValueError(
            f"Outputs of shapes {shapes} cannot be joined on dimension {dim}.\n"
            "Make the last layer return its batch on batch_dim, with the other sizes equal."
        ) from error
    if first.shape[dim] != 1 and first.shape[dim] % max(rows[0], 1) and rows[0] in first.shape:
        warn(
            f"A micro-batch of {rows[0]} rows gave an output of shape {tuple(first.shape)}, which "
            f"was joined on dimension {dim}, but its batch seems to be on another. Make the last "
            "layer return its batch on batch_dim."
        )
    return joined
