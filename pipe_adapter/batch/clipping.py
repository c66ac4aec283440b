"""Clip gradients that are spread over devices or processes, by the norm that they have together."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.linalg import vector_norm

_EPSILON = 1e-6  # As in torch.nn.utils.clip_grad_norm_.


@torch.no_grad()
def total_norm(tensors: Iterable[Tensor], norm_type: float, device: torch.device) -> Tensor:
    """The norm of all ``tensors`` as one vector, on ``device``. They may be norms themselves."""
    order = float(norm_type)
    if not order > 0:
        raise ValueError(f"norm_type must be above 0, but it is {norm_type}.")
    norms = []
    for (_, dtype), group in _grouped(map(_values, tensors)).items():
        precise = torch.promote_types(dtype, torch.float32)  # A norm can overflow float16.
        own = [vector_norm(tensor, order, dtype=precise) for tensor in group if tensor.numel()]
        if own:  # One copy for each device, not for each tensor.
            norms.append(vector_norm(torch.stack(own), order).to(device))
    if not norms:
        return torch.zeros((), device=device)
    return vector_norm(torch.stack(norms), order)


@torch.no_grad()
def clip_(gradients: Iterable[Tensor], max_norm: float, total: Tensor) -> None:
    """Scale ``gradients``, whose norm is ``total``, so that it is at most ``max_norm``."""
    if not float(max_norm) >= 0:
        raise ValueError(f"max_norm must be 0 or more, but it is {max_norm}.")
    factor = (float(max_norm) / (total + _EPSILON)).clamp(max=1.0)
    for (device, _), group in _grouped(gradients).items():
        near = factor if factor.device.type == "cpu" else factor.to(device)
        for gradient in group:
            gradient.mul_(near)


def _values(tensor: Tensor) -> Tensor:
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def _grouped(tensors: Iterable[Tensor]) -> dict[tuple[torch.device, torch.dtype], list[Tensor]]:
    groups: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
    for tensor in tensors:
        groups.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    return groups
