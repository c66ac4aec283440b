"""Choose the number of micro-batches, for ``chunks=None`` on GPUs.

More micro-batches leave the GPUs idle for less of a step. But the host launches every kernel once
for each of them, and each reads all the weights. So the work is counted once for each kind of call,
and the time of each candidate is estimated from those counts. No step is ever timed.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal, NamedTuple

import torch

from pipe_adapter import schedules
from pipe_adapter._utils import accelerator, torch_compat
from pipe_adapter.batch import cutting, tree
from pipe_adapter.batch.microbatch import Batch
from pipe_adapter.blocks.plan import BlockPlan
from pipe_adapter.blocks.speeds import Speeds, speeds_of
from pipe_adapter.blocks.workload import ROWS, Kernel, Leg, Workload
from pipe_adapter.exact.kinds import kind_of
from pipe_adapter.runtime.task import current

# In seconds: what a kernel costs the host in forward and in backward, and the GPU at the least.
_HOST_FORWARD, _HOST_BACKWARD, _KERNEL = 20e-6, 12e-6, 2e-6
_HAND_OVER = 100e-6

_LEAST_GAIN = 1.1
"""The estimates are coarse, so the batch stays whole unless a split promises this speed-up."""
_MOST_SCALING = 4
"""Rows that are this many times longer or shorter than the counted ones are counted anew."""
_USABLE_MEMORY = 0.85
_MOST_CHOICES = 1024


class Work(NamedTuple):
    """What is asked of the model, or of the part of it with this ``name``."""

    kind: Literal["call", "train_step", "generate"]
    name: Hashable = None
    new_tokens: int = 0


class Choice(NamedTuple):
    chunks: int
    reason: str | None = None
    """What ``explain`` says of it; None if nothing was chosen."""


class ChunkChooser:
    """One pipeline's choices."""

    def __init__(self, plan: BlockPlan) -> None:
        self._plan = plan
        self._speeds: dict[torch.dtype, Speeds | None] = {}
        self._estimators: dict[Hashable, list[tuple[int, Estimator | None]]] = {}
        """For each kind of call: the sizes of a row at which it was counted, with the results."""
        self._choices: dict[Hashable, Choice] = {}

    def choose(self, work: Work, batch: Batch, count: Callable[[], Workload | None]) -> Choice:
        """The number of micro-batches for ``batch``. ``count`` is called for a new kind of call."""
        plan = self._plan
        # In decoding, one micro-batch a device keeps all busy. More would read the weights again.
        most = len(set(plan.devices)) if work.kind == "generate" else max(plan.chunks, batch.rows)
        default = Choice(min(plan.chunks, most))
        is_free = plan.chooses_chunks and not batch.is_pre_chunked and batch.rows >= ROWS
        is_possible = is_free and all(map(accelerator.has_streams, plan.devices))
        if not is_possible or current.is_probing or torch_compat.is_transformed():
            return default
        for table in (self._choices, self._estimators):
            if len(table) >= _MOST_CHOICES:
                table.clear()
        kind, size = self._kind(work, batch), _row_size(batch)
        key = kind, size, batch.rows, work.new_tokens
        if key not in self._choices:
            counted_size, estimator = self._estimator(kind, size, count)
            self._choices[key] = (
                estimator.best(work, batch.rows, size / counted_size, most)
                if estimator
                else default
            )
        return self._choices[key]

    def _kind(self, work: Work, batch: Batch) -> Hashable:
        plan = self._plan
        weights = hash(tuple(map(attrgetter("requires_grad", "dtype"), plan.info.parameters)))
        autocast = torch_compat.autocast_dtype(plan.devices[0].type)
        modes = plan.model.training, torch.is_grad_enabled(), autocast
        return work.kind, work.name, kind_of(batch.value, -1, depth=6), modes, weights

    def _estimator(
        self, kind: Hashable, size: int, count: Callable[[], Workload | None]
    ) -> tuple[int, "Estimator | None"]:
        known = self._estimators.setdefault(kind, [])
        for counted_size, estimator in known:
            if 1 / _MOST_SCALING < size / counted_size < _MOST_SCALING:
                return counted_size, estimator
        workload, estimator = count(), None
        if workload and workload.flops and (speeds := self._speeds_for(workload)):
            estimator = Estimator(self._plan, workload, speeds, _free_memory(self._plan))
        known.append((size, estimator))
        return size, estimator

    def _speeds_for(self, workload: Workload) -> Speeds | None:
        """The first GPU stands for all, and the dtype with the most FLOPs for the others."""
        ((dtype, flops),), devices = workload.flops.most_common(1), self._plan.devices
        dtype = (
            dtype if flops and dtype.is_floating_point and dtype != torch.float64 else torch.float32
        )
        if dtype not in self._speeds:
            self._speeds[dtype] = speeds_of(devices[0], devices[-1], dtype)
        return self._speeds[dtype]


