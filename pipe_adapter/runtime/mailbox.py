"""What is on its way between the stages for one micro-batch."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from torch import Tensor

from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter.batch import tree
from pipe_adapter.runtime.shared import countable
from pipe_adapter.runtime.transport import Transfer

CALLER = -1
"""The sender of the first stage's input, in the place of a stage's index."""
VALUE = "value"
"""The key of a stage's main input. The other keys are skip connections."""

StageInputs = dict[Hashable, Any]


class WriteGuard:
    """Tensors to which a write would not reach all that it does in the plain model."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._versions: list[int] = []

    def add(self, tensor: Tensor) -> Tensor:
        self.tensors.append(tensor)
        self._versions.append(version(tensor))
        return tensor

    def check(self, stage: int) -> None:
        for tensor, seen in zip(self.tensors, self._versions, strict=True):
            if version(tensor) != seen:
                raise RuntimeError(
                    f"Stage {stage} writes in place to a tensor of shape {tuple(tensor.shape)} "
                    "that shares memory with another input or a stashed tensor. That one would "
                    "change too in the plain model, but not across a cut.\n"
                    "Make the operation out of place (inplace=False), or clone the other tensor."
                )


class Mailbox:
    """Holds what a micro-batch's stages have sent, until the receiver collects it."""

    __slots__ = ("_sent", "guard", "transfers")

    def __init__(self) -> None:
        self.transfers: dict[tuple[int, int, int], Transfer] = {}
        """The tensors that change device, by sender, receiver and id."""
        self._sent: dict[int, dict[int, StageInputs]] = {}
        self.guard = WriteGuard()

    def post(self, sender: int, receiver: int, inputs: StageInputs) -> None:
        self._sent.setdefault(receiver, {})[sender] = inputs

    def arrived(self, sender: int, receiver: int, tensor: Tensor) -> Tensor | None:
        """The receiver's copy of ``tensor``; None if it can use the original's memory."""
        transfer = self.transfers.pop((sender, receiver, id(tensor)), None)
        return None if transfer is None else transfer.receive()

    def collect(self, receiver: int, take: Callable[[int, Tensor], Tensor] | None) -> StageInputs:
        """All that was sent to ``receiver``, with each tensor put through ``take(sender, it)``."""
        collected: StageInputs = {}
        if take is None:
            for inputs in self._sent.pop(receiver).values():
                collected.update(inputs)
            return collected
        if len(self._sent) == 1 == len(self._sent[receiver]) and not self.guard.tensors:
            ((sender, inputs),) = self._sent[receiver].items()
            if len(inputs) == 1 and (lone := _lone_tensor(inputs[VALUE])) is not None:
                del self._sent[receiver]  # As in most models: nothing to walk, and no aliases.
                taken = take(sender, lone)
                return {VALUE: taken if lone is inputs[VALUE] else (taken,)}
        aliased = self._aliased()

        def guarded(sender: int, tensor: Tensor) -> Tensor:
            taken = take(sender, tensor)
            if aliased and taken is not tensor and storage_id(tensor) in aliased:
                return self.guard.add(countable(taken))
            return taken

        for sender, inputs in self._sent.pop(receiver).items():
            collected.update(tree.map_tensors(partial(guarded, sender), inputs))
        return collected

    def _aliased(self) -> set[int]:
        sent = [inputs for by_sender in self._sent.values() for inputs in by_sender.values()]
        under_way = [tensor for inputs in sent for tensor in tree.tensors(inputs)]
        known = set(map(storage_id, self.guard.tensors))
        if len(under_way) < 2:
            return known
        return known | {key for key, n in Counter(map(storage_id, under_way)).items() if n > 1}


def _lone_tensor(value: Any) -> Tensor | None:
    found = value[0] if type(value) is tuple and len(value) == 1 else value
    return found if isinstance(found, Tensor) else None
