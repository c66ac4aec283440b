"""Run some rows of a batch under an observer, compare such runs, and take them back."""

import contextvars
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.checks import DeviceChecks
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.batch.loss import LossOptions, LossRule
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.exact import outputs, rounding, sites
from pipe_adapter.exact.gradients import GradientSamples
from pipe_adapter.exact.module_state import Change, ModuleState, has_memory, summary
from pipe_adapter.exact.observer import Observer, PythonReads
from pipe_adapter.exact.outputs import Outline
from pipe_adapter.exact.rounding import Rounding, Sample
from pipe_adapter.exact.sites import NOWHERE, Coupled, Site
from pipe_adapter.runtime.step import ProbeHooks
from pipe_adapter.runtime.task import current

T = TypeVar("T")

LOSS, _ROWS = "loss", "rows"


@dataclass
class Subject:
    """Something that may be split."""

    name: Hashable
    """Tells it from the other parts of the same model."""
    roots: Mapping[str, Any]
    """The model's modules, by their names."""
    devices: Sequence[torch.device]
    run: Callable[[Split, ProbeHooks], Any]
    """Runs a batch of one micro-batch in this thread, and returns its output."""
    prepare: Callable[[Undo], None] = lambda undo: None
    """Makes the changes that are to hold during the check."""
    is_between_blocks: Callable[[], bool] = lambda: False
    is_ragged: bool = False
    """Whether the rows are from one of several micro-batches that differ in length."""
    running: Sequence[nn.Module] = ()
    """Modules that other threads are running meanwhile. They and the generators are left alone."""


@dataclass
class Result:
    outline: Outline
    gradients: Mapping[Hashable, Sample]


