"""One block's offloaded tensors on a GPU.

While a copy is *bound*, the tensor has the copy's contents. So the block's code finds its weights
on the GPU under every name that it has for them, and the modules' tables never change.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.accelerator import Stream
from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter.blocks.offload.weights import pin

_DATA: Any = Tensor.data
_aliases: dict[int, list[Tensor]] = {}
"""What each bound parameter's ``.data`` has returned, by the parameter's id."""


class BoundParameter(nn.Parameter):
    """A parameter's class while it is bound. torch counts no write through ``.data``; this does."""

    @property
    def data(self) -> Tensor:
        _aliases.setdefault(id(self), []).append(alias := _DATA.__get__(self))
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        _DATA.__set__(self, value)


class TensorCopy:
    def __init__(self, tensor: Tensor, device: torch.device) -> None:
        pin(tensor)  # A change of dtype, or a copy of the model, leaves it in pageable memory.
        self.tensor, self.host, self._version = tensor, tensor.data, version(tensor)
        self.data = torch.empty_like(self.host, device=device)
        self._spare = self.data.data
        """Swaps its contents with the tensor. Swapping is no write, so it has the same version."""
        torch_compat.set_version(self._spare, self._version)
        self._casts: dict[torch.dtype, Tensor] = {}

    def is_current(self) -> bool:
        """Whether the tensor has been neither written to nor given other memory since."""
        is_ours = storage_id(self.tensor) in (storage_id(self.host), storage_id(self.data))
        is_written = any(map(version, _aliases.get(id(self.tensor), ())))
        return is_ours and not is_written and version(self.tensor) == self._version

    def cast(self, dtype: torch.dtype) -> Tensor:
        """The copy in ``dtype``. All micro-batches share it, and it is dropped with the copy."""
        if dtype not in self._casts:
            self._casts[dtype] = self.data.to(dtype)
        return self._casts[dtype]

    def bind(self) -> None:
        torch_compat.swap_contents(self.tensor, self._spare)
        if type(self.tensor) is nn.Parameter:
            self.tensor.__class__ = BoundParameter

    def unbind(self) -> None:
        """A tensor that the block has written to stays on the GPU, where its values now are."""
        if type(self.tensor) is BoundParameter:
            self.tensor.__class__ = nn.Parameter  # type: ignore[assignment]
        if self._spare.is_cpu and self.is_current():
            torch_compat.swap_contents(self.tensor, self._spare)
        _aliases.pop(id(self.tensor), None)


class BlockCopy:
    """Memory for ``tensors`` on the GPU of ``side``, the stream that copies them there.

    The memory belongs to the stream that computes. So a later block can reuse it as soon as it is
    dropped, however far the host is ahead of the GPU.
    """

    def __init__(self, tensors: Iterable[Tensor], side: Stream) -> None:
        self.device: torch.device = side.device
        self.users: set[object] = set()
        """The forwards that are running on it, during which it must stay bound."""
        self.is_bound = False
        self.copies = {id(tensor): TensorCopy(tensor, self.device) for tensor in tensors}
        self._owner = accelerator.current_stream(self.device)
        self._side, self._arrived = side, None
        self._waited: list[Stream] = []

    def start(self) -> None:
        """The copies begin when the work that last used their memory is over."""
        self._side.wait_event(self._owner.record_event())
        with accelerator.using(self._side):
            for copy in self.copies.values():
                copy.data.copy_(copy.host, non_blocking=True)
        self._arrived = self._side.record_event()

    def is_current(self) -> bool:
        return self._arrived is not None and all(copy.is_current() for copy in self.copies.values())

    def bind(self) -> None:
        """Make the tensors usable on this thread's stream."""
        if (stream := accelerator.current_stream(self.device)) not in self._waited:
            stream.wait_event(self._arrived)
            for copy in self.copies.values() if stream != self._owner else ():
                copy.data.record_stream(stream)
            self._waited.append(stream)
        if not self.is_bound:
            self.is_bound = True
            for copy in self.copies.values():
                copy.bind()

    def unbind(self) -> None:
        for copy in self.copies.values() if self.is_bound else ():
            copy.unbind()
        self.is_bound = False

    def drop(self) -> None:
        if self._owner not in self._waited:  # It must not reuse memory that is being written.
            self._owner.wait_event(self._side.record_event())
        self.unbind()
