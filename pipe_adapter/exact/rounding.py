"""Tell a real difference between two runs from rounding, which depends on the batch's size."""

import math
import statistics
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter.exact import operators
from pipe_adapter.exact.operators import Operator

# For each dtype: the norm of the error that is allowed, as a share of the right value's norm.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_GRADIENT_MARGIN = 4
_NOISE_MARGIN = 3
_NEAR = 0.2  # Of the largest score. The values that are chosen are compared all the same.


def least_precise(dtypes: Iterable[torch.dtype], devices: Iterable[torch.device]) -> torch.dtype:
    dtype = max(
        set(dtypes) & _TOLERANCES.keys(), key=_TOLERANCES.__getitem__, default=torch.float32
    )
    # cuDNN takes TensorFloat-32 by default, which has the digits of float16.
    may_use_tf32 = dtype == torch.float32 and any(device.type == "cuda" for device in devices)
    return torch.float16 if may_use_tf32 else dtype


def tolerance(dtype: torch.dtype) -> float:
    return _TOLERANCES[dtype]


def is_coarse(dtype: torch.dtype) -> bool:
    return tolerance(dtype) > tolerance(torch.float32)


class Sample(NamedTuple):
    """Evenly spaced values of a tensor, in CPU memory."""

    shape: tuple[int, ...]
    values: Tensor

    @classmethod
    def of(cls, tensor: Tensor, most: int = 1 << 16) -> "Sample":
        tensor = tensor.detach()
        if tensor.is_nested:
            tensor = torch.cat([part.flatten() for part in tensor.unbind()])
        dense = tensor if tensor.layout == torch.strided else tensor.to_dense()
        values = dense.reshape(-1)[:: tensor.numel() // most | 1].cpu()
        values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
        return cls(tuple(tensor.shape), values.to(torch.float64, copy=True))

    @property
    def norm(self) -> float:
        return float(self.values.nan_to_num(0, 0, 0).norm())

    def distance(self, other: "Sample | None") -> float:
        if other is None or other.shape != self.shape:
            return math.inf
        ours, theirs = self.values, other.values
        same = (ours == theirs) | (ours.isnan() & theirs.isnan())
        distance = float((ours - theirs).masked_fill_(same, 0).norm())
        return distance if math.isfinite(distance) else math.inf


Samples = Mapping[Any, Sample]


def differences(
    dtype: torch.dtype,
    expected: Samples,
    found: Samples,
    *noisy: Samples,
    are_gradients: bool = False,
) -> dict[Any, str]:
    """How each value differs by more than rounding does, such as "by 12%".

    Args:
        noisy: The values of runs that differ from the expected one only as rounding does.
        are_gradients: Their terms cancel, so that one may be all error, as that of a key's bias is.
    """
    allowed = tolerance(dtype) * (_GRADIENT_MARGIN if are_gradients else 1)
    norms = {key: sample.norm for key, sample in expected.items()}
    floor = math.sqrt(tolerance(dtype)) * max(norms.values(), default=0) if are_gradients else 0
    scales = {key: norm + floor for key, norm in norms.items()}
    noise = {
        key: max(filter(math.isfinite, (sample.distance(run.get(key)) for run in noisy)), default=0)
        for key, sample in expected.items()
    }
    typical = statistics.median([noise[k] / scale for k, scale in scales.items() if scale] or [0])
    result = {}
    for key, sample in expected.items():
        error = sample.distance(found.get(key))
        if error > allowed * scales[key] + _NOISE_MARGIN * max(noise[key], typical * scales[key]):
            result[key] = _in_words(error, norms[key])
    return result


def _in_words(error: float, norm: float) -> str:
    if math.isinf(error):
        return "in shape, or in where it is finite"
    return f"by {100 * error / norm:.3g}%" if norm else f"by {error:.3g} where it should be 0"


class Rounding:
    """Steers what rounding does to one run.

    Where values are nearly tied, as a router's scores may be, a run on some of the rows makes the
    choice that the run on all of them made.

    Args:
        whole: That run's, with the numbers of this one's ``rows`` in it, and its ``total``.
        noise: Disturb each matrix product by one rounding step of this dtype, drawn from ``seed``.
    """

    def __init__(
        self,
        whole: "Rounding | None" = None,
        rows: Sequence[int] = (),
        total: int = 0,
        noise: torch.dtype | None = None,
        seed: int = 0,
    ) -> None:
        self._seed = seed
        self._is_forward = True
        self._whole, self.rows, self._total, self._noise = whole, rows, total, noise
        self._choices: list[Tensor] = []
        self._made: dict[Hashable, Tensor] = {}
        """For a recomputation: each choice that was changed, by what it was made from."""

    def start_backward(self, *others: "Rounding") -> None:
        """From here on an operator is a recomputation, of this run or of ``others``."""
        self._is_forward = False
        for other in others:
            self._made |= other._made

    def adjust(self, operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        if self._noise is not None and operator.name in operators.PRODUCTS:
            return _disturbed(result, self._noise, self._seed)
        if operator.name not in operators.CHOICES or not args[0].is_floating_point():
            return result
        given = operator.bind(args, kwargs)
        if given.get("dim") is None or not args[0].numel() or not args[0].dim():
            return result
        indices = result[1] if isinstance(result, tuple) else result
        if (chosen := self._choose(args[0], given["dim"], indices)) is None:
            return result
        if not isinstance(result, tuple):
            return chosen.reshape(indices.shape)
        return args[0].gather(given["dim"], chosen).reshape(indices.shape), chosen.view_as(indices)

    def _choose(self, scores: Tensor, dim: int, indices: Tensor) -> Tensor | None:
        if not self._is_forward:
            return self._made.get(_fingerprint(scores)) if self._made else None
        own = indices if indices.dim() == scores.dim() else indices.unsqueeze(dim)
        self._choices.append(own)
        number = len(self._choices) - 1
        if self._whole is None or number >= len(self._whole._choices) or not dim % scores.dim():
            return None
        theirs, each = self._whole._choices[number], len(own) // len(self.rows)
        if theirs.shape != (each * self._total, *own.shape[1:]):
            return None
        expected = theirs[self.rows[0] * each :][: len(own)]
        if expected.shape != own.shape or torch.equal(expected, own):
            return None
        expected = expected.clamp(max=scores.size(dim) - 1)
        gap = (scores.gather(dim, expected) - scores.gather(dim, own)).abs().amax(dim, keepdim=True)
        size = scores.nan_to_num(0, 0, 0).abs().amax(dim, keepdim=True)
        # Earlier layers may have magnified the rounding. Then few choices differ, but by more.
        are_few = (gap > _NEAR * size).float().mean() <= 0.25
        chosen = torch.where((gap <= _NEAR * size) | are_few, expected, own)
        self._made[_fingerprint(scores)] = chosen
        return chosen


def _fingerprint(scores: Tensor) -> Hashable:
    return scores.shape, float(scores.nan_to_num(0, 0, 0).double().square().sum())


def _disturbed(result: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """A recomputation gets the same noise, as it depends on the shape and the seed alone."""
    if not result.is_floating_point() or not result.numel():
        return result
    generator = torch.Generator().manual_seed(result.numel() + seed)
    noise = torch.randn(8191, generator=generator, dtype=torch.float64, device="cpu")
    factors = (noise * torch.finfo(dtype).eps).to(result)
    repeated = factors.repeat(result.numel() // len(noise) + 1)[: result.numel()]
    return result.addcmul_(result, repeated.view(result.shape))
