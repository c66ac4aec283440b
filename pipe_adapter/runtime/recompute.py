"""Drop what a forward saved for backward, and compute it again for backward.

The forward builds its ordinary autograd graph; only the saved tensors leave it. So hooks,
``autograd.grad`` and second backwards work as they do without recomputation.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.lazy import LazyModuleMixin

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import is_traced, storage_id, version
from pipe_adapter._utils.undo import ProcessWide, Undo, undoing
from pipe_adapter.batch import tree
from pipe_adapter.runtime import cuts, rng
from pipe_adapter.runtime.skip import skippables_in
from pipe_adapter.runtime.snapshot import ModuleSnapshot, exact_copy, is_dense, shared_copy
from pipe_adapter.runtime.task import DroppedActivations, Task, current, run_as
from pipe_adapter.runtime.traits import Fingerprint

_SAMPLED_VALUES = 128
_WAY_OUT = "Use checkpoint='never', or a checkpoint list without that layer."
_KERNEL_CHOICES = ProcessWide(torch_compat.kernel_choices, torch_compat.set_kernel_choices)


def recomputed(
    task: Task,
    module: nn.Module,
    args: Any,
    kwargs: dict[str, Any],
    function: Callable[..., Any] | None = None,
    modules: list[nn.Module] | None = None,
) -> Any:
    """Return ``module(*args, **kwargs)``, with its activations dropped until backward.

    ``function`` is what to call, if not ``module`` itself. ``modules`` are those whose state the
    second run is to see as it was, if not all in ``module``.
    """
    stage, function = task.stage, function or module
    modules = modules or list(module.modules())
    if not stage.traits.builtin:
        if stage.traits.scripted:
            _warn_kept(task, "a TorchScript module's state cannot be restored")
        # A lazy layer's first run creates its parameters.
        lazy = any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules)
        if lazy or stage.traits.scripted or id(module) in stage.not_recomputable:
            return run_as(task, function, args, kwargs)
    return undoing(Recomputation(task, modules, function).first_run, task, args, kwargs)


def recompute_now(reference: "weakref.ref[DroppedActivations] | None") -> None:
    """Start on ``task.recomputation`` before backward asks, while its gradient is on the way."""
    if reference is not None and (recomputation := reference()) is not None:
        undoing(recomputation.refill)


def _warn_kept(task: Task, reason: str) -> None:
    warn(
        f"Stage {task.stage.index} keeps its activations instead of recomputing them, because "
        f"{reason}. The results are right, but it uses more memory. {_WAY_OUT}"
    )


class _Saved:
    """What autograd holds in the place of a saved tensor."""

    __slots__ = ("__weakref__", "dropped", "form", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # Detached, as a saved output would otherwise refer to its own graph and never be freed.
        self.tensor: Tensor | None = tensor.detach() if tensor.requires_grad else tensor
        self.version = version(tensor)
        self.form = (None if tensor.is_nested else tensor.shape, tensor.dtype)
        self.dropped = False


class Recomputation:
    """One forward, and all that is needed to run it again. The autograd graph keeps it alive."""

    def __init__(self, task: Task, modules: list[nn.Module], function: Callable[..., Any]) -> None:
        stage = self._stage = task.stage
        self._index = task.index
        self._modules = modules
        self._function = function
        self._state = ModuleSnapshot(modules, stage)
        self._random = (
            rng.RngState(stage.device, single_threaded=stage.single_threaded)
            if stage.traits.uses_rng
            else None
        )
        self._saved: list[weakref.ref[_Saved]] = []
        self._samples: list[Tensor] = []
        self._fingerprint: Fingerprint | None = None
        self._looks_back = False
        self.on_first_use: Callable[[], None] | None = None
        """Called when backward first asks for a tensor."""

    def first_run(self, undo: Undo, task: Task, args: Any, kwargs: dict[str, Any]) -> Any:
        stage, skips = self._stage, dict(task.skips)
        popped = {key: skips[key] for key in self._skip_keys(task, "poppable")}
        inputs = tree.tensors((args, popped)) if stage.traits.may_write_input else []
        versions = list(map(version, inputs))
        # The layer may write to its input in place, and recomputation needs the original.
        self._inputs = tree.map_tensors(exact_copy, (args, popped), fresh=True)
        self._keywords = kwargs and tree.map_tensors(
            partial(shared_copy, stage), kwargs, objects=False, fresh=True
        )
        python = None if stage.traits.builtin else rng.python_generators()
        if not stage.traits.builtin:
            cuts.watch_derivatives(undo, task, (args, popped, kwargs), self._note_derivative)
        if not (stage.single_threaded or stage.runs_backward) and stage.device.type == "cpu":
            self._fingerprint = Fingerprint(self._modules, lambda *_: True)

        first = Task(stage, task.index, task.skips, "checkpointing")
        try:
            with saved_tensors_hooks(self._pack, self._unpack):
                output = run_as(first, self._function, args, kwargs)
        except RuntimeError as error:
            # Nothing tells beforehand that a layer will enter torch.func, which refuses the hooks.
            if "saved tensor hooks" not in str(error) or list(map(version, inputs)) != versions:
                raise
            return self._start_over(task, skips, args, kwargs)

        written = [t for t, seen in zip(inputs, versions, strict=True) if version(t) != seen]
        self._writes_input = bool(written)
        if reason := self._why_not_repeatable(inputs, written, python):
            _warn_kept(task, reason)
            return output
        if not stage.traits.builtin:
            self._samples = self._sample(output, task)
        if (rng.active.generator and rng.active.generator.used_global) or not self.is_stateless():
            self._fingerprint = None
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.tensor, saved.dropped = None, True
        task.recomputation = weakref.ref(self)
        return output

    def _note_derivative(self, _: Tensor) -> None:
        self._looks_back = True

    def _start_over(self, task: Task, skips: dict[Any, Any], args: Any, kwargs: Any) -> Any:
        self._stage.not_recomputable.add(id(self._modules[0]))
        self._state.roll_back()
        if self._random is not None:
            self._random.rewind()
        task.skips.clear()
        task.skips.update(skips)
        _warn_kept(task, "a layer uses torch.func")
        return run_as(task, self._function, args, kwargs)

    def _skip_keys(self, task: Task, which: str) -> list[Any]:
        layers = skippables_in(self._modules[0]) if task.skips else ()
        return [key for layer in layers for key in getattr(layer, which)() if key in task.skips]

    def _why_not_repeatable(self, inputs: list[Tensor], written: list[Tensor], python: Any) -> str:
        if parameter := self._state.changed_parameter():
            return f"its forward writes to the parameter {parameter}"
        if self._looks_back:
            return "it takes a derivative that goes through earlier layers"
        for tensor in written:
            if sum(storage_id(other) == storage_id(tensor) for other in inputs) > 1:
                return "it writes in place to an input that shares memory with another"
        if python is not None and python != rng.python_generators():
            return "Python's or numpy's generator was drawn from while it ran"
        if self._random is not None and self._random.is_lost():
            return "it draws from the CPU's generator while other stages run"
        return ""

    def _sample(self, output: Any, task: Task) -> list[Tensor]:
        stashed = [task.skips[key] for key in self._skip_keys(task, "stashable")]
        return _sample(tree.tensors((output, stashed)))

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        if not is_traced(tensor):
            self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        if self.on_first_use is not None:
            notify, self.on_first_use = self.on_first_use, None
            notify()
        while (tensor := saved.tensor) is None:
            undoing(self.refill)
        # Autograd makes this check itself only for tensors that no hook has handled.
        if version(tensor) != saved.version:
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that stage {self._stage.index} needs for "
                "gradient computation has been modified by an inplace operation.\n"
                "Make that operation out of place, for example with inplace=False."
            )
        # Our own backward retains a graph only between its two halves, which both need this.
        if saved.dropped and not self._stage.runs_backward and torch_compat.graph_may_be_reused():
            saved.tensor = None
        return tensor

    # The second run.

    def is_stateless(self) -> bool:
        """Whether the modules are as the forward found them, so that nothing has to be restored.

        Only then can the second run go on beside other code, which may use the modules too.
        """
        fingerprint = self._fingerprint
        return fingerprint is not None and fingerprint.matches() and self._state.has_same_values()

    def refill(self, undo: Undo, *, restore: bool = True) -> None:
        """Give autograd back the tensors that were dropped, unless another thread has done so."""
        # Before torch 2.3, a layer's own backward comes on another thread than holds the lock.
        if self._stage.running != self._index:
            undo.hold(self._stage.lock)
        held = [reference() for reference in self._saved]
        if not any(saved and saved.tensor is None for saved in held):
            return
        if not (restore or self.is_stateless()):
            return
        again = self._stage.thread_state.variables.copy().run(undoing, self._run_again, restore)
        if restore or self.is_stateless():
            for saved, new in zip(held, again, strict=True):
                if saved is not None:
                    saved.version, saved.tensor = new.version, new.tensor
        again.clear()  # The second run's own graph may live on in a hook's hands.

    def _run_again(self, undo: Undo, restore: bool) -> list[_Saved]:
        stage = self._stage
        if parameter := self._state.changed_parameter():
            raise RuntimeError(
                f"The parameter {parameter}, needed to recompute stage {stage.index}, has "
                "been modified by an inplace operation since the forward pass.\n"
                "Call backward() before optimizer.step() or any other change to the weights."
            )
        again: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved = _Saved(tensor)
            if not is_traced(tensor):
                again.append(saved)
            return saved

        if restore:
            self._state.restore(undo)
        if self._random is not None:
            self._random.revisit(undo)
        if not stage.runs_backward:
            _KERNEL_CHOICES.hold(undo, stage.thread_state.kernels)
        undo.set(current, "task", current.task)
        # Autocast's cache would keep a cast of these inputs until the whole step ends.
        with stage.thread_state.applied(cache=False), accelerator.selected(stage.device):
            copy = _writable if self._writes_input else lambda tensor: tensor
            args, popped = tree.map_tensors(copy, self._inputs, fresh=True)
            task = Task(stage, self._index, popped, "recomputing")
            with saved_tensors_hooks(pack, lambda saved: saved.tensor):
                output = run_as(task, self._function, args, self._keywords)
        with torch_compat.without_dispatch_modes():  # The check would take it for the model's.
            self._check_same_way(task, output, again)
        return again

    def _check_same_way(self, task: Task, output: Any, again: list[_Saved]) -> None:
        stage, diverged = self._stage, partial(_raise_diverged, str(task))
        found = self._sample(output, task) if self._samples else []
        if len(found) != len(self._samples):
            diverged("its output changed")
        for position, pair in enumerate(zip(self._samples, found, strict=True)):
            agree = _agreement(*pair, autocasting=stage.thread_state.autocasting)
            if agree is not None:
                key = ("same way", stage.index, task.index, position)
                stage.checks.expect(key, agree, partial(diverged, "its output changed"))
        if len(again) != len(self._saved):
            diverged(f"it saved {len(again)} tensors, not {len(self._saved)}")
        for reference, new in zip(self._saved, again, strict=True):
            if (saved := reference()) is not None and new.form != saved.form:
                diverged(f"it saved {new.form} in the place of {saved.form}")


def _raise_diverged(task: str, how: str) -> None:
    raise RuntimeError(
        f"In {task}, the forward went another way than the first time ({how}), so that step's "
        "gradients are wrong. A layer depends on something outside its inputs, attributes and "
        "torch's generators, such as a global variable; or torch.compile chose another graph, "
        f"which dynamic=False prevents.\n{_WAY_OUT}"
    )


def _writable(kept: Tensor) -> Tensor:
    """A copy that is no leaf, since autograd forbids writing to a leaf in place."""
    copy = kept.clone()
    if is_dense(kept) and copy.stride() != kept.stride() and 0 not in kept.stride():
        return exact_copy(kept.detach()).copy_(kept)
    return copy


def _sample(results: Iterable[Tensor]) -> list[Tensor]:
    """A few values of each result, which show whether a second forward went the same way."""
    return [
        result.detach().reshape(-1)[:: result.numel() // _SAMPLED_VALUES | 1].clone()
        for result in results
        if result.requires_grad and is_dense(result) and not result.is_meta
        if result.numel() > 1  # A loss has the whole batch's count only in the first run.
    ]


def _agreement(old: Tensor, new: Tensor, *, autocasting: bool) -> Tensor | None:
    """Whether two samples agree, as a value on their device; None if they plainly do."""
    if old.shape != new.shape:
        return torch.tensor(False, device="cpu")
    if old.device.type == "cpu" and torch.equal(old, new):
        return None
    # Some kernels add in no fixed order, so rounding may differ.
    precision = torch.finfo(torch.bfloat16 if autocasting else old.dtype).eps
    slack = max(precision, torch.finfo(torch.float32).eps) ** 0.5
    close = (old - new).abs() <= slack * old.abs().nan_to_num(0, 0, 0).max()
    return (close | (old == new) | (old.isnan() & new.isnan())).all()
