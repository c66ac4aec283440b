"""Make all the ranks of a ``DistributedPipe`` look like one process to ``Trainer``.

Every rank runs ``Trainer``'s loop on the same global batches, and sees the same losses and outputs.
So token counts, metrics, early stopping and the place in the data need no communication of their
own, and do not depend on the number of ranks. Only :class:`GlobalModel` knows of replicas.
"""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import convert_to_fp32, gather, send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossFn, LossOptions
from pipe_adapter.blocks.api import explain
from pipe_adapter.distributed import DistributedPipe

Inputs = dict[str, Any]
_IGNORED_LABEL = -100


def broadcast(value: Any, source: int = 0) -> Any:
    """Return the value that the rank ``source`` has. Its tensors must be on the CPU."""
    box = [value]
    dist.broadcast_object_list(box, source)
    return box[0]


class GlobalAccelerator(Accelerator):
    """An accelerator that neither shards nor gathers, since each rank has the global batch."""

    num_processes = 1
    dispatch_batches = False
    pipe: DistributedPipe

    def prepare_data_loader(self, data_loader: DataLoader, device_placement: Any = None) -> Any:
        return super().prepare_data_loader(data_loader, device_placement=False)

    def gather(self, tensor: Any) -> Any:
        return tensor

    def pad_across_processes(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> nn.Module:
        inner = model.plain if isinstance(model, GlobalModel) else model
        return super().unwrap_model(inner, *args, **kwargs)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Tensor:
        return self.pipe.clip_grad_norm_(max_norm, norm_type)


class GlobalModel(nn.Module):
    """Runs a global batch on all replicas, each on its own rows, and joins their results.

    Args:
        plain: The model that ``pipe`` was built from.
        shifts_labels: Whether the loss leaves out each row's first label.
    """

    plain: nn.Module

    def __init__(
        self, plain: nn.Module, pipe: DistributedPipe, accelerator: Any, *, shifts_labels: bool
    ) -> None:
        super().__init__()
        self.pipe = pipe
        vars(self)["plain"] = plain  # It is no child, as the pipe has the same parameters.
        self.returns_loss_only = False
        """Whether a forward may leave out the other replicas' outputs, which no one will read."""
        self._accelerator = accelerator
        self._shifts_labels = shifts_labels
        self._replicas = pipe.data_parallel
        self._width = dist.get_world_size() // self._replicas
        self._is_sum: dict[tuple[bool, bool], bool] = {}

    def forward(self, **inputs: Any) -> Any:
        """The plain model's output for the global batch, without gradients."""
        shares = self._shares(inputs)
        if len(shares) == 1:
            return self._evaluate(inputs)
        output = self._evaluate(shares[self.pipe.replica])
        loss = _loss_in(output)
        if loss is not None:
            loss = self._join_losses(self._gather(loss), shares, self._adds_up(inputs, None))
            if self.returns_loss_only:
                return {"loss": loss}
        own = send_to_device(output, "cpu")
        parts = [broadcast(own, replica * self._width) for replica in range(self._replicas)]
        return send_to_device(_join(parts, loss), self.pipe.device)

    def train_step(self, inputs: Inputs, loss_fn: LossFn | None, scale: float) -> Tensor:
        """Add the gradients of ``scale`` times the global batch's loss, and return that loss.

        Args:
            loss_fn: A function of the output and the labels, which the model then does not get.
        """
        shares = self._shares(inputs)
        is_shared = len(shares) > 1
        is_sum = self._replicas > 1 and self._adds_up(inputs, loss_fn)
        if is_sum and not is_shared:
            scale /= self._replicas  # Every replica adds the whole batch's gradients.
        keywords, target = without_labels(shares[self.pipe.replica if is_shared else 0], loss_fn)
        with self._accelerator.autocast():
            loss = self.pipe.train_step(
                **keywords, target=target, loss_fn=loss_fn, loss_scale=scale
            )
        if self._replicas == 1:
            return loss
        # A loss_fn that mixes rows is taken once, on the rows of all replicas.
        may_be_global = loss_fn is not None and explain(self.pipe).reason is not None
        if may_be_global and not is_shared:
            raise RuntimeError(
                f"A batch has fewer rows than the {self._replicas} replicas, and its loss needs "
                "the whole batch.\nPass dataloader_drop_last=True."
            )
        losses = self._gather(loss)
        if not is_shared or (may_be_global and bool((losses == loss).all())):
            return loss
        return self._join_losses(losses, shares, is_sum)

    def _evaluate(self, inputs: Inputs) -> Any:
        with torch.no_grad(), self._accelerator.autocast():
            output = self.pipe(**inputs)
        return convert_to_fp32(output) if self._accelerator.native_amp else output

    def _shares(self, inputs: Inputs) -> list[Inputs]:
        """Each replica's rows. A batch with too few rows is one share, which all replicas run."""
        if self._replicas == 1 or (rows := _count_rows(inputs)) < self._replicas:
            return [inputs]
        indices = torch.arange(rows).tensor_split(self._replicas)
        return [_select(inputs, index.tolist()) for index in indices]

    def _adds_up(self, inputs: Inputs, loss_fn: LossFn | None) -> bool:
        """Whether the loss is a sum over rows, and not a mean.

        Some models divide a sum by ``num_items_in_batch`` and others ignore that keyword, so this
        tries it out: a sum doubles when a row is repeated.
        """
        kind = loss_fn is None, "num_items_in_batch" in inputs
        if kind not in self._is_sum:
            row = int(self._weights(inputs).argmax())
            was_training = self.pipe.training
            self.pipe.eval()
            try:
                once, twice = (self._loss(_select(inputs, [row] * n), loss_fn) for n in (1, 2))
            finally:
                self.pipe.train(was_training)
            is_sum, is_certain = broadcast((abs(twice) > 1.5 * abs(once), abs(once) > 0))
            if not is_certain:  # The loss is 0 or NaN.
                return is_sum
            self._is_sum[kind] = is_sum
        return self._is_sum[kind]

    def _loss(self, inputs: Inputs, loss_fn: LossFn | None) -> float:
        keywords, target = without_labels(inputs, loss_fn)
        with torch.no_grad():
            return float(LossOptions(loss_fn).loss_of(self._evaluate(keywords), target))

    def _weights(self, inputs: Inputs) -> Tensor:
        """What each row counts for in a mean: its labels that are not ignored, or else 1."""
        labels = inputs.get("labels")
        if not isinstance(labels, Tensor):
            return torch.ones(_count_rows(inputs))
        labels = labels[..., 1:] if self._shifts_labels else labels
        return labels.ne(_IGNORED_LABEL).reshape(len(labels), -1).sum(1)

    def _gather(self, loss: Tensor) -> Tensor:
        return gather(loss.float().reshape(1))[:: self._width]

    def _join_losses(self, losses: Tensor, shares: list[Inputs], is_sum: bool) -> Tensor:
        if is_sum:
            return losses.sum()
        weights = torch.stack([self._weights(share).sum() for share in shares]).to(losses)
        return (losses.masked_fill(weights == 0, 0) * weights).sum() / weights.sum()


def without_labels(inputs: Inputs, loss_fn: LossFn | None) -> tuple[Inputs, Any]:
    """The model's keywords and the target. With a ``loss_fn``, the labels are the target."""
    keywords = dict(inputs)
    return keywords, None if loss_fn is None else keywords.pop("labels", None)


def _has_rows(value: Any) -> bool:
    return value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)


