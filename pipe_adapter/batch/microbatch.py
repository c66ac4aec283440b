"""Split a batch into micro-batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter.batch import caches, cutting, mistakes, packed, tree
from pipe_adapter.batch.joining import Dims as Dims
from pipe_adapter.batch.joining import Joiner
from pipe_adapter.batch.markers import Chunk as Chunk
from pipe_adapter.batch.markers import Marker
from pipe_adapter.batch.markers import NoChunk as NoChunk
from pipe_adapter.batch.markers import PreChunked as PreChunked

_HOW_TO_SPLIT = (
    "Wrap a tensor that every micro-batch needs whole, such as an attention mask, in "
    "NoChunk(tensor), and one whose batch is on another dimension in Chunk(tensor, dim). "
    "If the batch is on another dimension in all of them, set batch_dim. Wrap a list that has an "
    "item for each row in Chunk(the_list), and what you cut yourself in PreChunked(the_parts)."
)


@dataclass
class Split:
    """A value cut into micro-batches."""

    pieces: list[Any]
    rows: list[int]
    dims: Dims
    batch_dim: int = 0
    has_lists: bool = False
    """Whether a ``Chunk(list)`` was split."""
    pre_chunked: bool = False
    """Whether the caller cut some of it, so that sizes need not follow ``rows``."""
    joinable: bool = True
    """False if the caller cut all of it."""
    lenient: bool = False
    """As in the old Pipes, whose inputs and outputs need not have the same rows."""
    caches: list[tuple[Any, list[Any]]] = field(default_factory=list)
    """Each of the caller's caches, with the micro-batches' copies."""
    watch: mistakes.KeywordWatch | None = None

    def dims_in(self, value: Any, batch_dim: int) -> list[int | None]:
        """Where the batch is in each tensor of ``value``, which is part of a piece."""
        return [self.dims.get(id(t), batch_dim) for t in tree.tensors(value, objects=False)]

    def finish(self) -> None:
        """After the forwards: bring the caller's caches up to date, and check other keywords."""
        if self.watch is not None:
            self.watch.check(self.rows, self.batch_dim)
        for cache, parts in self.caches:
            caches.join(parts, self.rows, into=cache)

    def join(
        self, outputs: Sequence[Any], scalars: Callable[[Sequence[Tensor]], Tensor] | None = None
    ) -> Any:
        """Put the outputs together. ``scalars`` does so for floats with no dimensions."""
        if not self.joinable:
            return list(outputs)
        given = {id(parts[0]): cache for cache, parts in self.caches}
        joiner = Joiner(
            self.batch_dim, self.rows, self.dims, self.has_lists, given, scalars, self.lenient
        )
        return joiner.join(outputs)


def join(outputs: Sequence[Any], batch_dim: int, rows: Sequence[int], dims: Dims) -> Any:
    """As :meth:`Split.join`, for a batch of plain tensors."""
    return Joiner(batch_dim, rows, dims).join(outputs)


def with_dims(value: Any, dims: Sequence[int | None]) -> Any:
    """Wrap the tensors in ``value`` so that a nested pipe splits them on ``dims``."""
    if not dims or isinstance(value, PackedSequence):
        return value
    remaining = iter(dims)

    def mark(tensor: Tensor) -> Marker:
        dim = next(remaining)
        return NoChunk(tensor) if dim is None else Chunk(tensor, dim)

    return tree.map_tensors(mark, value, objects=False)


def split(value: Any, chunks: int, batch_dim: int, *, same_rows: bool = True) -> Split:
    """Cut ``value``, usually a call's ``(inputs, keywords, target)``, as ``Tensor.chunk`` does.

    Without ``same_rows``, tensors of different lengths pass if they give as many pieces.
    """
    return _Splitter(chunks, batch_dim, same_rows).split(value)


_Key = tuple[int, int | None]
"""A value's id, and the dimension to cut if it is a tensor."""

_Pick = Callable[[int], Any]
"""Gives a value's part for a micro-batch. None stands for one that gives the value itself."""


