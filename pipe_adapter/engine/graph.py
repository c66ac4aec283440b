"""Walk an autograd graph."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor


def nodes_behind(outputs: Iterable[Tensor], stop: Iterable[Any] = ()) -> Iterator[Any]:
    """The nodes that backward from ``outputs`` would run before it reaches those in ``stop``."""
    seen: set[Any] = {None, *stop}
    waiting = [tensor.grad_fn for tensor in outputs]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen:
            seen.add(node)
            yield node
            waiting += [earlier for earlier, _ in node.next_functions]
