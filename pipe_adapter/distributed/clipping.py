"""Clip gradients by the norm that they have in the whole model."""

import torch
from torch import Tensor

from pipe_adapter.distributed.share import Share
from pipe_adapter.distributed.ties import local_part

_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@torch.no_grad()
def clip_grad_norm_(share: Share, max_norm: float, norm_type: float) -> Tensor:
    team = share.team
    gradients = {p: local_part(p.grad) for p in share.layers.parameters() if p.grad is not None}

    def own_norm() -> Tensor | None:
        if not float(norm_type) > 0:
            raise ValueError(f"norm_type must be above 0, but it is {norm_type}.")
        copies = {tie.held_by(share.layers) for tie in share.ties if tie.ranks[0] != team.rank}
        counted = [g for p, g in gradients.items() if p not in copies and g.numel()]
        dense = [g.coalesce().values() if g.is_sparse else g for g in counted]
        return torch.nn.utils.get_total_norm(dense, norm_type).cpu() if dense else None

    # Replicas hold the same gradients, unless each holds a shard.
    found = team.gather("clip_grad_norm_", own_norm, everywhere=share.sharded)
    norms = [norm for norm in found.values() if norm is not None]
    total = torch.nn.utils.get_total_norm(norms, norm_type)
    factor = (float(max_norm) / (total + _EPSILON)).clamp(max=1.0)
    for gradient in gradients.values():
        gradient.mul_(factor)
    return total.to(share.device)
