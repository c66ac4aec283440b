"""What is on its way between the stages for one micro-batch."""

from collections import Counter
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import storage_id, version
from pipe_adapter.batch import tree

CALLER = -1
"""The sender of the first stage's input, in the place of a stage's index."""
VALUE = "value"
"""The key of a stage's main input. The other keys in a letter are skip connections."""

Letter = dict[Hashable, Any]


def countable(tensor: Tensor) -> Tensor:
    """``tensor``, or a copy if it is an inference tensor, whose writes torch does not count."""
    if not tensor.is_inference():
        return tensor
    with torch.inference_mode(False), torch.no_grad():
        return tensor.clone()


class Mail:
    __slots__ = ("_cut_off", "_letters", "ready")

    def __init__(self, inputs: tuple[Any, ...]) -> None:
        self._letters: dict[int, dict[int, Letter]] = {0: {CALLER: {VALUE: inputs}}}
        self._cut_off: list[tuple[Tensor, int]] = []
        self.ready: dict[torch.device, Any] = {}
        """For each GPU, an event after its latest work on this micro-batch."""

    def post(self, sender: int, receiver: int, letter: Letter) -> None:
        self._letters.setdefault(receiver, {})[sender] = letter

    def collect(self, receiver: int, take: Callable[[Tensor, int], Tensor] | None) -> Letter:
        """All that was sent to ``receiver``, with each tensor put through ``take(it, sender)``."""
        contents: Letter = {}
        if take is None:
            for letter in self._letters.pop(receiver).values():
                contents.update(letter)
            return contents
        aliased = self._aliased()

        def guarded(sender: int, tensor: Tensor) -> Tensor:
            taken = take(tensor, sender)
            if aliased and taken is not tensor and storage_id(tensor) in aliased:
                return self.guard(countable(taken))
            return taken

        for sender, letter in self._letters.pop(receiver).items():
            contents.update(tree.map_tensors(partial(guarded, sender), letter))
        return contents

    def guard(self, copy: Tensor) -> Tensor:
        """Note that a write to ``copy`` would not reach a tensor that its original aliases."""
        self._cut_off.append((copy, version(copy)))
        return copy

    def check_writes(self, stage: int) -> None:
        for tensor, seen in self._cut_off:
            if version(tensor) != seen:
                raise RuntimeError(
                    f"Stage {stage} writes in place to a tensor of shape {tuple(tensor.shape)} "
                    "that shares memory with another input or a stashed tensor. That one would "
                    "change too in the plain model, but not across a cut.\n"
                    "Make the operation out of place (inplace=False), or clone the other tensor."
                )

    def close(self) -> None:
        """Let go of the guarded tensors, once no layer is left that could write to them."""
        self._cut_off.clear()

    def _aliased(self) -> set[int]:
        letters = [letter for by_sender in self._letters.values() for letter in by_sender.values()]
        under_way = [tensor for letter in letters for tensor in tree.tensors(letter)]
        known = {storage_id(tensor) for tensor, _ in self._cut_off}
        if len(under_way) < 2:
            return known
        return known | {key for key, n in Counter(map(storage_id, under_way)).items() if n > 1}
