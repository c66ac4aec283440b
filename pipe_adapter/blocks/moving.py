"""Bring one micro-batch's tensors to the device of the stage that it has reached.

A block gets its arguments there. Code between blocks was written for one device, so a function mode
does the same for each of its operators. That covers labels, long skips and tied heads.
"""

import re
from collections.abc import Callable, Collection, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.blocks import huggingface
from pipe_adapter.blocks.weights import Weights, is_tracked
from pipe_adapter.engine.microbatch import countable
from pipe_adapter.engine.transfer import Transfer

# These are about the very tensor that they are given, and compute nothing from its values.
_ABOUT_THE_TENSOR = re.compile(
    r"__(get|set|len|hash|repr|format)__|is_\w+|\w*storage\w*|backward|data_ptr|dim|element_size"
    r"|get_device|grad|ndimension|nelement|numel|record_stream|register_hook|requires_grad_"
    r"|retain_grad|size|stride"
)
_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|pow|and|or|xor))__|\w*[^_]_")


@dataclass(slots=True)
class _Copy:
    """Where a tensor has got to. A mask that every block takes goes on from stage to stage."""

    original: Tensor
    original_version: int
    latest: Tensor
    latest_version: int
    target: torch.device
    transfer: Transfer | None = None


class Mover(TorchFunctionMode):
    """Moves tensors among ``homes``, the model's devices. Any other device is the model's affair.

    ``visit(weight)`` may take the work to a matrix on another device, and says if it did.
    """

    def __init__(
        self,
        weights: Weights,
        homes: Collection[torch.device],
        device: torch.device,
        visit: Callable[[Tensor, Any], bool] = lambda weight, operands: False,
    ) -> None:
        super().__init__()
        self.device = device
        self._weights = weights
        self._homes = homes
        self._visit = visit
        self._copies: dict[tuple[int, bool], _Copy] = {}
        self._ready = dict(weights.ready)
        """For other GPUs, an event after all that this micro-batch has queued there."""
        self._ready.pop(device, None)

    def forget(self, *, events: bool = False) -> None:
        """Let go of the copies; and of the ``events``, if code has run that we did not see."""
        self._copies.clear()
        if events:
            self._ready.clear()

    # From stage to stage.

    def send(self, value: Any, target: torch.device) -> None:
        """Start on what the next task is known to need, before this stage queues other work."""
        for tensor in tree.tensors(value, objects=False):
            if self._must_move(tensor, target) and tensor not in self._weights:
                self._start(tensor, target)

    def leave_for(self, device: torch.device) -> None:
        if accelerator.has_streams(self.device):
            self._ready[self.device] = accelerator.current_stream(self.device).record_event()
        self._ready.pop(device, None)
        self.device = device

    def bring(self, tensor: Tensor, device: torch.device | None = None) -> Tensor:
        device = device or self.device
        if not self._must_move(tensor, device):
            return self._weights.on(device, tensor) if id(tensor) in self._weights.tied else tensor
        if tensor in self._weights:
            return self._weights.on(device, tensor)
        copy = self._start(tensor, device)
        if copy.transfer is not None:
            copy.latest, copy.transfer = countable(copy.transfer.receive()), None
            copy.latest_version = version(copy.latest)
        return copy.latest

    def bring_arguments(self, undo: Undo, value: Any) -> Any:
        """A list, dict or object in ``value`` stays itself, as a block may write to it."""
        if isinstance(value, Tensor):
            return self.bring(value)
        if not (items := tree.children(value)) or huggingface.is_cache(value):
            return value
        brought = {key: self.bring_arguments(undo, item) for key, item in items.items()}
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
        for tensor in tree.tensors(result, objects=False):
            self._ready.pop(tensor.device, None)
        for copy in self._copies.values():
            if copy.latest is not copy.original and version(copy.latest) != copy.latest_version:
                copy.original.copy_(copy.latest)  # In the plain model they are one tensor.
                copy.original_version = version(copy.original)
                copy.latest_version = version(copy.latest)
                self._ready.pop(copy.original.device, None)

    def _must_move(self, tensor: Tensor, target: torch.device) -> bool:
        source = tensor.device
        return source != target and source in self._homes and not _is_cpu_scalar(tensor)

    def _start(self, tensor: Tensor, target: torch.device) -> _Copy:
        key, seen = (id(tensor), is_tracked(tensor)), version(tensor)
        copy = self._copies.get(key)
        if copy is None or copy.original_version != seen:
            copy = self._copies[key] = _Copy(tensor, seen, tensor, seen, tensor.device)
        if copy.target != target:
            copy.target, source = target, copy.latest
            ready = self._ready.get(source.device)
            copy.transfer = self._weights.transport.send(source, target, ready=ready)
        return copy

    # Between blocks.

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if _ABOUT_THE_TENSOR.fullmatch(name) and not _is_transpose(func):
            return func(*args, **kwargs)
        if name == "l1_loss":
            kwargs = restore_weight(kwargs)
        operands, written = (
            tree.tensors((args, kwargs), objects=False),
            _written(name, args, kwargs),
        )
        if written is not None:
            device = written.device if written.device in self._homes else None
        else:
            device = self._device_for(name, args, kwargs, operands)
        if device is None:
            return func(*args, **kwargs)
        if any(t.device != device or id(t) in self._weights.tied for t in operands):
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

    def _device_for(
        self, name: str, args: Any, kwargs: dict[str, Any], operands: list[Tensor]
    ) -> torch.device | None:
        """Where an operator should run; None to leave it alone."""
        if name == "to":
            given = (*args[1:], kwargs.get("device"))
            target = next((value for value in given if isinstance(value, torch.device)), None)
            if target is not None:
                return target if target in self._homes else args[0].device
        if operands and self.device.type != "cpu" and all(t.device.type == "cpu" for t in operands):
            return operands[0].device if operands[0].device in self._homes else None
        for tensor in operands:
            is_matrix = isinstance(tensor, torch.nn.Parameter) and tensor.dim() > 1
            if is_matrix and self._must_move(tensor, self.device) and self._visit(tensor, operands):
                return tensor.device
        return self.device


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The tensor that an operator is known to write to, which therefore stays where it is."""
    if name in ("batch_norm", "instance_norm"):
        found = kwargs.get("running_mean", args[1] if len(args) > 1 else None)
    elif _IN_PLACE.fullmatch(name):
        found = args[0] if args else None
    else:
        found = kwargs.get("out")
    return found if isinstance(found, Tensor) else None


def _is_transpose(func: Any) -> bool:
    return getattr(getattr(func, "__self__", None), "__name__", "") in ("T", "mT")


def _is_cpu_scalar(tensor: Tensor) -> bool:
    """Operators on any device take one, and reading it makes nobody wait."""
    return tensor.device.type == "cpu" and not tensor.dim()


def _put_back(table: Any, key: Any, ours: Any, original: Any) -> None:
    is_there = key < len(table) if isinstance(table, list) else key in table
    if is_there and table[key] is ours:
        table[key] = original
