"""Give each of a model's modules a stage. Nothing here changes the model or needs its weights."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from torch import nn

from pipe_adapter.blocks import huggingface
from pipe_adapter.blocks.finding import parents, submodule
from pipe_adapter.split.balance import Balance, as_list, even_balance, parse_balance, whole_number

Placement = Mapping[str, int]


def nearest_blocks(model: nn.Module, blocks: Sequence[str]) -> dict[str, int]:
    """For the name of every module, the index of the block that it goes with.

    That is the block that holds it, or else the last one registered before it. What comes before
    all blocks goes with the first, and a language model's head with the last.
    """
    index_of = {name: index for index, name in enumerate(blocks)}
    head = huggingface.output_embeddings(model)
    nearest: dict[str, int] = {}
    latest = 0
    for name, module in model.named_modules(remove_duplicate=False):
        latest = index_of.get(name, latest)
        in_block = any(path in index_of for path in (name, *parents(name)))
        if head is not None and module is head and not in_block:
            inside = head.named_modules(prefix=name, remove_duplicate=False)
            nearest.update((path, len(blocks) - 1) for path, _ in inside)
        nearest.setdefault(name, latest)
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
    """Share the parameters evenly over ``stages``, counting the embeddings and the head."""
    if stages > len(blocks):
        raise ValueError(
            f"{stages} stages need {stages} blocks, but the model has {len(blocks)}.\n"
            "Use fewer devices, or name smaller modules with blocks=."
        )
    held: list[dict[int, int]] = [{} for _ in blocks]
    for name, index in nearest_blocks(model, blocks).items():
        for parameter in model.get_submodule(name).parameters(recurse=False):
            held[index][id(parameter)] = 0 if nn.parameter.is_lazy(parameter) else parameter.numel()
    sums = list(accumulate((1 + sum(sizes.values()) for sizes in held), initial=0))
    cuts = [0]
    for left in range(stages, 1, -1):
        goal = sums[cuts[-1]] + (sums[-1] - sums[cuts[-1]]) / left
        stops = range(cuts[-1] + 1, len(blocks) - left + 2)
        cuts.append(min((abs(sums[stop] - goal), stop) for stop in stops)[1])
    return [stop - start for start, stop in pairwise([*cuts, len(blocks)])]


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
