"""Send the batch from a replica's first rank to those that passed none."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor

from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Batch, Dims, Split
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.message import Message, Take, TensorSpec, copied


def share_batch(
    comm: Communicator,
    batch: Split | None,
    lacking: Collection[int],
    need_inputs: Collection[int],
    *,
    everywhere: bool,
) -> Split:
    """This rank's batch. Positional inputs that need no gradient go only to ``need_inputs``."""
    dims: Dims = {}

    def pack(rank: int) -> Message:
        assert batch is not None
        pieces = batch.pieces
        inputs = tree.tensors([args for args, _, _ in pieces], objects=False)
        if not (rank in need_inputs or any(tensor.requires_grad for tensor in inputs)):
            pieces = [((), kwargs, target) for _, kwargs, target in pieces]
        sent = dataclasses.replace(batch, pieces=pieces)
        return Message(sent, comm.device, batch.dims)

    def take(view: Tensor, spec: TensorSpec) -> Tensor:
        tensor = view.clone().requires_grad_(spec.requires_grad)
        dims.update((id(tensor), dim) for dim in spec.dims)
        return tensor

    received = _from_first_rank(comm, lacking, pack, take, everywhere=everywhere)
    return batch or dataclasses.replace(received, dims=dims)


def share_whole_batch(
    comm: Communicator, batch: Batch | None, lacking: Collection[int], batch_dim: int
) -> Batch:
    """This rank's batch, or the first rank's as the caller passed it, for the check."""

    def pack(_: int) -> Message:
        assert batch is not None
        return Message(batch.value, comm.device)

    def take(view: Tensor, spec: TensorSpec) -> Tensor:
        return view.clone().requires_grad_(spec.requires_grad)

    received = _from_first_rank(comm, lacking, pack, take, everywhere=False)
    return batch or Batch(received, batch_dim)


def share_arguments(comm: Communicator, call: str, arguments: Any) -> Any:
    """``arguments``, or the first rank's if these hold no tensor."""
    given = comm.gather(call, lambda: bool(tree.tensors(arguments)), everywhere=False)
    if not given[comm.pp_ranks[0]] or all(given.values()):
        return arguments
    lacking = [rank for rank in comm.pp_ranks if not given[rank]]
    received = _from_first_rank(
        comm, lacking, lambda _: Message(arguments, comm.device), copied, everywhere=False
    )
    return received or arguments


def _from_first_rank(
    comm: Communicator,
    lacking: Collection[int],
    pack: Callable[[int], Message],
    take: Take,
    *,
    everywhere: bool,
) -> Any:
    first, receivers = comm.pp_ranks[0], [rank for rank in comm.pp_ranks if rank in lacking]
    packed: dict[int, Message] = {}

    def try_to_pack() -> None:
        if comm.rank == first:
            packed.update((rank, pack(rank)) for rank in receivers)

    comm.gather("sending the batch", try_to_pack, everywhere=everywhere)
    with comm.communicating():
        for rank, message in packed.items():
            comm.send(message, rank)
        return comm.recv(first, take) if comm.rank in receivers else None
