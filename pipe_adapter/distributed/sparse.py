"""Average sparse gradients over the replicas."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipe_adapter.distributed import control
from pipe_adapter.distributed.communicator import Communicator


def with_sparse_gradients(layers: nn.Module) -> list[Tensor]:
    tables = (m for m in layers.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    return list(dict.fromkeys(m.weight for m in tables if m.sparse and m.weight.requires_grad))


def average_sparse(parameter: Tensor, comm: Communicator) -> Tensor:
    """Gather the rows that each replica used, since NCCL has no sparse all-reduce."""
    gradient, replicas = parameter.grad, len(comm.dp_ranks)
    if gradient is None:
        no_rows = parameter.new_empty((1, 0), dtype=torch.long)
        gradient = _sparse_like(parameter, no_rows, parameter.detach()[:0])
    gradient = gradient.coalesce() if gradient.is_sparse else gradient
    own = len(gradient.values()) if gradient.is_sparse else None
    counts: list[Any] = control.all_gather(own, comm.dp_control)
    if None in counts:  # Another use of the weight, such as a tied head, made it dense.
        gradient = gradient.to_dense().contiguous()
        dist.all_reduce(gradient, group=comm.dp_group)
        return gradient / replicas

    def gathered(rows: Tensor) -> Tensor:
        padded = rows.new_zeros((max(*counts, 1), *rows.shape[1:]))
        padded[: len(rows)] = rows
        parts = [torch.empty_like(padded) for _ in counts]
        dist.all_gather(parts, padded, comm.dp_group)
        return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])

    indices, values = gathered(gradient.indices()[0]), gathered(gradient.values() / replicas)
    return _sparse_like(parameter, indices[None], values).coalesce()


def _sparse_like(parameter: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    return torch.sparse_coo_tensor(indices, values, parameter.shape, check_invariants=False)
