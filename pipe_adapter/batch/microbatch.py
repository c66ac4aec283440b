"""Split a batch into micro-batches."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter.batch import cutting, packed, tree
from pipe_adapter.batch.joining import Concatenate, Dims, Joiner, JoinRules, Path, ScalarJoin
from pipe_adapter.batch.linking import Links
from pipe_adapter.batch.markers import Chunk, Marker, NoChunk, PreChunked
from pipe_adapter.huggingface import caches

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
    """Whether a list was split into its items."""
    pre_chunked: bool = False
    """Whether the caller cut some of it, so that sizes need not follow ``rows``."""
    joinable: bool = True
    """False if the caller cut all of it."""
    caches: list[tuple[Any, list[Any]]] = field(default_factory=list)
    """Each of the caller's caches, with the micro-batches' copies."""
    is_packed: bool = False
    """Whether each piece is one row of whole documents. ``rows`` then counts their tokens."""

    def only(self, index: int) -> "Split":
        """One of the micro-batches, as a batch of its own."""
        pieces, rows = [self.pieces[index]], [self.rows[index]]
        return Split(pieces, rows, dict(self.dims), self.batch_dim, is_packed=self.is_packed)

    def dims_in(self, value: Any, batch_dim: int) -> list[int | None]:
        """Where the batch is in each tensor of ``value``, which is part of a piece."""
        return [self.dims.get(id(t), batch_dim) for t in tree.tensors(value, objects=False)]

    def update_caches(self) -> None:
        """After the forwards, give the caller's caches what the micro-batches' copies hold."""
        for cache, parts in self.caches:
            caches.join(parts, self.rows, into=cache)

    def join(
        self,
        outputs: Sequence[Any],
        scalars: ScalarJoin | None = None,
        rules: JoinRules | None = None,
        dependencies: Mapping[Path, Sequence[Path]] | None = None,
        concatenate: Concatenate = torch.cat,
    ) -> Any:
        """Put the micro-batches' outputs together, as :class:`Joiner` and :class:`Links` do."""
        if not self.joinable:
            return list(outputs)
        given = {id(parts[0]): cache for cache, parts in self.caches}
        joiner = Joiner(
            self.batch_dim, self.rows, self.dims, self.has_lists, given, scalars, rules or {}
        )
        joiner.concatenate = concatenate
        if not dependencies or len(outputs) == 1:
            return joiner.join(outputs)
        links = Links(dependencies)
        joiner.on_join = links.add
        joined, linked = joiner.join(outputs), links.linked()
        return tree.map_tensors(
            lambda tensor: linked.get(id(tensor), tensor), joined, objects=False
        )


def split(value: Any, chunks: int, batch_dim: int, *, same_rows: bool = True) -> Split:
    """Cut ``value``, usually a call's ``(inputs, keywords, target)``, as ``Tensor.chunk`` does.

    Without ``same_rows``, tensors of different lengths pass if they give as many pieces.
    """
    return Batch(value, batch_dim).split(chunks, same_rows=same_rows)


def join_for_loss(batch: Split, values: Sequence[Any], reason: str) -> Any:
    """Join outputs or targets for a loss that needs all rows because of ``reason``."""
    if all(value is values[0] for value in values):
        return values[0]
    try:
        return replace(batch, joinable=True).join(values, partial(mean_by_rows, batch.rows))
    except ValueError:
        raise RuntimeError(
            f"The loss needs the whole batch, because {reason}. But the micro-batches do not join "
            "into one.\nPad them to one length, or say how their losses add up with loss_weight or "
            "loss_reduction."
        ) from None


def mean_by_rows(rows: Sequence[int], scalars: Sequence[Tensor], _: Any = None) -> Tensor:
    """What an unchecked model's scalars come to, as under gradient accumulation."""
    shares = (count / max(sum(rows), 1) for count in rows)
    return torch.stack([scalar * share for scalar, share in zip(scalars, shares, strict=True)]).sum(
        0
    )


def with_dims(value: Any, dims: Sequence[int | None]) -> Any:
    """Wrap the tensors in ``value`` so that a nested pipe splits them on ``dims``."""
    if not dims or isinstance(value, PackedSequence):
        return value
    remaining = iter(dims)

    def mark(tensor: Tensor) -> Marker:
        dim = next(remaining)
        return NoChunk(tensor) if dim is None else Chunk(tensor, dim)

    return tree.map_tensors(mark, value, objects=False)


