"""Count the kernels, FLOPs and bytes of a forward on two rows, and then take that run back."""

import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import tree
from pipe_adapter.batch.microbatch import Batch, Guess, Split
from pipe_adapter.blocks.plan import BlockPlan
from pipe_adapter.blocks.threaded.forward_pass import running_in
from pipe_adapter.exact import operators
from pipe_adapter.exact.module_state import ModuleState, has_memory
from pipe_adapter.exact.observer import Observer
from pipe_adapter.exact.rounding import Rounding
from pipe_adapter.exact.runs import Runs, Subject
from pipe_adapter.exact.verdict import as_leaves

ROWS = 2
"""Batch norm refuses one."""

_LAUNCHES_NOTHING = re.compile(r"(new_)?empty\w*|unsafe_view|record_stream|local_scalar_dense")
_FUSED_PRODUCTS = re.compile(r"rnn|lstm|transformer|multi_head|linear|_mm|matmul")
_READS_FEW_VALUES = ("embedding", "embedding_bag", "index", "index_select", "nll_loss_forward")


class Kernel(NamedTuple):
    flops: int
    activation_bytes: int
    """What it reads and writes, apart from weights. Like ``flops``, it grows with the rows."""
    weight_bytes: int
    gradients: int
    """How many of its operands need one. Each takes about as long as the kernel itself."""


@dataclass
class Leg:
    """What a forward does between two hand-overs."""

    stage: int
    device: torch.device
    """The stage's, or one with no blocks, on which a ``device_map`` has put the head."""
    kernels: Counter[Kernel] = field(default_factory=Counter)
    saved_bytes: int = 0
    """The activations that are kept for backward."""
    largest_bytes: int = 0
    """The largest activation."""
    trained_bytes: int = 0
    """The weights to whose gradients every micro-batch adds."""


@dataclass
class Workload:
    """Of a forward on ``ROWS`` rows."""

    legs: list[Leg] = field(default_factory=list)
    flops: Counter[torch.dtype] = field(default_factory=Counter)
    borrowed_bytes: int = 0
    """Weights that a stage uses on another device, such as a tied head, and their gradients."""
    output_bytes: int = 0
    """What is copied to the input's device at the end."""


def count_workload(plan: BlockPlan, subject: Subject, batch: Batch) -> Workload | None:
    """Run ``subject`` on rows of ``batch``. Returns None if it does not run on a few rows."""
    inputs = as_leaves(batch.value)
    for guess in Guess:
        try:
            rows = batch.like(inputs, guess).take([range(ROWS)])
            return _CountingRun(subject, inputs, None).count(plan, rows)
        except Exception:  # The check, or the run itself, meets the error too and reports it.
            continue
    return None


class _CountingRun(Runs):
    def count(self, plan: BlockPlan, batch: Split) -> Workload:
        def run() -> Workload:
            counter = _KernelCounter(plan, self._state)
            with saved_tensors_hooks(counter.note_saved, lambda tensor: tensor):
                output = self._forward(batch, 0, self._loss(batch), counter)
            workload = counter.workload
            ends = [leg.device for leg in workload.legs if any(k.flops for k in leg.kernels)]
            if ends[-1:] != [plan.output_device(batch.pieces[0])]:
                workload.output_bytes = sum(map(_bytes, tree.tensors(output, objects=False)))
            return workload

        return self.isolated(run)


