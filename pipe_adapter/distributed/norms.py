"""What depends on the norm of the whole model's gradients: clipping, and a scaler's overflow."""

import math

import torch
from torch import Tensor

from pipe_adapter._utils.dtensor import local_part
from pipe_adapter.batch.clipping import clip_, total_norm
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.model.devices import CPU


@torch.no_grad()
def clip_grad_norm_(part: ModelPart, max_norm: float, norm_type: float) -> Tensor:
    total = _whole_norm(part, "clip_grad_norm_", norm_type).to(part.comm.device)
    clip_(list(_gradients(part).values()), max_norm, total)
    return total


@torch.no_grad()
def spread_overflow(part: ModelPart, placeholder: Tensor) -> None:
    """If any rank's gradients overflowed, make all NaN, so that every ``GradScaler`` skips."""
    overflowed = not _whole_norm(part, "the check for overflow", math.inf).isfinite()
    for gradient in _gradients(part).values() if overflowed else ():
        gradient.mul_(math.nan)
    # The scaler of a rank that trains nothing needs a gradient to look at too.
    placeholder.data = placeholder.new_zeros(1)
    placeholder.grad = placeholder.new_full((1,), math.nan if overflowed else 0.0)


def _gradients(part: ModelPart) -> dict[Tensor, Tensor]:
    return {p: local_part(p.grad) for p in part.module.parameters() if p.grad is not None}


def _whole_norm(part: ModelPart, call: str, norm_type: float) -> Tensor:
    comm = part.comm

    def own_norm() -> Tensor:
        copies = {tie.held_by(part.module) for tie in part.ties if tie.ranks[0] != comm.rank}
        counted = [g for p, g in _gradients(part).items() if p not in copies]
        return total_norm(counted, norm_type, comm.device).cpu()

    # Replicas hold the same gradients, unless each holds a shard.
    norms = comm.gather(call, own_norm, everywhere=part.sharded)
    return total_norm(list(norms.values()), norm_type, CPU)