def map_inputs(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Apply ``function`` once to each tensor in ``value``, also inside markers."""
    return tree.map_leaves(partial(_map_input, function, {}), value, objects=False)


def _map_input(
    function: Callable[[Tensor], Tensor], done: dict[int, tuple[Tensor, Tensor]], leaf: Any
) -> Any:
    if isinstance(leaf, Marker):
        marker, visit = copy.copy(leaf), partial(_map_input, function, done)
        marker.tensor = tree.map_leaves(visit, leaf.tensor, objects=False)
        return marker
    if isinstance(leaf, Tensor) and id(leaf) not in done:
        done[id(leaf)] = leaf, function(leaf)
    return done[id(leaf)][1] if isinstance(leaf, Tensor) else leaf


class Guess(IntEnum):
    """Which unmarked values have the batch's rows. Each guess includes the ones before it."""

    BATCH_DIM = 1
    """Tensors that have them on ``batch_dim``."""
    ANY_DIM = 2
    """Tensors that have them on another dimension, and lists with as many items."""
    FLATTENED = 3
    """Tensors with a multiple of them on ``batch_dim``."""


_Key = tuple[int, int | None]
"""A value's id, and the dimension to cut if it is a tensor."""

_Pick = Callable[[int], Any]
"""Gives a value's part for a micro-batch. None stands for one that gives the value itself."""


class _Found(NamedTuple):
    value: Any
    rows: int
    """-1 if it lacks the dimension."""
    depth: int
    """How many containers it is in. A marked value counts as being in none."""


class Batch:
    """A value, and the parts of it that have rows.

    Args:
        guess: None takes every unmarked tensor to have rows on ``batch_dim``. With a guess, which
            the caller must check, whatever does not have ``rows`` goes whole.
    """

    def __init__(
        self, value: Any, batch_dim: int, guess: Guess | None = None, rows: int = 0
    ) -> None:
        self.value, self.batch_dim = value, batch_dim
        self._guess, self._rows = guess, rows
        self._skipped: set[int] = set()
        self._walk()
        while self._leave_whole_what_disagrees():
            self._walk()

    @cached_property
    def rows(self) -> int:
        """The number of rows that most of the outermost values have; 0 if none has any."""
        if self._guess is not None:
            return self._rows
        found = [each for each in self._found.values() if each.rows >= 0]
        depth = min((each.depth for each in found), default=0)
        votes = Counter(each.rows for each in found if each.depth == depth)
        return max(votes, key=votes.__getitem__, default=0)

    @property
    def is_pre_chunked(self) -> bool:
        return bool(self._pre_chunked)

    @property
    def is_ragged(self) -> bool:
        """Whether the caller's own micro-batches differ in more than their rows."""
        parts = ([_unmarked(part, {}) for part in marker.pieces] for marker in self._pre_chunked)
        return any(cutting.ragged_dim(each, self.batch_dim) is not None for each in parts)

    def count(self, chunks: int) -> int:
        """The number of micro-batches that :meth:`split` gives."""
        if self._pre_chunked:
            return len(self._pre_chunked[0])
        return len(cutting.chunk_sizes(self.rows, chunks)) if self.rows else 1

    def guessed(self, guess: Guess) -> "Batch":
        """The same value, read by ``guess``."""
        rows = self.rows
        if guess is Guess.BATCH_DIM and all(each.rows == rows for each in self._found.values()):
            return self
        return self.like(self.value, guess)

    def like(self, value: Any, guess: Guess) -> "Batch":
        """A value of the same form as this one, read by ``guess``."""
        return Batch(value, self.batch_dim, guess, self.rows)

    def cuts_like(self, other: "Batch") -> bool:
        return self._found.keys() == other._found.keys()

    def split(self, chunks: int, *, same_rows: bool = True) -> Split:
        """Cut the value into ``chunks`` micro-batches, or as the caller has cut it."""
        self._result = self._new_result()
        rows = self._cut_like_pre_chunked() if self._pre_chunked else self._cut(chunks, same_rows)
        for cache in self._caches:
            parts = caches.split(cache, rows) if len(rows) > 1 else [cache]
            self._parts[id(cache), None] = parts
            self._result.caches += [(cache, parts)] * (len(rows) > 1)
        return self._pieces(rows)

    def take(self, groups: Sequence[Sequence[int]]) -> Split:
        """A micro-batch for each group of row numbers, which holds copies of those rows."""
        self._result, total = self._new_result(), self.rows
        for key, (value, rows, _) in self._found.items():
            each = rows // total
            chosen = [[row * each + i for row in group for i in range(each)] for group in groups]
            self._set_parts(key, [cutting.take(value, numbers, key[1]) for numbers in chosen])
        for cache in self._caches:
            self._parts[id(cache), None] = [caches.take(cache, group, total) for group in groups]
        return self._pieces(list(map(len, groups)))

    def for_whole_loss(self, output: Any, reason: str) -> tuple[Any, Any]:
        """A call's ``output`` and the target, for a loss that needs all rows because of ``reason``.

        The value must be a step's ``(inputs, keywords, target)``.
        """
        batch, call = self.split(1), Batch(self.value[:2], self.batch_dim)
        if call.is_pre_chunked and not call._found:  # Such a call returns a list.
            output = join_for_loss(batch, output, reason)
        return output, join_for_loss(batch, [target for _, _, target in batch.pieces], reason)

    def _new_result(self) -> Split:
        return Split([], [], dict(self._dims), self.batch_dim, self._has_lists)

    def _pieces(self, rows: list[int]) -> Split:
        result, pick = self._result, self._pick
        result.rows = rows
        result.pieces = [pick(index) if pick else self.value for index in range(len(rows))]
        self._parts.clear()
        del self._result  # The pieces' caches would keep what a forward stores in them.
        return result

    # Finding what has rows.

    def _walk(self) -> None:
        self._found: dict[_Key, _Found] = {}
        self._parts: dict[_Key, Sequence[Any]] = {}
        self._dims: Dims = {}
        self._has_lists = False
        self._pre_chunked: list[PreChunked] = []
        self._caches: list[Any] = []
        self._optional: list[Any] = []
        self._pick = self._visit(self.value, ())

    def _visit(self, value: Any, parents: tuple[int, ...]) -> _Pick | None:
        if isinstance(value, Tensor):
            return self._unmarked_tensor(value, len(parents)) if value.dim() else None
        if isinstance(value, tree.ATOMS) or id(value) in parents:
            return None
        if isinstance(value, Marker):
            return self._marked(value)
        if isinstance(value, PackedSequence):
            return self._picker(value, None, packed.count_rows(value), len(parents))
        if caches.is_cache(value):
            if all(value is not cache for cache in self._caches):
                self._caches.append(value)
            parts = self._parts
            return lambda index: parts[id(value), None][index]
        if type(value) is list and self._tries(Guess.ANY_DIM) and len(value) == self._rows:
            return self._list(value)
        items = None if id(value) in self._skipped else tree.children(value, objects=False)
        if items is None:
            return None
        parents = (*parents, id(value))
        picks = [(k, pick) for k, item in items.items() if (pick := self._visit(item, parents))]
        if not picks:
            return None
        if type(value) not in (tuple, list, dict) and tree.is_foreign(value):
            self._optional.append(value)

        def pick_items(index: int) -> Any:
            chosen, changed = items.copy(), False
            for key, pick in picks:
                chosen[key] = part = pick(index)
                changed = changed or part is not items[key]
            return tree.rebuild(value, chosen) if changed else value

        return pick_items

    def _tries(self, guess: Guess) -> bool:
        return self._guess is not None and self._guess >= guess

    def _unmarked_tensor(self, tensor: Tensor, depth: int) -> _Pick | None:
        dim, size = self.batch_dim, _size(tensor, self.batch_dim)
        if self._guess is None or size == self._rows:
            return self._picker(tensor, dim, size, depth)
        if self._tries(Guess.FLATTENED) and size > 0 and not size % self._rows:
            return self._picker(tensor, dim, size, depth)
        if self._tries(Guess.ANY_DIM) and self._rows in tensor.shape:
            return self._picker(tensor, tensor.shape.index(self._rows), self._rows, depth)
        self._dims[id(tensor)] = None
        return None

    def _marked(self, marker: Marker) -> _Pick:
        value = marker.tensor
        if isinstance(marker, PreChunked):
            self._pre_chunked.append(marker)
            return [_unmarked(part, self._dims) for part in value].__getitem__
        if isinstance(marker, NoChunk):
            whole = _unmarked(value, self._dims)
            _set_dims(self._dims, tree.tensors(whole, objects=False), None)
            return lambda _: whole
        if marker.dim is not None and isinstance(value, Tensor):
            if _size(value, marker.dim) < 0:
                raise _no_dimension(value, marker.dim)
            return self._picker(value, marker.dim, _size(value, marker.dim), 0)
        return self._list(value)

    def _list(self, items: Sequence[Any]) -> _Pick:
        self._has_lists = True
        _set_dims(self._dims, tree.tensors(items, objects=False), None)
        return self._picker(items, None, len(items), 0)

    def _picker(self, value: Any, dim: int | None, rows: int, depth: int) -> _Pick:
        key, parts = (id(value), dim), self._parts
        self._found[key] = _Found(value, rows, depth)
        return lambda index: parts[key][index]

    def _leave_whole_what_disagrees(self) -> bool:
        """A read-only mapping or a pytree class may hold settings, and not the batch."""
        if not self._optional or len({each.rows for each in self._found.values()}) < 2:
            return False
        held = {id(v): set(map(id, tree.tensors(v, objects=False))) for v in self._optional}
        inside = set().union(*held.values())
        outside = {each.rows for (key, _), each in self._found.items() if key not in inside}
        odd = {key for (key, _), each in self._found.items() if each.rows not in outside}
        disagreeing = {key for key, tensors in held.items() if outside and tensors & odd}
        self._skipped |= disagreeing
        return bool(disagreeing)

    # Cutting it.

    def _cut(self, chunks: int, same_rows: bool) -> list[int]:
        totals = [each.rows for each in self._found.values()]
        if chunks == 1 or not totals:
            self._cut_to(lambda _: [0])
            return [next((rows for rows in totals if rows >= 0), 1)]
        self._check_dims()
        sizes = {rows: cutting.chunk_sizes(rows, chunks) for rows in set(totals)}
        if len(sizes if same_rows else set(map(len, sizes.values()))) > 1:
            raise self._disagreement()
        self._cut_to(sizes.__getitem__)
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
            [cutting.count_rows(_unmarked(p, {}), self.batch_dim, self._dims) for p in m.pieces]
            for m in self._pre_chunked
        ]
        totals = [each.rows for each in self._found.values()]
        if count == 1 or not totals:
            self._cut_to(lambda _: [0])
            return next(([n or 0 for n in rows] for rows in given if None not in rows), [1] * count)
        self._check_dims()
        if len(set(totals)) > 1:
            raise self._disagreement()
        sizes = cutting.sizes_like(given, totals[0])
        self._cut_to(lambda _: sizes)
        return sizes

    def _cut_to(self, sizes_for: Callable[[int], list[int]]) -> None:
        for key, (value, rows, _) in self._found.items():
            sizes = sizes_for(rows)
            self._set_parts(key, [value] if len(sizes) == 1 else cutting.cut(value, sizes, key[1]))

    def _set_parts(self, key: _Key, parts: Sequence[Any]) -> None:
        self._parts[key] = parts
        if key[1] not in (None, self.batch_dim):
            _set_dims(self._result.dims, parts, key[1])

    def _check_dims(self) -> None:
        for (_, dim), (value, rows, _) in self._found.items():
            if rows < 0:
                raise _no_dimension(value, dim)

    def _disagreement(self) -> ValueError:
        sizes = dict.fromkeys(
            f"{rows} (a {type(value).__name__})"
            if dim is None
            else f"{rows} (dimension {dim} of shape {tuple(value.shape)})"
            for (_, dim), (value, rows, _) in self._found.items()
        )
        return ValueError(
            f"The inputs disagree on the batch size: {', '.join(sizes)}.\n{_HOW_TO_SPLIT}"
        )


def _no_dimension(tensor: Tensor, dim: int | None) -> ValueError:
    return ValueError(
        f"A tensor of shape {tuple(tensor.shape)} has no dimension {dim} to split.\n{_HOW_TO_SPLIT}"
    )


def _size(tensor: Tensor, dim: int) -> int:
    return tensor.size(dim) if -tensor.dim() <= dim < tensor.dim() else -1


def _set_dims(dims: Dims, tensors: Iterable[Tensor], dim: int | None) -> None:
    dims.update(dict.fromkeys(map(id, tensors), dim))


def _unmarked(value: Any, dims: Dims) -> Any:
    """``value`` is not to be split, so the markers in it only tell ``dims`` where its batch is."""

    def unwrap(leaf: Any) -> Any:
        if isinstance(leaf, PreChunked):
            raise ValueError("PreChunked cannot be inside another marker. Put it outermost.")
        if not isinstance(leaf, Marker):
            return leaf
        _set_dims(dims, tree.tensors(leaf.tensor, objects=False), leaf.dim)
        return leaf.tensor

    return tree.map_leaves(unwrap, value, objects=False)