class _Time(NamedTuple):
    """What one micro-batch costs on one leg of its way."""

    resource: Hashable
    seconds: float


@dataclass
class Estimator:
    """For one kind of call. A ``scale`` is a micro-batch's size over that of the counted rows."""

    plan: BlockPlan
    workload: Workload
    speeds: Speeds
    free_bytes: dict[torch.device, float]

    def best(self, work: Work, rows: int, row_scale: float, most: int) -> Choice:
        """The fastest number of micro-batches that fits in memory, or else one for each row."""
        whole = self.seconds(work, [rows * row_scale / ROWS])
        best: tuple[float, int] | None = None
        needs_memory = False
        for sizes in _candidates(rows, most):
            scales = [size * row_scale / ROWS for size in sizes]
            seconds = self.seconds(work, scales)
            if work.kind == "train_step" and len(sizes) < rows and not self.fits(scales):
                needs_memory = True
            elif best is None or seconds * (_LEAST_GAIN if best[1] == 1 else 1.01) < best[0]:
                best, needs_memory = (seconds, len(sizes)), needs_memory and best is None
            elif seconds > 1.5 * best[0]:
                break
        assert best is not None
        seconds, chunks = best
        if needs_memory:
            return Choice(chunks, "fewer might not fit in memory")
        if chunks == 1:
            return Choice(1, "the GPUs have too little work for a split to pay")
        return Choice(chunks, f"that is an estimated {whole / seconds:.1f} times as fast as 1")

    # Time.

    def seconds(self, work: Work, scales: Sequence[float]) -> float:
        """The time of ``work`` on micro-batches of these sizes, of which the first is largest."""
        count, workload = len(scales), self.workload
        # The last micro-batch may be small, but it follows a large one from stage to stage.
        scale = (scales[0] + sum(scales) / count) / 2
        forward, backward = self._forward(scale), self._backward(scale, accumulates=count > 1)
        lending = (count > 1) * workload.borrowed_bytes / self.speeds.link
        lending -= min(lending / 2, _pipelined(forward, 1))  # The way there overlaps a forward.
        if work.kind == "train_step":
            both = [
                _Time(one.resource, one.seconds + other.seconds)
                for one, other in zip(forward, backward, strict=True)
            ]
            return self._launched(both, count) + lending
        if work.kind == "generate":  # A later token is all launches and reading of weights.
            token = self._launched(self._forward(0), count)
            return self._launched(forward, count) + (work.new_tokens - 1) * token
        # On the whole batch a tied head runs on the first device, and its output stays there.
        if count > 1 or not workload.borrowed_bytes:
            forward.append(_Time("link", scale * workload.output_bytes / self.speeds.link))
        return self._launched(forward, count) + _pipelined(backward, count) + lending

    def _forward(self, scale: float) -> list[_Time]:
        times = []
        for leg in self.workload.legs:
            gpu = sum(n * self._kernel_seconds(kernel, scale) for kernel, n in leg.kernels.items())
            times.append(_Time(leg.device, max(gpu, _launch_seconds(leg))))
        return times

    def _backward(self, scale: float, *, accumulates: bool) -> list[_Time]:
        """Backward holds no GIL, so each device's kernels are launched beside the others'."""
        times = []
        for leg in self.workload.legs:
            kernels = [(kernel, n * kernel.gradients) for kernel, n in leg.kernels.items()]
            gpu = sum(n * self._kernel_seconds(kernel, scale) for kernel, n in kernels)
            host = sum(n for _, n in kernels) * _HOST_BACKWARD
            if host and accumulates:
                gpu += 3 * leg.trained_bytes / self.speeds.bandwidth
            times.append(_Time(leg.device, max(gpu, host)))
        return times

    def _kernel_seconds(self, kernel: Kernel, scale: float) -> float:
        traffic = kernel.weight_bytes + scale * kernel.activation_bytes
        return _KERNEL + max(
            scale * kernel.flops / self.speeds.flops, traffic / self.speeds.bandwidth
        )

    def _launched(self, times: Sequence[_Time], count: int) -> float:
        """As :func:`_pipelined`, but the GIL lets only one forward be launched at a time."""
        launches = sum(_launch_seconds(leg) + _HAND_OVER for leg in self.workload.legs)
        return max(_pipelined(times, count), (count - 1) * launches + _pipelined(times, 1))

    # Memory.

    def fits(self, scales: Sequence[float]) -> bool:
        """Whether each device can hold the activations that the schedule keeps on it at once."""
        plan, legs = self.plan, self.workload.legs
        saved: Counter[int] = Counter()
        for leg in legs:
            saved[leg.stage] += leg.saved_bytes
        # Backward holds the gradients of an operator's input and output.
        held = dict.fromkeys(plan.devices, 0.0)
        for leg in legs:
            device = plan.devices[leg.stage]
            held[device] = max(held[device], 2 * scales[0] * leg.largest_bytes)
        for kind, stage, index in schedules.training(
            plan.schedule, tuple(plan.devices), len(scales)
        ):
            device = plan.devices[stage]
            held[device] += scales[index] * saved[stage] * (1 if kind == "forward" else -1)
            if held[device] > self.free_bytes[device]:
                return False
        return True


