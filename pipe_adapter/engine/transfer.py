"""Move tensors between devices. On GPUs, copies run on side streams, beside the computation.

::

    source's stream   compute ── record
    side streams                   └─ wait ── copy ── record
    target's stream                                     └─ wait ── compute
"""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor


class CudaStreams:
    """All that transfers ask of CUDA, so that a fake can check their order without a GPU."""

    def handles(self, device: torch.device) -> bool:
        return device.type == "cuda"

    def current(self, device: torch.device) -> Any:
        return torch.cuda.current_stream(device)

    def create(self, device: torch.device) -> Any:
        return torch.cuda.Stream(device)

    def using(self, stream: Any) -> AbstractContextManager[Any]:
        return torch.cuda.stream(stream)

    def record(self, stream: Any) -> Any:
        return stream.record_event()

    def wait(self, stream: Any, event: Any) -> None:
        stream.wait_event(event)

    def keep_for(self, tensor: Tensor, stream: Any) -> None:
        """Stop the allocator from reusing the tensor's memory while ``stream`` may read it."""
        tensor.record_stream(stream)


class Transport:
    def __init__(self, streams: CudaStreams) -> None:
        self.streams = streams
        self._sides: dict[tuple[torch.device, torch.device, torch.device], Any] = {}

    def mark(self, device: torch.device) -> Any:
        """An event for all the work queued on ``device`` so far; None if it has no streams."""
        streams = self.streams
        return streams.record(streams.current(device)) if streams.handles(device) else None

    def send(self, tensor: Tensor, target: torch.device) -> Tensor:
        """The sender's half of a transfer, which matters only for backward."""
        leaves = tensor.device != target and self.streams.handles(tensor.device)
        return _Departure.apply(tensor, self) if leaves and _tracked(tensor) else tensor

    def receive(self, tensor: Tensor, target: torch.device, ready: Any = None) -> Tensor:
        """Return ``tensor`` on ``target``. ``ready`` is an event after which it is complete.

        Call this in the receiver's thread. Autograd runs a thread's newest nodes first, so it then
        hands micro-batch ``i``'s gradient back before it starts on ``i - 1``.
        """
        if tensor.device == target:
            return tensor
        handled = self.streams.handles(tensor.device) or self.streams.handles(target)
        if not handled or tensor.layout != torch.strided:
            return tensor.to(target)
        if _tracked(tensor):
            return _Copy.apply(tensor, self, target, ready)
        return self._accept(*self._copy(tensor, target, ready))

    def settle(self) -> None:
        """Order whatever the caller does next, such as overwriting an input, after the copies."""
        for (device, _, _), side in list(self._sides.items()):
            self.streams.wait(self.streams.current(device), self.streams.record(side))

    def _side(self, device: torch.device, source: torch.device, target: torch.device) -> Any:
        if not self.streams.handles(device):
            return None
        key = (device, source, target)
        if key not in self._sides:
            self._sides.setdefault(key, self.streams.create(device))
        return self._sides[key]

    def _copy(self, tensor: Tensor, target: torch.device, ready: Any) -> tuple[Tensor, Any]:
        streams, source = self.streams, tensor.device
        outgoing, incoming = self._side(source, source, target), self._side(target, source, target)
        with ExitStack() as stack:
            if outgoing is not None:
                streams.wait(outgoing, self.mark(source) if ready is None else ready)
                streams.keep_for(tensor, outgoing)
                stack.enter_context(streams.using(outgoing))
            if incoming is not None:
                stack.enter_context(streams.using(incoming))
            # Events cannot hold back the host, so a copy from or to it has to block.
            copy = tensor.to(target, non_blocking=outgoing is not None and incoming is not None)
        return copy, None if incoming is None else streams.record(incoming)

    def _accept(self, copy: Tensor, arrived: Any) -> Tensor:
        if arrived is not None:
            stream = self.streams.current(copy.device)
            self.streams.wait(stream, arrived)
            self.streams.keep_for(copy, stream)
        return copy


def _tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _Departure(torch.autograd.Function):
    """Makes the sender's stream wait for a gradient only when the sender gets to it.

    If the receiver's thread queued that wait, it could land in front of the sender's work on
    earlier gradients, and the stages would take turns instead of overlapping.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transport: Transport) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.transport, ctx.gradient_arrived = transport, None
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        arrived, ctx.gradient_arrived = ctx.gradient_arrived, None
        return ctx.transport._accept(gradient, arrived), None


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, transport: Transport, target: torch.device, ready: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)  # An unused tensor has no gradient, not one of zeros.
        ctx.transport, ctx.source = transport, tensor.device
        ctx.departure = tensor.grad_fn if hasattr(tensor.grad_fn, "gradient_arrived") else None
        return transport._accept(*transport._copy(tensor, target, ready))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            moved = None
        elif torch.is_grad_enabled() or gradient.layout != torch.strided:
            moved = gradient.to(ctx.source)  # This one is differentiable, for a double backward.
        else:
            # Autograd may add to `gradient` in place while the side stream still reads it.
            moved, arrived = ctx.transport._copy(gradient.clone(), ctx.source, None)
            if ctx.departure is None:
                ctx.transport._accept(moved, arrived)
            else:
                ctx.departure.gradient_arrived = arrived
        return moved, None, None, None
