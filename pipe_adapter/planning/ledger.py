"""Record which storages a piece of work makes, keeps and frees, and the FLOPs that it takes."""

import weakref
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import tree


@dataclass(eq=False)
class Block:
    """One storage, which any number of views may share."""

    size: int


class Event(NamedTuple):
    kind: Literal["made", "freed", "released", "gradient"]
    """``released``: autograd no longer keeps it. ``gradient``: a parameter has got its own."""
    block: Block


class Ledger(torch_compat.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.events: list[Event] = []
        self.flops = 0
        self.alive: set[Block] = set()
        """The blocks that were made under this ledger and still exist."""
        self.saves: Counter[Block] = Counter()
        """How many times autograd keeps each block."""
        self._count_flops = torch_compat.flop_counter()
        self._known: dict[int, tuple[Block, Any]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        output = func(*args, **kwargs)
        if isinstance(output, Tensor | tuple | list):
            self.flops += self._count_flops(func, args, kwargs, output)
            for tensor in tree.tensors(output):
                if _key(tensor) not in self._known:
                    self._meet(tensor, (args, kwargs))
            if scratch := _workspace(func, args, output):
                self.events += [Event("made", scratch), Event("freed", scratch)]
        return output

    def block(self, tensor: Tensor) -> Block:
        key = _key(tensor)
        if key not in self._known:
            dense = tensor.layout == torch.strided
            storage: Any = tensor.untyped_storage() if dense else tensor
            watch = weakref.ref(storage, lambda _: self._free(key))
            self._known[key] = (Block(storage.nbytes() if dense else 0), watch)
        return self._known[key][0]

    def watching_saves(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(lambda t: _Save(self, t), lambda save: save.tensor)

    def note_gradient(self, parameter: Tensor) -> None:
        self.events.append(Event("gradient", Block(size_of(parameter))))

    def _meet(self, tensor: Tensor, operands: Any) -> None:
        block = self.block(tensor)
        if _key(tensor) not in map(_key, tree.tensors(operands)):  # Else it is a view of one.
            self.alive.add(block)
            self.events.append(Event("made", block))

    def _free(self, key: int) -> None:
        block, _ = self._known.pop(key)
        self.alive.discard(block)
        self.events.append(Event("freed", block))


class _Save:
    """What autograd holds in the place of a saved tensor."""

    def __init__(self, ledger: Ledger, tensor: Tensor) -> None:
        self.tensor = tensor.detach()  # A saved output would otherwise keep its own graph alive.
        self._ledger, self._block = ledger, ledger.block(tensor)
        ledger.saves[self._block] += 1

    def __del__(self) -> None:
        self._ledger.saves[self._block] -= 1
        if not self._ledger.saves[self._block]:
            self._ledger.events.append(Event("released", self._block))


def _workspace(func: Any, args: Any, output: Any) -> Block | None:
    """A convolution copies its operands to another layout, out of the dispatcher's sight."""
    if func is torch.ops.aten.convolution.default:
        return Block(max(size_of(args[0]) + size_of(args[1]), size_of(output)))
    if func is torch.ops.aten.convolution_backward.default:
        gradient, image, weight = map(size_of, args[:3])
        return Block(max(gradient + image, weight))
    return None


def peak(
    events: Iterable[Event], ends: Collection[str], start: Iterable[Block], ignored: set[Block]
) -> int:
    """The most bytes alive during ``events``, of which the kinds in ``ends`` end a block's life."""
    alive = set(start) - ignored
    most = now = sum(block.size for block in alive)
    for kind, block in events:
        if kind == "made" and block not in ignored:
            alive.add(block)
            now += block.size
            most = max(most, now)
        elif kind == "gradient":
            now += block.size
        elif kind in ends and block in alive:
            alive.remove(block)
            now -= block.size
    return most


def size_of(tensor: Tensor) -> int:
    """The bytes in a dense copy of ``tensor``."""
    return tensor.numel() * tensor.element_size()


_key = torch_compat.storage_id
