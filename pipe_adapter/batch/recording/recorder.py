"""Watch a micro-batch's loss being computed.

Two kinds of tensor are followed. Labels are followed from the batch into a loss, so that the same
can be done to the other micro-batches' labels. Scalars are followed from a loss to the result, so
that each loss can be weighed on its own. No value is changed, except that a mean of nothing is 0.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import torch_losses
from pipe_adapter.batch.recording import operators
from pipe_adapter.batch.recording.operators import OPERATORS
from pipe_adapter.batch.recording.record import Record
from pipe_adapter.batch.torch_losses import LOSSES, zero_if_empty


class LossRecorder(TorchFunctionMode):
    """Runs each operator, and tells :class:`Record`.

    ``torch.compile`` traces this class, but cannot trace that one, which goes by tensors'
    identities. So compiled code only leaves notes, which are read once it has run.
    """

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record = record
        self._grad = torch.is_grad_enabled()
        self._notes: Any = None  # A chain, since the compiler would guard on a list's length.

    def read(self) -> Record:
        """The record, brought up to date."""
        if self._notes is not None:
            notes = []
            while self._notes is not None:
                *note, self._notes = self._notes
                notes.append(note)
            self._record.has_read_a_size = True  # Compiled code reads them unseen.
            for method, arguments in reversed(notes):
                getattr(self._record, method)(*arguments)
        return self._record

    def _note(self, method: str, *arguments: Any) -> None:
        if torch_compat.is_compiling():
            self._notes = (method, arguments, self._notes)
        else:
            getattr(self.read(), method)(*arguments)

    def _may_change(self, compiling: bool) -> bool:
        return compiling or self._record.may_change()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in LOSSES:
            return self._loss(func, args, kwargs)
        compiling = torch_compat.is_compiling()
        if func is Tensor.register_hook:  # A loss that is made again would lack the hook.
            self._note("forget", args[0])
        if func not in OPERATORS or "out" in kwargs:
            result = func(*args, **kwargs)
        elif not compiling and OPERATORS[func][0] in operators.READ_SIZES:
            self._record.has_read_a_size = True
            return func(*args, **kwargs)
        else:
            result = self._operator(func, args, kwargs, compiling)
        if not compiling and self._record.selections:
            self._record.pass_on_selection(args, result)
        return result

    def _operator(self, func: Any, args: Any, kwargs: dict[str, Any], compiling: bool) -> Any:
        name, writes = OPERATORS[func]
        first = args[0] if args else None
        # Without gradients, this may be inside an autograd function, which has its own backward.
        tracked = torch.is_grad_enabled() == self._grad
        if compiling and not tracked:
            return func(*args, **kwargs)
        if name == "div" and len(args) == 2 and _is_a_ratio(*args) and self._may_change(compiling):
            divisor = args[1] + ((args[1] == 0) & (first == 0))
            self._note("alias", divisor, args[1])
            args = (first, divisor)
        if writes:
            if not isinstance(first, Tensor) or (first.dim() and first.is_floating_point()):
                return func(*args, **kwargs)
            before = first.clone()
            self._note("move", first, before)
            returned = func(*args, **kwargs)
            function = partial(operators.on_a_copy, func)
            self._note("step", name, function, (before, *args[1:]), kwargs, first, tracked)
            return returned
        result = func(*args, **kwargs)
        # A note would keep the compiler from fusing a large tensor away.
        if not compiling or (isinstance(result, Tensor) and _may_matter(result, name)):
            self._note("step", name, func, args, kwargs, result, tracked)
        return result

    def _loss(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, parameters = LOSSES[func]
        compiling = torch_compat.is_compiling()
        if name == "l1_loss" and not compiling:
            kwargs = torch_losses.restore_weight(kwargs)
        given = {**dict(zip(parameters, args, strict=False)), **kwargs}
        reduction, prediction = torch_losses.reduction_of(given), given[parameters[0]]
        if (
            reduction == "none"
            or torch.is_grad_enabled() != self._grad
            or (not compiling and torch_compat.is_traced(prediction))
        ):
            result = func(*args, **kwargs)
            if not compiling and self._record.selections:
                self._record.pass_on_selection(args, result)
            return result
        counter = torch_losses.counter(name, given) if reduction == "mean" else None
        count = None
        if counter is None:
            result = func(*args, **kwargs)
        elif not self._may_change(compiling):
            result, count = func(*args, **kwargs), counter[0](*counter[1])
        elif given.get("weight") is None and name != "linear_cross_entropy":
            result, count = func(*args, **kwargs), counter[0](*counter[1])
            result = zero_if_empty(result, count)
        else:
            # Here a mean of nothing would have a gradient of NaN too.
            summing = "none" if prediction.dtype == torch.float16 else "sum"
            legacy: dict[str, Any] = {
                key: None for key in ("size_average", "reduce") if key in given
            }
            values = func(**{**given, **legacy, "reduction": summing})
            count = counter[0](*counter[1])
            result = (torch_losses.precise_sum(values) / (count + (count == 0))).to(values.dtype)
        target = given.get("target")
        if compiling and counter is None and target is not None and target.requires_grad:
            target = None
        self._note("loss", result, reduction, tuple(prediction.shape), target, counter, count)
        if not compiling and counter is None and self._record.selections:
            self._record.count_selection(result, (prediction, target))
        return result


# It is traced as part of the user's code, but not compiled on its own after a graph break.
torch_compat.skip_frames_of(LossRecorder.__torch_function__)


def _is_a_ratio(dividend: Any, divisor: Any) -> bool:
    return (
        isinstance(dividend, Tensor)
        and isinstance(divisor, Tensor)
        and dividend.dim() == 0
        and divisor.dim() == 0
        and dividend.is_floating_point()
        and not divisor.requires_grad
        and dividend.device == divisor.device
    )


def _may_matter(result: Tensor, name: str) -> bool:
    if result.dim() == 0 or not result.is_floating_point() or name == "stack":
        return True
    return result.dim() <= 2 and not result.requires_grad and name in operators.LINEAR
