"""What the user saves beside a model, of which each rank may have its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils.errors import warn
from pipe_adapter.state.entries import EXTRA
from pipe_adapter.state.folder import Generation
from pipe_adapter.state.values import encode


def extra_entry(encoded: list[Any]) -> dict[str, Any]:
    """The index's entry for what each rank gave, if any gave something."""
    return {EXTRA: encoded} if any(each is not None for each in encoded) else {}


def read_extra(
    generation: Generation, index: Mapping[str, Any], rank: int = 0, ranks: int = 1
) -> Any:
    """What this rank saved; or the first rank's, if it saved none or the ranks have changed."""
    if not (saved := index.get(EXTRA)):
        return None
    own = saved[rank] if len(saved) == ranks else None
    wanted = [each for each in saved if each is not None] if own is None else [own]
    first, *others = generation.read({EXTRA: wanted}, [EXTRA])[EXTRA]
    if not all(_same(first, other) for other in others):
        warn(
            f"The {len(saved)} ranks that saved this checkpoint gave different values as extra=, "
            f"and this process is not one of them, so it gets the first rank's."
        )
    return first


def _same(one: Any, other: Any) -> bool:
    ours: dict[str, Tensor] = {}
    theirs: dict[str, Tensor] = {}
    alike = encode(one, EXTRA, ours) == encode(other, EXTRA, theirs)
    return alike and all(map(torch.equal, ours.values(), theirs.values()))
