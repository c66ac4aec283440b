"""What profiling an ``nn.Sequential`` and any other model have in common."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.huggingface.quantization import weight_dtypes
from pipe_adapter.model.devices import parse_devices, physical
from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.profiling.layer_run import LayerRun
from pipe_adapter.planning.profiling.observe import Origin, observe
from pipe_adapter.planning.profiling.signature import signature
from pipe_adapter.planning.profiling.standins import standing_in
from pipe_adapter.planning.units import size_of
from pipe_adapter.planning.workload import PipelineWorkload


class LayerError(RuntimeError):
    """A layer failed on the sample."""


class Profiler(ABC):
    """A model and a sample batch. ``layers`` are what a balance counts, by name."""

    is_for_pipe = True
    """Only a ``Pipe`` splits its backward, and recomputes before the gradient is there."""

    def __init__(
        self,
        module: nn.Module,
        layers: Sequence[tuple[str, nn.Module]],
        batch: tuple[tuple[Any, ...], dict[str, Any]],
        measure: bool,
        inference: bool,
    ) -> None:
        self.module, self.measure, self.inference = module, measure, inference
        self.names = [name for name, _ in layers]
        self.layers = [layer for _, layer in layers]
        self.device = physical(parse_devices(None, 1)[0])
        _refuse_lazy(module)
        self.dtypes = weight_dtypes(module)
        whole = microbatch.split(batch, 1, 0)
        self.batch, self._whole = batch, whole.pieces[0]
        if not tree.tensors(self._whole) or not whole.rows[0]:
            raise no_sample_error()
        self.rows = whole.rows[0]
        dims = whole.dims_in(self._whole[0] or self._whole[1], 0)
        self.batch_dim = next((dim for dim in dims if dim is not None), 0)
        self._seen: dict[Hashable, tuple[LayerCost, Any]] = {}

    def costs(self, chunks: int) -> list[list[LayerCost]]:
        """For each layer, the costs of all that goes with it, on the first of ``chunks`` parts.

        The last layer's end with that of the loss.
        """
        batch = microbatch.split(self.batch, chunks, 0).pieces[0]
        with self._surroundings():
            with self._blamed("The model", self.module):
                args, kwargs = tree.map_tensors(self._input, batch, fresh=True)
            return self._costs(args, kwargs)

    def on_first_stage(self, workload: PipelineWorkload, costs: list[list[LayerCost]]) -> int:
        """The bytes that the caller keeps on the first stage's device."""
        return sum(map(size_of, tree.tensors(self._whole[0])))

    @abstractmethod
    def _costs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[list[LayerCost]]: ...

    def _profile(self, run: LayerRun, origins: Sequence[Origin]) -> tuple[LayerCost, Any]:
        """The cost and the results of ``run``. Of runs that must go alike, only one is made."""
        key = signature((run.modules[0], run.args, run.popped, run.kwargs, tuple(origins)))
        key = key, torch.is_grad_enabled()
        if key in self._seen:
            return self._seen[key]
        with self._standing_in(run.modules), _countable(run.modules, self.measure):
            spare = run.copy() if self.measure else None
            cost, results = observe(run, origins, self.inference)
            if spare is not None:
                forward, backward = spare.nanoseconds()
                weights = backward * cost.weights_time // max(cost.backward_time, 1)
                cost = replace(
                    cost, forward_time=forward, backward_time=backward, weights_time=weights
                )
            torch.clear_autocast_cache()
        if not (self.measure or cost.writes_input):
            self._seen[key] = cost, results
        return cost, results

    @contextmanager
    def _standing_in(self, modules: list[nn.Module]) -> Iterator[None]:
        """Also put ``modules`` in the mode in which they will run."""
        with standing_in(modules, self._stand_in):
            # A TorchScript module's flag could not be put back.
            for module in (m for m in modules if not isinstance(m, torch.jit.ScriptModule)):
                if self.inference or not self.module.training:
                    module.training = not self.inference
            yield

    @contextmanager
    def _surroundings(self) -> Iterator[None]:
        gpus = [self.device] if self.measure and accelerator.has_streams(self.device) else []
        with ExitStack() as stack:
            stack.enter_context(torch.random.fork_rng(gpus, device_type=accelerator.kind()))
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.set_grad_enabled(not self.inference))
            if torch_compat.default_device() is not None:  # Such as the model's `meta`.
                stack.enter_context(torch_compat.using_default_device(self.device))
            if not self.measure:
                stack.enter_context(torch_compat.meta_tensors())
            stack.callback(torch.clear_autocast_cache)
            stack.callback(self._seen.clear)
            yield

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if tensor.layout != torch.strided:
            return tensor.detach()
        if self.measure and not tensor.is_meta:
            return tensor.detach().to(self.device, copy=True)
        blank = torch.empty_strided(
            tensor.shape, tensor.stride(), dtype=tensor.dtype, device=self.device
        )
        if not self.measure:
            return blank
        # Values that keep sums small and variances positive, and indices that are always valid.
        blank = torch.zeros_like(blank)
        return blank.uniform_(0, 1 / max((1, *blank.shape))) if blank.is_floating_point() else blank

    def _input(self, tensor: Tensor) -> Tensor:
        needs_gradient = tensor.requires_grad and not self.inference
        return self._stand_in(tensor).clone().requires_grad_(needs_gradient)

    @contextmanager
    def _blamed(self, who: str, culprit: Any) -> Iterator[None]:
        """Turn any error into one that names ``who``, and says what to try."""
        try:
            yield
        except LayerError:
            raise
        except Exception as error:
            who, cause = f"{who} ({type(culprit).__name__})", f"{type(error).__name__}: {error}"
            check = "check the sample's shapes and dtypes"
            if self.measure:
                raise LayerError(
                    f"{who} failed on the sample.\n{cause}\nWeights and inputs on the meta device "
                    f"got made-up values. If the layer needs real ones, plan from Python with "
                    f"those. Otherwise {check}."
                ) from error
            raise LayerError(
                f"{who} cannot run on meta tensors.\n{cause}\n"
                "If it needs values, as .item() does, pass measure=True to run the "
                f"real layers one at a time. Otherwise {check}."
            ) from error


