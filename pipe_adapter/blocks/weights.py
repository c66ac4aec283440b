"""Lend a weight to a stage on another device: one copy a call, whichever micro-batch asks."""

from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from pipe_adapter._utils.accelerator import Event
from pipe_adapter._utils.torch_compat import version
from pipe_adapter.engine.transfer import Transfer, Transport


class Weights:
    """One call's copies. ``ready`` has, for each GPU, an event from before the call's work."""

    def __init__(
        self, transport: Transport, buffers: Iterable[Tensor], ready: Mapping[torch.device, Event]
    ) -> None:
        self.transport = transport
        self.ready = ready
        self.tied: set[int] = set()
        """The ids of weights for which even their own stage has a stand-in."""
        self._buffers = {id(buffer): (buffer, version(buffer)) for buffer in buffers}
        self._under_way: dict[tuple[int, torch.device], Transfer] = {}
        self._copies: dict[tuple[object, ...], tuple[Tensor, Tensor]] = {}

    def __contains__(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers

    def send_tied(self, tied: Iterable[tuple[Tensor, Sequence[torch.device]]]) -> None:
        """Have backward add up each gradient last, so that the first stage never waits for it."""
        for tensor, devices in tied:
            if is_tracked(tensor):
                self.tied.add(id(tensor))
                transfers = self.transport.broadcast(tensor, devices)
                keys = [(id(tensor), device) for device in devices]
                self._under_way.update(zip(keys, transfers, strict=True))

    def on(self, device: torch.device, tensor: Tensor) -> Tensor:
        key = (id(tensor), version(tensor), device, is_tracked(tensor))
        if key not in self._copies:
            self._copies[key] = tensor, self._copy(device, tensor)  # Kept, so that its id is too.
        return self._copies[key][1]

    def _copy(self, device: torch.device, tensor: Tensor) -> Tensor:
        transfer = self._under_way.pop((id(tensor), device), None) if is_tracked(tensor) else None
        return (transfer or self.send(device, tensor)).receive()

    def send(self, device: torch.device, tensor: Tensor) -> Transfer:
        """Start moving a tensor from before the call, without waiting for the work queued since."""
        _, seen = self._buffers.get(id(tensor), (tensor, version(tensor)))
        ready = self.ready.get(tensor.device) if version(tensor) == seen else None
        return self.transport.send(tensor, device, ready=ready)


def is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()
