"""Tell from a few values of each result whether a second forward went the way of the first."""

from collections.abc import Iterable

import torch
from torch import Tensor

from pipe_adapter.stage.snapshot import is_dense

_VALUES = 128


def sample(results: Iterable[Tensor]) -> list[Tensor]:
    return [
        result.detach().reshape(-1)[:: result.numel() // _VALUES | 1].clone()
        for result in results
        if result.requires_grad and is_dense(result) and result.numel() and not result.is_meta
    ]


def agreement(old: Tensor, new: Tensor, *, autocasting: bool) -> Tensor | None:
    """Whether two samples agree, as a value on their device; None if they plainly do."""
    if old.shape != new.shape:
        return torch.tensor(False, device="cpu")
    if old.device.type == "cpu" and torch.equal(old, new):
        return None
    # Some kernels add in no fixed order, so rounding may differ.
    precision = torch.finfo(torch.bfloat16 if autocasting else old.dtype).eps
    slack = max(precision, torch.finfo(torch.float32).eps) ** 0.5
    close = (old - new).abs() <= slack * old.abs().nan_to_num(0, 0, 0).max()
    return (close | (old == new) | (old.isnan() & new.isnan())).all()
