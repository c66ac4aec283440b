"""Choose which layers of one device to recompute."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipe_adapter.planning.costs import LayerCost
from pipe_adapter.planning.memory import DeviceModel, Memory

_TRIES = 8


class _Choice(NamedTuple):
    recomputed: frozenset[int]
    memory: Memory


def choose(device: DeviceModel, kinds: Sequence[int], limit: float) -> _Choice:
    """Layers that bring the device under ``limit``, none of which could be left out.

    If none do, it returns the choice that comes nearest. Equal costs have equal ``kinds``.
    """
    tried = []
    for layers in _growing_lists(device.costs):
        tried.append(_Choice(frozenset(layers), device.memory(frozenset(layers))))
        if tried[-1].memory.peak <= limit:
            return _thinned(device, tried[-1], layers, kinds, limit)
    return min(tried, key=lambda choice: choice.memory.peak)


def _growing_lists(costs: Sequence[LayerCost]) -> Iterator[list[int]]:
    """Ever more layers, beginning with those that free the most memory for their time."""
    yield []
    if any(cost.scripted for cost in costs):  # The engine then recomputes nothing in the stage.
        return
    if not any(cost.saves_anything for cost in costs):  # As in inference.
        return
    gains = {i: c.saved - c.pinned - c.input_size for i, c in enumerate(costs) if c.recomputable}
    # An earlier layer comes first among equals, since its activations wait the longest.
    order = sorted(
        (index for index, gain in gains.items() if gain > 0),
        key=lambda index: costs[index].forward_time / gains[index],
    )
    stride = len(order) // _TRIES + 1
    for count in range(stride, len(order), stride):
        yield order[:count]
    # With one micro-batch in flight, the last layer's activations are needed again at once.
    last = max(gains, default=None)
    yield [index for index in order if index != last]
    yield order


def _thinned(
    device: DeviceModel, choice: _Choice, order: list[int], kinds: Sequence[int], limit: float
) -> _Choice:
    """Keep the activations of as many layers as the limit allows, dearest first."""
    refused = set()
    for index in reversed(order):
        # If a layer's activations do not fit, an earlier one's in the same setting will not.
        near = range(max(index - 1, 0), min(index + 2, len(kinds)))
        setting = tuple((at - index, kinds[at], at in choice.recomputed) for at in near)
        if setting in refused:
            continue
        fewer = choice.recomputed - {index}
        if (memory := device.memory(fewer)).peak <= limit:
            choice = _Choice(fewer, memory)
        else:
            refused.add(setting)
    return choice
