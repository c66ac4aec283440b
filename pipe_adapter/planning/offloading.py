"""The plan for ``offload=True``, under which the blocks are dealt out and no cut is to be chosen.

A device takes all micro-batches through each of its blocks, so those count as one stage under
GPipe. The first device also has the embeddings, and a stage for the head and the loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipe_adapter import schedules
from pipe_adapter.planning.assembly import stage_plan, whole_plan
from pipe_adapter.planning.costs import LayerCost, PersistentTensor
from pipe_adapter.planning.footprint import StageModel, StagePosition
from pipe_adapter.planning.memory import DeviceModel, Memory
from pipe_adapter.planning.problem import Problem
from pipe_adapter.planning.profiling.profiler import LayerError, Profiler
from pipe_adapter.planning.recomputation import choose
from pipe_adapter.planning.result import Plan, excess, host_needs
from pipe_adapter.planning.solver import check_stages
from pipe_adapter.planning.units import MemoryLimit, device_limits, format_gib, parse_limits
from pipe_adapter.planning.workload import moments_of

_NOTHING_FROZEN = "the blocks have no frozen weights. Train adapters such as LoRA instead."


class OffloadingSearch(NamedTuple):
    """Chooses the numbers of devices and of micro-batches."""

    profiler: Profiler
    problem: Callable[[int], Problem]
    """For a number of micro-batches."""
    chunk_counts: Callable[[float], list[int]]
    """The numbers to try under a memory limit."""

    def best(self, devices: int | None, memory_limit: MemoryLimit, chunks: int | None) -> Plan:
        """With no number of ``devices``, more are tried while each one lowers the peak."""
        layers = len(self.profiler.layers)
        if devices is None and len(given := parse_limits(memory_limit or (), None)) > 1:
            devices = len(given)
        if devices is not None:
            check_stages(devices, layers)
        plans: list[Plan] = []
        for count in range(1, layers + 1) if devices is None else [int(devices)]:
            if (found := self._nearest(device_limits(memory_limit, count), chunks)) is None:
                raise ValueError(f"There is nothing to offload, as {_NOTHING_FROZEN}")
            if found.fits:
                return found
            if plans and excess(found) >= excess(plans[-1]):
                break
            plans.append(found)
        raise ValueError(
            f"The model does not fit on {max(plans[-1].devices) + 1} device(s) even with "
            f"offload=True: it is over by {format_gib(excess(plans[-1]))}.\n"
            "Use a smaller input, since all its activations are held at once, or a smaller dtype."
        )

    def advice(self, limits: Sequence[float], chunks: int | None) -> str:
        """For a model that does not fit without offloading: whether it would with it."""
        if (plan := self._nearest(limits, chunks)) is None:
            return f"offload=True would not help, as {_NOTHING_FROZEN}"
        if plan.fits:
            return f"offload=True would do, and takes {host_needs(plan)}."
        over = format_gib(excess(plan))
        return f"offload=True would not do: with {host_needs(plan)}, it is still over by {over}."

    def _nearest(self, limits: Sequence[float], chunks: int | None) -> Plan | None:
        """With the fewest micro-batches that fit and keep the devices busy, or else the nearest."""
        counts = [chunks] if chunks else self.chunk_counts(min(limits))
        busy = 2 * len(limits) if len(limits) > 1 else 1
        plans: list[Plan] = []
        for count in [count for count in counts if count >= busy] or counts[-1:]:
            try:
                plan = _plan(self.profiler, self.problem(count), limits)
            except LayerError:
                if not plans:
                    raise
                break  # Some layers refuse a micro-batch of one row.
            if plan is None or plan.fits:
                return plan
            plans.append(plan)
        return min(plans, key=excess)


class _Block(NamedTuple):
    costs: list[LayerCost]
    """Of the block and the code beside it, without its offloaded weights."""
    offloaded: list[int]
    """The size of each of those."""
    casts: int


def _plan(profiler: Profiler, problem: Problem, limits: Sequence[float]) -> Plan | None:
    """It may not fit. None if the blocks have no frozen weights; in inference all count as that."""
    workload, count = problem.workload, len(limits)
    *rows, last = problem.costs
    end = max((index + 1 for index, cost in enumerate(last) if cost.recomputable), default=0)
    blocks = [_without_frozen_weights(row, workload.trains) for row in (*rows, last[:end])]
    sizes = [size for block in blocks for size in block.offloaded]
    if not sum(sizes):
        return None

    devices = [
        _device(problem, blocks[device::count], () if device else last[end:], limits[device])
        for device in range(count)
    ]
    stages, times = [], []
    for index, name in enumerate(profiler.names):
        memory, parameter_count, recomputed = devices[index % count]
        costs, limit = problem.costs[index], limits[index % count]
        is_recomputed = index // count in recomputed
        forward = sum(cost.forward_time for cost in costs)
        again = sum(cost.forward_time for cost in costs if cost.recomputable) * is_recomputed
        times.append(schedules.StageTimes(forward, sum(c.backward_time for c in costs) + again))
        stages.append(
            stage_plan(
                profiler, [name], [name] * is_recomputed, parameter_count, memory, limit, times[-1]
            )
        )
    dealt = [index % count for index in range(len(stages))]
    step = schedules.simulate(_actions(problem, len(stages)), dealt, times).step
    return replace(
        whole_plan(profiler, problem, stages, step),
        host_memory=sum(sizes),
        pinned_memory=sum(1 << (size - 1).bit_length() for size in sizes),
        _device_count=count,
    )


def _without_frozen_weights(row: Sequence[LayerCost], trains: bool) -> _Block:
    block = _Block([], [], sum(cost.cache for cost in row if cost.recomputable))
    for cost in row:
        staying = []
        for tensor in cost.persistent:
            is_own = cost.recomputable and tensor.kind == "parameter" and tensor.tie is None
            if is_own and (tensor.frozen or not trains):
                block.offloaded.append(tensor.size)
            else:
                staying.append(tensor)
        cache = 0 if cost.recomputable else cost.cache
        block.costs.append(replace(cost, persistent=tuple(staying), cache=cache))
    return block


def _device(
    problem: Problem, blocks: Sequence[_Block], head: Sequence[LayerCost], limit: float
) -> tuple[Memory, int, set[int]]:
    """Its memory, its number of parameters, and the positions of the ``blocks`` to recompute."""
    workload, costs = problem.workload, [cost for block in blocks for cost in block.costs]
    block_of = [index for index, block in enumerate(blocks) for _ in block.costs]
    largest = sorted(sum(block.offloaded) for block in blocks)[-2:]
    visiting = PersistentTensor("parameter", sum(largest) + max(block.casts for block in blocks))
    costs[0] = replace(costs[0], persistent=(*costs[0].persistent, visiting))

    position = StagePosition(workload.chunks, False, problem.batch if head else 0, 0)
    stages = [StageModel(costs, workload, position)]
    stages += [StageModel(head, workload, StagePosition(1, True, 0, 0))] if head else []
    actions = _actions(problem, 2)
    if not (head and workload.is_train_step):  # All forwards then come before any backward.
        actions = tuple(sorted(actions, key=lambda action: action.kind != "forward"))
    own = tuple(action for action in actions if action.stage < len(stages))
    device = DeviceModel(stages, moments_of(own, [0] * len(stages))[0], workload)
    kinds: dict[LayerCost, int] = {}
    recomputed, memory = choose(
        device, [kinds.setdefault(cost, len(kinds)) for cost in device.costs], limit
    )
    return memory, device.parameter_count, {block_of[index] for index in recomputed}


def _actions(problem: Problem, stages: int) -> schedules.Schedule:
    name, chunks = schedules.BREADTH_FIRST, problem.workload.chunks
    if problem.workload.trains:
        return schedules.training(name, (0,) * stages, chunks)
    return schedules.forward(name, stages, chunks)
