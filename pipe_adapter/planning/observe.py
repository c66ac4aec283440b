"""Watch one trial, and sum up its memory and its work."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.planning.costs import BackwardPeak, Given, LayerCost, Taken
from pipe_adapter.planning.ledger import Block, Event, Ledger, peak, size_of
from pipe_adapter.planning.trial import Trial

Origin = tuple[int, int]
"""The ``age`` and ``slot`` of a :class:`Taken`."""


def observe(trial: Trial, origins: Sequence[Origin]) -> tuple[LayerCost, Any]:
    """Return the layer's cost, in FLOPs and with no holdings, and its (output, stashed values)."""
    ledger = Ledger()
    inputs = tree.tensors((trial.args, trial.popped))
    versions = list(map(version, inputs))
    for parameter in trial.layer.parameters():
        if parameter.requires_grad:
            parameter.grad = torch.zeros_like(parameter)
            parameter.register_post_accumulate_grad_hook(ledger.note_gradient)

    with ledger, ledger.watching_saves():
        results, root = trial.forward()
    forward, ledger.events = ledger.events, []
    forward_flops, made, saved = ledger.flops, set(ledger.alive), set(+ledger.saves)
    with ledger:
        trial.backward(root)
    backward = ledger.events

    outputs = tree.tensors(results)
    taken, given = list(map(ledger.block, inputs)), list(map(ledger.block, outputs))
    del root  # What outlives the graph too is some cache.
    cache = (made & ledger.alive).difference(given)
    inner = made.difference(given) - cache
    kept = inner | (saved & made)
    # Backward begins by making a gradient for the root, and one for each output.
    seeds = [block for kind, block in backward if kind == "made"]
    edge = {*given, *seeds[: 1 + sum(output.requires_grad for output in outputs)]}

    def backward_peak(events: list[Event]) -> BackwardPeak:
        ends = ("freed", "released")  # The trial holds the outputs for longer than a pipe does.
        return BackwardPeak(peak(events, ends, kept, cache), peak(events, ends, kept, cache | edge))

    cost = LayerCost(
        holdings=(),
        takes=_takes(inputs, taken, origins, saved),
        gives=_gives(results, given, taken, saved),
        inner=sum(block.size for block in inner),
        cache=sum(block.size for block in cache),
        forward_peak=peak(forward, ["freed"], (), cache),
        backward=backward_peak([event for event in backward if event.kind != "gradient"]),
        first_backward=backward_peak(backward),
        saves_anything=bool(saved),
        writes_input=versions != list(map(version, inputs)),
        scripted=any(isinstance(m, torch.jit.ScriptModule) for m in trial.layer.modules()),
        flops=ledger.flops,
        forward_time=max(forward_flops, 1),  # So that no layer, and no recomputation, is free.
        backward_time=ledger.flops - forward_flops,
    )
    return cost, results


def _takes(
    inputs: list[Tensor], blocks: list[Block], origins: Sequence[Origin], saved: set[Block]
) -> tuple[Taken, ...]:
    return tuple(
        Taken(*origin, size_of(tensor), tensor.requires_grad, block in saved)
        for tensor, block, origin in zip(inputs, blocks, origins, strict=True)
    )


def _gives(
    results: Any, blocks: list[Block], taken: list[Block], saved: set[Block]
) -> tuple[Given, ...]:
    storages, stashed = taken + blocks, set(map(id, tree.tensors(results[1])))
    return tuple(
        Given(storages.index(b), b.size, size_of(t), t.requires_grad, b in saved, id(t) in stashed)
        for t, b in zip(tree.tensors(results), blocks, strict=True)
    )
