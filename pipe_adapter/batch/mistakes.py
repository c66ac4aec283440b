"""Notice a batch that was probably not split as its owner meant."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from pipe_adapter._utils.errors import warn
from pipe_adapter.batch import caches, tree
from pipe_adapter.batch.markers import Marker

_DEPTH = 5  # How far to look into an object for tensors.
_MOST_CHANNELS = 4  # Of an image; also the most numbers in a tuple that may be a shape.


def warn_if_rows_go_whole(whole: Sequence[Any], rows: int, batch_dim: int, alone: bool) -> None:
    """``whole`` is what no marker covers, and is ``alone`` if no other input was split."""
    for value in whole:
        kind = type(value).__name__
        if isinstance(value, list | tuple) or hasattr(value, "__array_interface__"):
            if _has_an_item_a_row(value, rows):
                warn(
                    f"A {kind} is as long as the batch, but every micro-batch gets all of it. If "
                    "it has an item for each row, pass Chunk(list(it)); if not, NoChunk(it)."
                )
                return
        elif any(
            tensor.dim() and (alone or _has_rows(tensor, rows, batch_dim))
            for tensor in _tensors_within(value)
        ):
            warn(
                f"A {kind} seems to hold the batch's tensors, but only you can split it, so every "
                "micro-batch gets all of it. Cut it yourself and pass PreChunked(the_parts), or "
                "register its class with torch's pytree. If it is meant whole, pass NoChunk(it)."
            )
            return


def _has_an_item_a_row(value: Any, rows: int) -> bool:
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return False
    if not isinstance(value, list | tuple):
        return value.__array_interface__["shape"][:1] == (rows,)
    may_be_a_shape = (
        isinstance(value, tuple)
        and len(value) <= _MOST_CHANNELS
        and all(isinstance(item, int) for item in value)
    )
    return len(value) == rows and not may_be_a_shape and any(x is not None for x in value)


def warn_if_images(tensors: Sequence[Any]) -> None:
    """``tensors`` is a list whose items are all that gave the batch its size."""
    if not all(isinstance(t, Tensor) and t.dim() == 3 for t in tensors):
        return
    channels, heights, widths = map(set, zip(*(t.shape for t in tensors), strict=True))
    differing = (len(heights) > 1) + (len(widths) > 1)
    if max(channels) <= _MOST_CHANNELS and differing >= (1 if channels == {3} else 2):
        warn(
            "Each tensor in a list is split on its own, but these look like images of different "
            "sizes, so their channels are cut. If the list has an item for each row, pass "
            "Chunk(the_list); NoChunk(the_list) gives it whole, and a tuple is split as now."
        )


class KeywordWatch:
    """Catches layers that keep a micro-batch's tensors in a keyword, as in a key-value cache."""

    def __init__(self, given: Mapping[str, Any], pieces: Sequence[Mapping[str, Any]]) -> None:
        self._before = [
            (name, value, list(_tensors_within(value)))
            for name in given
            if not isinstance(given[name], (Marker, *tree.ATOMS))
            for value in {id(piece[name]): piece[name] for piece in pieces}.values()
            if not caches.is_cache(value)
        ]

    def check(self, rows: Sequence[int], batch_dim: int) -> None:
        for name, value, before in self._before:
            known = set(map(id, before))
            for tensor in _tensors_within(value):
                if id(tensor) not in known and any(_has_rows(tensor, n, batch_dim) for n in rows):
                    raise RuntimeError(
                        f"A layer stored a micro-batch's tensor in the keyword {name!r}, so it "
                        "does not hold what it would in the plain model, and micro-batches may "
                        "have read each other's.\nGive each its own with PreChunked([...]), or use "
                        "chunks=1. If they are meant to share it, pass NoChunk(it)."
                    )


def _has_rows(tensor: Tensor, rows: int, batch_dim: int) -> bool:
    shape = tensor.shape
    return shape[:1] == (rows,) or (
        -len(shape) <= batch_dim < len(shape) and shape[batch_dim] == rows
    )


def _tensors_within(value: Any) -> Iterator[Tensor]:
    level, seen = [value], set()
    for _ in range(_DEPTH):
        below: list[Any] = []
        for item in level:
            if isinstance(item, Tensor):
                yield item
            elif not (isinstance(item, tree.ATOMS) or callable(item) or id(item) in seen):
                seen.add(id(item))
                below += (tree.children(item, objects=False) or tree.attributes(item)).values()
        level = below
