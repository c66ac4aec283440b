"""``verify``: the check's comparison, of the plain model and the pipe on a whole batch."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.batch.loss import LossFn, LossOptions, nothing_to_train, own_loss
from pipe_adapter.batch.microbatch import Batch, Guess
from pipe_adapter.blocks.api import train_step
from pipe_adapter.blocks.calls import ModelCall
from pipe_adapter.blocks.pipeline import pipeline_of
from pipe_adapter.exact import rounding
from pipe_adapter.exact.checker import rows_to_check
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.exact.observer import Observer
from pipe_adapter.exact.outputs import Outline
from pipe_adapter.exact.rounding import Rounding
from pipe_adapter.exact.runs import LOSS, Result, Runs, Subject
from pipe_adapter.exact.verdict import as_leaves, judge
from pipe_adapter.huggingface import caches
from pipe_adapter.pipe import Pipe
from pipe_adapter.pipe_call import PipeCall
from pipe_adapter.runtime.task import current


class VerificationError(AssertionError):
    """A pipe differs from the plain model; unlike a failed ``assert`` in one of its layers."""


def verify(
    pipe: nn.Module, *inputs: Any, target: Any = None, loss_fn: LossFn | None = None, **kwargs: Any
) -> None:
    """Check on one batch that a pipe gives the plain model's outputs, loss and gradients.

    The batch runs through the pipe, and through the same layers whole and in order, with dropout
    off in both. Weights, gradients, buffers, modes and generators are as they were afterwards.

    Args:
        pipe: A ``Pipe``, an old dialect, or a model under ``apply_pipeline``.
        inputs: As for a call, and so are the keywords.
        target: As for ``train_step``, and so are ``loss_fn``, ``loss_weight``, ``loss_reduction``
            and ``loss_scale``. With a loss, yours or the model's own, ``train_step`` is checked.

    Raises:
        AssertionError: They differ. It names the module and the line, or the loss, and the fix.
    """
    kwargs.pop("loss_scale", None)  # It only multiplies the gradients, and a scaler has state.
    loss = LossOptions(loss_fn, kwargs.pop("loss_weight", None), kwargs.pop("loss_reduction", None))
    is_step = target is not None or loss != LossOptions()
    compare(pipe, inputs, kwargs, target, loss if is_step else None, tries_own_loss=True)


def compare(
    model: Any,
    inputs: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Any,
    loss: LossOptions | None,
    *,
    tries_own_loss: bool = False,
) -> None:
    """Verify a step, or without ``loss`` a call."""
    pipe = _describe(model)
    for name, tensor in (*pipe.model.named_parameters(), *pipe.model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet.\nLoad the model, or run its lazy layers once, first."
            )
    with torch.inference_mode(False), torch.enable_grad():
        batch = Batch(as_leaves((inputs, kwargs, target)), pipe.batch_dim)
        # Micro-batches' threads cannot be observed, so what they share is found as the check does.
        if batch.is_pre_chunked or not isinstance(pipe.model, Pipe):
            _check_shares_nothing(pipe, batch)
        if not batch.is_pre_chunked:
            comparison = _Comparison(pipe, batch, loss)
            has_own_loss = comparison.isolated(comparison.run)
            if loss is None and tries_own_loss and has_own_loss:
                comparison = _Comparison(pipe, batch, LossOptions())
                comparison.isolated(comparison.run)


@dataclass
class _Pipe:
    model: nn.Module
    subject: Subject
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    chunks: int
    batch_dim: int
    exact: bool


def _describe(model: Any) -> _Pipe:
    if isinstance(model, DistributedDataParallel):
        return _describe(model.module)
    if isinstance(model, nn.Module):
        if (inner := torch_compat.wrapped_by(model)) is not None:
            return _describe(inner)
        if isinstance(model, Pipe):  # A dialect's forward may wrap the output in an RRef.
            subject = PipeCall(model, Explanation()).subject()
            subject.prepare = lambda undo: None  # Deferred batch norm differs as any other does.
            return _Pipe(model, subject, model._forward, model.chunks, model.batch_dim, model.exact)
        if (pipeline := pipeline_of(model)) is not None:
            undoing(pipeline.begin)
            deciders = pipeline.checker, pipeline.chooser
            subject = ModelCall(pipeline, *deciders, pipeline.model, Explanation()).subject(model)

            def call(inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                return model.forward(*inputs, **kwargs)

            return _Pipe(model, subject, call, pipeline.chunks, 0, pipeline.exact)
    raise TypeError(
        f"verify needs a pipe in one process or a model under apply_pipeline, not a "
        f"{type(model).__name__}.\nFor a model that holds a pipe, pass the pipe itself. For a "
        "DistributedPipe, verify a small version of the model in one process, with the same chunks."
    )


def _cause(pipe: _Pipe, batch: Batch) -> str | None:
    """What the check holds against splitting the model, on the first micro-batch and the rest."""
    groups = None
    if not batch.is_pre_chunked:
        size = -(-batch.rows // pipe.chunks)
        groups = [list(range(size)), list(range(size, batch.rows))]
        groups = rows_to_check(batch.rows, pipe.chunks) if 2 * size == batch.rows else groups
    if batch.count(pipe.chunks) < 2:
        return None
    return judge(pipe.subject, batch, groups, None, most=Guess.BATCH_DIM).reason


def _check_shares_nothing(pipe: _Pipe, batch: Batch) -> None:
    if not pipe.exact and (cause := _cause(pipe, batch)) is not None:
        raise VerificationError(f"The pipe differs from the plain model: {cause}.\n{_USE_EXACT}")


_USE_EXACT = "Use a pipe_adapter.Pipe or apply_pipeline with exact=True, or chunks=1."


class _Comparison(Runs):
    def __init__(self, pipe: _Pipe, batch: Batch, loss: LossOptions | None) -> None:
        super().__init__(pipe.subject, batch.value, loss and LossOptions(loss.loss_fn))
        self._pipe, self._batch, self._step = pipe, batch, loss
        self._has_own_loss = False

    def run(self) -> bool:
        """Raise if the two differ. Returns whether the model's output has a loss to train on."""
        whole = self._lenient(Rounding())
        expected = undoing(self._plain, whole)
        found = undoing(self._piped)
        self._state.restore()
        dtype = rounding.least_precise(whole.dtypes, self._subject.devices)
        _drop_stacked_scalars(expected.outline, found.outline)
        if difference := self._difference(expected, found, dtype, self._plain_with):
            raise VerificationError(self._describe(difference[1]))
        return self._has_own_loss

    def _lenient(self, steering: Rounding) -> Observer:
        observer = self._observer(steering)
        observer.is_strict = False
        return observer

    def _plain_with(self, noise: Rounding) -> Result:
        return undoing(self._plain, self._lenient(noise))

    def _plain(self, undo: Undo, observer: Observer) -> Result:
        if isinstance(self._pipe.model, Pipe):
            undo.set(self._pipe.model, "checkpoint", "never")
        batch = microbatch.split(self._copy(), 1, self._batch.batch_dim)
        output = self._forward(batch, 0, self._loss(batch), observer)
        output = output if self._step is None else {LOSS: output[LOSS]}
        self._has_own_loss = _has_own_loss(output)
        if self._step is not None and not self._has_own_loss:
            raise nothing_to_train()
        result = self._backward(self._for_backward(output), observer)
        self._state.restore()
        return result

    def _piped(self, undo: Undo) -> Result:
        """Under the observer, the stages take turns so that each is a micro-batch ahead."""
        undo.set(current, "is_probing", False)
        observer, (inputs, kwargs, target) = self._lenient(Rounding()), self._copy()
        try:
            if self._step is None:
                output = self._observed(observer, self._pipe.call, inputs, kwargs)
                return self._backward(self._for_backward(output), observer)
            settings = {"target": target, **self._step._asdict(), **kwargs}
            with self._gradients.accumulating():
                loss = self._observed(
                    observer, partial(train_step, self._pipe.model, *inputs, **settings)
                )
            return Result(Outline({LOSS: loss}), self._gradients.take())
        except Exception as error:
            notes = [note for note in getattr(error, "__notes__", ()) if note not in str(error)]
            fact = f"The plain model runs this batch, but the pipe raises {type(error).__name__}"
            raise VerificationError("\n".join([f"{fact}: {error}", *notes])) from error

    def _copy(self) -> Any:
        """Layers may write to the batch, and to a cache in it."""
        value = tree.map_leaves(_copy_cache, self._batch.value, objects=False)
        return microbatch.map_inputs(Tensor.clone, value)

    def _for_backward(self, output: Any) -> Any:
        """An unchecked Pipe stacks its micro-batches' scalars, which have no one plain gradient."""
        if self._step is not None or self._pipe.exact or not isinstance(self._pipe.model, Pipe):
            return output
        return tree.map_tensors(lambda t: t.detach() if t.dim() < 2 else t, output)

    def _describe(self, difference: str) -> str:
        fact = f"The pipe differs from the plain model: {difference.partition(': ')[2]}."
        if (cause := _cause(self._pipe, self._batch)) is not None:
            fix = "Change that code, or use chunks=1." if self._pipe.exact else _USE_EXACT
            return f"{fact}\nThe cause is that {cause}.\n{fix}"
        if self._step is not None and (self._step.has_weights or self._step.loss_fn is None):
            return (
                f"{fact}\nThe micro-batches' losses do not add up as they were weighed. Leave out "
                "loss_weight and loss_reduction; or for a model's own sum, pass "
                'loss_reduction="sum".'
            )
        return (
            f"{fact}\nIf it is an output, its batch may be on another dimension than batch_dim, "
            'and be joined wrongly. If it is a gradient, try checkpoint="never", or chunks=1.'
        )


def _drop_stacked_scalars(expected: Outline, found: Outline) -> None:
    for path, sample in list(expected.samples.items()):
        if not sample.shape and path in found.samples and len(found.samples[path].shape) == 1:
            del expected.samples[path]


def _copy_cache(value: Any) -> Any:
    return copy.deepcopy(value) if caches.is_cache(value) else value


def _has_own_loss(output: Any) -> bool:
    try:
        loss = own_loss(output)
    except ValueError:
        return False
    return not loss.dim() and loss.requires_grad
