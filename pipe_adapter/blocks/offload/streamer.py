"""Keep two blocks' weights on each GPU: those of the block that runs, and those of its next."""

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.accelerator import Stream
from pipe_adapter._utils.undo import Lock, Undo, undoing
from pipe_adapter.blocks.offload.copies import BlockCopy
from pipe_adapter.blocks.offload.weights import settle, streamed_tensors

T = TypeVar("T")

_FLAGS = attrgetter("requires_grad", "is_cpu")


class Streamer:
    """Copies the weights of ``blocks`` to their GPUs. The blocks are in the order of a forward."""

    def __init__(self, model: nn.Module, blocks: Mapping[nn.Module, torch.device]) -> None:
        self.blocks = dict(blocks)
        self.weights: dict[int, nn.Module] = {}
        """The block of each offloaded parameter, by the parameter's id."""
        self._model = model
        self._tensors: dict[nn.Module, list[Tensor]] = {}
        self._seen: tuple[object, object] = None, None
        """The parameters and their flags, as of when those were found."""
        self._copies: dict[nn.Module, BlockCopy] = {}
        self._running: dict[torch.device, tuple[nn.Module, bool]] = {}
        """Each GPU's latest block, and whether that ran in backward."""
        self._streams: dict[torch.device, Stream] = {}
        self._copying: set[torch.device] = set()
        """The GPUs that may still be reading host memory."""
        self._has_owner = False
        """Whether a call or a backward is under way that will call :meth:`release`."""
        self._lock = Lock()

    def begin(self, undo: Undo, parameters: list[nn.Parameter]) -> None:
        """Start a call. When ``undo`` ends, the weights are all back in host memory.

        Args:
            parameters: The model's, in a list that is replaced whenever its modules change.
        """
        undo.later(self.release)
        self._locked(self._begin, parameters)

    def release(self) -> None:
        """Drop the copies, and wait until the GPUs have read the weights, which may then change."""
        self._locked(self._release)

    def fetch(self, block: nn.Module, user: object = None) -> BlockCopy:
        """Bind the weights of ``block``, and start to copy those of each GPU's next one.

        A forward's stay bound until it leaves, and a backward's until the GPU's next block.
        """
        return self._locked(self._fetch, block, user)

    def is_bound(self, block: nn.Module) -> bool:
        return (copy := self._copies.get(block)) is not None and copy.is_bound

    def leave(self, block: nn.Module, user: object) -> None:
        """The forward that fetched ``block`` for ``user`` has ended."""
        self._locked(self._leave, block, user)

    def on_host(self, weight: Tensor) -> Tensor:
        """The values of one of ``weights``, in a tensor that no binding changes."""
        return self._locked(self._on_host, weight)

    def _locked(self, function: Callable[..., T], *args: Any) -> T:
        def call(undo: Undo) -> T:
            undo.hold(self._lock)
            with torch_compat.unobserved(), torch.inference_mode(False), torch.no_grad():
                return function(*args)

        return undoing(call)

    def _begin(self, parameters: list[nn.Parameter]) -> None:
        self._release()  # What stays is in use, by another thread's backward.
        flags = list(map(_FLAGS, parameters))
        if self._copies or (parameters is self._seen[0] and flags == self._seen[1]):
            return
        found = settle(self._model, self.blocks)
        self._tensors = {block: list(streamed_tensors(own)) for block, own in found.items()}
        self.weights = {id(weight): block for block, own in found.items() for weight in own}
        self._seen = parameters, flags

    def _release(self) -> None:
        self._has_owner = False
        self._running.clear()
        for block in list(self._copies):
            self._drop(block)
        for device in self._copying:
            self._streams[device].synchronize()
        self._copying.clear()

    def _fetch(self, block: nn.Module, user: object) -> BlockCopy:
        device, turn = self.blocks[block], (block, torch_compat.is_in_backward())
        if not self._has_owner:
            self._has_owner = True
            if turn[1]:
                torch_compat.after_backward(self.release)
        copy = self._copies.get(block)
        if copy is not None and not copy.is_bound and not copy.is_current():
            self._drop(block)  # The model has changed a weight since the copy was started.
        if self._running.get(device) != turn or block not in self._copies:
            self._running[device] = turn
            self._turn_to(*turn)
        copy = self._copies[block]
        if user is not None:
            copy.users.add(user)
        copy.bind()
        return copy

    def _leave(self, block: nn.Module, user: object) -> None:
        if (copy := self._copies.get(block)) is not None:
            copy.users.discard(user)
            if not (copy.users or torch_compat.is_in_backward()):
                copy.unbind()

    def _turn_to(self, block: nn.Module, is_backward: bool) -> None:
        order = list(self.blocks)[:: -1 if is_backward else 1]
        upcoming: dict[torch.device, nn.Module] = {}
        for later in order[order.index(block) + 1 :]:
            upcoming.setdefault(self.blocks[later], later)
        needed = {*upcoming.values(), *(running for running, _ in self._running.values())}
        for wanted in (block, *upcoming.values()):
            if wanted not in self._copies:
                for held in self._copies.keys() - needed:
                    if self.blocks[held] == self.blocks[wanted]:
                        self._drop(held)
                self._start(wanted)

    def _start(self, block: nn.Module) -> None:
        device = self.blocks[block]
        if device not in self._streams:
            self._streams[device] = accelerator.new_stream(device)
        tensors = [tensor for tensor in self._tensors[block] if tensor.is_cpu]
        self._copying.add(device)
        self._copies[block] = BlockCopy(tensors, self._streams[device])
        self._copies[block].start()

    def _drop(self, block: nn.Module) -> None:
        if not self._copies[block].users:
            self._copies[block].drop()
            del self._copies[block]

    def _on_host(self, weight: Tensor) -> Tensor:
        bound = self._copies.get(self.weights[id(weight)])
        copy = bound.copies.get(id(weight)) if bound else None
        return copy.host if copy is not None and copy.is_current() else weight.detach()
