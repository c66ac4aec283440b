"""What is known of the tensors that one micro-batch's loss is made from."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch.recording import operators
from pipe_adapter.batch.recording.lineage import Node, Source, Step, Term, find
from pipe_adapter.batch.torch_losses import zero_if_empty


class Record:
    def __init__(self, rows: int, batch_dim: int) -> None:
        self.rows = rows
        self.terms: list[Term] = []
        self.has_read_a_size = False
        self.has_shifted_labels = False
        self.may_hold_nan = False
        self.selections: dict[int, tuple[Callable[[], Any], Tensor]] = {}
        """For a tensor whose length depends on the data: the mask that chose it, or its like."""
        self._batch_dim = batch_dim
        self._nodes: dict[int, tuple[Callable[[], Any], int, Node]] = {}

    def node(self, tensor: Any) -> Node | None:
        entry = self._nodes.get(id(tensor))
        if entry is None or entry[0]() is not tensor or entry[1] != torch_compat.version(tensor):
            return None
        return entry[2]

    def follow(self, tensor: Tensor, node: Node) -> None:
        self._nodes[id(tensor)] = weakref.ref(tensor), torch_compat.version(tensor), node

    def forget(self, tensor: Tensor) -> None:
        self._nodes.pop(id(tensor), None)

    def select(self, tensor: Tensor, basis: Tensor) -> None:
        self.selections[id(tensor)] = weakref.ref(tensor), basis

    def may_change(self) -> bool:
        """Whether a mean of nothing can be made 0 now. A recomputation would not do the same."""
        try:
            with torch.autograd.graph.disable_saved_tensors_hooks("probe"):
                return True
        except RuntimeError:
            self.may_hold_nan = True
            return False

    # What the recorder tells it.

    def alias(self, tensor: Tensor, original: Tensor) -> None:
        if (node := self.node(original)) is not None:
            self.follow(tensor, node)

    def move(self, tensor: Tensor, copy: Tensor) -> None:
        """``tensor`` is about to be overwritten, so its node takes ``copy``."""
        if (node := self.node(tensor)) is not None:
            self.follow(copy, node)
            self.forget(tensor)  # In compiled code its version does not change.
            if node.value is tensor:
                node.value = copy

    def loss(
        self, result: Tensor, reduction: str, shape: Any, target: Any, counter: Any, count: Any
    ) -> None:
        labels = self.node(target)
        is_sum = reduction == "sum" or (
            reduction == "batchmean" and not self._starts_with_batch(shape, labels)
        )
        term = self._term(result, is_sum=is_sum, by_torch=True, size=torch.Size(shape).numel())
        term.some_rows = labels is not None and labels.some_rows
        if counter is not None:
            function, arguments = counter
            arguments = self._nodes_for(arguments)
            if isinstance(labels, Step) and labels.name == "masked" and labels is arguments[0]:
                whole, mask = labels.args  # Selecting again would wait for the GPU again.
                arguments = (whole, *arguments[1:], mask)
            term.count = Step(count, "sum", function, arguments, {})

    def step(
        self, name: str, function: Any, args: Any, kwargs: Any, result: Any, tracked: bool
    ) -> None:
        first: Any = args[0] if args else None
        if name in ("getitem", "masked_select") and len(args) == 2 and _is_mask(args[1]):
            self.select(result, args[1])
            name = "masked"
        tensors = find(Tensor, (*args, *kwargs.values()))
        nodes = [self.node(tensor) for tensor in tensors]
        if any(node is not None and node.has_terms for node in nodes):
            is_new = isinstance(result, Tensor) and result is not first
            if tracked and is_new and name in operators.FOR_SCALARS:
                self.follow(result, self._step(result, name, function, args, kwargs))
        elif any(nodes) and all(map(_fits_labels, tensors, nodes)):
            results = enumerate(result) if isinstance(result, tuple) else [(None, result)]
            for item, tensor in results:
                if isinstance(tensor, Tensor) and tensor is not first:
                    value = None if tensor.dim() else tensor
                    step = self._step(value, name, function, args, kwargs)
                    self.follow(tensor, operators.label_step(step, first, tensor, item))
            if name in operators.SHIFTS:
                self.has_shifted_labels |= name != "getitem" or result.numel() != first.numel()
        elif name in ("sum", "mean") and tracked and _is_real_scalar(result):
            self._term(result, is_sum=name == "sum", by_torch=False, size=tensors[0].numel())
            if name == "mean" and self.selections:
                self.count_selection(result, tensors)

    def pass_on_selection(self, args: Any, result: Any) -> None:
        if isinstance(result, Tensor) and result.dim() and id(result) not in self.selections:
            for tensor in args:
                basis = self._basis(tensor)
                if basis is not None and tensor.shape[0] == result.shape[0]:
                    self.select(result, basis)
                    return

    def count_selection(self, result: Tensor, tensors: Any) -> None:
        """If the mean ``result`` is over a selection, it divided by the number selected."""
        term = self.node(result)
        bases = [basis for basis in map(self._basis, tensors) if basis is not None]
        if bases and isinstance(term, Term) and not term.only_sums:
            basis = next(filter(self.node, bases), bases[0])
            count = _number_selected(basis)
            term.count = Step(count, "sum", _number_selected, self._nodes_for((basis,)), {})
            term.some_rows |= term.count.some_rows
            if self.may_change():
                self.follow(zero_if_empty(result, count), term)

    def _basis(self, tensor: Any) -> Tensor | None:
        entry = self.selections.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def _term(self, result: Tensor, *, is_sum: bool, by_torch: bool, size: int) -> Term:
        term = Term(result, is_sum=is_sum, by_torch=by_torch, size=size)
        self.terms.append(term)
        self.follow(result, term)
        return term

    def _step(self, value: Any, name: str, function: Any, args: Any, kwargs: Any) -> Step:
        named = {key: self._nodes_for(argument) for key, argument in kwargs.items()}
        step = Step(value, name, function, self._nodes_for(args), named)
        step.after_size = self.has_read_a_size
        return step

    def _nodes_for(self, value: Any) -> Any:
        if type(value) in (tuple, list):
            return type(value)(map(self._nodes_for, value))
        if not isinstance(value, Tensor):
            return value
        if (node := self.node(value)) is None:
            node = Node(value)
            if not value.dim():
                self.follow(value, node)  # It may be overwritten later.
        return node

    def _starts_with_batch(self, shape: tuple[int, ...], target: Node | None) -> bool:
        if target is not None and target.dim is not None:
            return target.dim == 0
        dim = self._batch_dim
        if not dim or not -len(shape) <= dim < len(shape) or shape[dim] != self.rows:
            return True
        return len(shape) < 3 and not shape[0] % max(self.rows, 1)


def _fits_labels(tensor: Tensor, node: Node | None) -> bool:
    """Whether labels are still labels beside ``tensor``, which is then taken to be a constant."""
    if tensor.requires_grad:
        return False
    if node is not None:
        return isinstance(node, Source | Step) or not tensor.dim()
    return not (tensor.dim() and tensor.is_floating_point())


def _is_mask(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bool and value.dim() > 0


def _number_selected(basis: Tensor) -> Tensor:
    if basis.dtype == torch.bool:
        return basis.sum()
    return torch.full((), len(basis), device=basis.device)


def _is_real_scalar(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.dim() and not torch_compat.is_traced(value)