def _count_rows(inputs: Inputs) -> int:
    rows = next(len(value) for value in inputs.values() if _has_rows(value))
    for name, value in inputs.items():
        if isinstance(value, Mapping) or (_has_rows(value) and len(value) != rows):
            raise ValueError(
                f"Replicas share a batch out by rows, but {name!r} does not have its {rows} rows "
                "on dimension 0.\nUse a collator that pads, or leave data_parallel out."
            )
    return rows


def _select(inputs: Inputs, rows: list[int]) -> Inputs:
    def select(value: Any) -> Any:
        return value[rows] if isinstance(value, Tensor) else [value[row] for row in rows]

    return {name: select(value) if _has_rows(value) else value for name, value in inputs.items()}


def _loss_in(output: Any) -> Tensor | None:
    first = output.get("loss") if isinstance(output, Mapping) else output[0]
    return first if isinstance(first, Tensor) and first.dim() == 0 else None


def _join(outputs: list[Any], loss: Tensor | None) -> Any:
    """Concatenate the replicas' outputs. Scalars other than the loss are averaged."""
    own_loss = _loss_in(outputs[0])
    columns = {id(parts[0]): parts for parts in zip(*map(tree.tensors, outputs), strict=True)}

    def join(first: Tensor) -> Any:
        if first is own_loss:
            return loss
        parts = columns[id(first)]
        return torch.cat(parts) if first.dim() else sum(parts) / len(parts)

    return tree.map_tensors(join, outputs[0])
