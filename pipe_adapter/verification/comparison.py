"""Tell a real difference between two runs from rounding."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipe_adapter.batch import tree

Values = Mapping[str, Tensor]

# For each dtype: the norm of the error that is allowed, as a share of the right value's norm.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_NOISE_MARGIN = 3


def least_precise(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    known = (dtype for dtype in dtypes if dtype in _TOLERANCES and dtype is not None)
    return max(known, key=_TOLERANCES.__getitem__, default=torch.float32)


def flattened(value: Any, path: str, parents: tuple[int, ...] = ()) -> dict[str, Tensor]:
    """The tensors in ``value``, by where they are in it."""
    if isinstance(value, Tensor):
        return {path: value}
    items = {} if id(value) in parents else tree.children(value) or {}
    inner = (flattened(item, f"{path}[{k!r}]", (*parents, id(value))) for k, item in items.items())
    return {key: tensor for found in inner for key, tensor in found.items()}


@dataclass(frozen=True)
class Difference:
    name: str
    text: str
    """Such as "by 12%"."""


class Expected:
    """The plain model's values of one kind, in CPU memory."""

    def __init__(self, values: Values, dtype: torch.dtype, *, floor: float = 0.0) -> None:
        """A norm counts as at least ``floor``, and as a small share of the largest one."""
        self.values = {name: value.detach().to("cpu", copy=True) for name, value in values.items()}
        tolerance = _TOLERANCES[dtype]
        self._norms = {name: _norm(value) for name, value in self.values.items()}
        self._allowed = {name: tolerance * max(norm, floor) for name, norm in self._norms.items()}

    def allow_cancellation(self, dtype: torch.dtype) -> None:
        """A gradient whose terms cancel, as a bias before a norm has, is all rounding error."""
        sizes = {name: math.sqrt(max(value.numel(), 1)) for name, value in self.values.items()}
        typical = max((self._norms[name] / size for name, size in sizes.items()), default=0.0)
        for name, size in sizes.items():
            least = torch.finfo(dtype).eps * typical * size
            self._allowed[name] = max(self._allowed[name], least)

    def allow_noise(self, noisy: Values) -> None:
        """``noisy`` comes from a run that differs from the plain one only as rounding does."""
        for name, error in self.errors(noisy).items():
            if name in self._allowed and math.isfinite(error):
                self._allowed[name] = max(self._allowed[name], _NOISE_MARGIN * error)

    def errors(self, actual: Values) -> dict[str, float]:
        return {name: _error(actual.get(name), value) for name, value in self.values.items()}

    def differences(self, errors: Mapping[str, float]) -> list[Difference]:
        return [
            Difference(name, _in_words(error, self._norms[name]))
            for name, error in errors.items()
            if error > self._allowed[name]
        ]


def _exact(tensor: Tensor) -> Tensor:
    tensor = tensor.detach().cpu()
    if tensor.is_nested:
        tensor = torch.cat([part.flatten() for part in tensor.unbind()])
    tensor = tensor if tensor.layout == torch.strided else tensor.to_dense()
    return (
        torch.view_as_real(tensor.to(torch.complex128).resolve_conj())
        if tensor.is_complex()
        else tensor.double()
    )


def _norm(tensor: Tensor) -> float:
    return float(_exact(tensor).nan_to_num(0, 0, 0).norm())


def _error(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None:
        return math.inf
    ours, theirs = _exact(actual), _exact(expected)
    if ours.shape != theirs.shape:
        return math.inf
    same = (ours == theirs) | (ours.isnan() & theirs.isnan())
    error = float((ours - theirs).masked_fill_(same, 0).norm())
    return error if math.isfinite(error) else math.inf


def _in_words(error: float, norm: float) -> str:
    if math.isinf(error):
        return "in shape, or in where it is finite"
    return f"by {100 * error / norm:.3g}%" if norm else f"by {error:.3g} where it should be 0"
