"""The schedules by name, and the devices that each one needs."""

import functools
from collections.abc import Hashable, Sequence
from typing import TypeVar

from pipe_adapter.schedules import orders
from pipe_adapter.schedules.actions import Schedule

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zero_bubble_v")
SPLIT_BACKWARD = ("zero_bubble", "zero_bubble_v")
"""The schedules that have ``"weights"`` actions."""
BREADTH_FIRST = "breadth_first"
"""The schedule of ``offload=True``, which is no choice of the user's. It suits any devices."""

_Device = TypeVar("_Device", bound=Hashable)


def forward(name: str, stages: int, microbatches: int) -> Schedule:
    """The actions of a call."""
    if name == BREADTH_FIRST:
        return orders.breadth_first(stages, microbatches, backward=False)
    return orders.forward_only(stages, microbatches)


@functools.lru_cache(maxsize=64)
def training(name: str, devices: tuple[Hashable, ...], microbatches: int) -> Schedule:
    """The actions of a training step. ``devices`` has each stage's device."""
    if name == BREADTH_FIRST:
        return orders.breadth_first(len(devices), microbatches, backward=True)
    check(name, devices)
    stages, width = len(devices), len(set(devices))
    if name == "gpipe":
        return orders.gpipe(stages, microbatches)
    if name == "1f1b":
        return orders.one_forward_one_backward(stages, microbatches)
    if name == "zero_bubble_v" and width > 1:
        return orders.v_shaped(width, microbatches)
    return orders.looped(stages, width, microbatches, split=name in SPLIT_BACKWARD)


def layout(name: str, devices: Sequence[_Device], stages_each: int) -> list[_Device]:
    """Each stage's device, when schedule ``name`` puts ``stages_each`` stages on every device."""
    turn = -1 if name == "zero_bubble_v" else 1
    return [device for lap in range(stages_each) for device in devices[:: turn**lap]]


def check(name: str, devices: Sequence[Hashable]) -> None:
    """Raise unless ``name`` is a schedule that can run stages on these ``devices``.

    One device suits every schedule, so that a program for several GPUs also runs without any.
    """
    if not isinstance(name, str) or name not in SCHEDULES:
        names = ", ".join(map(repr, SCHEDULES))
        raise ValueError(f"schedule must be one of {names}, not {name!r}.")
    if _suits(name, devices):
        return
    distinct = list(dict.fromkeys(devices))
    if name == "zero_bubble_v":
        rule = "two stages on each device, down the devices and back up"
        example = layout(name, distinct, 2)
    else:
        rule = "as many stages on each device, dealt out in turn"
        example = layout(name, distinct, -(-len(devices) // len(distinct)))
    recut = f" and a balance of {len(example)} stages" if len(example) != len(devices) else ""
    others = " or ".join(repr(other) for other in SCHEDULES if _suits(other, devices))
    raise ValueError(
        f"schedule={name!r} needs {rule}, but the stages are on {_show(devices)}.\n"
        f"Use devices={_show(example)}{recut}, or keep these devices with schedule={others}."
    )


def _suits(name: str, devices: Sequence[Hashable]) -> bool:
    distinct = list(dict.fromkeys(devices))
    if name in ("gpipe", "1f1b") or len(distinct) <= 1:
        return True
    stages_each = 2 if name == "zero_bubble_v" else len(devices) // len(distinct)
    return list(devices) == layout(name, distinct, stages_each)


def _show(devices: Sequence[Hashable]) -> str:
    return repr([device if isinstance(device, int) else str(device) for device in devices])
