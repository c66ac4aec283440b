"""Move tensors between devices. On GPUs, copies run on side streams, beside the computation.

::

    source's stream   compute ── record
    side streams                   └─ wait ── copy ── record
    target's stream                                     └─ wait ── compute
                      └───────────── send ─────────────┘└ receive ┘

A gradient goes back the same way. Each stream waits only when its own thread gets to it: a wait
that the other side queued could land in front of earlier work, and the stages would take turns.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.accelerator import Event, Stream, has_streams
from pipe_adapter.runtime.snapshot import is_dense


class Transfer:
    """A tensor on its way to ``target``. Make one with :meth:`Transport.send`."""

    def __init__(
        self,
        transport: "Transport",
        tensor: Tensor,
        target: torch.device,
        ready: Event = None,
        gradient: "_GradientSlot | None" = None,
        allocate: Callable[[], Tensor] | None = None,
    ) -> None:
        self.tensor = tensor
        self._transport = transport
        self._target = target
        self._gradient = gradient
        self._result = tensor if tensor.device == target else None
        # From the CPU there is no queue to get ahead of, and the receiver's memory can wait.
        is_early = (
            self._result is None
            and has_streams(tensor.device)
            and _uses_side_streams(tensor, target)
        )
        self._copy = transport.start_copy(tensor, target, ready, allocate) if is_early else None

    def receive(self) -> Tensor:
        """The tensor on its target, for the current stream there.

        Call this in the receiver's thread. Autograd runs a thread's newest nodes first, so it then
        hands micro-batch ``i``'s gradient back before it starts on ``i - 1``.
        """
        if self._result is None:
            if not _uses_side_streams(self.tensor, self._target):
                self._result = self.tensor.to(self._target)
            elif self._gradient is None:
                self._result = self._arrive()
            else:
                self._result = Receive.apply(self.tensor, self)
        return self._result

    def _arrive(self) -> Tensor:
        started = self._copy or self._transport.start_copy(self.tensor, self._target)
        self._copy = None
        return _finish_copy(*started)


class Transport:
    """A pipe's side streams: for each pair of devices and direction, one on either side."""

    def __init__(self) -> None:
        self._outgoing: dict[tuple[torch.device, torch.device], Stream] = {}
        self._incoming: dict[tuple[torch.device, torch.device], Stream] = {}
        self._empty: dict[tuple[torch.device, torch.device], Stream] = {}

    def send(
        self,
        tensor: Tensor,
        target: torch.device,
        before_gradient: Callable[[], None] | None = None,
        ahead_of: Sequence[Transfer] = (),
        ready: Event = None,
        allocate: Callable[[], Tensor] | None = None,
    ) -> Transfer:
        """Start moving ``tensor``, in the sender's thread and before it queues later work.

        In backward the sender calls ``before_gradient``, then waits for this gradient, and only
        then for those of the transfers that this one is ``ahead_of``. Whoever sends later
        than that gives the event after which the tensor was ``ready``. Between two GPUs,
        ``allocate`` gives the memory for the copy.
        """
        if not (is_tracked(tensor) and _uses_side_streams(tensor, target)):
            return Transfer(self, tensor, target, ready, None, allocate)
        source, slot = tensor.device, _GradientSlot()
        with ExitStack() as stack:
            if before_gradient is not None and has_streams(source):
                # Autograd makes a node's stream wait for its gradient before the node runs. So this
                # node gets an empty stream, and queues that work on the one that computes.
                computing = accelerator.current_stream(source)
                before_gradient = partial(_call_on, computing, before_gradient)
                stack.enter_context(accelerator.using(_stream(self._empty, source, source, target)))
            (alias,) = _Send.apply(tensor, [slot], before_gradient, *(t.tensor for t in ahead_of))
        return Transfer(self, alias, target, ready, slot, allocate)

    def broadcast(self, tensor: Tensor, targets: Sequence[torch.device]) -> list[Transfer]:
        """Send a tensor that several stages use. Their gradients are added in this order."""
        if not is_tracked(tensor) or torch_compat.is_transformed():
            return [Transfer(self, tensor, target) for target in targets]
        slots = [_GradientSlot() for _ in targets]
        sent = zip(_Send.apply(tensor, slots, None), targets, slots, strict=True)
        return [Transfer(self, alias, target, None, slot) for alias, target, slot in sent]

    def settle(self) -> None:
        """Order whatever the caller does next, such as overwriting an input, after the copies."""
        for (source, _), side in list(self._outgoing.items()):
            accelerator.current_stream(source).wait_event(side.record_event())

    def start_copy(
        self,
        tensor: Tensor,
        target: torch.device,
        ready: Event = None,
        allocate: Callable[[], Tensor] | None = None,
    ) -> tuple[Tensor, Event]:
        """The copy, and the event before which it must not be used."""
        source, tensor = tensor.device, tensor.detach()
        with ExitStack() as stack:
            if has_streams(source):
                side = _stream(self._outgoing, source, source, target)
                side.wait_event(ready or accelerator.current_stream(source).record_event())
                tensor.record_stream(side)
                stack.enter_context(accelerator.using(side))
            if has_streams(target):
                side = _stream(self._incoming, target, source, target)
                stack.enter_context(accelerator.using(side))
            # Only pinned memory is copied while the host goes on. Ours, unlike a caller's, stays
            # as it is until then.
            if not has_streams(source):
                tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
            if allocate is not None and has_streams(target):
                copy = allocate()
            else:
                copy = torch.empty_like(tensor, device=target, pin_memory=not has_streams(target))
            return copy.copy_(tensor, non_blocking=True), side.record_event()


