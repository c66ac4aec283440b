"""Check that a rival computes what the plain model computes."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from pipe_adapter.bench.child import Failed


def check_agreement(
    found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], tolerance: float
) -> float:
    """Return the largest relative difference, or raise ``Failed`` if it is above ``tolerance``."""
    for name in (*wanted, *found):
        if name not in found or name not in wanted:
            raise Failed(f"{name} is {'missing' if name in wanted else 'not expected'}")
        if found[name].shape != wanted[name].shape:
            raise Failed(
                f"{name} has shape {list(found[name].shape)}, not {list(wanted[name].shape)}"
            )

    norms = {name: _norm(value[value.isfinite()]) for name, value in wanted.items()}
    # A gradient that is zero in exact arithmetic holds only rounding noise, so its own norm
    # is no measure for it.
    floor = 1e-3 * max((norm for name, norm in norms.items() if "gradient" in name), default=0)
    errors = {
        name: _difference(found[name], wanted[name], max(norm, floor * ("gradient" in name)))
        for name, norm in norms.items()
    }
    worst = max(errors, key=errors.__getitem__)
    if errors[worst] > tolerance:
        raise Failed(
            f"{worst} is off by {errors[worst]:.1e} of its norm, and the tolerance is {tolerance:g}"
        )
    return errors[worst]


def _norm(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dtype=torch.float64))


def _difference(found: Tensor, wanted: Tensor, scale: float) -> float:
    distance = _norm((found - wanted)[found != wanted])  # Equal infinities are no difference.
    if distance == 0:
        return 0.0
    return distance / scale if scale and math.isfinite(distance) else math.inf
