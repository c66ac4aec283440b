"""Read a ``balance`` and check it against a model."""

import operator
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from itertools import accumulate, pairwise
from typing import Any, TypeVar

T = TypeVar("T")
Balance = Iterable[int] | str

PLAN_HINT = "pipe_adapter.plan(module, sample, stages=...) works out a balance for you."


def as_list(value: Any, what: str, example: str) -> list[Any]:
    """List the items of a sequence, an array, or a flag's text such as ``"[2, 2]"``."""
    if isinstance(value, str):
        text = value.strip()
        if text[:1] + text[-1:] in ("[]", "()"):
            text = text[1:-1].strip()
        words = re.split(r"\s*,\s*|\s+", text.removesuffix(",").strip()) if text else []
        return [int(w) if re.fullmatch(r"[+-]?\d+", w) else w.strip("'\"") for w in words]
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, Iterable) or isinstance(items, Mapping | Set | bytes):
        raise TypeError(
            f"{what} must be a list with one entry per stage, such as {what}={example}, "
            f"but it is {value!r}."
        )
    return list(items)


def whole_number(value: Any) -> int | None:
    """Return ``value`` as an int, or None if it is a float, a bool or no number at all."""
    if isinstance(value, bool):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def even_balance(layers: int, stages: int) -> list[int]:
    """Share the layers out as evenly as can be, over at most ``stages`` stages."""
    stages = max(1, min(stages, layers))
    size, extra = divmod(layers, stages)
    return [size + (stage < extra) for stage in range(stages)]


def parse_balance(balance: Balance, layers: int | None = None) -> list[int]:
    """Return ``balance`` as a list of ints that add up to ``layers``, where that is known."""
    items = as_list(balance, "balance", "[2, 2]")
    sizes = [size for size in map(whole_number, items) if size is not None]
    example = [2, 2] if layers is None else even_balance(layers, len(items))
    if len(sizes) != len(items):
        raise TypeError(
            f"balance counts layers, so it must hold whole numbers, but it is {balance!r}.\n"
            f"Use ints, for example balance={example}."
        )
    if not sizes or min(sizes) < 1:
        raise ValueError(
            f"balance {sizes} needs at least one stage, and at least 1 layer in every stage.\n"
            f"Use for example balance={example}. {PLAN_HINT}"
        )
    if layers is not None and sum(sizes) != layers:
        raise ValueError(
            f"balance {sizes} covers {sum(sizes)} layers, but the module has {layers}.\n"
            f"Make it add up to {layers}, for example balance={example}. {PLAN_HINT}"
        )
    return sizes


def cut(items: Sequence[T], balance: Sequence[int]) -> list[Sequence[T]]:
    """Cut ``items`` into consecutive runs whose lengths are ``balance``."""
    return [items[start:stop] for start, stop in pairwise(accumulate(balance, initial=0))]
