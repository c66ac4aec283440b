"""Walk an autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(
    outputs: Iterable[Tensor], stop: Iterable[Any] = (), last: type | None = None, since: int = 0
) -> Iterator[Any]:
    """The nodes that backward from ``outputs`` would run before it reaches those in ``stop``.

    It goes no further than the nodes of the autograd function ``last``, and leaves out those that
    this thread made before the sequence number ``since``.
    """
    seen: set[Any] = {None, *stop}
    waiting = [tensor.grad_fn for tensor in outputs]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and not (since and node._sequence_nr() < since):
            seen.add(node)
            yield node
            if last is None or not is_backward_of(node, last):
                waiting += [earlier for earlier, _ in node.next_functions]


def is_backward_of(node: Any, function: type) -> bool:
    return type(node).__name__ == f"{function.__name__}Backward"
