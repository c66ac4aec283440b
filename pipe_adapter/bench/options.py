"""Every setting, with its check. The flags and the keys of a settings file both come from here."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipe_adapter.bench.case import MASK
from pipe_adapter.bench.documents import BadInput, unknown
from pipe_adapter.bench.workloads import WORKLOADS
from pipe_adapter.model.balance import as_list, whole_number
from pipe_adapter.model.options import CHECKPOINT_MODES
from pipe_adapter.schedules import SCHEDULES

MODELS = (*WORKLOADS, MASK)
MOST_LAYERS = 10_000

# A reader takes a JSON value or a flag's text, and the name to blame.
Reader = Callable[[Any, str], Any]


def _bad(name: str, wanted: str, value: Any) -> BadInput:
    return BadInput(f"{name} must be {wanted}, but it is {value!r}.")


def count(value: Any, name: str) -> int:
    digits = isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,18}\s*", value)
    found = whole_number(int(value) if digits else value)
    if found is None or found < 1:
        raise _bad(name, "a whole number, 1 or more", value)
    return found


def amount(value: Any, name: str) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if not isinstance(value, bool) and 0 <= float(value) < math.inf:
            return float(value)
    raise _bad(name, "a number, 0 or more", value)


def switch(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise _bad(name, "true or false", value)
    return value


def text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise _bad(name, "a string", value)
    return value


def one_of(*choices: str) -> Reader:
    def read(value: Any, name: str) -> str:
        if value not in choices:
            raise unknown(name, value, choices)
        return value

    return read


def list_of(item: Reader) -> Reader:
    """A reader of ``[1, 2]``, ``"1,2"``, or a lone ``1``."""

    def read(value: Any, name: str) -> list[Any]:
        items = as_list(value, name, "[]") if isinstance(value, str | list | tuple) else [value]
        if not items:
            raise _bad(name, "one value or more", value)
        return [item(each, name) for each in items]

    return read


def _sizes(value: Any, name: str) -> dict[str, Any]:
    """Which sizes there are depends on the model, so their values are checked later."""
    if not isinstance(value, dict):
        raise _bad(name, 'an object such as {"layers": 8}', value)
    return value


@dataclass(frozen=True)
class Option:
    read: Reader
    help: str
    default: Any = None  # None where it depends on the model or the machine.


OPTIONS = {
    "model": Option(one_of(*MODELS), f"one of {', '.join(MODELS)}", "transformer"),
    "sizes": Option(_sizes, "set one of the model's sizes, such as layers=8; may be repeated"),
    "batch": Option(count, "rows in a batch"),
    "stages": Option(count, "share the layers evenly over this many stages", 2),
    "balance": Option(list_of(count), "layers in each stage, in place of --stages"),
    "devices": Option(list_of(lambda value, _: value), "one for each stage (default: the GPUs)"),
    "chunks": Option(list_of(count), "micro-batches; each of a list is a case", [4]),
    "checkpoint": Option(one_of(*CHECKPOINT_MODES), "of rivals that name none", "except_last"),
    "schedule": Option(one_of(*SCHEDULES), "of our train_step rivals that name none", "1f1b"),
    "rng": Option(one_of("stage", "layer"), "of our rivals that name none", "stage"),
    "backward": Option(switch, "run backward too", True),
    "rivals": Option(list_of(text), "such as train-step:never,fairscale (default: all)"),
    "baseline": Option(text, "the rival that ratios are against (default: fairscale, else plain)"),
    "threads": Option(list_of(count), "thread counts to try; each rival keeps its best"),
    "warmup": Option(count, "steps before anything is measured", 1),
    "rounds": Option(count, "samples of each rival's time", 7),
    "seconds": Option(amount, "how long a sample runs, if a step is shorter", 0.2),
    "memory": Option(switch, "measure memory too", True),
    "tolerance": Option(amount, "largest relative difference that still agrees", 1e-4),
}


def read_options(given: Mapping[str, Any]) -> dict[str, Any]:
    for key in given:
        if key not in OPTIONS:
            raise unknown("key", key, OPTIONS)
    return {key: OPTIONS[key].read(value, key) for key, value in given.items()}


def read_sizes(model: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """All the model's sizes. Each must be the kind of value that its default is."""
    defaults = {"size": 512} if model == MASK else WORKLOADS[model].default_sizes()
    for name in given:
        if name not in defaults:
            raise unknown(f"{model} size", name, defaults)
    readers: dict[type, Reader] = {int: count, float: amount, tuple: list_of(count)}
    sizes = {
        name: readers[type(default)](given.get(name, default), f"the size {name}")
        for name, default in defaults.items()
    }
    for name in {"layers", "depth", "blocks"}.intersection(sizes):
        if (sum(sizes[name]) if name == "blocks" else sizes[name]) > MOST_LAYERS:
            raise _bad(f"the size {name}", f"at most {MOST_LAYERS:,} in all", sizes[name])
    return sizes
