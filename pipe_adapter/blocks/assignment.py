"""Give each of a model's modules a stage. Nothing here changes the model or needs its weights."""

import heapq
import math
import statistics
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise, permutations

from torch import nn

from pipe_adapter import huggingface, schedules
from pipe_adapter.blocks.finding import parents, submodule
from pipe_adapter.model.balance import (
    Balance,
    as_list,
    cut,
    even_balance,
    parse_balance,
    whole_number,
)

Placement = Mapping[str, int]

_MOST_ROUNDS = 4
_MOST_TRIED = 24
_COPY = 0.05
"""What a hand-over is taken to cost, as a share of a block's forward."""


def nearest_blocks(model: nn.Module, blocks: Sequence[str]) -> dict[str, int]:
    """For the name of every module, the index of the block that it goes with.

    That is the block that holds it, or else the last one registered before it. What comes before
    all blocks goes with the first, as does peft's prompt encoder, and a language model's head with
    the last.
    """
    index_of = {name: index for index, name in enumerate(blocks)}
    head = huggingface.output_embeddings(model)
    prompts = huggingface.prompt_modules(model)
    nearest: dict[str, int] = {}
    latest = 0
    for name, module in model.named_modules(remove_duplicate=False):
        latest = index_of.get(name, latest)
        in_block = any(path in index_of for path in (name, *parents(name)))
        if head is not None and module is head and not in_block:
            inside = head.named_modules(prefix=name, remove_duplicate=False)
            nearest.update((path, len(blocks) - 1) for path, _ in inside)
        nearest.setdefault(name, 0 if module in prompts else latest)
    return nearest


def assign_stages(
    model: nn.Module,
    blocks: Sequence[str],
    balance: Sequence[int],
    placement: Placement | None = None,
) -> dict[str, int]:
    """For the name of every module, the stage of the tensors that it holds itself.

    The model's own name is ``""``. A module with several names has a stage under each.
    """
    stage_of_block = [stage for stage, size in enumerate(balance) for _ in range(size)]
    chosen = _parse_placement(model, blocks, len(balance), placement)
    return {
        name: next(
            (chosen[path] for path in _up_to_block(name, blocks) if path in chosen),
            stage_of_block[index],
        )
        for name, index in nearest_blocks(model, blocks).items()
    }


def default_balance(model: nn.Module, blocks: Sequence[str], stages: int) -> list[int]:
    """Give each of ``stages`` about the same time, counting the head and not the embeddings."""
    return _even_cut(_block_times(model, blocks), stages)


