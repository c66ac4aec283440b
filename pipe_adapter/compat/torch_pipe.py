"""``torch.distributed.pipeline.sync.Pipe``, which torch removed in 2.4."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.batch.joining import Dims
from pipe_adapter.batch.markers import NoChunk
from pipe_adapter.compat.batchnorm import DeferredBatchNorm
from pipe_adapter.compat.dialect import Dialect, warn_of_ignored_code
from pipe_adapter.compat.rref import reference_to
from pipe_adapter.compat.torch_layers import (
    PipeSequential,
    WithDevice,
    group_by_device,
    opened_children,
    unpacked,
)
from pipe_adapter.model.placement import place
from pipe_adapter.runtime.stage import Stage
from pipe_adapter.runtime.task import as_one_argument, current
from pipe_adapter.runtime.traits import BuiltinContainer


class Partition(Stage, PipeSequential, BuiltinContainer):
    """A stage that is a ``PipeSequential`` when someone calls it outside its pipe."""

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if current.task is None and not kwargs:
            return PipeSequential.forward(self, *inputs)
        return super().forward(*inputs, **kwargs)


class TorchPipe(Dialect):
    """Stands in for ``torch.distributed.pipeline.sync.Pipe``, with RPC running or without.

    Each child of ``module`` stays on the device of its parameters, or goes to the one that
    :class:`WithDevice` names. A tuple that a layer returns becomes the next one's arguments.
    """

    def __init__(
        self,
        module: nn.Sequential,
        chunks: int = 1,
        checkpoint: str = "except_last",
        deferred_batch_norm: bool = False,
    ) -> None:
        if isinstance(chunks, list | tuple):
            raise TypeError(
                f"The second argument of torch's Pipe is chunks, not a balance such as {chunks}.\n"
                "Use pipe_adapter.Pipe(module, balance, devices=...)."
            )
        super().__init__(module, chunks, checkpoint)
        groups = group_by_device(module)
        warn_of_ignored_code(module, PipeSequential)
        if deferred_batch_norm:
            DeferredBatchNorm.convert_deferred_batch_norm(module, self.chunks)
        opened = opened_children(module)
        stages = [_partition([x for name in g.names for x in opened[name]]) for g in groups]
        names = [name for stage in stages for name in stage.names]
        self._adopt(stages, [group.device for group in groups], names)

        devices = {name: group.device for group in groups for name in group.names}
        wrapped = {
            n: child for n, child in module.named_children() if isinstance(child, WithDevice)
        }
        place(list(wrapped.values()), [devices[name] for name in wrapped])

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        """Run the model, and return an RRef whose ``local_value()`` is the output."""
        output = super().forward(*inputs, **kwargs)
        return torch_compat.never_compiled(reference_to)(output)

    def _arguments(self, inputs: tuple[Any, ...]) -> Callable[[Any], tuple[Any, ...]]:
        # A caller who passes one tuple has layers that were written for fairscale's Pipe.
        is_packed = len(inputs) == 1 and isinstance(inputs[0], tuple)
        return as_one_argument if is_packed else unpacked

    def _split(self, inputs: Any, kwargs: dict[str, Any], target: Any) -> microbatch.Split:
        if _has_bare_tensor(inputs):
            inputs = tuple(
                value if isinstance(value, Tensor) else _whole(value) for value in inputs
            )
        return super()._split(inputs, kwargs, target)

    def _join(self, outputs: list[Any], batch: microbatch.Split) -> Any:
        inputs, kwargs, _ = batch.pieces[0]
        # torch refused such a call, so there is no quirk to keep.
        if kwargs or batch.pre_chunked or batch.has_lists or not _has_bare_tensor(inputs):
            return super()._join(outputs, batch)
        dims: Dims = {key: dim for key, dim in batch.dims.items() if dim is not None}

        join, first = dataclasses.replace(batch, dims=dims).join, outputs[0]
        if not (isinstance(first, tuple) and _has_bare_tensor(first)):
            return join(outputs)
        if len({_form(output) for output in outputs}) > 1:
            raise TypeError(
                "The micro-batches' outputs differ in where they hold tensors.\n"
                "Return the same fields for every input, or use chunks=1."
            )
        columns = zip(*outputs, strict=True)
        joined = (join(c) if isinstance(c[0], Tensor) else list(c) for c in columns)
        return tree.rebuild(first, dict(enumerate(joined)))


def _partition(layers: Sequence[tuple[str, nn.Module]]) -> Partition:
    partition = Partition(*(layer for _, layer in layers))
    partition.names = [name for name, _ in layers]
    return partition


def _has_bare_tensor(values: Sequence[Any]) -> bool:
    """torch's Pipe insisted on one, and looked inside none of the other values."""
    return any(isinstance(value, Tensor) for value in values)


def _whole(value: Any) -> Any:
    if isinstance(value, PackedSequence):
        return value  # It has rows, and is of no use whole beside a part of the batch.
    return tree.map_tensors(NoChunk, value, objects=False)


def _form(output: Any) -> tuple[bool, ...] | None:
    return tuple(isinstance(item, Tensor) for item in output) if isinstance(output, tuple) else None
