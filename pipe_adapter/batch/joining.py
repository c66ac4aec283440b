"""Join the micro-batches' outputs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter.batch import packed, tree
from pipe_adapter.huggingface import caches

# Where a tensor's batch is, by id(tensor), for those that depart from `batch_dim`. None is nowhere.
Dims = dict[int, int | None]

Path = tuple[Any, ...]
"""The indices, keys and attributes that lead to a value in an output."""

JoinRule = int | Literal["same", "mean", "sum", "items", "fields"]
"""For a tensor: the dimension of its rows, or that every micro-batch has the same one, or for a
scalar how the micro-batches' add up. For a list or a tuple: whether it has items for each row."""

JoinRules = Mapping[Path, JoinRule]
Concatenate = Callable[[list[Tensor], int], Tensor]
ScalarJoin = Callable[[Sequence[Tensor], JoinRule | None], Tensor]


@dataclass
class Joiner:
    batch_dim: int
    rows: Sequence[int]
    dims: Dims
    has_lists: bool = False
    """Whether the batch had a list with an item for each row, so that the output may too."""
    given_caches: Mapping[int, Any] = field(default_factory=dict)
    """The caller's caches, by the id of the first micro-batch's copy."""
    scalars: ScalarJoin | None = None
    """Joins floats that have no dimensions. Without it they are stacked."""
    rules: JoinRules = field(default_factory=dict)
    """What the check found out. Where there is no rule, sizes are all there is to go by."""
    on_join: Callable[[Path, Tensor, Sequence[Tensor], int | None], None] | None = None
    """Is told of each joined tensor, with its parts and the dimension of their rows."""
    concatenate: Concatenate = torch.cat

    def join(self, outputs: Sequence[Any], path: Path = ()) -> Any:
        rule = self.rules.get(path)
        first = outputs[0]
        if all(isinstance(output, Tensor) for output in outputs):
            joined = self._tensors(outputs, rule)
            if self.on_join is not None and joined is not first:
                self.on_join(path, joined, outputs, rule if isinstance(rule, int) else None)
            return joined
        if len(outputs) == 1:
            return tree.map_tensors(lambda tensor: self._tensors([tensor], None), first)
        if all(type(output) is type(first) for output in outputs):
            if isinstance(first, PackedSequence):
                return packed.join(outputs)
            if caches.is_cache(first):
                given = self.given_caches.get(id(first))
                return caches.join(outputs, self.rows) if given is None else given
            if isinstance(first, Distribution):
                return self._distributions(outputs, path)
            if type(first) in (list, tuple) and (
                self._have_an_item_a_row(outputs) if rule is None else rule == "items"
            ):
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
            fields = {k: self.join([held[k] for held in items], (*path, k)) for k in items[0]}
            return tree.rebuild(first, fields)
        return tree.rebuild(first, self._attributes(items, path))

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
            differ = self.has_lists or not _all_equal(outputs)
            return differ and not any(map(caches.is_cache, first))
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

    def _attributes(self, items: Sequence[dict[Any, Any]], path: Path) -> dict[Any, Any]:
        """An object may note its own sizes beside its tensors."""
        first = items[0]
        shapes = {key: self._shape_source(key, items) for key in first}
        own = (key for key in first if shapes[key] is None)
        joined = {key: self.join([held[key] for held in items], (*path, key)) for key in own}
        for key, value in first.items():
            if (source := shapes[key]) is not None:
                joined[key] = type(value)(joined[source].shape[: len(value)])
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

    def _distributions(self, outputs: Sequence[Distribution], path: Path) -> Distribution:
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
            vars(whole)[key] = fixed[key] if key in fixed else self.join(values, (*path, key))
        return whole

    def _tensors(self, parts: Sequence[Tensor], rule: JoinRule | None) -> Tensor:
        first = parts[0]
        dim = rule if isinstance(rule, int) else self.dims.get(id(first), self.batch_dim)
        if rule == "same" or dim is None:
            return first
        if first.dim() == 0 or rule in ("mean", "sum"):
            if self.scalars is not None and first.is_floating_point():
                return self.scalars(parts, rule)
            return torch.stack(list(parts))
        if len(parts) == 1 or (isinstance(first, nn.Parameter) and parts[-1] is first):
            return first
        try:
            return self.concatenate(list(parts), dim)
        except (IndexError, RuntimeError) as error:
            shapes = [tuple(part.shape) for part in parts]
            if len(set(shapes)) == 1 and not isinstance(error, IndexError):
                raise  # Not the shapes' fault: out of memory, for one.
            raise ValueError(
                f"Outputs of shapes {shapes} cannot be joined on dimension {dim}.\n"
                "Make the last layer return its batch on batch_dim, with the other sizes equal."
            ) from error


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
