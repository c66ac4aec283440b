"""What a stage hands to the next: the results of the forward's calls so far, and a few tensors.

Results are pickled, with a number in the place of each tensor. A numbered tensor that travels has
the value that it had at the cut, so writes in place before the cut need no replaying.
"""

import io
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.blocks.replay.errors import refusal
from pipe_adapter.blocks.replay.placeholder import Placeholder, operands
from pipe_adapter.blocks.replay.weights import StageWeights

_Spec = tuple[str, tuple[int, ...], torch.dtype, bool]  # Its maker, shape, dtype, is on the CPU.
_Signature = tuple[list[int | str | None], list[str]]
"""A call's tensors, with None for one of unknown origin, and its strings and numbers."""


class CutKey(NamedTuple):
    stage: int
    route: int
    """A checksum of the kind of call and of the way that the forward took, up to this cut."""
    numbered: int
    """How many tensors have a number by then."""
    before: str
    """The later stage's module at which the forward stopped."""


@dataclass
class Transcript:
    log: bytes = pickle.dumps(([], []))
    cuts: tuple[CutKey, ...] = ()
    tensors: dict[int, Tensor] = field(default_factory=dict)
    lent: dict[str, Tensor] = field(default_factory=dict)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Transcript":
        tensors = {number: function(tensor) for number, tensor in self.tensors.items()}
        return Transcript(
            self.log, self.cuts, tensors, {name: function(w) for name, w in self.lent.items()}
        )

    def makers(self) -> dict[int, str]:
        """The call that made each tensor, by the tensor's id."""
        specs = pickle.loads(self.log)[1]
        return {id(tensor): specs[number][0] for number, tensor in self.tensors.items()}

    def to(self, device: torch.device, move: Callable[[Tensor, Any], Tensor]) -> "Transcript":
        """Move the tensors to ``device``, but for those that the forward keeps on the CPU."""
        specs = pickle.loads(self.log)[1]
        tensors = {n: move(t, "cpu" if specs[n][3] else device) for n, t in self.tensors.items()}
        lent = {name: move(weight, device) for name, weight in self.lent.items()}
        return Transcript(self.log, self.cuts, tensors, lent)


class _ResultPickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO, refer: Callable[[Any], Any]) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._refer = refer

    def persistent_id(self, value: Any) -> Any:
        return self._refer(value)


class _ResultUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, resolve: Callable[[Any], Any]) -> None:
        super().__init__(io.BytesIO(content))
        self._resolve = resolve

    def persistent_load(self, reference: Any) -> Any:
        return self._resolve(reference)


