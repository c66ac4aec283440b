"""Cut a packed row between its documents.

Padding-free training puts all documents in one row, and marks where each starts::

    input_ids      a a a b b c c c c          a a a b b      c c c c
    position_ids   0 1 2 0 1 0 1 2 3    ->    0 1 2 0 1      0 1 2 3
    cu_seq_lens_q  0 3 5 9                    0 3 5          0 4

Whether the model keeps the documents apart is for the check to find out.
"""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Batch, Guess, Split

_OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")
_LONGEST = ("max_length_q", "max_length_k", "max_seqlen")

_Span = tuple[int, int]
"""A first token, and the one after the last."""


def read_call(
    args: Any, kwargs: Mapping[str, Any], target: Any = None, *, is_checked: bool
) -> Batch:
    """The batch of a call: a :class:`PackedRow` if it is one, and if the check is to follow."""
    value, given = (args, kwargs, target), (*args, *kwargs.values(), target)
    # A cache, a marker or any other object may hold something that goes with the tokens.
    if is_checked and all(isinstance(each, tree.ATOMS) for each in given):
        inputs = [each for each in given if isinstance(each, Tensor) and each.dim() > 1]
        if inputs and len(inputs[0]) == 1:
            offsets = _find_offsets(kwargs)
            bounds = _possible_cuts(offsets, (kwargs.get("labels"), target))
            if len(bounds) > 2:
                return PackedRow(value, offsets, bounds)
    return Batch(value, 0)


class PackedRow(Batch):
    """A batch whose "rows" are the documents of one row. Its micro-batches count their tokens.

    Args:
        value: A call's ``(inputs, keywords, target)``.
        offsets: Where each document starts, and where the last one ends.
        bounds: Those of the offsets at which the row may be cut, with both ends.
    """

    def __init__(self, value: Any, offsets: Sequence[int], bounds: Sequence[int]) -> None:
        super().__init__(value, 0)
        self._offsets, self._bounds = offsets, bounds
        self.rows = len(bounds) - 1

    def count(self, chunks: int) -> int:
        return min(chunks, self.rows)

    def guessed(self, guess: Guess) -> Batch:
        return self

    def like(self, value: Any, guess: Guess) -> Batch:
        return PackedRow(value, self._offsets, self._bounds)

    def split(self, chunks: int, *, same_rows: bool = True) -> Split:
        """Cut the row into parts of about equal tokens."""
        if chunks == 1:
            return super().split(1)
        bounds, cuts = self._bounds, [0]
        for left in range(self.count(chunks), 1, -1):
            goal = bounds[cuts[-1]] + (bounds[-1] - bounds[cuts[-1]]) / left
            stops = range(cuts[-1] + 1, self.rows - left + 2)
            cuts.append(min((abs(bounds[stop] - goal), stop) for stop in stops)[1])
        spans = [[(bounds[start], bounds[stop])] for start, stop in pairwise([*cuts, self.rows])]
        return self._of_spans(spans)

    def take(self, groups: Sequence[Sequence[int]]) -> Split:
        spans = list(pairwise(self._bounds))
        return self._of_spans([[spans[row] for row in group] for group in groups])

    def _of_spans(self, groups: Sequence[Sequence[_Span]]) -> Split:
        tokens = [sum(stop - start for start, stop in spans) for spans in groups]
        result = Split([], tokens, {}, batch_dim=1, is_packed=True)
        for spans in groups:

            def cut(tensor: Tensor, spans: Sequence[_Span] = spans) -> Tensor:
                if (dim := _token_dim(tensor, self._bounds[-1])) is not None:
                    tensor = torch.cat([tensor.narrow(dim, a, b - a) for a, b in spans], dim)
                result.dims[id(tensor)] = dim
                return tensor

            args, kwargs, target = tree.map_tensors(cut, self.value, objects=False)
            result.pieces.append((args, kwargs | self._describe(kwargs, spans), target))
            result.dims.update({id(result.pieces[-1][1].get(name)): None for name in _OFFSETS})
        return result

    def _describe(self, kwargs: Mapping[str, Any], spans: Sequence[_Span]) -> dict[str, Any]:
        """The offsets and the longest length, for a row that is made of ``spans``."""
        offsets = self._offsets
        inside = (offsets[bisect_left(offsets, a) : bisect_left(offsets, b) + 1] for a, b in spans)
        lengths = [stop - start for each in inside for start, stop in pairwise(each)]
        found: dict[str, Any] = {
            name: kwargs[name].new_tensor([0, *accumulate(lengths)])
            for name in _OFFSETS
            if isinstance(kwargs.get(name), Tensor)
        }
        return found | {name: max(lengths) for name in _LONGEST if type(kwargs.get(name)) is int}


def _find_offsets(kwargs: Mapping[str, Any]) -> list[int]:
    """The offsets that all of the call's marks agree on; none if they differ or there are none."""
    given = {name: value for name, value in kwargs.items() if isinstance(value, Tensor)}
    # TRL fills the offsets up with empty documents.
    found = [sorted(set(given[name].flatten().tolist())) for name in _OFFSETS if name in given]
    for name in given.keys() & {"position_ids", "seq_idx"}:
        marks = given[name]
        if marks.dim() > 1 and marks.size(-2) == 1 < marks.size(-1):
            # With several planes of positions, as for images, the first one has the text's.
            row = marks.flatten(0, -2)[0].cpu()
            is_start = row.diff() != 0 if name == "seq_idx" else row[1:] == row.min()
            found.append([0, *(is_start.nonzero().flatten() + 1).tolist(), len(row)])
    return found[0] if found and all(each == found[0] for each in found) else []


def _possible_cuts(offsets: Sequence[int], targets: Sequence[Any]) -> list[int]:
    """Leave out the offsets at which a cut could change the loss, or would gain nothing."""
    if len(offsets) < 3:
        return []
    # Padding at the end has positions of 0, and so looks like documents of one token.
    starts = [start for start, stop in pairwise(offsets[1:]) if stop - start > 1]
    for labels in targets:
        is_of_tokens = isinstance(labels, Tensor) and labels.shape == (1, offsets[-1])
        if is_of_tokens and not labels.is_floating_point():
            # A first label that counts may be predicted from the end of the document before.
            values = labels[0].cpu()[starts].tolist()
            starts = [start for start, label in zip(starts, values, strict=True) if label < 0]
    return [0, *starts, offsets[-1]]


def _token_dim(tensor: Tensor, tokens: int) -> int | None:
    if tensor.shape[:2] == (1, tokens):
        return 1
    return 2 if tensor.shape[1:] == (1, tokens) else None
