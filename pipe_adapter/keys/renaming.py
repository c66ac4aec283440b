"""Rename the keys of a state dict, and keep its ``_metadata`` in step.

``_metadata`` is an attribute that torch gives every state dict. It has an entry for each module,
with or without parameters, and holds the version that the module's loading code is told.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, TypeVar

T = TypeVar("T")

# Old path -> new path. A path names a module, and has no trailing dot.
Moves = Mapping[str, str]

# The old Pipes' deferred batch norm adds up a batch in these. They are zero between batches.
_SUMS = ("sum", "sum_squares")


def join(*paths: str) -> str:
    """Join module paths. The root's is empty."""
    return ".".join(filter(None, paths))


def moved(key: str, moves: Moves) -> str | None:
    """Return ``key`` with its longest listed path replaced, or None if it lies under none."""
    path = key
    while path and path not in moves:
        path = path.rpartition(".")[0]
    return moves[path] + key[len(path) :] if path else None


def under(entries: Mapping[str, T], prefix: str) -> dict[str, T]:
    """Return the entries whose keys start with ``prefix``, without it."""
    return {key[len(prefix) :]: value for key, value in entries.items() if key.startswith(prefix)}


def tagged(prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Undo :func:`under`."""
    return {prefix + key: value for key, value in entries.items()}


def metadata_of(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    return getattr(state_dict, "_metadata", None) or {}


def with_metadata(entries: Mapping[str, T], metadata: Mapping[str, Any]) -> OrderedDict[str, T]:
    """Return a new state dict. It has no ``_metadata`` if ``metadata`` is empty."""
    state_dict = OrderedDict(entries)
    if metadata:
        state_dict._metadata = OrderedDict(metadata)  # type: ignore[attr-defined]
    return state_dict


def renamed(
    entries: Mapping[str, T], prefix: str, rename: Callable[[str], str | None]
) -> dict[str, T]:
    """Apply ``rename`` to what follows ``prefix`` in each key. None drops the entry."""
    result: dict[str, T] = {}
    origins: dict[str, str] = {}
    for old, value in entries.items():
        new = old
        if old and old.startswith(prefix):
            tail = rename(old[len(prefix) :])
            if tail is None:
                continue
            new = prefix + tail
        if origins.setdefault(new, old) != old:
            raise ValueError(
                f'the state dict has both "{origins[new]}" and "{old}", which are two names for '
                f'"{new}".\nRemove one of them.'
            )
        result[new] = value
    return result


def deferred_sums(keys: Collection[str]) -> dict[str, str]:
    """Map the extra buffers of each old deferred batch norm to the key of its running mean."""
    sums: dict[str, str] = {}
    for key in keys:
        if key.rpartition(".")[2] == "running_mean":
            extras = [key.removesuffix("running_mean") + name for name in _SUMS]
            if all(extra in keys for extra in extras):
                sums.update(dict.fromkeys(extras, key))
    return sums


def match_deferred_sums(state_dict: dict[str, Any], wanted: Collection[str]) -> None:
    """Drop or add those buffers in place, to suit a module whose keys are ``wanted``."""
    for key, mean in deferred_sums(state_dict).items():
        if mean in wanted and key not in wanted:
            del state_dict[key]
    for key, mean in deferred_sums(wanted).items():
        if mean in state_dict and key not in state_dict:
            state_dict[key] = state_dict[mean].new_zeros(state_dict[mean].shape)


def some(names: Iterable[str], limit: int = 5) -> str:
    """Quote the first few names for an error message."""
    quoted = [f'"{name}"' for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + more
