"""A label names a rival, and settings of its own: ``train-step:never:schedule=gpipe``."""

from dataclasses import replace
from typing import Any

from pipe_adapter.bench.case import PER_RIVAL, Case
from pipe_adapter.bench.documents import BadInput, unknown
from pipe_adapter.bench.options import OPTIONS
from pipe_adapter.bench.rivals import Rival, rivals_for


def parse_label(model: str, label: str) -> tuple[str, dict[str, Any]]:
    """The rival's name and its own settings. A word with no ``=`` is a checkpoint mode."""
    name, *words = label.split(":")
    rivals = rivals_for(model)
    if name not in rivals:
        raise unknown(f"{model} rival", name, rivals)
    own = {}
    for word in words:
        key, value = word.split("=", 1) if "=" in word else ("checkpoint", word)
        if key not in PER_RIVAL:
            raise unknown(f"setting for {name}", key, PER_RIVAL)
        what = "checkpoint mode" if key == "checkpoint" else key
        if key not in rivals[name].takes:
            raise BadInput(f"the rival {name} has no {what}.\nLeave ':{word}' out of {label!r}.")
        own[key] = OPTIONS[key].read(value, f"{what} for {name}")
    return name, own


def find_rival(case: Case, label: str) -> tuple[Rival, Case]:
    """The rival, and the case as it runs it. Settings that it lacks have their defaults."""
    name, own = parse_label(case.model, label)
    rival = rivals_for(case.model)[name]
    lacking = {key: OPTIONS[key].default for key in PER_RIVAL if key not in rival.takes}
    return rival, replace(case, **lacking, **own)


def full_label(case: Case, label: str) -> str:
    """Spell out the checkpoint mode, and each other setting unless it is the default throughout."""
    rival, own = find_rival(case, label)
    words = [label.partition(":")[0]]
    for key in rival.takes:
        value = getattr(own, key)
        if key == "checkpoint":
            words.append(value)
        elif {value, getattr(case, key)} != {OPTIONS[key].default}:
            words.append(f"{key}={value}")
    return ":".join(words)


def labels(case: Case) -> list[str]:
    """The case's rivals, each once and in full."""
    return list(dict.fromkeys(full_label(case, label) for label in case.rivals))