def interleaved_balance(
    model: nn.Module, blocks: Sequence[str], devices: int, rounds: int | None = None
) -> list[int]:
    """The balance for stages that are dealt out to ``devices`` in ``rounds``.

    A device's stages add up, so even stages need not be best. From those, blocks are moved to
    other stages while that shortens a simulated step. With None, the best number of rounds is used.
    """
    times = _block_times(model, blocks)
    copy = _COPY * statistics.median(times)

    def step_time(balance: Sequence[int]) -> float:
        where = tuple(stage % devices for stage in range(len(balance)))
        stages = [schedules.StageTimes(sum(run), 2 * sum(run)) for run in cut(times, balance)]
        orders = (schedules.training("interleaved", where, n * devices) for n in (1, 2))
        return sum(schedules.simulate(order, where, stages, copy).step for order in orders)

    def unevenness(balance: Sequence[int]) -> int:
        stages = list(map(sum, cut(times, balance)))
        loads = [sum(stages[device::devices]) for device in range(devices)]
        return sum(time**2 for time in stages + loads)

    def improved(balance: list[int]) -> list[int]:
        for _ in range(2 * devices):
            promising = heapq.nsmallest(_MOST_TRIED, _with_a_block_moved(balance), key=unevenness)
            best = min([balance, *promising], key=step_time)
            if best is balance:
                break
            balance = best
        return balance

    most = max(1, min(_MOST_ROUNDS, len(blocks) // devices))
    tried = [rounds] if rounds else range(min(2, most), most + 1)
    return min((improved(_even_cut(times, each * devices)) for each in tried), key=step_time)


def _block_times(model: nn.Module, blocks: Sequence[str]) -> list[int]:
    """Each block's time, with that of the modules that go with it, in weights that multiply."""
    times = [1] * len(blocks)
    for name, index in nearest_blocks(model, blocks).items():
        module = model.get_submodule(name)
        if not isinstance(module, nn.Embedding | nn.EmbeddingBag):
            times[index] += sum(map(_count_values, module.parameters(recurse=False)))
    return times


def _count_values(parameter: nn.Parameter) -> int:
    """A weight in 4 bits has two values in each byte, and knows its real shape."""
    if nn.parameter.is_lazy(parameter):
        return 0
    shape = getattr(getattr(parameter, "quant_state", None), "shape", None)
    return math.prod(shape or parameter.shape)


def _even_cut(times: Sequence[int], stages: int) -> list[int]:
    """Minimize the time of the slowest stage, and within that bound keep the stages even."""
    count = len(times)
    if stages > count:
        raise ValueError(
            f"{stages} stages need {stages} blocks, but the model has {count}.\n"
            "Use fewer devices, or name smaller modules with blocks=."
        )
    sums = list(accumulate(times, initial=0))

    def earliest_cuts(bound: int) -> list[int]:
        """Where each stage starts if, from the last one back, each takes all that it can."""
        cuts = [count]
        for _ in range(stages):
            cuts.insert(0, bisect_left(sums, sums[cuts[0]] - bound))
        return cuts

    bound = bisect_left(range(sums[-1]), True, key=lambda bound: earliest_cuts(bound)[0] == 0)
    earliest, cuts = earliest_cuts(bound), [0]
    for stage in range(1, stages):
        start, left = cuts[-1], stages - stage
        goal = sums[start] + (sums[-1] - sums[start]) / (left + 1)
        latest = min(bisect_right(sums, sums[start] + bound) - 1, count - left)
        stops = range(max(start + 1, earliest[stage]), latest + 1)
        cuts.append(min((abs(sums[stop] - goal), stop) for stop in stops)[1])
    return [stop - start for start, stop in pairwise([*cuts, count])]


def _with_a_block_moved(balance: list[int]) -> Iterator[list[int]]:
    for giver, taker in permutations(range(len(balance)), 2):
        if balance[giver] > 1:
            yield [n - (stage == giver) + (stage == taker) for stage, n in enumerate(balance)]


def parse_block_balance(balance: Balance, blocks: Sequence[str]) -> list[int]:
    """Return ``balance`` as a list of ints that add up to the number of ``blocks``."""
    sizes = parse_balance(as_list(balance, "balance", "[2, 2]"))
    if sum(sizes) != len(blocks):
        raise ValueError(
            f"balance {sizes} covers {sum(sizes)} blocks, but the model has {len(blocks)}, from "
            f"{blocks[0]} to {blocks[-1]}.\nMake it add up to {len(blocks)}, for example "
            f"balance={even_balance(len(blocks), len(sizes))}, or leave it out."
        )
    return sizes


def _up_to_block(name: str, blocks: Sequence[str]) -> Iterator[str]:
    """``name`` and its parents, or nothing for a part of a block: only ``balance`` moves those."""
    paths = [name, *parents(name)]
    return iter(() if any(path in blocks for path in paths) else paths)


def _parse_placement(
    model: nn.Module, blocks: Sequence[str], stages: int, placement: Placement | None
) -> dict[str, int]:
    if not isinstance(placement, Mapping | None):
        raise TypeError(
            "placement maps modules' names to stages, such as placement={'lm_head': -1}, "
            f"but it is {placement!r}."
        )
    chosen = {}
    for name, value in (placement or {}).items():
        submodule(model, name, "placement")
        if not any(_up_to_block(name, blocks)):
            raise ValueError(
                f"placement names {name!r}, which is a block or a part of one.\n"
                "Move blocks with balance."
            )
        stage = whole_number(value)
        if stage is None or not -stages <= stage < stages:
            raise ValueError(
                f"placement puts {name!r} on stage {value!r}, but the stages are 0 to {stages - 1}."
                "\nGive a stage's number, not its device; -1 is the last."
            )
        chosen[name] = stage % stages
    return chosen
