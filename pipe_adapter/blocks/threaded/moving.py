"""Bring one micro-batch's tensors to the device of the stage that it has reached.

A block gets its arguments there. Code between blocks was written for one device, so a function mode
does the same for each of its operators. That covers labels, long skips and tied heads.
"""

import functools
import re
import weakref
from collections.abc import Callable, Collection, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter import huggingface
from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.blocks.offload.streamer import Streamer
from pipe_adapter.model.devices import CPU
from pipe_adapter.runtime.shared import SharedTensors, countable
from pipe_adapter.runtime.transport import Transfer, is_tracked

Allocate = Callable[[], Tensor] | None

# These are about the very tensor that they are given, and compute nothing from its values.
_ABOUT_THE_TENSOR = re.compile(
    r"__(get|set|len|hash|repr|format)__|is_\w+|\w*storage\w*|backward|data_ptr|dim|element_size"
    r"|get_device|grad|ndimension|nelement|numel|record_stream|register_hook|requires_grad_"
    r"|retain_grad|size|stride"
)
_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|pow|and|or|xor))__|\w*[^_]_")
_NORMS = ("batch_norm", "instance_norm")
_TRANSPOSES = (Tensor.T.__get__, Tensor.mT.__get__)  # type: ignore[attr-defined]
_GET_DEVICE = Tensor.device.__get__
_DEVICE, _VERSION = attrgetter("device"), attrgetter("_version")
_SETTINGS = frozenset([type(None), bool, int, float, str, slice, torch.dtype, torch.device])
"""Most arguments that are no tensor have one of these types, and so need no search."""


@dataclass(slots=True)
class _Copy:
    """Where a tensor has got to. A mask that every block takes goes on from stage to stage."""

    original: Tensor
    original_version: int
    latest: Tensor
    target: torch.device
    transfer: Transfer | None = None

    def is_reachable(self) -> bool:
        """Whether the model still has the original. If not, this must not be used again."""
        if self.original._base is not None:  # A write to the copy would show in that.
            return True
        reference = weakref.ref(self.original)
        del self.original
        self.original = reference()  # type: ignore[assignment]
        return self.original is not None


