"""The loss on the last stage's rank, also where it needs the whole batch.

Such a loss takes two passes through the schedule, with the same random numbers. The first keeps
only the outputs, and has nothing to do in backward. The loss is then taken once, and the second
pass starts each micro-batch's backward from its share of the outputs' gradient.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossOptions, LossRule, NeedsWholeBatch, backward_whole
from pipe_adapter.batch.microbatch import Split, join_for_loss
from pipe_adapter.batch.weighing import BatchLoss, LossCheck, ReplicaGroup
from pipe_adapter.distributed import control
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.exact.kinds import kind_of
from pipe_adapter.exact.loss_check import check_loss
from pipe_adapter.exact.verdict import Verdict


@dataclass(frozen=True)
class RankVerdict(Verdict):
    loss_reason: str | None = None
    """Why ``loss_fn`` needs the whole batch, though the model may be split."""


class RankLoss(BatchLoss):
    """Follows the ranks' ``verdict``. If that says nothing of ``loss_fn``, it is checked alone."""

    def __init__(
        self,
        batch: Split,
        checks: DeviceChecks,
        options: LossOptions,
        comm: Communicator,
        verdict: RankVerdict,
    ) -> None:
        replicas = None
        if comm.dp_ranks[1:] and comm.rank == comm.rank_of(-1):
            add_up = partial(dist.all_reduce, group=comm.dp_group)
            replicas = ReplicaGroup(len(comm.dp_ranks), comm.device, add_up)
        rule: LossRule | LossCheck | None = None
        if verdict.findings is not None and verdict.loss_reason is None:
            rule = verdict.findings.loss
        elif options.loss_fn is not None:
            rule = self._check_loss
        elif verdict.reason and batch.pieces[0][1].get("num_items_in_batch") is not None:
            rule = LossRule("sum")  # That count is of all replicas, whose losses Trainer adds up.
        # The replicas of a coupled model see their own batches alone, as under DDP.
        is_strict = verdict.reason is None or len(batch.pieces) > 1
        super().__init__(batch, checks, options, rule, is_strict=is_strict, replicas=replicas)
        self.needs_check = callable(self._rule) and verdict.loss_reason is None
        self.verdict: LossRule | str | None = verdict.loss_reason if callable(self._rule) else None
        """The rule of ``loss_fn``, or why it needs the whole batch. Set it to skip the check."""
        self.is_certain = True
        self._comm, self._device = comm, comm.device
        self._outputs: dict[int, Any] = {}
        self._whole: Tensor | None = None

    @property
    def kind_of_target(self) -> Hashable:
        return kind_of(self._batch.pieces[0][2], -1), self.is_ragged

    def _check_loss(self, *given: Any) -> LossRule:
        if self.verdict is None:
            try:
                self.verdict = check_loss(self.options, [self._device], *given)
            except NeedsWholeBatch as refusal:
                self.verdict, self.is_certain = refusal.reason, refusal.is_certain
            if self._replicas is not None and self._replicas.average(isinstance(self.verdict, str)):
                self.verdict = self.verdict if isinstance(self.verdict, str) else _OTHER_REPLICA
        if isinstance(self.verdict, str):
            raise NeedsWholeBatch(self.verdict)
        return self.verdict

    def roots(self, index: int, output: Any, target: Any) -> list[tuple[Tensor, Tensor | None]]:
        if self._whole is not None:
            leaves = tree.tensors(self._outputs.pop(index))
            pairs = zip(tree.tensors(output), leaves, strict=True)
            size = 1 if self._replicas is None else self._replicas.size
            return [(root, leaf.grad * size) for root, leaf in pairs if leaf.grad is not None]
        try:
            return super().roots(index, output, target)
        except NeedsWholeBatch:
            if not isinstance(self.verdict, str):
                raise
        self._outputs[index] = tree.map_tensors(_as_leaf, output)
        return []

    def take_whole(self, check_leaf: Callable[[Tensor], None]) -> None:
        """Between the passes: take the loss of all replicas' outputs, and their gradients."""
        assert isinstance(self.verdict, str) and self.options.loss_fn is not None
        outputs = [self._outputs[index] for index in range(self.size)]
        targets = [target for _, _, target in self._batch.pieces]
        parts = [join_for_loss(self._batch, each, self.verdict) for each in (outputs, targets)]
        output, target = tree.map_tensors(lambda tensor: tensor.to(self._device), parts)
        if self._replicas is not None:
            found = self._from_replicas((sum(self._batch.rows), output, target))
            rows, *columns = zip(
                *tree.map_tensors(lambda t: t.to(self._device), found), strict=True
            )
            everyone = replace(self._batch, rows=list(rows))
            output, target = (join_for_loss(everyone, each, self.verdict) for each in columns)
        own, loss_fn = set(map(id, tree.tensors(outputs))), self.options.loss_fn

        def checked(output: Any, target: Any) -> Tensor:
            loss = loss_fn(output, target)
            for node in nodes_behind(tree.tensors(loss)):
                if hasattr(node, "variable") and id(node.variable) not in own:
                    check_leaf(node.variable)
            return loss

        self._whole = backward_whole(self.options._replace(loss_fn=checked), output, target)

    def _from_replicas(self, value: Any) -> list[Any]:
        """Each replica's ``value``; this one's as it is, and the others' detached."""
        sent = tree.map_tensors(lambda tensor: tensor.detach().cpu(), value)
        with self._comm.communicating():
            found = control.all_gather(sent, self._comm.dp_control)
        found[self._comm.replica] = value
        return found

    def total(self, device: torch.device) -> Tensor:
        return super().total(device) if self._whole is None else self._whole.to(device)


_OTHER_REPLICA = "loss_fn mixes the rows of another replica's batch"


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