def _launch_seconds(leg: Leg) -> float:
    return sum(leg.kernels.values()) * _HOST_FORWARD


def _pipelined(times: Sequence[_Time], count: int) -> float:
    """How long ``count`` micro-batches take, if each passes through ``times`` in order."""
    seconds = [time.seconds for time in times]
    bounds = [sum(seconds) + (count - 1) * max(seconds)]
    for resource in {time.resource for time in times}:
        own = [index for index, time in enumerate(times) if time.resource == resource]
        idle = sum(seconds[: own[0]]) + sum(seconds[own[-1] + 1 :])
        bounds.append(idle + count * sum(seconds[index] for index in own))
    return max(bounds)


def _candidates(rows: int, most: int) -> Iterator[list[int]]:
    """The micro-batches' rows for each number of them that is worth a look, from few to many."""
    chunks, latest = 1, 0
    while latest < min(rows, most):
        sizes = cutting.chunk_sizes(rows, chunks)
        if len(sizes) > most:
            return
        if len(sizes) > latest:
            latest = len(sizes)
            yield sizes
        chunks += 1 << max(0, chunks.bit_length() - 3)


def _row_size(batch: Batch) -> int:
    """The number of values in a row of the largest input, which the work is taken to follow."""
    tensors = [t for t in tree.tensors(batch.value) if t.dim() and not t.is_nested]
    return max([1, *(t.numel() // batch.rows for t in tensors if t.size(0) == batch.rows)])


def _free_memory(plan: BlockPlan) -> dict[torch.device, float]:
    """What is left for activations, also once there are gradients and Adam's two moments."""
    needed: Counter[torch.device] = Counter()
    for weight in (*plan.info.parameters, *plan.info.buffers):
        if not torch.nn.parameter.is_lazy(weight):
            copies = 4 if weight.requires_grad else 1
            needed[weight.device] += copies * weight.numel() * weight.element_size()
    return {
        device: _USABLE_MEMORY * accelerator.total_bytes(device)
        - max(needed[device], accelerator.allocated_bytes(device))
        for device in plan.devices
    }