class Mover(TorchFunctionMode):
    """Moves tensors among ``devices``, the model's devices. Any other device is the model's affair.

    ``visit(weight)`` may take the work to a matrix on another device, and says if it did.
    """

    def __init__(
        self,
        shared: SharedTensors,
        devices: Collection[torch.device],
        device: torch.device,
        visit: Callable[[Tensor, Any], bool] = lambda weight, operands: False,
        streamer: Streamer | None = None,
    ) -> None:
        super().__init__()
        self.device = device
        self._shared = shared
        self._devices = devices
        self._visit = visit
        self._streamer = streamer
        self._copies: dict[tuple[int, bool], _Copy] = {}
        self._arrived: list[Tensor] = []
        """The copies that are in use, to which a block or an operator may write."""
        self._versions: list[int] = []
        self._visited: torch.device | None = None
        """Where an operator has gone to its weight, since the latest hand-over."""
        self._ready = dict(shared.ready)
        """For other GPUs, an event after all that this micro-batch has queued there."""
        self._ready.pop(device, None)

    def forget(self) -> None:
        """Let go of the copies."""
        self._copies.clear()
        self._watch_copies()

    def forget_events(self) -> None:
        """Call this when code has run that we did not see."""
        self._ready.clear()

    # From stage to stage.

    def send(self, value: Any, target: torch.device, allocate: Allocate = None) -> None:
        """Start on what the next task is known to need, before this stage queues other work."""
        for tensor in tree.tensors(value, objects=False):
            if self._must_move(tensor, target) and not self._shared.is_weight(tensor):
                self._start(tensor, target, allocate)

    def leave_for(self, device: torch.device) -> None:
        if accelerator.has_streams(self.device):
            self._ready[self.device] = accelerator.current_stream(self.device).record_event()
        self._ready.pop(device, None)
        self._copies = {key: copy for key, copy in self._copies.items() if copy.is_reachable()}
        self._watch_copies()
        self.device, self._visited = device, None

    def bring(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        device = device or self.device
        copy = self._copies.get((id(tensor), tensor.requires_grad and torch.is_grad_enabled()))
        is_here = copy is not None and copy.transfer is None and copy.target == device
        if (
            copy
            and is_here
            and device != tensor.device
            and copy.original_version == version(tensor)
        ):
            return copy.latest  # As a mask is, for each of a stage's blocks but the first.
        if tensor.device == device or not self._must_move(tensor, device):
            return self._shared.get(tensor, device) if id(tensor) in self._shared.lent else tensor
        if self._shared.is_weight(tensor):
            return self._shared.get(tensor, device)
        copy = self._start(tensor, device)
        if copy.transfer is not None:
            copy.latest, copy.transfer = countable(copy.transfer.receive()), None
            self._arrived.append(copy.latest)
            self._versions.append(version(copy.latest))
        return copy.latest

    def bring_arguments(
        self, undo: Undo, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A block's arguments on this stage's device."""
        values = self._bring_each(undo, (*args, *kwargs.values()))
        return tuple(values[: len(args)]), dict(zip(kwargs, values[len(args) :], strict=True))

    def _bring_each(self, undo: Undo, values: Iterable[Any]) -> list[Any]:
        brought = []
        for value in values:
            if isinstance(value, Tensor):
                value = self.bring(value)
            elif type(value) not in _SETTINGS:
                value = self._bring_contents(undo, value)
            brought.append(value)
        return brought

    def _bring_contents(self, undo: Undo, value: Any) -> Any:
        """A list, dict or object in ``value`` stays itself, as a block may write to it."""
        if type(value) is tuple:
            brought_items = self._bring_each(undo, value)
            return value if all(map(is_, brought_items, value)) else tuple(brought_items)
        if huggingface.is_cache(value) or not (items := tree.children(value)):
            return value
        brought = dict(zip(items, self._bring_each(undo, items.values()), strict=True))
        changed = [key for key in items if brought[key] is not items[key]]
        has_items = isinstance(value, list | MutableMapping)
        table: Any = value if has_items else getattr(value, "__dict__", None)
        if isinstance(value, tuple) or not table:
            return tree.rebuild(value, brought) if changed else value
        for key in changed:
            undo.later(_put_back, table, key, brought[key], items[key])
            table[key] = brought[key]
        return value

    def after(self, result: Any) -> None:
        """Keep up with what a block or an operator has done."""
        for tensor in (result,) if isinstance(result, Tensor) else _tensors_in((result,)):
            self._ready.pop(tensor.device, None)
        if list(map(_VERSION, self._arrived)) != self._versions:
            self._write_back()

    def _write_back(self) -> None:
        """In the plain model, a copy that was written to and its original are one tensor."""
        pairs = zip(self._arrived, self._versions, strict=True)
        written = {id(tensor) for tensor, seen in pairs if version(tensor) != seen}
        for copy in self._copies.values():
            if id(copy.latest) in written and copy.latest is not copy.original:
                copy.original.copy_(copy.latest)
                copy.original_version = version(copy.original)
                self._ready.pop(copy.original.device, None)
                written.add(id(copy.original))  # It may itself be a later entry's copy.
        self._watch_copies()

    def _watch_copies(self) -> None:
        self._arrived = [c.latest for c in self._copies.values() if c.latest is not c.original]
        self._versions = list(map(_VERSION, self._arrived))

    def _must_move(self, tensor: Tensor, target: torch.device) -> bool:
        source = tensor.device
        return source != target and source in self._devices and not _is_cpu_scalar(tensor)

    def _start(self, tensor: Tensor, target: torch.device, allocate: Allocate = None) -> _Copy:
        key, seen = (id(tensor), is_tracked(tensor)), version(tensor)
        copy = self._copies.get(key)
        if copy is None or copy.original_version != seen:
            copy = self._copies[key] = _Copy(tensor, seen, tensor, tensor.device)
        if copy.target != target:
            copy.target, source = target, copy.latest
            ready = self._ready.get(source.device)
            copy.transfer = self._shared.transport.send(
                source, target, ready=ready, allocate=allocate
            )
        return copy

    # Between blocks.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_about_the_tensor, may_write = _classify(name)
        if is_about_the_tensor and not (name == "__get__" and func in _TRANSPOSES):
            # A forward may send a block's input to where it finds the block's weights.
            if self._streamer and func == _GET_DEVICE and id(args[0]) in self._streamer.weights:
                return self._streamer.blocks[self._streamer.weights[id(args[0])]]
            return func(*args, **kwargs)
        if name == "l1_loss":
            kwargs = restore_weight(kwargs)
        operands = _tensors_in((*args, *kwargs.values()))
        written = _written(name, args, kwargs) if may_write or "out" in kwargs else None
        if (streamer := self._streamer) is not None:
            if written is not None and written.is_cpu and written.is_pinned():
                streamer.release()  # It may be a weight, of which a copy is under way.
            elif not streamer.weights.keys().isdisjoint(map(id, operands)):
                bring = functools.partial(self._unless_offloaded, streamer, written)
                args, kwargs = tree.map_tensors(bring, (args, kwargs), objects=False)
                operands = _tensors_in((*args, *kwargs.values()))
        if written is not None:
            device = written.device if written.device in self._devices else None
        else:
            device = self._device_for(name, args, kwargs, operands)
        if device is None:
            return func(*args, **kwargs)
        is_elsewhere = not {device}.issuperset(map(_DEVICE, operands))
        if is_elsewhere or not self._shared.lent.isdisjoint(map(id, operands)):
            args, kwargs = tree.map_tensors(
                lambda t: t if t is written else self.bring(t, device),
                (args, kwargs),
                objects=False,
            )
        if device == self.device:
            result = func(*args, **kwargs)
        else:
            with accelerator.selected(device):
                result = func(*args, **kwargs)
            self._ready.pop(device, None)
        for tracked in (False, True) if written is not None else ():
            self._copies.pop((id(written), tracked), None)  # Inference tensors count no writes.
        self.after(result)
        return result

    def _unless_offloaded(
        self, streamer: Streamer, written: Tensor | None, tensor: Tensor
    ) -> Tensor:
        """Outside its block, an offloaded weight is copied for each operator that uses it."""
        if tensor is written or id(tensor) not in streamer.weights:
            return tensor
        return self._shared.transport.send(streamer.on_host(tensor), self.device).receive()

    def _device_for(
        self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor]
    ) -> torch.device | None:
        """Where an operator should run; None to leave it alone."""
        if name == "to":
            given = (*args[1:], kwargs.get("device"))
            target = next((value for value in given if isinstance(value, torch.device)), None)
            if target is not None:
                return target if target in self._devices else args[0].device
        if self.device != CPU and set(map(_DEVICE, operands)) == {CPU}:
            return operands[0].device if operands[0].device in self._devices else None
        for tensor in operands:
            is_matrix = isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1
            if is_matrix and self._must_move(tensor, self.device) and self._visit(tensor, operands):
                self._visited = tensor.device
                return tensor.device
        if self._visited is not None and operands:  # The loss stays with the logits.
            is_there = max(operands, key=Tensor.numel).device == self._visited
            return self._visited if is_there else self.device
        return self.device


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an operator is known to write to, which therefore stays where it is."""
    if name in _NORMS:
        found = kwargs.get("running_mean", args[1] if len(args) > 1 else None)
    elif _IN_PLACE.fullmatch(name):
        found = args[0] if args else None
    else:
        found = kwargs.get("out")
    return found if isinstance(found, Tensor) else None


@functools.cache
def _classify(name: str) -> tuple[bool, bool]:
    """Whether an operator is about the tensor itself, and whether it may write to an operand."""
    return bool(_ABOUT_THE_TENSOR.fullmatch(name)), name in _NORMS or bool(
        _IN_PLACE.fullmatch(name)
    )


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif type(value) not in _SETTINGS:
            found += tree.tensors(value, objects=False)
    return found


def _is_cpu_scalar(tensor: Tensor) -> bool:
    """Operators on any device take one, and reading it makes nobody wait."""
    return tensor.device.type == "cpu" and not tensor.dim()


def _put_back(table: Any, key: Any, ours: Any, original: Any) -> None:
    is_there = key < len(table) if isinstance(table, list) else key in table
    if is_there and table[key] is ours:
        table[key] = original
