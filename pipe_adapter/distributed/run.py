"""One call's forwards and backwards on this rank, which torch's schedule asks for one by one.

A rank whose layers raise sends empty frames from then on, and so does each rank that gets one.
The schedule thus runs to its end everywhere, and the pipe can be used again afterwards.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.errors import add_note, warn
from pipe_adapter._utils.undo import Lock
from pipe_adapter.batch import tree
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.distributed import parcel
from pipe_adapter.distributed.frames import Frames
from pipe_adapter.distributed.loans import Loans
from pipe_adapter.distributed.parcel import Form, Parcel
from pipe_adapter.distributed.request import Request
from pipe_adapter.distributed.share import Share
from pipe_adapter.engine.microbatch import WriteGuard
from pipe_adapter.split.devices import physical
from pipe_adapter.stage.graph import nodes_behind
from pipe_adapter.stage.runner import Call, StageRunner
from pipe_adapter.stage.survey import traits_of
from pipe_adapter.stage.task import Task


class Run:
    def __init__(
        self, request: Request, share: Share, frames: Frames, loans: Loans, scale: float
    ) -> None:
        self.request = request
        self.outputs: dict[int, Any] = {}
        checks, lock = DeviceChecks(), Lock()
        self.loss = request.loss_fn and BatchLoss(
            request.batch, checks, request.loss_fn, request.loss_weight, loss_scale=scale
        )
        self._shared_objects = share.shared_object_check()
        self._call = Call(
            request.batch,
            request.batch_dim,
            share.team.layout.stages,
            request.state,
            checks,
            request.checkpoint,
            loss=self.loss,
            schedule=request.schedule,
            check_leaf=partial(_check_leaf, loans),
            shared_objects=self._shared_objects,
        )
        self._stages = share.stages
        self._runners = {
            index: StageRunner(
                self._call, index, stage, share.device, traits_of(stage.modules()), lock
            )
            for index, stage in share.stages.items()
        }
        self._device = physical(share.device)
        self._frames = frames
        self._loans = loans
        self._error: Exception | None = None
        self._stopped = False
        self._sent: dict[tuple[int, int], list[Tensor]] = {}
        """Each task's outputs that need a gradient."""
        self._latest_backward = (0, 0)
        self._anomalies = torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()

    def raise_error(self) -> None:
        """Raise what a layer raised, or what it may have got wrong unawares."""
        try:
            if self._error is not None:
                raise self._error
            if fault := self._shared_objects.fault(len(self.request.batch.pieces)):
                raise RuntimeError(fault)
        finally:
            self._error = None

    # What the schedule calls.

    def forward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        return self._relay(self._forward, frame, stage, microbatch, +1)

    def backward(self, stage: int, microbatch: int, frame: Tensor) -> Tensor | None:
        self._latest_backward = stage, microbatch
        return self._relay(self._backward, frame, stage, microbatch, -1)

    def postponed(self) -> Callable[[], None]:
        return partial(self._backward_weights, *self._latest_backward)

    def _relay(
        self, work: Callable[..., Any], frame: Tensor, stage: int, microbatch: int, step: int
    ) -> Tensor | None:
        stages = range(self._call.stages)
        data = result = None
        if microbatch < len(self.request.batch.pieces):
            if stage - step in stages:
                data = self._frames.unwrap(frame, stage - step, stage, microbatch)
                self._stopped |= data is None
            if not self._stopped:
                with self._catching(stage, microbatch):
                    result = work(stage, microbatch, data)
        if stage + step not in stages:
            return None
        return self._frames.wrap(result, stage, stage + step, microbatch)

    @contextmanager
    def _catching(self, stage: int, microbatch: int) -> Iterator[None]:
        try:
            # The schedule runs without anomaly detection, which would take bytes for NaNs.
            with torch.autograd.set_detect_anomaly(*self._anomalies):
                yield
        except Exception as error:
            if not any(f"stage {stage} " in note for note in getattr(error, "__notes__", ())):
                add_note(error, f"Raised in {Task(self._runners[stage].context, microbatch, {})}.")
            self._error, self._stopped = error, True
            self._sent.clear()
            for runner in self._runners.values():
                runner.forget()

    # Forward.

    def _forward(self, stage: int, microbatch: int, data: Tensor | None) -> Parcel | None:
        call, runner, guard = self._call, self._runners[stage], WriteGuard()
        inputs, given, target = call.batch.pieces[microbatch]
        if data is None:
            with call.state.applied():
                value, skips = self._first_inputs(inputs, runner), {}
        else:
            receive = partial(self._receive, runner, microbatch, guard)
            value, skips, writes = parcel.unpack(data, receive)
            self._shared_objects.hear_of(writes)
        kwargs = {name: self._borrow(given[name]) for name in runner.keywords}
        target = self._borrow(target) if runner.is_last else None
        with call.state.applied():
            output = runner.forward(Task(runner.context, microbatch, skips), value, kwargs, target)
        guard.check(stage)
        if runner.is_last:
            if call.loss is None:
                self.outputs[microbatch] = output
            return None
        writes = [] if microbatch else list(self._shared_objects.writes)
        sent = Parcel((output, skips, writes), call.batch.dims, guard.tensors)
        if call.loss is not None:
            roots = self._sent[stage, microbatch] = [t for t in sent.tensors if t.requires_grad]
            if microbatch == 0 and call.stages - 1 not in self._stages:
                self._warn_of_side_losses(stage, roots)
        return sent

    def _first_inputs(self, inputs: tuple[Any, ...], runner: StageRunner) -> tuple[Any, ...]:
        inputs = self._borrow(inputs)
        if not runner.context.traits.may_write_input:
            return inputs
        # Micro-batches are views of one tensor, so autograd counts a write to one against all.
        return tree.map_tensors(
            lambda t: self._call.inherit_dim(t, t.clone()), inputs, objects=False
        )

    def _receive(
        self, runner: StageRunner, microbatch: int, guard: WriteGuard, view: Tensor, form: Form
    ) -> Tensor:
        # A copy, since torch reuses the frame and a layer may write to its input.
        tensor = parcel.copied(view, form, self._device)
        if form.requires_grad and self._call.state.grad:
            tensor = runner.as_input(tensor, microbatch)
        if form.aliased:
            guard.add(tensor)
        for dim in form.dims:
            self._call.mark_dim(tensor, dim)
        return tensor

    def _borrow(self, value: Any) -> Any:
        return tree.map_tensors(
            lambda tensor: self._call.inherit_dim(tensor, self._loans.of(tensor)),
            value,
            objects=False,
        )

    def _warn_of_side_losses(self, stage: int, roots: list[Tensor]) -> None:
        kept = {
            value.grad_fn: f"{type(module).__name__}.{name}"
            for module in self._stages[stage].modules()
            for name, value in vars(module).items()
            if isinstance(value, Tensor) and value.grad_fn is not None and value.numel() == 1
        }
        for node in nodes_behind(roots) if kept else ():
            kept.pop(node, None)
        for place in kept.values():
            warn(
                f"Stage {stage} keeps a scalar that needs a gradient in {place}. loss_fn runs on "
                "another rank, so it cannot add that to the loss. If it should, pass the scalar "
                "along with the layers' outputs or with pipe_adapter.skip; if not, detach it."
            )

    # Backward.

    def _backward(self, stage: int, microbatch: int, data: Tensor | None) -> Parcel | None:
        roots = self._sent.pop((stage, microbatch), [])
        copy = partial(parcel.copied, device=self._device)
        gradients = [] if data is None else parcel.unpack(data, copy)
        pairs = zip(roots, gradients, strict=True)
        arrived: list[Any] = [(root, g.to(root.device)) for root, g in pairs if g is not None]
        found = self._runners[stage].backward(microbatch, arrived)
        return Parcel([None if g is None else g.to_dense() for _, g in found]) if stage else None

    def _backward_weights(self, stage: int, microbatch: int) -> None:
        if not self._stopped:
            with self._catching(stage, microbatch):
                self._runners[stage].backward_weights(microbatch)


def _check_leaf(loans: Loans, task: Task, leaf: Tensor) -> None:
    if not loans.is_known(leaf):
        raise RuntimeError(
            f"In {task}, a layer or loss_fn uses a tensor of shape {tuple(leaf.shape)} "
            "that needs a gradient, but that is neither a parameter of this rank's layers "
            "nor part of this micro-batch. The ranks would not agree on it.\nRegister it "
            "on a layer that uses it, or pass it as a keyword or with the layers' outputs."
        )