class _Splitter:
    """Walks the value once to find what has rows, cuts all that, and builds each micro-batch."""

    def __init__(self, chunks: int, batch_dim: int, same_rows: bool) -> None:
        self._chunks = chunks
        self._same_rows = same_rows
        self._result = Split([], [], {}, batch_dim)
        self._found: dict[_Key, tuple[Any, int]] = {}  # With its rows; -1 if it lacks the dim.
        self._parts: dict[_Key, Sequence[Any]] = {}
        self._pre_chunked: list[PreChunked] = []
        self._caches: list[Any] = []
        self._whole: list[Any] = []
        self._lists: list[list[Any]] = []
        self._skipped: set[int] = set()
        self._optional: list[Any] = []

    def split(self, value: Any) -> Split:
        result = self._result
        is_call = type(value) is tuple and tuple(map(type, value[:2])) == (tuple, dict)
        pick = self._visit(value, ())
        if self._leave_whole_what_disagrees():
            again = _Splitter(self._chunks, result.batch_dim, self._same_rows)
            again._skipped = self._skipped
            return again.split(value)
        result.rows = self._cut_like_pre_chunked() if self._pre_chunked else self._cut_evenly()
        count = len(result.rows)
        for cache in self._caches:
            parts = self._parts[id(cache), None] = (
                caches.split(cache, result.rows) if count > 1 else [cache]
            )
            if count > 1:
                result.caches.append((cache, parts))
        result.pieces = [pick(index) for index in range(count)] if pick else [value] * count
        if is_call and count > 1 and value[1]:
            result.watch = mistakes.KeywordWatch(value[1], [piece[1] for piece in result.pieces])
        if (self._whole or self._lists) and (count > 1 or (self._chunks > 1 and not self._found)):
            self._warn_of_mistakes(value if is_call else None)
        return result

    # Finding what has rows.

    def _visit(self, value: Any, parents: tuple[int, ...]) -> _Pick | None:
        if isinstance(value, Tensor):
            return self._tensor(value, self._result.batch_dim) if value.dim() else None
        if isinstance(value, tree.ATOMS) or id(value) in parents:
            return None
        if isinstance(value, Marker):
            return self._marked(value)
        if isinstance(value, PackedSequence):
            return self._picker(value, None, packed.count_rows(value))
        if caches.is_cache(value):
            if all(value is not cache for cache in self._caches):
                self._caches.append(value)
            return lambda index: self._parts[id(value), None][index]
        items = None if id(value) in self._skipped else tree.children(value, objects=False)
        if items is None:
            self._whole.append(value)
            return None
        parents = (*parents, id(value))
        picks = [(k, pick) for k, item in items.items() if (pick := self._visit(item, parents))]
        if not picks:
            if isinstance(value, list | tuple) and value:
                self._whole.append(value)
            return None
        if type(value) is list:
            self._lists.append(value)
        elif tree.is_foreign(value):
            self._optional.append(value)

        def pick_items(index: int) -> Any:
            chosen, changed = items.copy(), False
            for key, pick in picks:
                chosen[key] = part = pick(index)
                changed = changed or part is not items[key]
            return tree.rebuild(value, chosen) if changed else value

        return pick_items

    def _marked(self, marker: Marker) -> _Pick:
        value = marker.tensor
        if isinstance(marker, PreChunked):
            self._pre_chunked.append(marker)
            return lambda index: self._unmarked(value[index])
        if isinstance(marker, NoChunk):
            whole = self._unmarked(value)
            self._set_dims(tree.tensors(whole, objects=False), None)
            return lambda _: whole
        if marker.dim is not None and isinstance(value, Tensor):
            return self._tensor(value, marker.dim)
        self._result.has_lists = True
        self._set_dims(tree.tensors(value, objects=False), None)
        return self._picker(value, None, len(value))

    def _unmarked(self, value: Any) -> Any:
        """``value`` is not to be split, so the markers in it only say where its batch is."""

        def unwrap(leaf: Any) -> Any:
            if isinstance(leaf, PreChunked):
                raise ValueError("PreChunked cannot be inside another marker. Put it outermost.")
            if not isinstance(leaf, Marker):
                return leaf
            self._set_dims(tree.tensors(leaf.tensor, objects=False), leaf.dim)
            return leaf.tensor

        return tree.map_leaves(unwrap, value, objects=False)

    def _tensor(self, tensor: Tensor, dim: int) -> _Pick:
        has_dim = -tensor.dim() <= dim < tensor.dim()
        return self._picker(tensor, dim, tensor.size(dim) if has_dim else -1)

    def _picker(self, value: Any, dim: int | None, rows: int) -> _Pick:
        key, parts = (id(value), dim), self._parts
        self._found[key] = value, rows
        return lambda index: parts[key][index]

    def _set_dims(self, tensors: Iterable[Tensor], dim: int | None) -> None:
        self._result.dims.update(dict.fromkeys(map(id, tensors), dim))

    def _leave_whole_what_disagrees(self) -> bool:
        """A read-only mapping or a pytree class may hold settings, and not the batch."""
        if not self._optional or len({rows for _, rows in self._found.values()}) < 2:
            return False
        held = {id(v): set(map(id, tree.tensors(v, objects=False))) for v in self._optional}
        inside = set().union(*held.values())
        outside = {rows for (key, _), (_, rows) in self._found.items() if key not in inside}
        odd = {key for (key, _), (_, rows) in self._found.items() if rows not in outside}
        disagreeing = {key for key, tensors in held.items() if outside and tensors & odd}
        self._skipped |= disagreeing
        return bool(disagreeing)

    # Cutting it.

    def _cut_evenly(self) -> list[int]:
        totals = [rows for _, rows in self._found.values()]
        if self._chunks == 1 or not totals:
            self._cut(lambda _: [0])
            return [next((rows for rows in totals if rows >= 0), 1)]
        self._check_dims()
        sizes = {rows: cutting.chunk_sizes(rows, self._chunks) for rows in totals}
        if len(sizes if self._same_rows else set(map(len, sizes.values()))) > 1:
            raise self._disagreement()
        self._cut(sizes.__getitem__)
        return sizes[totals[0]]

    def _cut_like_pre_chunked(self) -> list[int]:
        result = self._result
        result.pre_chunked, result.joinable = True, bool(self._found)
        count, *others = counts = sorted(set(map(len, self._pre_chunked)))
        if others:
            raise ValueError(
                f"The PreChunked values have {counts} micro-batches.\nCut them all into as many."
            )
        given = [
            [
                cutting.count_rows(self._unmarked(part), result.batch_dim, result.dims)
                for part in m.pieces
            ]
            for m in self._pre_chunked
        ]
        totals = [rows for _, rows in self._found.values()]
        if count == 1 or not totals:
            self._cut(lambda _: [0])
            return next(([n or 0 for n in rows] for rows in given if None not in rows), [1] * count)
        self._check_dims()
        if len(set(totals)) > 1:
            raise self._disagreement()
        sizes = cutting.sizes_like(given, totals[0])
        self._cut(lambda _: sizes)
        return sizes

    def _cut(self, sizes_for: Callable[[int], list[int]]) -> None:
        for key, (value, rows) in self._found.items():
            sizes, dim = sizes_for(rows), key[1]
            self._parts[key] = parts = (
                [value] if len(sizes) == 1 else cutting.cut(value, sizes, dim)
            )
            if dim not in (None, self._result.batch_dim):
                self._set_dims(parts, dim)

    def _check_dims(self) -> None:
        for (_, dim), (value, rows) in self._found.items():
            if rows < 0:
                raise ValueError(
                    f"A tensor of shape {tuple(value.shape)} has no dimension {dim} to split.\n"
                    f"{_HOW_TO_SPLIT}"
                )

    def _disagreement(self) -> ValueError:
        sizes = dict.fromkeys(
            f"{rows} (a {type(value).__name__})"
            if dim is None
            else f"{rows} (dimension {dim} of shape {tuple(value.shape)})"
            for (_, dim), (value, rows) in self._found.items()
        )
        return ValueError(
            f"The inputs disagree on the batch size: {', '.join(sizes)}.\n{_HOW_TO_SPLIT}"
        )

    def _warn_of_mistakes(self, call: Any) -> None:
        result = self._result
        whole, alone = self._whole, not self._found
        if call is not None:
            whole = [value for value in whole if value is not call[0]]
            alone = result.pieces[0][0] is call[0] and result.pieces[0][1] is call[1]
        if self._found or not self._pre_chunked:
            rows = sum(result.rows) if self._found else -1
            mistakes.warn_if_rows_go_whole(whole, rows, result.batch_dim, alone)
        for items in self._lists:
            if {key for key, _ in self._found} == set(map(id, items)) and not result.batch_dim:
                mistakes.warn_if_images(items)
