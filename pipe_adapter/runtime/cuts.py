"""``train_step`` cuts the autograd graph between stages. Refuse what a cut would get wrong."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils.graph import is_backward_of, nodes_behind
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import NeedsWholeBatch
from pipe_adapter.runtime.task import Task, current

USE_ONE_GRAPH = "use loss_fn(pipe(x), target).backward() on a Pipe, which keeps one graph"


class _Cut(NamedTuple):
    stage: int
    microbatch: int | None
    """None if all of the stage's tasks use the leaf."""
    source: Tensor | None
    """The tensor on the other side; None if that is in another process."""


def make_leaf(tensor: Tensor, stage: int, microbatch: int | None, source: Tensor | None) -> Tensor:
    """Make the detached ``tensor`` the leaf in which the stage's gradient for ``source`` ends."""
    vars(tensor)["pipe_cut"] = _Cut(stage, microbatch, source)
    return tensor.requires_grad_()


def mark_copy(undo: Undo, copy: Tensor, stage: int, source: Tensor) -> None:
    """In one graph, a stage's copy of ``source`` is a cut as far as a derivative by it goes."""
    undo.bind([(vars(copy), "pipe_cut", _Cut(stage, None, source))])


def release_source(leaf: Tensor) -> None:
    del vars(leaf)["pipe_cut"]


class Alias(torch.autograd.Function):
    """The same values, but no leaf."""

    @staticmethod
    def forward(ctx: Any, leaf: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        return gradient


def check_self_contained(
    task: Task, results: Iterable[Tensor], check_leaf: Callable[[Task, Tensor], None]
) -> None:
    """Refuse results that depend on another task. ``check_leaf`` judges leaves that are no cut."""
    for leaf in _leaves(nodes_behind(results)):
        if (cut := vars(leaf).get("pipe_cut")) is None:
            check_leaf(task, leaf)
        elif cut.stage != task.stage.index or cut.microbatch not in (None, task.index):
            raise side_channel_error(task)


def side_channel_error(task: Task) -> RuntimeError:
    return NeedsWholeBatch(
        f"In {task}, a layer or loss_fn uses a tensor that belongs to another stage or "
        "micro-batch and that did not come with the input, such as a side loss kept "
        "on a layer. train_step would pair it with the wrong micro-batch.\n"
        "Pass it along with the layers' outputs or as a skip connection, register a "
        "shared weight on each layer that uses it, give a penalty on all weights a "
        f"backward() of its own, or {USE_ONE_GRAPH}."
    )


def watch_derivatives(
    undo: Undo, task: Task, inputs: Any, report: Callable[[Tensor], None]
) -> None:
    """Report a derivative that a layer takes by one of ``inputs`` from which another was made.

    Such a derivative goes through the graph of earlier layers, which a cut leaves out.
    """

    def on_gradient(tensor: Tensor, _: Tensor) -> None:
        if current.task is not None and current.task.stage is task.stage:
            origin, others = _origin(tensor), (_origin(t) for t in tracked if t is not tensor)
            if any(other is None or _depends_on(other, origin) for other in others):
                report(tensor)

    tracked = [tensor for tensor in tree.tensors(inputs) if tensor.requires_grad]
    for tensor in tracked if len(tracked) > 1 else ():
        undo.later(tensor.register_hook(partial(on_gradient, tensor)).remove)


def refuse_derivative(task: Task, tensor: Tensor) -> None:
    raise NeedsWholeBatch(
        f"In {task}, a layer or loss_fn takes a derivative by a tensor of shape "
        f"{tuple(tensor.shape)} on which its other inputs may depend. That is a copy for this "
        "stage, so the part that goes through earlier ones would be missing.\n"
        "Put those layers in one stage, or use apply_pipeline and take it in the model's forward."
    )


def _origin(tensor: Tensor | None) -> Tensor | None:
    """What ``tensor`` is in the plain model, before any cuts; None if that is out of sight."""
    while tensor is not None:
        if is_backward_of(tensor.grad_fn, Alias):
            tensor = tensor.grad_fn.next_functions[0][0].variable  # type: ignore[union-attr]
        elif (cut := vars(tensor).get("pipe_cut")) is not None:
            tensor = cut.source
        else:
            break
    return tensor


def _depends_on(tensor: Tensor | None, origin: Tensor | None) -> bool:
    waiting, seen = [tensor], set()
    while waiting and origin is not None:
        if (tensor := waiting.pop()) is None or tensor is origin:
            return True
        if id(tensor) not in seen and tensor.grad_fn is not None:
            seen.add(id(tensor))
            nodes = list(nodes_behind([tensor]))
            if origin.grad_fn in nodes:
                return True
            waiting += map(_origin, _leaves(nodes))
    return False


def _leaves(nodes: Iterable[Any]) -> Iterator[Tensor]:
    return (node.variable for node in nodes if hasattr(node, "variable"))
