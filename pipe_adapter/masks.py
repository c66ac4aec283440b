"""The causal attention mask."""

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import is_compiling

_MINUS_INFINITY = float("-inf")
_ONE_PASS_FROM = 160


def generate_square_subsequent_mask(
    sz: int, device: torch.device | str | int | None = None, dtype: torch.dtype | None = None
) -> Tensor:
    """Return the ``(sz, sz)`` mask that bars each position from attending to later ones.

    It is ``-inf`` above the diagonal and 0 elsewhere, or True and False with ``dtype=torch.bool``.
    ``device`` and ``dtype`` default to torch's defaults. Give it the attention's own dtype: torch
    may silently misread a float32 mask in float64 attention.
    """
    if sz < 0:
        raise ValueError(f"A mask's size cannot be negative, but sz is {sz}.")
    if dtype is torch.bool:
        barred: float = True
    elif dtype is None or dtype.is_floating_point:
        barred = _MINUS_INFINITY
    else:
        raise TypeError(f"A mask must have a float dtype or torch.bool, not {dtype}.")

    # A symbolic size is not compared, as that would tie an exported graph to one side.
    if (type(sz) is int and sz < _ONE_PASS_FROM) or is_compiling():
        return torch.full((sz, sz), barred, dtype=dtype, device=device).triu_(1)
    # Row i of the mask is a window on one line of 2 * sz - 1 values, so one copy writes it all.
    # The window moves left from row to row, and strides cannot be negative: hence the flip.
    line = torch.full((2 * sz - 1,), barred, dtype=dtype, device=device)
    line[:sz].zero_()
    return line.as_strided((sz, sz), (1, 1)).flip(0).contiguous()
