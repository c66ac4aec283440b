"""One call's forwards and backwards on this rank, which torch's schedule asks for one by one.

A rank whose layers raise sends empty frames from then on, and so does each rank that gets one.
The schedule thus runs to its end everywhere, and the pipe can be used again afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.errors import add_note, warn
from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossFn, scalar_loss
from pipe_adapter.distributed import parcel
from pipe_adapter.distributed.frames import Frames
from pipe_adapter.distributed.loans import Loans
from pipe_adapter.distributed.parcel import Form, Parcel
from pipe_adapter.distributed.request import Request
from pipe_adapter.distributed.share import Share
from pipe_adapter.distributed.split_backward import backward_to_inputs
from pipe_adapter.engine.graph import nodes_behind
from pipe_adapter.split import options
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.recompute import recomputed
from pipe_adapter.stage.task import StageContext, Task, run_as
from pipe_adapter.stage.traits import traits_of


@dataclass
class _Tape:
    """What a forward leaves for its backward."""

    leaves: list[Tensor] = field(default_factory=list)
    roots: list[Tensor] = field(default_factory=list)
    cut_off: list[Tensor] = field(default_factory=list)
    """Inputs that shared memory with another before they were sent."""
    recomputed: bool = False


class Run:
    def __init__(
        self, request: Request, share: Share, frames: Frames, loans: Loans, scale: float
    ) -> None:
        self.request = request
        self.outputs: dict[int, Any] = {}
        self.losses: dict[int, Tensor] = {}
        self._error: Exception | None = None
        self._stages = share.stages
        self._last = share.team.layout.stages - 1
        self._device = share.device
        self._scale = scale
        self._frames = frames
        self._loans = loans
        self._watch = share.watch()
        self._stopped = False
        self._tapes: dict[tuple[int, int], _Tape] = {}
        self._postponed: Callable[[], None] | None = None
        self._marked: list[Tensor] = []
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()
        self._contexts = {index: self._context(index) for index in self._stages}
        self._keywords = {i: request.keywords_of(i, stage) for i, stage in share.stages.items()}

    def raise_error(self) -> None:
        """Raise what a layer raised, or what it may have got wrong unawares."""
        try:
            if self._error is not None:
                raise self._error
            if fault := self._watch.fault(len(self.request.batch.pieces)):
                raise RuntimeError(fault)
        finally:
            self._error = None

    def _context(self, index: int) -> StageContext:
        request, batch = self.request, self.request.batch
        checkpoint = request.checkpoint
        return StageContext(
            index,
            self._device,
            len(batch.pieces),
            traits_of(self._stages[index].modules()),
            request.state,
            recompute=frozenset() if isinstance(checkpoint, str) else checkpoint[index],
            keyword_dims={
                name: batch.dims_in(value, request.batch_dim)
                for name, value in batch.pieces[0][1].items()
            },
        )

    # What the schedule calls.

    def forward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        return self._relay(self._forward, frame, stage, microbatch, +1)

    def backward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        return self._relay(self._backward, frame, stage, microbatch, -1)

    def postponed(self) -> Callable[[], None]:
        rest, self._postponed = self._postponed, None
        return rest or (lambda: None)

    def _relay(
        self, work: Callable[..., Any], frame: Tensor, stage: int, microbatch: int, step: int
    ) -> Tensor | None:
        stages = range(self._last + 1)
        data = result = None
        if microbatch < len(self.request.batch.pieces):
            if stage - step in stages:
                data = self._frames.unwrap(frame, stage - step, stage, microbatch)
                self._stopped |= data is None
            if not self._stopped:
                with self._catching(stage, microbatch, "forward" if step > 0 else "backward"):
                    result = work(stage, microbatch, data)
        if stage + step not in stages:
            return None
        return self._frames.wrap(result, stage, stage + step, microbatch)

    @contextmanager
    def _catching(self, stage: int, microbatch: int, what: str) -> Iterator[None]:
        try:
            # The schedule runs without anomaly detection, which would take bytes for NaNs.
            with torch.autograd.set_detect_anomaly(*self._anomalies):
                yield
        except Exception as error:
            if not any(f"stage {stage} " in note for note in getattr(error, "__notes__", ())):
                where = f"stage {stage} on {self._device}, micro-batch {microbatch}"
                add_note(error, f"Raised in the {what} of {where}.")
            self._error, self._stopped = error, True
            self._tapes.clear()

    # Forward.

    def _forward(self, stage: int, microbatch: int, data: Tensor | None) -> Parcel | None:
        request, context, tape = self.request, self._contexts[stage], _Tape()
        inputs, given, target = request.batch.pieces[microbatch]
        if data is None:
            with request.state.applied():
                args, skips = self._first_inputs(inputs, context), {}
        else:
            value, skips = parcel.unpack(data, partial(self._receive, tape))
            args = (value,)
        kwargs = {k: self._borrow(v) for k, v in given.items() if k in self._keywords[stage]}
        task = Task(context, microbatch, skips)
        with request.state.applied():
            output = self._compute(task, tape, args, kwargs)
            if stage < self._last:
                sent = Parcel((output, skips), request.batch.dims, tape.cut_off)
                tape.roots = [tensor for tensor in sent.tensors if tensor.requires_grad]
            elif request.loss_fn is None:
                self.outputs[microbatch] = output
            elif request.shares[microbatch]:
                tape.roots = [self._loss(task, request.loss_fn, output, target)]
        if request.loss_fn is not None:
            if stage == self._last or not context.traits.stock:
                self._check_self_contained(task, tape)
            if microbatch == 0 and self._last not in self._stages and not context.traits.stock:
                self._warn_of_side_losses(stage, tape)
            self._tapes[stage, microbatch] = tape
        return sent if stage < self._last else None

    def _first_inputs(self, inputs: tuple[Any, ...], context: StageContext) -> tuple[Any, ...]:
        inputs = self._borrow(inputs)
        if not context.traits.may_write_input:
            return inputs
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        return tree.map_tensors(lambda t: self._like(t, t.clone()), inputs, objects=False)

    def _receive(self, tape: _Tape, view: Tensor, form: Form) -> Tensor:
        tracked = form.requires_grad and self.request.state.grad
        if tracked:
            tape.leaves.append(view := view.detach().requires_grad_())
        # A copy, since torch reuses the frame and a layer may write to its input.
        tensor = parcel.copied(view, form, physical(self._device))
        if form.aliased:
            tape.cut_off.append(tensor)
        for dim in form.dims:
            self._mark(tensor, dim)
        return tensor

    def _borrow(self, value: Any) -> Any:
        return tree.map_tensors(lambda t: self._like(t, self._loans.of(t)), value, objects=False)

    def _like(self, tensor: Tensor, copy: Tensor) -> Tensor:
        if id(tensor) in self.request.batch.dims:
            self._mark(copy, self.request.batch.dims[id(tensor)])
        return copy

    def _mark(self, tensor: Tensor, dim: int | None) -> None:
        """Remember where a NoChunk or Chunk input has its batch, in case it is also an output."""
        if self.request.loss_fn is None:
            self.request.batch.dims[id(tensor)] = dim
            self._marked.append(tensor)  # An id is unique only while its object lives.

    def _compute(self, task: Task, tape: _Tape, args: Any, kwargs: dict[str, Any]) -> Any:
        request, stage = self.request, task.stage.index
        whole = options.microbatches_to_recompute(request.checkpoint, task.stage.count)
        # Where its backward follows at once, recomputing the last stage would save nothing.
        saves_memory = stage < self._last or request.schedule == "gpipe"
        again = saves_memory and task.index < whole
        tape.recomputed = again or bool(task.stage.recompute)

        watched = {f"the keyword {name!r}": value for name, value in kwargs.items()}
        watched["an input that shares memory with another, or with a stashed tensor"] = tape.cut_off
        before = {what: _versions(value) for what, value in watched.items()}
        with self._watch.around(task):
            output = (recomputed if again else run_as)(task, self._stages[stage], args, kwargs)
        for what, value in watched.items():
            if _versions(value) != before[what]:
                raise RuntimeError(
                    f"Stage {stage} writes in place to {what}. The write would not show elsewhere "
                    "as it does in the plain model.\nMake the operation out of place "
                    "(inplace=False), or clone the tensor first."
                )
        return output

    def _loss(self, task: Task, loss_fn: LossFn, output: Any, target: Any) -> Tensor:
        try:
            loss = scalar_loss(loss_fn(output, self._borrow(target)))
        except Exception as error:
            add_note(error, f"Raised in loss_fn, after {task}.")
            raise
        self.losses[task.index] = loss.detach()
        return loss

    def _check_self_contained(self, task: Task, tape: _Tape) -> None:
        received = set(map(id, tape.leaves))
        for node in nodes_behind(tape.roots):
            leaf = getattr(node, "variable", None)
            if leaf is not None and id(leaf) not in received and not self._loans.is_known(leaf):
                raise RuntimeError(
                    f"In {task}, a layer or loss_fn uses a tensor of shape {tuple(leaf.shape)} "
                    "that needs a gradient, but that is neither a parameter of this rank's layers "
                    "nor part of this micro-batch. The ranks would not agree on it.\nRegister it "
                    "on a layer that uses it, or pass it as a keyword or with the layers' outputs."
                )

    def _warn_of_side_losses(self, stage: int, tape: _Tape) -> None:
        kept = {
            value.grad_fn: f"{type(module).__name__}.{name}"
            for module in self._stages[stage].modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1
        }
        for node in nodes_behind(tape.roots) if kept else ():
            kept.pop(node, None)
        for place in kept.values():
            warn(
                f"Stage {stage} keeps a scalar that needs a gradient in {place}. loss_fn runs on "
                "another rank, so it cannot add that to the loss. If it should, pass the scalar "
                "along with the layers' outputs or with pipe_adapter.skip; if not, detach it."
            )

    # Backward.

    def _backward(self, stage: int, microbatch: int, data: Tensor | None) -> Parcel | None:
        tape = self._tapes.pop((stage, microbatch))
        gradients: list[Tensor | None]
        if data is not None:
            device = physical(self._device)
            gradients = parcel.unpack(data, partial(parcel.copied, device=device))
        else:
            factor = self.request.shares[microbatch] * self._scale
            gradients = [torch.full_like(loss, factor) if factor else None for loss in tape.roots]
        pairs = zip(tape.roots, gradients, strict=True)
        arrived = [(root, g.to(root.device)) for root, g in pairs if g is not None]
        if arrived:
            roots, found = zip(*arrived, strict=True)
            # Each half of a split backward would run a recomputed forward again.
            if self.request.schedule == "zero_bubble" and not tape.recomputed:
                rest = backward_to_inputs(roots, found, tape.leaves)
                self._postponed = partial(self._finish_backward, stage, microbatch, rest)
            else:
                torch.autograd.backward(roots, found)
        if stage == 0:
            return None
        return Parcel([None if t.grad is None else t.grad.to_dense() for t in tape.leaves])

    def _finish_backward(self, stage: int, microbatch: int, rest: Callable[[], None]) -> None:
        if not self._stopped:
            with self._catching(stage, microbatch, "backward"):
                rest()


def _versions(value: Any) -> list[tuple[int, int]]:
    return [(id(tensor), version(tensor)) for tensor in tree.tensors(value)]