class Log:
    """One stage's place in a transcript: it reads up to the cut, and writes from there on.

    ``known`` lists the objects that a call was given. Every rank has its own, so a result refers
    to them by position.
    """

    def __init__(self, received: Transcript, route: int, weights: StageWeights) -> None:
        self._events: list[tuple[str, Any, bytes]]
        self._specs: list[_Spec]
        self._events, self._specs = pickle.loads(received.log)
        self.inherited = len(self._specs)
        self._received = received
        self._route = route
        self._weights = weights
        self._read, self._end = 0, len(self._events)
        # Weak, so that a tensor that the forward has let go of is freed, and cannot travel.
        self._tensors: dict[int, weakref.ref[Tensor]] = {}
        self._numbers: dict[int, int] = {}
        self._adopted: dict[int, Tensor] = {}
        self._origins: dict[int, tuple[weakref.ref[Tensor], int]] = {}
        """For a tensor that every stage makes for itself: a negative checksum of how it did."""

    @property
    def replaying(self) -> bool:
        return self._read < self._end

    @property
    def upcoming(self) -> str:
        return self._events[self._read][0]

    def number_of(self, tensor: Tensor) -> int | None:
        number = self._numbers.get(id(tensor))
        return number if number is not None and self._tensors[number]() is tensor else None

    def know_inputs(self, tensors: Sequence[Tensor]) -> None:
        self._origins = {id(t): (weakref.ref(t), -1 - index) for index, t in enumerate(tensors)}

    def note_origin(self, result: Any, name: str, signature: _Signature) -> None:
        """``result`` is that of an operator which every stage runs for itself."""
        for index, tensor in enumerate(operands(result)):
            if None in signature[0]:
                self._origins.pop(id(tensor), None)
            else:
                origin = zlib.crc32(repr((name, index, signature)).encode())
                self._origins[id(tensor)] = weakref.ref(tensor), -1 - origin

    def signature(self, tensors: Sequence[Tensor], values: Iterable[Any]) -> _Signature:
        """Tells calls of one function apart, which a loop over a set makes in any order."""
        plain = sorted(repr(value) for value in values if type(value) in (str, int, float))
        return list(map(self._identity, tensors)), plain

    def _identity(self, tensor: Tensor) -> int | str | None:
        if (number := self.number_of(tensor)) is not None:
            return number
        if weight := self._weights.find(tensor):
            return weight.name
        reference, origin = self._origins.get(id(tensor), (None, None))
        return origin if reference is not None and reference() is tensor else None

    def is_inherited(self, tensor: Tensor) -> bool:
        """Whether an earlier stage has made it."""
        number = self.number_of(tensor)
        return number is not None and number < self.inherited

    def has_values(self, number: int) -> bool:
        return number >= self.inherited or number in self._received.tensors

    def placeholder(self, number: int) -> Placeholder:
        maker, shape, dtype, on_cpu = self._specs[number]
        device = torch.device("cpu") if on_cpu else self._weights.device
        return Placeholder(f"a result of {maker}", shape, dtype, device)

    def source_of(self, tensor: Tensor) -> int | None:
        """Its number, or that of a tensor whose memory it shares and that a call wrote to."""
        number = self.number_of(tensor)
        if number is None and self._adopted and storage_id(tensor) in self._adopted:
            return self.number_of(self._adopted[storage_id(tensor)])
        return number

    def write(
        self,
        name: str,
        result: Any,
        known: Sequence[Any],
        written: Sequence[Tensor],
        signature: Any,
    ) -> None:
        """``written`` are tensors that each rank made for itself, and that the call changed."""
        positions = {id(value): index for index, value in enumerate(known)}
        before = len(self._specs)

        def refer(value: Any) -> Any:
            if isinstance(value, Tensor):
                if (number := self.number_of(value)) is not None:
                    return number
                if weight := self._weights.find(value):
                    return weight.name
                if id(value) not in positions:
                    self._bind(value, number := self._reserve(value, name))
                    return number
            return (positions[id(value)],) if id(value) in positions else None

        file = io.BytesIO()
        # Adopted only afterwards, since a reader has to find them among its own `known` first.
        numbered = [(tensor, self._reserve(tensor, name)) for tensor in written]
        try:
            _ResultPickler(file, refer).dump((result, numbered))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise refusal(
                f"What {name} returns cannot go to another process: {error}.",
                "Return only values that can be pickled",
            ) from error
        for tensor, number in numbered:
            self._adopt(tensor, number)
        self._events.append((name, signature, file.getvalue()))
        if len(self._specs) > before:
            self._route = zlib.crc32(f"{name}{len(self._specs)}".encode(), self._route)

    def read(self, name: str, known: Sequence[Any], signature: Any = None) -> Any:
        if self.upcoming != name:
            raise self.diverged(f"calls {name}")
        # A set of strings has another order in each process, and Gemma loops over one.
        found = self._read
        while not _matches(self._events[found][1], signature):
            found += 1
            if found == self._end or self._events[found][0] != name:
                raise self.diverged("passes other arguments")
        self._events.insert(self._read, event := self._events.pop(found))
        content = event[2]
        self._read += 1

        def resolve(reference: Any) -> Any:
            if isinstance(reference, int):
                return self._tensor(reference)
            return self._weights.named(reference) if type(reference) is str else known[reference[0]]

        result, written = _ResultUnpickler(content, resolve).load()
        for tensor, number in written:
            self._adopt(tensor, number)
            if number in self._received.tensors:
                tensor.copy_(self._arrived(number))
        return result

    def diverged(self, instead: str) -> RuntimeError:
        return refusal(
            f"The forward {instead} on this stage, where an earlier stage's called "
            f"{self.upcoming}. It depends on something that differs between the ranks, such as a "
            "hook, a mode, a value kept from an earlier call or the order of a set.",
            "Set the model up alike on every rank and start them all with PYTHONHASHSEED=0",
        )

    def cut(self, stage: int, before: str) -> CutKey:
        return CutKey(stage, self._route, len(self._specs), before)

    def transcript(
        self, cut: CutKey, needed: set[int] | None, lent: dict[str, Tensor]
    ) -> Transcript:
        """All that the forward still holds travels, unless it is known what is ``needed``."""
        tensors = {}
        for number, reference in self._tensors.items():
            if (tensor := reference()) is not None and self.has_values(number):
                self._specs[number] = _spec(self._specs[number][0], tensor)  # After squeeze_().
                if needed is None or number in needed:
                    tensors[number] = tensor
        log = pickle.dumps((self._events, self._specs), pickle.HIGHEST_PROTOCOL)
        return Transcript(log, (*self._received.cuts, cut), tensors, lent)

    def _reserve(self, tensor: Tensor, maker: str) -> int:
        self._specs.append(_spec(maker, tensor))
        return len(self._specs) - 1

    def _bind(self, tensor: Tensor, number: int) -> None:
        self._numbers[id(tensor)], self._tensors[number] = number, weakref.ref(tensor)

    def _adopt(self, tensor: Tensor, number: int) -> None:
        self._bind(tensor, number)
        self._adopted[storage_id(tensor)] = tensor  # A view's base comes after it.

    def _tensor(self, number: int) -> Tensor:
        tensor = self._tensors[number]() if number in self._tensors else None
        if tensor is None:
            tensor = self._arrived(number) if self.has_values(number) else self.placeholder(number)
            self._bind(tensor, number)
        return tensor

    def _arrived(self, number: int) -> Tensor:
        tensor = self._received.tensors[number]
        if tensor.requires_grad and not torch.is_grad_enabled():
            # On leaving the function, autograd would cut the tensor off from its sender.
            raise refusal(
                f"A result of {self._specs[number][0]} goes to the next stage from inside a custom "
                "autograd function, such as a reentrant checkpoint, and would lose its gradient.",
                "Pass use_reentrant=False, or move that function into a block",
            )
        return tensor


def _matches(recorded: _Signature | None, own: _Signature | None) -> bool:
    """One stage may make a tensor that another finds in a cache."""
    if recorded is None or own is None or recorded == own:
        return recorded == own
    pairs = zip(recorded[0], own[0], strict=False)
    same_tensors = len(recorded[0]) == len(own[0]) and all(
        a == b or None in (a, b) for a, b in pairs
    )
    return same_tensors and recorded[1] == own[1]


def _spec(maker: str, tensor: Tensor) -> _Spec:
    shape = () if tensor.is_nested else tuple(tensor.shape)
    return maker, shape, tensor.dtype, tensor.device.type == "cpu"
