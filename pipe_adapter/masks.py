"""The causal attention mask."""

# ruff: noqa: UP045

from typing import Optional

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
    return _in_one_pass(sz, barred, device, dtype)  # type: ignore[arg-type]


# TorchScript compiles these two. It reads no global number, and before torch 2.1 no `X | None`.


def _in_one_pass(
    sz: int, barred: float, device: Optional[torch.device], dtype: Optional[torch.dtype]
) -> Tensor:
    # Row i of the mask is a window on one line of 2 * sz - 1 values, so one copy writes it all.
    # The window moves left from row to row, and strides cannot be negative: hence the flip.
    line = torch.full((2 * sz - 1,), barred, dtype=dtype, device=device)
    line[:sz].zero_()
    return line.as_strided((sz, sz), (1, 1)).flip(0).contiguous()


def _scriptable(
    sz: int, device: Optional[torch.device] = None, dtype: Optional[torch.dtype] = None
) -> Tensor:
    if sz < 160:
        return torch.full((sz, sz), float("-inf"), dtype=dtype, device=device).triu_(1)
    return _in_one_pass(sz, float("-inf"), device, dtype)


_scriptable.__name__ = generate_square_subsequent_mask.__name__
vars(generate_square_subsequent_mask).update(
    __prepare_scriptable__=lambda: _scriptable,
    # Older torch looks for that only on modules.
    __script_if_tracing_wrapper=True,
    __original_fn=_scriptable,
)