class _KernelCounter(Observer):
    """As an observer it takes the chance out of LayerDrop, and lets writes be taken back."""

    def __init__(self, plan: BlockPlan, state: ModuleState) -> None:
        super().__init__([state], Rounding())
        self.is_strict = False
        self.workload = Workload()
        self._plan, self._state = plan, state
        # By storage. A weak reference keeps a storage's id from being reused.
        self._made_of_weights: dict[int, StorageWeakRef] = {}
        self._saved: dict[int, StorageWeakRef] = {}
        self._used_weights: set[tuple[int, int]] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(func, types, args, kwargs)
        if hasattr(func, "_schema") and (running := running_in(self._plan)) is not None:
            operator = operators.describe(func)
            if not operator.is_view and not _LAUNCHES_NOTHING.fullmatch(operator.name):
                with torch_compat.unobserved():
                    self._count(
                        running.stage, operator.name, _dense((args, kwargs)), _dense(result)
                    )
        return result

    def note_saved(self, tensor: Tensor) -> Tensor:
        with torch_compat.unobserved():
            legs = self.workload.legs
            is_activation = has_memory(tensor) and not self._is_weight(tensor)
            if legs and is_activation and storage_id(tensor) not in self._saved:
                _remember(self._saved, tensor)
                legs[-1].saved_bytes += _bytes(tensor)
        return tensor.detach()

    def _leg(self, stage: int, device: torch.device) -> Leg:
        legs, devices = self.workload.legs, self._plan.devices
        device = devices[stage] if device in devices else device
        if not legs or (legs[-1].stage, legs[-1].device) != (stage, device):
            legs.append(Leg(stage, device))
        return legs[-1]

    def _is_weight(self, tensor: Tensor) -> bool:
        """What is made of weights alone counts too, such as a cast or a dequantized matrix."""
        is_made_of_weights = storage_id(tensor) in self._made_of_weights
        is_offloaded = any(isinstance(each, nn.Parameter) for each in (tensor, tensor._base))
        return self._state.owns(tensor) or is_made_of_weights or is_offloaded

    def _count(self, stage: int, name: str, operands: list[Tensor], results: list[Tensor]) -> None:
        devices = {tensor.device for tensor in operands + results if tensor.dim()}
        weights = list(filter(self._is_weight, operands))
        if operands and len(weights) == len(operands):
            weights += results
            for result in results:
                _remember(self._made_of_weights, result)
        if len(devices) > 1 or all(tensor.device.type == "cpu" for tensor in results):
            return  # Copies run beside the kernels.
        leg = self._leg(stage, results[0].device)
        for weight in filter(self._state.owns, weights):
            self._note_use(leg, weight)
        activations = [tensor for tensor in operands + results if not self._is_weight(tensor)]
        if name in _READS_FEW_VALUES:
            weights, activations = [], results
        flops = _flops(name, operands, weights, results[0]) if activations else 0
        self.workload.flops[results[0].dtype] += flops
        gradients = sum(tensor.requires_grad for tensor in operands)
        sizes = list(map(_bytes, activations))
        leg.kernels[Kernel(flops, sum(sizes), sum(map(_bytes, weights)), gradients)] += 1
        leg.largest_bytes = max([leg.largest_bytes, *sizes])

    def _note_use(self, leg: Leg, weight: Tensor) -> None:
        if (key := (leg.stage, storage_id(weight))) not in self._used_weights:
            self._used_weights.add(key)
            leg.trained_bytes += _bytes(weight) * weight.requires_grad
            if weight.device != leg.device:
                self.workload.borrowed_bytes += _bytes(weight) * (1 + weight.requires_grad)


def _flops(name: str, operands: list[Tensor], weights: list[Tensor], result: Tensor) -> int:
    if name == "convolution":
        return 2 * result.numel() * math.prod(operands[1].shape[1:])
    if name in operators.PRODUCTS:
        return 2 * result.numel() * operands[1 if "add" in name else 0].size(-1)
    if name.startswith("scaled_dot_product"):
        return 4 * operands[0].numel() * operands[min(1, len(operands) - 1)].size(-2)
    if _FUSED_PRODUCTS.search(name) and operands:  # Each token meets each weight once.
        return 2 * math.prod(operands[0].shape[:-1]) * sum(map(Tensor.numel, weights))
    return 0


def _dense(value: Any) -> list[Tensor]:
    return list(filter(has_memory, tree.tensors(value, objects=False)))


def _bytes(tensor: Tensor) -> int:
    """An expanded dimension takes no memory."""
    if not has_memory(tensor):
        return 0
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return math.prod(sizes) * tensor.element_size()


def _remember(storages: dict[int, StorageWeakRef], tensor: Tensor) -> None:
    storages[storage_id(tensor)] = StorageWeakRef(torch_compat.storage_of(tensor))
