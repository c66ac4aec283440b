"""Find what a block puts into the containers that it is given, and repeat that on others.

Gemma 4's blocks hand keys and values on in a dict that all of them get. A block is profiled on
copies of its arguments, or not at all if an equal one was, so such writes count as its outputs.
"""

from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

from pipe_adapter.batch import tree

Writes = dict[int, dict[Any, Any]]
"""The new items of each container that changed, by its position among the call's containers."""


def call_on_copies(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, Writes]:
    """Return the result of ``function``, and what it wrote to its arguments' containers."""
    args, kwargs = tree.map_tensors(lambda tensor: tensor, (args, kwargs), fresh=True)
    before = list(_containers((args, kwargs)))
    output = function(*args, **kwargs)
    writes = {}
    for position, (container, old) in enumerate(before):
        items = tree.children(container) or {}
        if new := {k: item for k, item in items.items() if k not in old or old[k] is not item}:
            writes[position] = new
    return output, writes


def repeat_writes(writes: Writes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Make ``writes`` in arguments that have the same structure as those that showed them."""
    containers = [container for container, _ in _containers((args, kwargs))]
    for position, items in writes.items():
        container = containers[position]
        for key, item in items.items():
            if isinstance(container, list):
                container[key : key + 1] = [item]  # At the list's end, this appends.
            elif isinstance(container, MutableMapping):
                container[key] = item
            else:
                setattr(container, key, item)


def _containers(value: Any, parents: tuple[int, ...] = ()) -> Iterator[tuple[Any, dict[Any, Any]]]:
    """Each container in ``value``, with the items that it has now."""
    if id(value) not in parents and (items := tree.children(value)) is not None:
        yield value, items
        for item in items.values():
            yield from _containers(item, (*parents, id(value)))
