"""Run an offloaded block so that its graph holds none of its weights, and backward fetches them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.blocks.casting import ProductCasts
from pipe_adapter.blocks.offload.copies import BlockCopy
from pipe_adapter.blocks.offload.streamer import Streamer


def run_offloaded(
    streamer: Streamer, block: nn.Module, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Call ``function``, the forward of ``block``, with the block's weights on its GPU."""

    def run(undo: Undo) -> Any:
        undo.later(streamer.leave, block, user := object())
        copy = streamer.fetch(block, user)
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return _Saver(streamer, block).record(undo, copy, partial(function, *args, **kwargs))

    return undoing(run)


class _WeightView:
    """What the graph holds in the place of ``tensor``, a view of ``weight`` or of its cast."""

    def __init__(self, weight: Tensor, tensor: Tensor) -> None:
        self.weight, self.weight_state = weight, _state(weight)
        self.dtype, self.geometry = tensor.dtype, _geometry(tensor)


class _Saver:
    """The saved-tensor hooks of one forward. All but the weights go on to any outer hooks."""

    def __init__(self, streamer: Streamer, block: nn.Module) -> None:
        self._streamer, self._block = streamer, block
        outer: Any = torch_compat.current_saved_tensors_hooks() or (_keep, _unchanged)
        self._pack_other, self._unpack_other = outer
        self._weights: dict[int, tuple[Tensor, Tensor]] = {}
        """During the forward: the copies and their casts by storage, each with its weight."""

    def record(self, undo: Undo, copy: BlockCopy, forward: Callable[[], Any]) -> Any:
        undo.later(self._weights.clear)
        self._weights.update({storage_id(c.data): (c.data, c.tensor) for c in copy.copies.values()})
        has_float32 = any(each.data.dtype == torch.float32 for each in copy.copies.values())
        if has_float32 and torch_compat.autocast_dtype(copy.device.type):
            torch_compat.push_function_modes(undo, [ProductCasts(partial(self._cast, copy))])
        first_node = torch_compat.next_sequence_number()
        torch_compat.push_saved_tensors_hooks(undo, self._pack, self._unpack)
        output = forward()
        for node in nodes_behind(tree.tensors(output, objects=False), since=first_node):
            if isinstance(node, BackwardCFunction):
                self._pack_attributes(node)
        return output

    def _cast(self, copy: BlockCopy, tensor: Tensor) -> Tensor:
        """Autocast's own cast of a weight could not be told from an activation."""
        weight = self._weight_of(tensor)
        if weight is None or not copy.copies[id(weight)].is_current():
            return tensor
        dtype: Any = torch_compat.autocast_dtype(copy.device.type)
        with torch_compat.unobserved():
            cast = copy.copies[id(weight)].cast(dtype)
            self._weights[storage_id(cast)] = cast, weight
            return cast.as_strided(*_geometry(tensor))

    def _weight_of(self, tensor: Tensor) -> Tensor | None:
        if torch_compat.is_traced(tensor) or tensor.requires_grad:
            return None
        data, weight = self._weights.get(storage_id(tensor), (None, None))
        return weight if data is not None and data.dtype == tensor.dtype else None

    def _view_of(self, tensor: Tensor) -> _WeightView | None:
        weight = self._weight_of(tensor)
        return None if weight is None else _WeightView(weight, tensor)

    def _pack(self, tensor: Tensor) -> Any:
        return self._view_of(tensor) or self._pack_other(tensor)

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, _WeightView):
            return self._restore(packed)
        tensor = self._unpack_other(packed)
        if not self._streamer.is_bound(self._block):  # A checkpoint inside it may run again next.
            self._streamer.fetch(self._block)
        return tensor

    def _restore(self, view: _WeightView) -> Tensor:
        weight = view.weight
        copy = self._streamer.fetch(self._block).copies.get(id(weight))
        with torch_compat.unobserved():
            if _state(weight) != view.weight_state:
                raise _modified_error(weight)
            is_copied = copy is not None and copy.is_current()
            whole = copy.cast(view.dtype) if copy and is_copied else weight.to(view.dtype)
            return whole.as_strided(*view.geometry)

    def _pack_attributes(self, node: Any) -> None:
        """A custom function may keep a weight on its ``ctx``, as bitsandbytes' 4-bit one does."""
        attributes = vars(node)  # Hooks that held the node itself would keep it alive.
        pack = partial(tree.map_tensors, lambda t: self._view_of(t) or t, objects=False)
        packed = {name: new for name, old in attributes.items() if (new := pack(old)) is not old}

        def restore(value: Any) -> Any:
            return self._restore(value) if isinstance(value, _WeightView) else value

        if packed:
            attributes.update(packed)
            unpack = partial(tree.map_leaves, restore, packed, objects=False)
            node.register_prehook(lambda *_: attributes.update(unpack()))
            node.register_hook(lambda *_: attributes.update(packed))


def _geometry(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _state(weight: Tensor) -> tuple[Any, ...]:
    return version(weight), weight.shape, weight.stride(), weight.dtype


def _keep(tensor: Tensor) -> tuple[Tensor, int]:
    """Detached, as a saved output would otherwise refer to its own graph and never be freed."""
    return tensor.detach(), version(tensor)


def _unchanged(kept: tuple[Tensor, int]) -> Tensor:
    """Autograd makes this check itself only for tensors that no hook has handled."""
    tensor, saved_version = kept
    if version(tensor) != saved_version:
        raise _modified_error(tensor)
    return tensor


def _modified_error(tensor: Tensor) -> RuntimeError:
    return RuntimeError(
        f"A tensor of shape {tuple(tensor.shape)} that an offloaded block needs for gradient "
        "computation has been modified by an inplace operation.\nMake that operation out of "
        "place, or move it after backward()."
    )
