"""What ``plan`` returns. Pickles name these classes, and lack any field that has a default."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipe_adapter.planning.memory import Memory
from pipe_adapter.planning.units import format_count, format_size, unit_for
from pipe_adapter.planning.workload import INFERENCE, stage_devices

KINDS = ("parameters", "gradients", "optimizer", "activations", "temporaries")


@dataclass(frozen=True)
class LayerPlan:
    """One layer's costs, in bytes and FLOPs. From ``saved`` on they are for one micro-batch."""

    name: str
    type: str
    parameters: int
    gradients: int
    optimizer: int
    saved: int
    """What it keeps for backward. A neighbour may keep the same input or output."""
    temporaries: int
    crossing: int
    """What a cut after it would have to send, skip connections included."""
    flops: int
    """Forward and backward."""


@dataclass(frozen=True)
class StagePlan:
    """``parameter_count``, ``memory`` and ``limit`` are those of the stage's whole device."""

    layers: list[str]
    checkpoint: list[str]
    parameter_count: int
    memory: Memory
    limit: int | None
    time: float
    """For one micro-batch, with recomputation, in the unit of :attr:`Plan.step`."""

    @property
    def fits(self) -> bool:
        return self.limit is None or self.memory.peak <= self.limit


@dataclass(frozen=True, repr=False)
class Plan:
    """A way to cut a model, and what it is predicted to cost. Print it for a table.

    ``balance``, ``devices``, ``chunks``, ``checkpoint``, ``schedule`` and ``offload`` are the
    arguments of ``Pipe`` and ``apply_pipeline`` by those names.
    """

    balance: list[int]
    chunks: int
    checkpoint: list[str]
    batch_dim: int
    schedule: str
    measured: bool
    stages: list[StagePlan]
    layers: list[LayerPlan]
    alternatives: tuple["Plan", ...] = ()
    """The same devices and micro-batches under each other schedule, whether it fits or not."""
    _simulated_step: float | None = None
    _module_stages: Mapping[str, int] | None = None
    """None for an ``nn.Sequential``, whose modules are its layers."""
    _blocks: str | list[str] | None = None
    dtypes: tuple[str, ...] = ()
    """The weights' dtypes, such as ``"bfloat16"`` or ``"4-bit"``, with the commonest first."""
    workspaces: int = 0
    """The bytes that each device's ``temporaries`` and ``peak`` include for cuBLAS."""
    host_memory: int = 0
    """The bytes of the weights that ``offload=True`` keeps in host memory."""
    pinned_memory: int = 0
    """The most that those take there, as torch rounds each one up to a power of two."""
    _device_count: int = 0
    """Given if the stages are dealt out to the devices one by one."""

    @property
    def offload(self) -> bool:
        return self.host_memory > 0

    @property
    def devices(self) -> list[int]:
        """Each stage's device, numbered from 0."""
        if self._device_count:
            return [stage % self._device_count for stage in range(len(self.stages))]
        count = len(self.stages) // len(stage_devices(self.schedule, 1))
        return list(stage_devices(self.schedule, count))

    @property
    def device_map(self) -> dict[str, int | str]:
        """Each module's device, for ``from_pretrained(..., device_map=...)``."""
        if self.offload:
            return {"": "cpu"}
        own = {name: index for index, stage in enumerate(self.stages) for name in stage.layers}
        devices = self.devices
        return {name: devices[stage] for name, stage in (self._module_stages or own).items()}

    @property
    def fits(self) -> bool:
        return all(stage.fits for stage in self.stages)

    @property
    def best(self) -> "Plan":
        """The fastest of this plan and its ``alternatives``, among those that fit."""
        return min((self, *self.alternatives), key=lambda plan: (not plan.fits, plan.step))

    @property
    def step(self) -> float:
        """The predicted length of a step: in seconds if ``measured``, and otherwise in FLOPs."""
        times = [stage.time for stage in self.stages]
        return self._simulated_step or sum(times) + (self.chunks - 1) * max(times)

    @property
    def idle(self) -> float:
        """The share of a step in which the average device waits."""
        busy = self.chunks * sum(stage.time for stage in self.stages) / len(set(self.devices))
        return max(0.0, 1 - busy / self.step)

    def __repr__(self) -> str:
        step = f"Predicted step: {self.step:.3g} s. " if self.measured else ""
        basis = "measured times" if self.measured else "FLOPs"
        return "\n".join(
            [
                *_device_table(self),
                "",
                *_schedule_table(self),
                f"{step}Predicted idle share: {self.idle:.0%}, from {basis}.",
                self._call(),
            ]
        )

    def _call(self) -> str:
        """The line of code that carries the plan out."""
        is_sequential = self._module_stages is None
        options: dict[str, object] = {"balance": self.balance}
        if len(set(self.devices)) < len(self.stages):
            options["devices"] = self.devices
        if self.offload:
            options = {"devices": sorted(set(self.devices)), "offload": True}
        options |= {"chunks": self.chunks, "checkpoint": self.checkpoint}
        if not is_sequential and self.checkpoint in ([], [layer.name for layer in self.layers]):
            options["checkpoint"] = "always" if self.checkpoint else "never"
        if self.schedule not in ("1f1b", "gpipe", INFERENCE):
            options["schedule"] = self.schedule
        if self.batch_dim and is_sequential:
            options["batch_dim"] = self.batch_dim
        if self._blocks is not None:
            options["blocks"] = self._blocks
        start = "Pipe(module" if is_sequential else "apply_pipeline(model"
        return f"{start}, {', '.join(f'{name}={value!r}' for name, value in options.items())})"


