"""Tensors that FSDP2 has sharded over replicas."""

from typing import Any

from torch import Tensor


def is_sharded(value: Any) -> bool:
    """Whether ``value`` is a DTensor, without the seconds that importing that class takes."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


def local_part(tensor: Any) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor as it is."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole_tensor(tensor: Any) -> Tensor:
    """Gather a DTensor on the CPU, with all its ranks. Any other tensor is returned as it is."""
    return tensor.detach().full_tensor().cpu() if is_sharded(tensor) else tensor


def sharded_like(model: Any, value: Any) -> Any:
    """This rank's shard of the whole tensor ``value``, if ``model`` is a DTensor of its shape."""
    whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (whole and is_sharded(model) and value.shape == model.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.detach(), model.device_mesh, model.placements, src_data_rank=None
    )