class StandInLoss(nn.Module):
    """Stands for the user's loss, which is not known: cross entropy on the largest output."""

    def forward(self, output: Any) -> Tensor | None:
        tracked = [t for t in tree.tensors(output) if t.requires_grad and t.is_floating_point()]
        scores = max(tracked, key=size_of, default=None)
        if scores is None or scores.numel() <= 1 or scores.layout != torch.strided:
            return None
        scores = scores.reshape(-1, scores.shape[-1])
        return nn.functional.cross_entropy(scores, scores.new_zeros(len(scores), dtype=torch.long))


def no_sample_error() -> ValueError:
    return ValueError(
        "plan needs a sample batch of at least one row, as the pipe will get it.\n"
        "For example: plan(module, torch.empty(32, 512, device='meta'), stages=2)."
    )


@contextmanager
def _countable(modules: list[nn.Module], measure: bool) -> Iterator[None]:
    """Fused recurrent kernels have no FLOP formula and hide their memory, so use the plain ones."""
    backends: list[Any] = []
    if not measure and any(isinstance(module, nn.RNNBase) for module in modules):
        backends = [torch.backends.mkldnn, torch.backends.cudnn]
    with ExitStack() as stack:
        for backend in backends:
            stack.callback(setattr, backend, "enabled", backend.enabled)
            backend.enabled = False
        yield


def _refuse_lazy(module: nn.Module) -> None:
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise ValueError(
                f"{name} belongs to a lazy layer, and has no shape yet.\n"
                "Run the model once first; on the meta device that takes no memory."
            )
