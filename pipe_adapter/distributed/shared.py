"""Tensors whose gradient must be whole before they get it: tied, hooked, or the caller's own.

During a step the layers use a leaf in the place of each, which collects this rank's part.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import has_gradient_hooks, parameter_slots, version
from pipe_adapter._utils.undo import Binding
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.replicas import Gradients
from pipe_adapter.model.ties import shared_write_error
from pipe_adapter.runtime.shared import SharedTensors
from pipe_adapter.runtime.snapshot import equality
from pipe_adapter.runtime.transport import Transport

Reached = Mapping[str, bool]
"""The keys of the tensors that have a gradient on one rank, and whether each is sparse."""


class _Share(NamedTuple):
    key: str
    """The tensor's name on every rank."""
    tensor: Tensor
    leaf: Tensor
    group: Any
    """The ranks whose parts add up to its gradient; None for this rank alone."""


class RankTensors(SharedTensors):
    """Adds up gradients over the ranks of a replica, and then averages them over the replicas.

    Args:
        given: For a training step, the tensors of the batch. Every rank of the replica has them.
    """

    def __init__(
        self, transport: Transport, part: ModelPart, given: Sequence[Tensor] | None
    ) -> None:
        super().__init__(transport, cuts_graph=given is not None)
        self.reached_by_rank: Mapping[int, Reached] = {}
        """Set this from every rank's :meth:`reached`, before the gradients are reduced."""
        self._part = part
        self._ties = {tie.held_by(part.module): tie for tie in part.ties}
        # Tied ones first, since their holders must come to them in the same order.
        tied = {t: tie.names[0] for t, tie in self._ties.items() if isinstance(t, nn.Parameter)}
        self.keys: dict[Tensor, str] = tied | {
            p: name for name, p in part.module.named_parameters() if p not in tied
        }
        self._versions = {parameter: version(parameter) for parameter in self.keys}
        self._tied_buffers = {t: t.detach().clone() for t in self._ties if t not in tied}
        self._shares = {} if given is None else {id(s.tensor): s for s in self._share_out(given)}
        self._trained = set(map(id, self.keys)) - self._shares.keys()
        self._trained.update(id(share.leaf) for share in self._shares.values())

    def _share_out(self, given: Sequence[Tensor]) -> Iterator[_Share]:
        comm = self._part.comm
        for parameter, key in self.keys.items():
            tie = self._ties.get(parameter)
            if parameter.requires_grad and (tie or has_gradient_hooks(parameter)):
                yield _Share(key, parameter, self.get(parameter, comm.device), tie and tie.group)
        for index, tensor in enumerate(t for t in given if t.requires_grad):
            yield _Share(f"input {index}", tensor, self.get(tensor, comm.device), comm.pp_group)

    def bindings(self) -> Iterator[Binding]:
        """Put the leaves in the place of the layers' parameters."""
        for table in map(parameter_slots, self._part.module.modules() if self._shares else ()):
            for name, parameter in list(table.items()):
                if id(parameter) in self._shares:
                    yield table, name, self._shares[id(parameter)].leaf

    def is_trained(self, leaf: Tensor) -> bool:
        """Whether a gradient that reaches ``leaf`` will be passed on to all who need it."""
        return id(leaf) in self._trained

    def check_writes(self) -> None:
        """Refuse a forward's write to a tensor that has copies, since it would reach only one."""
        layers, ties = self._part.module, self._ties
        changed = [
            buffer
            for buffer, before in self._tied_buffers.items()
            if not equality(buffer, before) or ties[buffer].was_swapped(layers, before)
        ]
        with torch.no_grad():
            for buffer in changed:
                buffer.copy_(self._tied_buffers[buffer])
        for parameter, seen in self._versions.items():
            if version(parameter) == seen:
                continue
            if parameter in ties:
                changed.append(parameter)
            elif self._part.comm.dp_ranks[1:]:
                raise RuntimeError(
                    f"A forward writes to the parameter {self.keys[parameter]}, so the replicas "
                    "would drift apart.\nMake that change between steps, on every rank."
                )
        if changed:
            raise shared_write_error(ties[changed[0]].names[0])

    def reached(self) -> Reached:
        found = {key: tensor.grad for tensor, key in self.keys.items()}
        found |= {share.key: share.leaf.grad for share in self._shares.values()}
        return {key: gradient.is_sparse for key, gradient in found.items() if gradient is not None}

    def reduce_gradients(self) -> None:
        if not self._cuts_graph:
            return
        comm, by_rank = self._part.comm, self.reached_by_rank
        anywhere = {key for keys in by_rank.values() for key in keys}
        with comm.waiting_for_device():
            own, outside = self._add_up([by_rank[rank] for rank in comm.pp_ranks])
            self._part.replicas.reduce(own, {p for p, key in self.keys.items() if key in anywhere})
            self._part.align_copies()
        for tensor, gradient in outside.items():
            self.add_gradient(tensor, self.transport.send(gradient, tensor.device))

    def run_callers_backward(self) -> None:
        """Go on into the graph that the inputs came with. It may raise on this rank alone."""
        super().reduce_gradients()

    def _add_up(self, reached: Sequence[Reached]) -> tuple[Gradients, Gradients]:
        """The sums over this replica: those of the parameters, and those of the caller's."""
        parameters: Gradients = {}
        outside: Gradients = {}
        for key, tensor, leaf, group in self._shares.values():
            if not any(key in keys for keys in reached):
                continue
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                gradient = torch.zeros_like(leaf)
            if group is not None and group.size() > 1:
                gradient = gradient.to_dense().contiguous()
                dist.all_reduce(gradient, group=group)
                if all(keys.get(key, True) for keys in reached):
                    gradient = gradient.to_sparse(1)
            (parameters if tensor in self.keys else outside)[tensor] = gradient
        return parameters, outside