def _finish_copy(copy: Tensor, arrived: Event) -> Tensor:
    if has_streams(copy.device):
        stream = accelerator.current_stream(copy.device)
        stream.wait_event(arrived)
        copy.record_stream(stream)
    else:
        arrived.synchronize()
    return copy


def _call_on(stream: Stream, function: Callable[[], None]) -> None:
    with accelerator.using(stream):
        function()


def _stream(
    streams: dict[Any, Stream], device: torch.device, source: torch.device, target: torch.device
) -> Stream:
    if (source, target) not in streams:
        streams.setdefault((source, target), accelerator.new_stream(device))
    return streams[source, target]


def _uses_side_streams(tensor: Tensor, target: torch.device) -> bool:
    source = tensor.device
    return (
        source != target
        and all(device.type == "cpu" or has_streams(device) for device in (source, target))
        and is_dense(tensor.detach())
        and not tensor.is_quantized
        and not torch_compat.is_transformed()
    )


def is_tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


class _GradientSlot:
    """Where the receiver leaves the event for a gradient that it has started to send back."""

    arrived: Event = None


class _Send(torch.autograd.Function):
    """An alias for each receiver. Autograd alone would add their gradients in order of arrival."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, slots: list[_GradientSlot], before: Any, *later: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)  # An unused tensor has no gradient, not one of zeros.
        ctx.slots, ctx.before = slots, before
        return tuple(tensor.detach() for _ in slots)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        found = [pair for pair in zip(gradients, ctx.slots, strict=True) if pair[0] is not None]
        if found and ctx.before is not None:
            ctx.before()
        for gradient, slot in found:
            if slot.arrived is not None:
                _finish_copy(gradient, slot.arrived)
                slot.arrived = None
        # Dense ones first: a dense tensor cannot be added to a sparse one.
        parts = sorted((gradient for gradient, _ in found), key=lambda part: part.is_sparse)
        total = sum(parts[1:], parts[0]) if parts else None
        return total, *[None] * (len(ctx.needs_input_grad) - 1)


class Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, transfer: Transfer) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.transport, ctx.source, ctx.slot = transfer._transport, tensor.device, transfer._gradient
        return transfer._arrive()

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        if gradient is None:
            return None, None
        # A double backward differentiates this copy, and anomaly detection reads it at once.
        is_needed_now = torch.is_grad_enabled() or torch.is_anomaly_enabled()
        if is_needed_now or not _uses_side_streams(gradient, ctx.source):
            return gradient.to(ctx.source), None
        if has_streams(gradient.device):
            gradient = gradient.clone()  # Autograd may add to it while the side stream reads it.
        copy, ctx.slot.arrived = ctx.transport.start_copy(gradient, ctx.source)
        return copy, None
