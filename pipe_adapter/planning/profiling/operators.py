"""What the planner knows of single operators, beyond torch's own formulas."""

from typing import Any

import torch
from torch import Tensor

from pipe_adapter.planning.units import size_of

# A mixture of experts multiplies each token by its own expert's weights, all in one operator.
_GROUPED = ("aten._grouped_mm.default", "transformers.grouped_mm_fallback.default")
_GROUPED_BACKWARD = "transformers.grouped_mm_fallback_backward.default"
_ONE, _TRUE = torch.tensor(1.0, device="cpu"), torch.tensor(True, device="cpu")


def run(operator: Any, args: Any, kwargs: Any) -> Any:
    """Call ``operator``, or stand in for it where meta tensors would stop a common model."""
    if operator is torch.ops.aten.rand.default and not args[0]:
        # LayerDrop skips a layer if this is small. A constant can be read, and keeps them all.
        return torch.ops.aten.lift_fresh_copy.default(_ONE)
    if operator is torch.ops.aten._is_all_true.default and _has_no_values(args[0]):
        return torch.ops.aten.lift_fresh_copy.default(_TRUE)  # Only assertions ask this.
    if str(operator) == _GROUPED[0] and _has_no_values(args[0]) and args[0].dim() == 2:
        # Its meta kernel takes only bfloat16, though the real ones take more.
        left, right, offsets = args[:3]
        groups = offsets.shape if right.dim() == 2 else ()
        return left.new_empty(*groups, left.shape[0], right.shape[-1])
    return operator(*args, **kwargs)


def grouped_flops(operator: Any, args: Any) -> int:
    """The FLOPs of a product in groups, in which only the active experts work; else 0."""
    name = str(operator)
    if name not in (*_GROUPED, _GROUPED_BACKWARD):
        return 0
    left, right = args[:2]
    rows = left.shape[-2] * (len(left) if left.dim() == right.dim() == 3 else 1)
    return 2 * rows * left.shape[-1] * right.shape[-1] * (2 if name == _GROUPED_BACKWARD else 1)


def workspace(operator: Any, args: Any, output: Any) -> int:
    """A convolution copies its operands to another layout, out of the dispatcher's sight."""
    if operator is torch.ops.aten.convolution.default:
        return max(size_of(args[0]) + size_of(args[1]), size_of(output))
    if operator is torch.ops.aten.convolution_backward.default:
        gradient, image, weight = map(size_of, args[:3])
        return max(gradient + image, weight)
    return 0


def _has_no_values(tensor: Tensor) -> bool:
    return tensor.untyped_storage().device.type == "meta"
