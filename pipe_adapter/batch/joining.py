"""Join the micro-batches' outputs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import caches, packed, tree

# Where a tensor's batch is, by id(tensor), for those that depart from `batch_dim`. None is nowhere.
Dims = dict[int, int | None]

_NAMES_THE_ROWS = re.compile(r"_?(n|size|len(gth)?|.*batch.*|.*rows|n(um)?_(samples|graphs|items))")


@dataclass
class Joiner:
    batch_dim: int
    rows: Sequence[int]
    dims: Dims
    has_lists: bool = False
    """Whether the batch had a list with an item for each row, so that the output may too."""
    given_caches: Mapping[int, Any] = field(default_factory=dict)
    """The caller's caches, by the id of the first micro-batch's copy."""
    scalars: Callable[[Sequence[Tensor]], Tensor] | None = None
    lenient: bool = False
    """Whether a tensor with no batch at all is joined with no warning."""

    def join(self, outputs: Sequence[Any]) -> Any:
        first = outputs[0]
        if all(isinstance(output, Tensor) for output in outputs):
            return self._tensors(outputs)
        if len(outputs) == 1:
            return tree.map_tensors(lambda tensor: self._tensors([tensor]), first)
        if all(type(output) is type(first) for output in outputs):
            if isinstance(first, PackedSequence):
                return packed.join(outputs)
            if caches.is_cache(first):
                given = self.given_caches.get(id(first))
                return caches.join(outputs, self.rows) if given is None else given
            if isinstance(first, Distribution):
                return self._distributions(outputs)
            if type(first) in (list, tuple) and self._have_an_item_a_row(outputs):
                return type(first)(item for output in outputs for item in output)
        items = [tree.children(output) or {} for output in outputs]
        if not any(map(tree.tensors, outputs)) and not _opens(first, items[0]):
            return _common_value(outputs)
        for output, held in zip(outputs, items, strict=True):
            if type(output) is not type(first) or held.keys() != items[0].keys():
                raise ValueError(
                    f"The micro-batches' outputs differ in form: {_form(first)} and "
                    f"{_form(output)}.\nReturn the same fields for every input, or use chunks=1."
                )
        if isinstance(first, tuple | list | Mapping):
            joined = {key: self.join([held[key] for held in items]) for key in items[0]}
            return tree.rebuild(first, joined)
        return tree.rebuild(first, self._attributes(type(first).__name__, items))

    def _have_an_item_a_row(self, outputs: Sequence[Sequence[Any]]) -> bool:
        """Whether these are the rows' own values, and not fields that are as many by chance."""
        if any(len(output) != rows for output, rows in zip(outputs, self.rows, strict=True)):
            return False
        if len(set(self.rows)) > 1:
            return True
        first, rows = outputs[0], self.rows[0]
        sizes = [self._size_on_batch_dim(tensor) for tensor in tree.tensors(first)]
        if isinstance(first, tuple):  # Nearly always fields.
            return self.has_lists and not sizes and not _all_equal(outputs)
        if not sizes:
            if self.has_lists or not _all_equal(outputs):
                return not any(map(caches.is_cache, first))
            if rows:
                warn(
                    "Every micro-batch returned the same list, with as many items as it has rows, "
                    "and the output holds it once. If it has an item for each row, return a tensor."
                )
            return False
        shapes = {tuple(t.shape for t in tree.tensors(output)) for output in outputs}
        if self.has_lists:
            return len(shapes) > 1 or any(size != rows for size in sizes)
        # Fields have the rows or a multiple, or are scalars such as losses.
        return all(size is not None for size in sizes) and not any(
            all(not (self._size_on_batch_dim(t) or 0) % rows for t in column)
            for column in zip(*map(tree.tensors, outputs), strict=False)
        )

    def _size_on_batch_dim(self, tensor: Tensor) -> int | None:
        dim = self.dims.get(id(tensor), self.batch_dim)
        return tensor.size(dim) if dim is not None and -tensor.dim() <= dim < tensor.dim() else None

    def _attributes(self, kind: str, items: Sequence[dict[Any, Any]]) -> dict[Any, Any]:
        """An object may note its own sizes beside its tensors."""
        first = items[0]
        shapes = {key: self._shape_source(key, items) for key in first}
        joined = {k: self.join([held[k] for held in items]) for k in first if shapes[k] is None}
        for key, value in first.items():
            if (source := shapes[key]) is not None:
                joined[key] = type(value)(joined[source].shape[: len(value)])
            elif (
                type(value) is int
                and all(value == rows for rows in self.rows)
                and _NAMES_THE_ROWS.fullmatch(str(key))
            ):
                warn(
                    f"The output's {kind}.{key} is a micro-batch's number of rows, and stays so. "
                    "If it is the batch's size, work it out from a tensor, in a property."
                )
        return {key: joined[key] for key in first}

    @staticmethod
    def _shape_source(key: Any, items: Sequence[dict[Any, Any]]) -> Any:
        """The attribute of whose shape ``key`` is the start, in every micro-batch."""
        if type(items[0][key]) not in (torch.Size, tuple) or not items[0][key]:
            return None

        def describes(shape: Any, tensor: Any) -> bool:
            if not isinstance(tensor, Tensor) or not all(type(n) is int for n in shape):
                return False
            return tensor.shape[: len(shape) if type(shape) is torch.Size else None] == shape

        sources = (k for k in items[0] if all(describes(held[key], held[k]) for held in items))
        return next(sources, None)

    def _distributions(self, outputs: Sequence[Distribution]) -> Distribution:
        first, dim = outputs[0], self.batch_dim
        shape = list(first.batch_shape)
        # Those that have matrices keep them as they were given, with the batch or without.
        if not 0 <= dim < len(shape) or any(k.startswith("_unbroadcasted") for k in vars(first)):
            raise ValueError(
                f"The micro-batches' {type(first).__name__} distributions cannot be joined.\n"
                "Return their parameters as tensors, and build the distribution after the pipe."
            )
        shape[dim] = sum(output.batch_shape[dim] for output in outputs)
        fixed = {"_batch_shape": torch.Size(shape), "_event_shape": first.event_shape}
        keys = [key for key in vars(first) if all(key in vars(output) for output in outputs)]
        whole = object.__new__(type(first))
        for key in keys:
            values = [vars(output)[key] for output in outputs]
            vars(whole)[key] = fixed[key] if key in fixed else self.join(values)
        return whole

    def _tensors(self, parts: Sequence[Tensor]) -> Tensor:
        first = parts[0]
        dim = self.dims.get(id(first), self.batch_dim)
        if dim is None:
            return first
        if first.dim() == 0:
            if self.scalars is not None and first.is_floating_point():
                return self.scalars(parts)
            return torch.stack(list(parts))
        if len(parts) == 1 or (isinstance(first, nn.Parameter) and parts[-1] is first):
            return first
        try:
            joined = torch.cat(list(parts), dim)
        except (IndexError, RuntimeError) as error:
            shapes = [tuple(part.shape) for part in parts]
            if len(set(shapes)) == 1 and not isinstance(error, IndexError):
                raise  # Not the shapes' fault: out of memory, for one.
            raise ValueError(
                f"Outputs of shapes {shapes} cannot be joined on dimension {dim}.\n"
                "Make the last layer return its batch on batch_dim, with the other sizes equal."
            ) from error
        size, rows = first.size(dim), self.rows
        follows_rows = (
            rows[0] and not size % rows[0] and (rows[0] == rows[-1] or parts[-1].size(dim) != size)
        )
        # Sizes that vary come from the data, as when a layer selects some rows.
        if size and not follows_rows and all(part.size(dim) == size for part in parts):
            self._warn_of_no_batch(first, dim)
        return joined

    def _warn_of_no_batch(self, part: Tensor, dim: int) -> None:
        if self.lenient and (part.numel() == 1 or self.rows[0] not in part.shape):
            return
        where = (
            "its batch seems to be on another" if self.rows[0] in part.shape else "it has no batch"
        )
        warn(
            f"A micro-batch of {self.rows[0]} rows gave an output of shape {tuple(part.shape)}, "
            f"which was joined on dimension {dim}, but {where}. Make the last layer return its "
            f"batch on dimension {dim}, or leave that tensor out."
        )


def _opens(value: Any, items: dict[Any, Any]) -> bool:
    """Whether a container that holds no tensor may still hold something to join."""
    return bool(items) and (not isinstance(value, list) or isinstance(value[0], Distribution))


def _all_equal(values: Sequence[Any]) -> bool:
    try:
        _common_value(values)
    except ValueError:
        return False
    return True


def _common_value(values: Sequence[Any]) -> Any:
    """The one value that all micro-batches returned in a place that holds no tensor."""
    first = values[0]
    for value in values:
        same: Any = value is first or value == first
        if not (same.all() if hasattr(same, "all") else same):
            raise ValueError(
                f"The micro-batches returned different values in one place: {first!r} and "
                f"{value!r}. Only tensors, and lists with an item for each row, can be joined.\n"
                "Return one of those there, or use chunks=1."
            )
    return first


def _form(value: Any) -> str:
    items = tree.children(value)
    return type(value).__name__ + ("" if items is None else f" of {list(items)}")
