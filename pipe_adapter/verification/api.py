"""Compare a pipe with the same layers run whole, and say why they differ."""

import warnings
from collections.abc import Callable
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter.batch.loss import LossFn
from pipe_adapter.verification import diagnosis
from pipe_adapter.verification.comparison import Difference, Expected, Values, least_precise
from pipe_adapter.verification.runs import Invocation, RunResult, Runs
from pipe_adapter.verification.subjects import Subject, subject_of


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
        AssertionError: They differ. It names the first layer that does, or the loss, and the fix.
    """
    with torch.inference_mode(False), torch.enable_grad():
        check(subject_of(pipe), read_step(inputs, {**kwargs, "target": target, "loss_fn": loss_fn}))


def read_step(inputs: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
    """Read the arguments of ``train_step``."""
    kwargs = dict(kwargs)
    kwargs.pop("loss_scale", None)  # It only multiplies the gradients, and a scaler has state.
    target = kwargs.pop("target", None)
    step = {name: kwargs.pop(name, None) for name in ("loss_fn", "loss_weight", "loss_reduction")}
    if target is None and all(value is None for value in step.values()):
        return Invocation(inputs, kwargs, may_have_loss=True)
    return Invocation(inputs, kwargs, target, step)


def check(subject: Subject, call: Invocation) -> None:
    for name, tensor in chain(subject.model.named_parameters(), subject.model.named_buffers()):
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(
                f"{name} has no values yet.\nLoad the model, or run its lazy layers once, first."
            )
    runs, has_loss = Runs(subject, call), call.step is not None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They guess at what these runs find out.
            fault = Verifier(runs).first_fault()
    finally:
        runs.rollback.finish()
    if fault and runs.dropout.left:
        raise ValueError(
            f"The two runs cannot be compared, as {runs.dropout.left} draws random numbers even "
            "in eval mode.\nMake it draw only `if self.training`, or leave it out to verify."
        )
    if fault:
        raise VerificationError(fault)
    if has_loss and call.step is None:
        warn(
            "verify compared the outputs, but not the loss: it needs no gradient, or the "
            "PreChunked micro-batches do not join into one batch that has a plain loss."
        )


class Verifier:
    def __init__(self, runs: Runs) -> None:
        self._runs = runs
        plain = runs.whole()
        tensors = (*runs.parameters.values(), *plain.outputs.values())
        autocast = (torch_compat.autocast_dtype(device.type) for device in runs.subject.devices)
        dtype = self._dtype = least_precise(chain((t.dtype for t in tensors), autocast))
        self._expected = {
            "outputs": Expected(plain.outputs, dtype),
            "loss": Expected(plain.loss, dtype, floor=0.01),
            "gradients": Expected(plain.gradients, dtype),
        }
        self._expected["gradients"].allow_cancellation(dtype)
        self._knows_noise = False

    def first_fault(self) -> str | None:
        runs = self._runs
        for run in (runs.in_order, runs.piped):
            try:
                found = self._compare(run)
            except _PipeFailed as failure:
                if run == runs.in_order and runs.call.step is not None and failure.is_about_joining:
                    continue  # train_step joins no outputs.
                raise VerificationError(diagnosis.of_error(failure.error)) from failure.error
            if "outputs" in found:
                return diagnosis.of_outputs(runs, found["outputs"], self._dtype)
            if found:
                return self._explain_step(found)
        return None

    def _explain_step(self, found: dict[str, list[Difference]]) -> str:
        runs = self._runs
        if runs.call.step is not None:
            for reduction in {"sum", "mean"} - {runs.call.step.get("loss_reduction")}:
                if self._agrees(partial(runs.piped, loss_reduction=reduction)):
                    return diagnosis.of_reduction(found, reduction)
        if "loss" in found:
            return diagnosis.of_loss(found["loss"][0])
        settings, keeping_all = runs.subject.settings, partial(runs.piped, recompute=False)
        recomputes = settings.checkpoint != "never" and self._agrees(keeping_all)
        return diagnosis.of_gradients(runs, found["gradients"], recomputes)

    def _agrees(self, run: Callable[[], RunResult]) -> bool:
        try:
            return not self._compare(run)
        except _PipeFailed:
            return False

    def _compare(self, run: Callable[[], RunResult]) -> dict[str, list[Difference]]:
        """The differences of each kind of value that the run gives."""
        try:
            result = run()
        except Exception as error:
            raise _PipeFailed(error) from None
        if result.outputs:
            result.outputs = self._like_plain(result.outputs)
        errors = {k: self._expected[k].errors(v) for k, v in vars(result).items() if v}
        del result

        def differences() -> dict[str, list[Difference]]:
            found = {kind: self._expected[kind].differences(errors[kind]) for kind in errors}
            return {kind: each for kind, each in found.items() if each}

        if differences() and not self._knows_noise:
            self._measure_noise()
        return differences()

    def _measure_noise(self) -> None:
        """A deep or ill-conditioned model magnifies rounding, so see what that alone does."""
        self._knows_noise = True
        for seed in range(2):
            noisy = self._runs.whole(noise=(torch.finfo(self._dtype).eps, seed))
            for kind, values in vars(noisy).items():
                self._expected[kind].allow_noise(values)

    def _like_plain(self, outputs: Values) -> dict[str, Tensor]:
        """Undo the ways in which joining is documented to differ from the plain model."""
        runs, result = self._runs, dict(outputs)
        batch = runs.subject.split(*runs.start())
        for name, plain in self._expected["outputs"].values.items():
            if (output := outputs.get(name)) is None:
                continue
            if runs.call.step is not None and (output.shape != plain.shape or not plain.dim()):
                result[name] = plain  # train_step does not join them, and its loss is checked.
            elif not plain.dim() and output.shape == (len(batch.rows),):
                values, rows = output.detach().cpu().double(), torch.tensor(batch.rows)
                wholes = (values.sum(), (values * rows).sum() / rows.sum())
                result[name] = min(wholes, key=lambda whole: float((whole - plain).abs()))
            elif batch.lenient and output.dim() and len(output) == len(plain) * len(batch.rows):
                result[name] = output[: len(plain)]  # torch's Pipe repeats what went in whole.
        return result


class _PipeFailed(Exception):
    def __init__(self, error: Exception) -> None:
        self.error = error
        self.is_about_joining = isinstance(error, ValueError) and not hasattr(error, "__notes__")
