"""Backward in two halves, for the zero-bubble schedule: inputs first, weights later.

torch's own split counts a weight twice if a stage uses it twice, and bypasses gradient hooks.

A *fork* is a node on the way to the inputs from which another way leads to weights alone. The
first half keeps the gradient that reaches each fork, and the second goes on from there::

    output -> addmm (fork) -> relu -> input
                `-> transpose -> weight
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter._utils.torch_compat import RESUMES_BACKWARD, run_backward

# These nodes can run only once, in a backward that goes all the way.
_INDIVISIBLE = ("CompiledFunctionBackward", "CheckpointFunctionBackward")


def backward_to_inputs(
    roots: Sequence[Tensor], gradients: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Callable[[], None]:
    """Give ``inputs`` their ``.grad``, and return what gives every other leaf its own."""
    if not inputs:
        return partial(run_backward, roots, gradients)
    if not RESUMES_BACKWARD:
        run_backward(roots, gradients)
        return lambda: None
    with torch.enable_grad():
        roots = [root.view_as(root) if root.is_leaf else root for root in roots]
    nodes = list(nodes_behind(roots))
    early, forks = _plan(nodes, [root.grad_fn for root in roots], inputs)
    if not forks or any(type(node).__name__ in _INDIVISIBLE for node in nodes):
        run_backward(roots, gradients)
        return lambda: None

    arrived: dict[Any, Any] = {}
    hooks = [fork.register_prehook(partial(arrived.__setitem__, fork)) for fork in forks]
    try:
        run_backward(roots, gradients, retain_graph=True, inputs=early)
    finally:
        for hook in hooks:
            hook.remove()

    def backward_to_weights() -> None:
        while arrived:
            fork, kept = arrived.popitem()
            _resume(fork, kept, forks[fork])
        roots.clear()  # Until now they kept the graph alive.

    return backward_to_weights


def _resume(fork: Any, kept: Sequence[Tensor | None], weights: list[Tensor]) -> None:
    present = {index: gradient for index, gradient in enumerate(kept) if gradient is not None}
    edges = [torch.autograd.graph.GradientEdge(fork, index) for index in present]
    # Hooks on the fork's outputs run again, but have had their effect already.
    with fork.register_prehook(lambda _: kept):
        run_backward(edges, present.values(), inputs=weights)


def _plan(
    nodes: list[Any], starts: list[Any], inputs: Sequence[Tensor]
) -> tuple[list[Tensor], dict[Any, list[Tensor]]]:
    """The leaves for the first half, and for each fork the leaves that only it leads to."""
    parents = defaultdict(list)
    for node in nodes:
        for child, _ in node.next_functions:
            parents[child].append(node)
    leaves = [node for node in nodes if hasattr(node, "variable")]
    wanted = set(map(id, inputs))
    early = {leaf for leaf in leaves if id(leaf.variable) in wanted}
    while True:
        on_the_way = _above(early, parents, stop=set())
        forks, more = defaultdict(list), set()
        for leaf in (leaf for leaf in leaves if leaf not in early):
            above = _above([leaf], parents, stop=on_the_way)
            fork, *others = above & on_the_way or [None]
            if fork is None or others or _is_opaque(fork) or (above - {fork}).intersection(starts):
                more.add(leaf)
            else:
                forks[fork].append(leaf.variable)
        if not more:
            return [leaf.variable for leaf in early], forks
        early |= more


def _above(nodes: Iterable[Any], parents: dict[Any, list[Any]], stop: set[Any]) -> set[Any]:
    """``nodes`` and all that lead to them, as far up as those in ``stop``."""
    found, waiting = set(), list(nodes)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += () if node in stop else parents[node]
    return found


def _is_opaque(node: Any) -> bool:
    """A custom function computes all its gradients each time that it runs."""
    return isinstance(node, torch.autograd.function.BackwardCFunction)
