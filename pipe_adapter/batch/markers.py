"""Wrappers with which the caller says how a value is split."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


class Marker:
    __slots__ = ("dim", "tensor")  # Pickles hold these names, though it need be no tensor.

    def __init__(self, value: Any, dim: int | None) -> None:
        if isinstance(value, Marker):
            raise TypeError(
                f"{type(self).__name__} cannot wrap a {type(value).__name__}. Use one of the two."
            )
        self.tensor = value
        self.dim = dim

    def __repr__(self) -> str:
        dim = "" if self.dim is None else f", {self.dim}"
        return f"{type(self).__name__}({self.tensor!r}{dim})"


class NoChunk(Marker):
    """Give every micro-batch the whole of a value, such as an attention mask."""

    __slots__ = ()

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor, None)


class Chunk(Marker):
    """Split a tensor on ``dim`` instead of ``batch_dim``, or a list that has an item a row."""

    __slots__ = ()

    def __init__(
        self, tensor: Tensor | list[Any] | tuple[Any, ...], dim: int | None = None
    ) -> None:
        super().__init__(tensor, dim)
        if isinstance(tensor, Tensor):
            if not isinstance(dim, int):
                raise TypeError(
                    f"Chunk's dim must be an int for a tensor, as in Chunk(x, 1), not {dim!r}."
                )
        elif not isinstance(tensor, list | tuple) or hasattr(tensor, "_fields"):
            raise TypeError(
                f"Chunk takes a tensor, or a list or tuple with an item for each row, not a "
                f"{type(tensor).__name__}.\nCut it yourself, and pass PreChunked(the_parts)."
            )
        elif dim not in (None, 0):
            raise ValueError(f"A list has no dimension {dim!r} to split. Use Chunk(the_list).")


class PreChunked(Marker):
    """A value that is already cut: ``pieces[i]`` goes to micro-batch ``i``, as it is.

    Its length is the number of micro-batches, whatever the pipe's ``chunks`` is.
    """

    __slots__ = ()

    def __init__(self, pieces: Iterable[Any]) -> None:
        if isinstance(pieces, Tensor | dict | str) or not isinstance(pieces, Iterable):
            raise TypeError(
                "PreChunked takes a list with a value for each micro-batch, such as "
                f"x.split([3, 5]), not a {type(pieces).__name__}."
            )
        super().__init__(list(pieces), None)
        if not self.pieces:
            raise ValueError("PreChunked needs at least one micro-batch, but its list is empty.")

    @property
    def pieces(self) -> list[Any]:
        return self.tensor

    def __len__(self) -> int:
        return len(self.pieces)
