"""Hand out the tensors that several tasks use, and add up their gradients.

Those are tied weights, keywords, the target, and inputs that have a graph of the caller's. Each
*user*, which is a stage or a device, gets one copy for all of its micro-batches.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.accelerator import Event
from pipe_adapter._utils.torch_compat import version
from pipe_adapter.runtime.transport import Transfer, Transport, is_tracked


class SharedTensors:
    """One step's copies.

    Args:
        cuts_graph: Whether each micro-batch runs its own backward. A copy that needs a gradient is
            then a leaf, which gathers all micro-batches' gradients before they go back.
    """

    def __init__(self, transport: Transport, *, cuts_graph: bool = False) -> None:
        self.transport = transport
        self.ready: dict[torch.device, Event] = {}
        """For each GPU, an event from before the step's work."""
        self.lent: set[int] = set()
        """The ids of the tensors that were distributed. Even their own device uses a stand-in."""
        self.weight_copies: set[int] = set()
        """The ids of the copies of weights that have been handed out."""
        self._buffers: set[int] = set()
        self._tracked: set[int] = set()
        self._cuts_graph = cuts_graph
        self._known: dict[int, tuple[Tensor, int]] = {}
        self._under_way: dict[tuple[int, Hashable], tuple[Tensor, Transfer]] = {}
        self._copies: dict[Hashable, tuple[Tensor, Tensor]] = {}
        self._leaves: dict[Hashable, list[tuple[Tensor, Tensor]]] = {}
        self._gradients: list[tuple[Tensor, Transfer]] = []

    def mark_ready(
        self, devices: Iterable[torch.device], buffers: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> None:
        """Let copies of these and of all parameters skip the work that is queued from now on."""
        for device in filter(accelerator.has_streams, devices):
            self.ready[device] = accelerator.current_stream(device).record_event()
        self._known = {id(tensor): (tensor, version(tensor)) for tensor in (*buffers, *inputs)}
        self._buffers = set(map(id, buffers))

    def is_weight(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers

    def distribute(self, tensor: Tensor, users: Mapping[Hashable, torch.device]) -> None:
        """Start the copies before any task, behind which they would otherwise queue."""
        transport, devices = self.transport, list(users.values())
        if not is_tracked(tensor):  # One copy serves all users on a device.
            copies = {device: transport.send(tensor, device) for device in set(devices)}
            transfers = [copies[device] for device in devices]
        elif self._cuts_graph:
            transfers = [transport.send(tensor.detach(), device) for device in devices]
        elif len(users) > 1:  # Backward adds their gradients last, and in a fixed order.
            transfers = transport.broadcast(tensor, devices)
        else:
            transfers = [transport.send(tensor, devices[0])]
        self.lent.add(id(tensor))
        if is_tracked(tensor):
            self._tracked.add(id(tensor))
        for user, transfer in zip(users, transfers, strict=True):
            self._under_way[id(tensor), user] = tensor, transfer

    def get(self, tensor: Tensor, device: torch.device, user: Hashable = None) -> Tensor:
        """The copy for ``user``, by default ``device`` itself. Call it in the user's task."""
        user, tracked = device if user is None else user, is_tracked(tensor)
        key = id(tensor), user, version(tensor), tracked
        if key not in self._copies:
            # Under `no_grad`, a layer must not use up the copy that was sent with a gradient.
            is_as_sent = tracked == (id(tensor) in self._tracked)
            _, transfer = self._under_way.pop(key[:2], (None, None)) if is_as_sent else (None, None)
            cuts = self._cuts_graph and tracked
            copy = (transfer or self.send(tensor, device, detach=cuts)).receive()
            if cuts:
                self._leaves.setdefault(user, []).append((tensor, copy.requires_grad_()))
            self._copies[key] = tensor, copy if tracked else countable(copy)  # The id stays unique.
            if self.is_weight(tensor):
                self.weight_copies.add(id(self._copies[key][1]))
        return self._copies[key][1]

    def send(self, tensor: Tensor, device: torch.device, *, detach: bool = False) -> Transfer:
        """Start moving a tensor. If it is from before the step, that waits for no later work."""
        _, seen = self._known.get(id(tensor), (tensor, None))
        is_ready = isinstance(tensor, nn.Parameter) or version(tensor) == seen
        ready = self.ready.get(tensor.device) if is_ready else None
        return self.transport.send(tensor.detach() if detach else tensor, device, ready=ready)

    def add_gradient(self, tensor: Tensor, gradient: Transfer) -> None:
        """``gradient`` is on its way to one of the caller's tensors."""
        self._gradients.append((tensor, gradient))

    def reduce_gradients(self) -> None:
        """Run one backward for all that came from outside, in an order that no timing changes."""
        for user in sorted(self._leaves, key=repr):
            for tensor, leaf in self._leaves[user]:
                if leaf.grad is not None:
                    self.add_gradient(tensor, self.transport.send(leaf.grad, tensor.device))
        if self._gradients:
            tensors, transfers = zip(*self._gradients, strict=True)
            with torch_compat.without_autocast():
                torch.autograd.backward(tensors, [transfer.receive() for transfer in transfers])


def countable(tensor: Tensor) -> Tensor:
    """``tensor``, or a copy if it is an inference tensor, whose writes torch does not count."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False), torch.no_grad():
        return tensor.clone()
