"""Find the batch's own tensors again, on the loss's device and in other micro-batches."""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.recording import lineage
from pipe_adapter.batch.recording.lineage import Node, Source
from pipe_adapter.batch.recording.record import Record

INPUTS, TARGET = 0, 2  # Where they are in a piece. A keyword goes by its name.


def _part(piece: Any, slot: Hashable) -> Any:
    return piece[1].get(slot) if isinstance(slot, str) else piece[slot]


def follow(record: Record, batch: Split, index: int, slot: Hashable, value: Any) -> None:
    """Follow the tensors in ``value``, which is what arrived of a part of micro-batch ``index``.

    What has come through layers may have changed. That shows when the counts are checked.
    """
    if value is None:
        return
    own = tree.tensors(_part(batch.pieces[index], slot), objects=False)
    others = tree.tensors(_part(batch.pieces[index - 1], slot), objects=False)
    arrived = tree.tensors(value, objects=False)
    if len(arrived) != len(own):
        return
    for position, (tensor, original) in enumerate(zip(arrived, own, strict=True)):
        if tensor.requires_grad or (tensor.shape, tensor.dtype) != (original.shape, original.dtype):
            continue
        whole = len(batch.pieces) > 1 and any(original is other for other in others)
        dim = batch.dims.get(id(original), batch.batch_dim)
        dim = None if dim is None or not tensor.dim() else dim % tensor.dim()
        whole = whole or (len(batch.pieces) == 1 and dim is None)
        record.follow(tensor, Source(tensor, (slot, position), dim, whole=whole))
    if isinstance(value, PackedSequence):
        record.select(value.data, value.data)


def counts(batch: Split, count: Node, fetch: Callable[[Tensor], Tensor]) -> list[Tensor] | None:
    """What ``count`` will be in each micro-batch; None if that cannot be told ahead."""
    if not count.sources:
        return None
    nodes = lineage.ancestors(count)
    sources = [node for node in nodes if isinstance(node, Source) and node.sources]

    def count_in(piece: Any) -> Tensor:
        def own(source: Source) -> Callable[[Tensor], Tensor]:
            slot, position = source.place
            return lambda _: fetch(tree.tensors(_part(piece, slot), objects=False)[position])

        return lineage.replay(nodes, [(source, own(source)) for source in sources]).reshape(())

    try:
        return list(map(count_in, batch.pieces))
    except (IndexError, RuntimeError):  # A size in the loss fits only this micro-batch.
        return None