class Runs:
    """Runs of ``subject``, which must be made inside :meth:`isolated`.

    Args:
        inputs: All that the batches are cut from.
        options: Those of ``train_step``, or None for a call.
    """

    def __init__(self, subject: Subject, inputs: Any, options: LossOptions | None) -> None:
        self._subject, self._inputs, self._options = subject, inputs, options
        self.names: Mapping[nn.Module, str] = {}
        self._roots: Mapping[str, Any]
        self._state: ModuleState
        self._counts = [False, False]
        """Whether the model, and ``loss_fn``, have divided by a count."""
        self._gradients: GradientSamples

    def isolated(self, check: Callable[[], T]) -> T:
        """Call ``check``, and then take back all that it has done to the model."""

        def run(undo: Undo) -> T:
            stack, grad = ExitStack(), torch.is_grad_enabled()
            undo.later(stack.close)
            # In inference mode, the observer would get operators that torch otherwise takes apart.
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(grad))
            stack.enter_context(torch_compat.running_eagerly())
            if torch_compat.has_saved_tensors_hooks():  # An outer checkpoint must not count ours.
                stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda tensor: tensor))
            stack.enter_context(warnings.catch_warnings())
            warnings.simplefilter("ignore")
            undo.later(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            undo.set(current, "is_probing", True)
            undo.set(current, "draws_nothing", True)
            self._subject.prepare(undo)
            return undoing(run_and_restore)

        def run_and_restore(undo: Undo) -> T:
            loss_fn = self._options and self._options.loss_fn
            self._roots = {**self._subject.roots, "loss_fn": loss_fn, "an argument": self._inputs}
            state = self._state = self._capture()
            self.names = state.reach.modules
            self._gradients = GradientSamples(undo, state)
            undo.later(state.restore)
            return check()

        return contextvars.copy_context().run(undoing, run)

    def _capture(self) -> ModuleState:
        devices, running = self._subject.devices, self._subject.running
        return ModuleState(self._roots, devices, with_process=not running, excluded=running)

    def _run_whole(self, batch: Split, observer: Observer) -> tuple[Result, Any, Any]:
        output = self._forward(batch, 0, self._loss(batch), observer)
        set_up = summarize(self._state.changes())
        dependencies = outputs.dependencies(output) if self._options is None else {}
        result = self._backward(output, observer)
        self._state.restore()
        return result, set_up, dependencies

    def _difference(
        self,
        expected: Result,
        found: Result,
        dtype: torch.dtype,
        rerun: Callable[[Rounding], Result],
    ) -> tuple[Site, str] | None:
        """Where and how ``found`` differs. ``rerun`` repeats the expected run, with noise.

        A deep model magnifies rounding, so a difference counts only beyond what that alone does.
        """
        noisy: list[Result] = []
        while (difference := self._beyond_noise(expected, found, dtype, noisy)) is not None:
            # The errors of single precision are so small that one look at them is enough.
            if len(noisy) == (3 if rounding.is_coarse(dtype) else 1):
                return difference
            noisy.append(rerun(Rounding(noise=dtype, seed=len(noisy))))
        return None

    def _beyond_noise(
        self, expected: Result, found: Result, dtype: torch.dtype, noisy: Sequence[Result]
    ) -> tuple[Site, str] | None:
        samples = [result.outline.samples for result in (expected, found, *noisy)]
        for path, how in rounding.differences(dtype, *samples).items():
            name = "result" if self._options else outputs.name_of(path)
            return NOWHERE, f"depends on how the batch is cut: the {name} differs {how}"
        gradients = [result.gradients for result in (expected, found, *noisy)]
        differing = rounding.differences(dtype, *gradients, are_gradients=True)
        for key in reversed(differing):  # The last layer that differs is nearest to the cause.
            place = self._gradients.places[key]
            what = f"depends on how the batch is cut: the gradient of {place.path} differs"
            return sites.site_in(place.module), f"{what} {differing[key]}"
        return None

    # One run.

    def _observer(
        self,
        steering: Rounding | None = None,
        whole: Any = None,
        states: Any = None,
        **options: Any,
    ) -> Observer:
        observer = Observer(states or [self._state], steering or Rounding(), whole, **options)
        observer.may_share_draw = self._subject.is_between_blocks
        return observer

    def _loss(self, batch: Split) -> BatchLoss:
        loss_fn = self._options.loss_fn if self._options and self._has_loss else None
        # The target is of no use without the loss.
        pieces = [(*piece[:2], None if loss_fn is None else piece[2]) for piece in batch.pieces]
        rule = LossRule("mean", counts_in_model=True, counts_in_loss=True)
        loss = BatchLoss(replace(batch, pieces=pieces), DeviceChecks(), LossOptions(loss_fn), rule)
        loss.is_ragged = self._subject.is_ragged
        return loss

    @property
    def _has_loss(self) -> bool:
        return self._options is not None and not self._options.has_weights

    def _forward(
        self,
        batch: Split,
        index: int,
        loss: BatchLoss,
        observer: Observer,
        at_block: Callable[[], None] | None = None,
    ) -> Any:
        """A call's output; or for a step, its loss and a sample of each row."""

        def on_block() -> None:
            observer.has_read_a_count = False
            if at_block is not None:
                at_block()

        loss.on_replace, observer.is_packed = observer.accept_as_mean, batch.is_packed
        hooks = ProbeHooks(lambda _, args, kwargs: loss.watching(index, args, kwargs), on_block)

        def run(undo: Undo) -> Any:
            torch_compat.push_function_modes(undo, [PythonReads(observer)])
            before = loss.counts_so_far()
            output = self._subject.run(batch.only(index), hooks)
            self._counts[0] |= (in_model := loss.counts_so_far()) > before
            if self._options is None:
                return output
            values = outputs.row_sample(output, batch.rows[index], batch.batch_dim)
            if not self._has_loss:
                return {_ROWS: values}
            device = next((tensor.device for tensor in tree.tensors(output)), None)
            target = tree.map_tensors(lambda tensor: tensor.to(device), batch.pieces[index][2])
            value = loss.compute(index, output, target).reshape(())
            self._counts[1] |= loss.counts_so_far() > in_model
            return {LOSS: value, _ROWS: None if values is None else values.detach()}

        output = self._observed(observer, undoing, run)
        loss.forget(index)
        if observer.is_strict and self._gradients.take():
            raise Coupled(NOWHERE, "runs a backward of its own, which adds to the gradients")
        return output

    def _outline(self, batch: Split, observer: Observer) -> tuple[Outline, Any]:
        try:
            output = self._forward(batch, 0, self._loss(batch), observer)
            return Outline(output), summarize(self._state.changes())
        finally:
            self._state.restore()

    def _backward(self, output: Any, observer: Observer, *others: Rounding) -> Result:
        outline, generator = Outline(output), torch.Generator().manual_seed(0)
        roots = [tensor for tensor in outputs.tensors_in(output).values() if tensor.requires_grad]
        roots = list(filter(has_memory, roots))
        gradients = [outputs.random_gradient(root, generator) for root in roots]
        observer.is_forward = False
        observer.rounding.start_backward(*others)
        self._observed(observer, self._gradients.backward, roots, gradients)
        return Result(outline, self._gradients.take())

    def _observed(self, observer: Observer, function: Callable[..., T], *args: Any) -> T:
        def call(undo: Undo) -> T:
            torch_compat.push_dispatch_mode(undo, observer)
            return function(*args)

        return undoing(call)


def summarize(changes: Sequence[Change]) -> dict[str, list[Any]]:
    found = defaultdict(list)
    for change in changes:
        found[change.place.path].append(summary(change.value))
    return dict(found)
