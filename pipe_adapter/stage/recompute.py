"""Drop what a forward saved for backward, and compute it again when backward asks.

The forward builds its ordinary autograd graph; only the saved tensors leave it. So hooks,
``autograd.grad`` and second backwards work as they do without recomputation.
"""

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.lazy import LazyModuleMixin

from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import graph_may_be_reused, is_traced, storage_id, version
from pipe_adapter.batch import tree
from pipe_adapter.stage import randomness
from pipe_adapter.stage.skip import skippables_in
from pipe_adapter.stage.snapshot import ModuleSnapshot, exact_copy
from pipe_adapter.stage.task import Task, run_as

_WAY_OUT = "Use checkpoint='never', or a checkpoint list without that layer."


def recomputed(task: Task, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return ``module(*args, **kwargs)``, with its activations dropped until backward."""
    modules = list(module.modules())
    if not task.stage.traits.stock:
        if task.stage.traits.scripted:
            _warn_kept(task, "a TorchScript module's state cannot be restored")
            return run_as(task, module, args, kwargs)
        if any(isinstance(m, LazyModuleMixin) and m.has_uninitialized_params() for m in modules):
            return run_as(task, module, args, kwargs)  # This run creates the parameters.
    return _Recomputation(task, module, modules).first_run(task, args, kwargs)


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


class _Recomputation:
    """One forward, and all that is needed to run it again. The autograd graph keeps it alive."""

    def __init__(self, task: Task, module: nn.Module, modules: list[nn.Module]) -> None:
        stage = task.stage
        self._module = module
        self._stage = stage
        self._index = task.index
        self._state = ModuleSnapshot(modules, stage.copies)
        self._random = (
            randomness.Position(stage.device, alone=stage.alone) if stage.traits.may_draw else None
        )
        self._saved: list[weakref.ref[_Saved]] = []
        self._samples: list[Tensor] = []

    def first_run(self, task: Task, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = self._stage.traits
        popped = self._popped(task)
        inputs = tree.tensors((args, popped)) if traits.may_write_input else []
        versions = list(map(version, inputs))
        # The layer may write to its input in place, and recomputation needs the original.
        self._inputs = tree.map_tensors(exact_copy, (args, popped), fresh=True)
        self._keywords = kwargs and tree.map_tensors(
            self._stage.copies.of, kwargs, objects=False, fresh=True
        )
        python = randomness.python_generators() if traits.may_use_python_random else None

        first = Task(task.stage, task.index, task.skips, "checkpointing")
        with saved_tensors_hooks(self._pack, self._unpack):
            output = run_as(first, self._module, args, kwargs)

        written = [t for t, seen in zip(inputs, versions, strict=True) if version(t) != seen]
        self._writes_input = bool(written)
        if reason := self._why_not_repeatable(inputs, written, python):
            _warn_kept(task, reason)
            return output
        if not traits.stock:
            self._samples = self._sample(output, task)
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.tensor, saved.dropped = None, True
        return output

    def _popped(self, task: Task) -> dict[Any, Any]:
        if not task.skips:
            return {}
        keys = (key for layer in skippables_in(self._module) for key in layer.poppable())
        return {key: task.skips[key] for key in keys if key in task.skips}

    def _why_not_repeatable(self, inputs: list[Tensor], written: list[Tensor], python: Any) -> str:
        if parameter := self._state.changed_parameter():
            return f"its forward writes to the parameter {parameter}"
        for tensor in written:
            if sum(storage_id(other) == storage_id(tensor) for other in inputs) > 1:
                return "it writes in place to an input that shares memory with another"
        if python is not None and python != randomness.python_generators():
            return "it draws from Python's or numpy's generator, not from torch's"
        if self._random is not None and self._random.is_lost():
            return "it draws from the CPU's generator while other stages run"
        return ""

    def _sample(self, output: Any, task: Task) -> list[Tensor]:
        """A few values from each result, by which to tell that a second run went the same way."""
        keys = (key for layer in skippables_in(self._module) for key in layer.stashable())
        results = tree.tensors(
            (output, [task.skips.get(key) for key in keys] if task.skips else ())
        )
        return [
            result.detach().reshape(-1)[:: result.numel() // 128 | 1].clone()
            for result in results
            if result.requires_grad and type(result) is Tensor and _has_values(result)
        ]

    def _pack(self, tensor: Tensor) -> _Saved:
        saved = _Saved(tensor)
        if not is_traced(tensor):
            self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: _Saved) -> Tensor:
        tensor = saved.tensor
        if tensor is None:
            with self._stage.lock:
                self._run_again()
                tensor = saved.tensor
            assert tensor is not None
        # Autograd makes this check itself only for tensors that no hook has handled.
        if version(tensor) != saved.version:
            raise RuntimeError(
                f"A tensor of shape {tuple(tensor.shape)} that stage {self._stage.index} needs for "
                "gradient computation has been modified by an inplace operation.\n"
                "Make that operation out of place, for example with inplace=False."
            )
        if saved.dropped and graph_may_be_reused():
            saved.tensor = None
        return tensor

    def _run_again(self) -> None:
        if parameter := self._state.changed_parameter():
            raise RuntimeError(
                f"The parameter {parameter}, needed to recompute stage {self._stage.index}, has "
                "been modified by an inplace operation since the forward pass.\n"
                "Call backward() before optimizer.step() or any other change to the weights."
            )
        again: list[_Saved] = []

        def pack(tensor: Tensor) -> _Saved:
            saved = _Saved(tensor)
            if not is_traced(tensor):
                again.append(saved)
            return saved

        with ExitStack() as stack:
            # Autocast's cache would keep a cast of these inputs until the whole step ends.
            stack.enter_context(self._stage.thread_state.applied(cache=False))
            if self._stage.device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._stage.device))
            copy = _writable if self._writes_input else lambda tensor: tensor
            args, popped = tree.map_tensors(copy, self._inputs, fresh=True)
            task = Task(self._stage, self._index, popped, "recomputing")
            stack.enter_context(self._state.restored())
            if self._random is not None:
                stack.enter_context(self._random.revisited())
            stack.enter_context(saved_tensors_hooks(pack, lambda saved: saved.tensor))
            output = run_as(task, self._module, args, self._keywords)

        if self._samples and not self._agree(self._sample(output, task)):
            raise self._diverged(task, "its output changed")
        if len(again) != len(self._saved):
            raise self._diverged(task, f"it saved {len(again)} tensors, not {len(self._saved)}")
        for reference, new in zip(self._saved, again, strict=True):
            if (saved := reference()) is not None:
                if new.form != saved.form:
                    raise self._diverged(task, f"it saved {new.form} in the place of {saved.form}")
                saved.tensor, saved.version = new.tensor, new.version
        again.clear()  # The second run's own graph may live on in a hook's hands.

    def _agree(self, samples: list[Tensor]) -> bool:
        if [s.shape for s in samples] != [s.shape for s in self._samples]:
            return False
        for old, new in zip(self._samples, samples, strict=True):
            if torch.equal(old, new):
                continue
            # Some kernels add in no fixed order, so rounding may differ.
            dtype = torch.bfloat16 if self._stage.thread_state.autocasting else old.dtype
            scale = float(old.abs().nan_to_num(0, 0, 0).max())
            slack = max(torch.finfo(dtype).eps, torch.finfo(torch.float32).eps) ** 0.5 * scale
            if not torch.allclose(old, new, rtol=0, atol=slack, equal_nan=True):
                return False
        return True

    def _diverged(self, task: Task, how: str) -> RuntimeError:
        return RuntimeError(
            f"In {task}, the forward went another way than the first time ({how}), so the "
            "gradients would be wrong. A layer depends on something outside its inputs, attributes "
            "and torch's generators, such as a global variable; or torch.compile chose another "
            f"graph, which dynamic=False prevents.\n{_WAY_OUT}"
        )


def _has_values(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested)


def _writable(kept: Tensor) -> Tensor:
    """A copy that is no leaf, since autograd forbids writing to a leaf in place."""
    copy = kept.clone()
    if _has_values(kept) and copy.stride() != kept.stride() and 0 not in kept.stride():
        return exact_copy(kept.detach()).copy_(kept)
    return copy
