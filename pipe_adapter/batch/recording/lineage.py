"""How a tensor was made from the batch's tensors or from losses, so that it can be made again."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

from torch import Tensor

T = TypeVar("T")
Change = Callable[[Tensor], Tensor]

_order = itertools.count()
_NOTHING: frozenset[Hashable] = frozenset()


class Node:
    """A tensor that is followed. On its own, this class is a constant."""

    operands: tuple["Node", ...] = ()
    sources: frozenset[Hashable] = _NOTHING
    """The places in the batch that it comes from, of those that differ between micro-batches."""
    dim: int | None = None
    """Where it has the batch, if that is known."""
    some_rows = False
    """Whether it is about only some of the micro-batch's rows, as in a loop over them."""
    has_terms = False
    """Whether a :class:`Term` went into it."""
    has_torch_loss = False
    only_sums = False

    def __init__(self, value: Tensor | None) -> None:
        self.value = value
        self.order = next(_order)


class Source(Node):
    """One of the batch's tensors, at ``place`` in every micro-batch."""

    def __init__(
        self, value: Tensor, place: tuple[Hashable, int], dim: int | None, *, whole: bool
    ) -> None:
        super().__init__(value)
        self.place = place
        self.dim = dim
        if not whole:
            self.sources = frozenset([place])
            self.some_rows = dim is None and value.dim() > 0  # An item of a Chunk(list).


class Term(Node):
    """A scalar that adds up or averages many values: one of torch's losses, a sum or a mean."""

    has_terms = True

    def __init__(self, value: Tensor, *, is_sum: bool, by_torch: bool, size: int) -> None:
        super().__init__(value)
        self.only_sums = is_sum
        self.has_torch_loss = by_torch
        self.size = size
        self.count: Node | None = None
        """What a mean divided by, where that depends on the data."""


class Step(Node):
    """The result of ``function``. Among its arguments, nodes stand for tensors."""

    def __init__(
        self,
        value: Tensor | None,
        name: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        super().__init__(value)
        self.name = name
        self.function = function
        self.args = args
        self.kwargs = kwargs
        self.after_size = False
        """Whether a tensor's size had been read, so that a number in ``args`` may be one."""
        self.operands = tuple(find(Node, (*args, *kwargs.values())))
        with_terms = [node for node in self.operands if node.has_terms]
        if with_terms:
            self.has_terms = True
            self.has_torch_loss = any(node.has_torch_loss for node in with_terms)
            self.only_sums = all(node.only_sums for node in with_terms)
        else:
            self.sources = _NOTHING.union(*(node.sources for node in self.operands))
            self.some_rows = any(node.some_rows for node in self.operands)


def find(kind: type[T], arguments: Iterable[Any]) -> list[T]:
    """The instances of ``kind`` among an operator's arguments, also in their tuples and lists."""
    found = []
    for argument in arguments:
        if isinstance(argument, kind):
            found.append(argument)
        elif type(argument) in (tuple, list):
            found += find(kind, argument)
    return found


def ancestors(node: Node) -> list[Node]:
    """``node`` and all that went into it, each after its operands."""
    if not node.operands:
        return [node]
    found, waiting = {node}, [node]
    while waiting:
        new = set(waiting.pop().operands) - found
        found |= new
        waiting += new
    return sorted(found, key=lambda other: other.order)


def replay(nodes: Iterable[Node], changes: Iterable[tuple[Node, Change]]) -> Tensor:
    """Make the last of ``nodes`` again, with some of them changed by a function of their value."""
    values: dict[Node, Any] = {}
    changes_of = defaultdict(list)
    for node, change in changes:
        changes_of[node].append(change)

    for node in nodes:
        if isinstance(node, Step) and (
            node.value is None or any(operand in values for operand in node.operands)
        ):
            kwargs = {name: _filled(argument, values) for name, argument in node.kwargs.items()}
            values[node] = node.function(*_filled(node.args, values), **kwargs)
        for change in changes_of.get(node, ()):
            values[node] = change(_filled(node, values))
    return _filled(node, values)


def _filled(argument: Any, values: dict[Node, Any]) -> Any:
    if isinstance(argument, Node):
        return values.get(argument, argument.value)
    if type(argument) in (tuple, list):
        return type(argument)([_filled(item, values) for item in argument])
    return argument
