"""Read and write amounts of memory, counts and times."""

import math
import re
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

from torch import Tensor

from pipe_adapter.model.balance import as_list

Size = int | float | str
MemoryLimit = Size | Iterable[Size] | None

_UNITS = {"b": 1}
for _power, _letter in enumerate("kmgt", 1):
    _UNITS |= {f"{_letter}b": 1000**_power, f"{_letter}ib": 1024**_power}


def size_of(tensor: Tensor) -> int:
    """The bytes in a dense copy of ``tensor``."""
    return tensor.numel() * tensor.element_size()


def parse_limits(value: Size | Iterable[Size], stages: int | None) -> list[int]:
    """Return the limit in bytes for each of ``stages``, or with None as many as there are."""
    items: list[Any]
    if isinstance(value, str):
        items = value.split(",")
        if len(items) > 1 and any(item.strip().isdigit() for item in items):
            # "1,5GiB" and "1,024MiB" are more likely one number than two limits.
            raise ValueError(
                f"the memory limit {value!r} is ambiguous. Write one amount with no comma, such "
                "as '1.5GiB', or give each stage's a unit, such as '16GiB,24GiB'."
            )
    else:
        items = [value] if isinstance(value, Real) else as_list(value, "memory_limit", "['8GiB']")
    stages = stages or len(items) or 1
    if len(items) not in (1, stages):
        raise ValueError(
            f"there are {len(items)} memory limits for {stages} stage(s).\n"
            "Give one for all stages, or one for each."
        )
    return [parse_size(item) for item in items] * (stages // len(items))


def device_limits(value: MemoryLimit, devices: int) -> Sequence[float]:
    """As :func:`parse_limits`, where None is no limit."""
    return [math.inf] * devices if value is None else parse_limits(value, devices)


def parse_size(value: Any) -> int:
    """Return bytes, from a number of them or from text such as ``"40GiB"`` or ``"1.5 GB"``."""
    size = math.nan
    if isinstance(value, str):
        match = re.fullmatch(r"\s*(\d+\.?\d*(?:e\d+)?|\.\d+)\s*([a-z]*)\s*", value.lower())
        if match:
            size = float(match[1]) * _UNITS.get(match[2] or "b", math.nan)
    elif isinstance(value, Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise ValueError(
            f"{value!r} is no memory limit. Use a positive number of bytes, or text such as "
            "'40GiB'. The units are B, kB, MB, GB, TB, KiB, MiB, GiB and TiB."
        )
    return int(size)


def unit_for(size: float) -> tuple[str, int]:
    """The name and size of the unit in which ``size`` bytes read best."""
    for name in ("GiB", "MiB"):
        if size >= _UNITS[name.lower()]:
            return name, _UNITS[name.lower()]
    return "KiB", 1024


def format_size(size: float) -> str:
    name, unit = unit_for(size)
    return f"{size / unit:.2f} {name}" if size >= 1024 else f"{size:.0f} B"


def format_gib(size: float) -> str:
    """Write ``size`` in GiB, and also in a smaller unit where that is easier to read."""
    gib = size / 2**30
    return format_size(size) if gib >= 1 else f"{gib:.2g} GiB ({format_size(size)})"


def format_count(count: int) -> str:
    for suffix, unit in (("B", 10**9), ("M", 10**6), ("k", 10**3)):
        if count >= unit:
            return f"{count / unit:.1f}{suffix}"
    return str(count)