@dataclass(frozen=True)
class DeviceRow:
    """A device, as the table and the picture show it."""

    layers: str
    recomputed: int
    work: float
    stage: StagePlan


def device_rows(plan: Plan) -> list[DeviceRow]:
    devices, total = plan.devices, sum(stage.time for stage in plan.stages)
    rows = []
    for device in range(max(devices) + 1):
        own = [stage for stage, on in zip(plan.stages, devices, strict=True) if on == device]
        ranges = [_layer_range(stage.layers) for stage in own]
        layers = ", ".join(ranges) if len(own) < 3 else f"{ranges[0]} and {len(own) - 1} more"
        work = sum(stage.time for stage in own) / total
        rows.append(DeviceRow(layers, sum(len(stage.checkpoint) for stage in own), work, own[0]))
    return rows


def _layer_range(layers: list[str]) -> str:
    first, last = (name if name.isprintable() else repr(name) for name in (layers[0], layers[-1]))
    if len(layers) == 1:
        return first
    return f"{first}..{last.removeprefix(first.rpartition('.')[0] + '.')}"


def _device_table(plan: Plan) -> list[str]:
    unit, size = unit_for(max(stage.memory.peak for stage in plan.stages))
    devices = device_rows(plan)
    what = "stage" if len(devices) == len(plan.stages) else "device"
    kinds = (
        "weights",
        "grads",
        "optim",
        "cache" if plan.schedule == INFERENCE else "saved",
        "temp",
    )
    rows, overflows = [[what, "layers", "redo", "params", *kinds, "peak", "limit", "work"]], []
    for index, device in enumerate(devices):
        stage = device.stage
        rows.append(
            [
                str(index),
                device.layers,
                str(device.recomputed),
                format_count(stage.parameter_count),
                *(f"{getattr(stage.memory, kind) / size:.2f}" for kind in (*KINDS, "peak")),
                "-" if stage.limit is None else f"{stage.limit / size:.2f}",
                f"{device.work:.0%}",
            ]
        )
        if not stage.fits:
            over = format_size(over_limit(stage))
            overflows.append(f"{what.title()} {index} is over its limit by {over}.")
    call = {"gpipe": "a call and its backward", INFERENCE: "no gradients"}
    dtypes = f", {' + '.join(plan.dtypes)} weights" if plan.dtypes else ""
    schedule = "offloaded" if plan.offload else plan.schedule
    heading = (
        f"{len(plan.stages)} stage(s), {plan.chunks} micro-batch(es), {schedule} "
        f"({call.get(plan.schedule, 'train_step')}){dtypes}. Memory is in {unit}; redo counts "
        "recomputed layers."
    )
    cublas = f"Each temp includes {format_size(plan.workspaces)} for cuBLAS's workspaces."
    notes = [cublas] * bool(plan.workspaces) + [f"It takes {host_needs(plan)}."] * plan.offload
    return [heading, "", *_aligned(rows, left=1), *notes, *overflows]


def over_limit(stage: StagePlan) -> int:
    return 0 if stage.limit is None else stage.memory.peak - stage.limit


def excess(plan: Plan) -> int:
    """How far the fullest device is over its limit; 0 or less if all fit."""
    return max(map(over_limit, plan.stages))


def host_needs(plan: Plan) -> str:
    rounded = f" (up to {format_size(plan.pinned_memory)} once pinned)"
    is_rounded = plan.pinned_memory > plan.host_memory
    return f"{format_size(plan.host_memory)} of host memory{rounded * is_rounded}"


def _schedule_table(plan: Plan) -> list[str]:
    if not plan.alternatives:
        return []
    unit, size = unit_for(max(stage.memory.peak for stage in plan.stages))
    rows = [["schedule", "step", "idle", "redo", f"peak {unit}", "fits"]]
    for each in (plan, *plan.alternatives):
        peak = max(stage.memory.peak for stage in each.stages) / size
        figures = (f"{each.step / plan.step:.2f}", f"{each.idle:.0%}", str(len(each.checkpoint)))
        shown = figures if each.fits else ("-",) * len(figures)
        rows.append([each.schedule, *shown, f"{peak:.2f}", "yes" if each.fits else "no"])
    best = plan.best
    line = "." if best is plan else f":\n{best._call()}"
    return [*_aligned(rows, left=0), "", f"The fastest that fits is {best.schedule}{line}", ""]


def _aligned(rows: Sequence[Sequence[str]], left: int) -> list[str]:
    """The column number ``left`` holds text, and the others figures."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.ljust(width) if position == left else cell.rjust(width)
            for position, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
