"""Load this rank's part of a whole model's state dict."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from pipe_adapter._utils.dtensor import sharded_like
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.keys.layouts import Outline
from pipe_adapter.keys.renaming import metadata_of, moved, some, with_metadata


def load_state_dict(
    pipe: nn.Module,
    part: ModelPart,
    outline: Outline | None,
    state_dict: Mapping[str, Any],
    strict: bool,
) -> Any:
    """With the ``outline`` of an ``nn.Sequential``, the keys may be those of any old Pipe."""

    def load() -> Any:
        plain = outline.adopt(state_dict) if outline else state_dict
        result = nn.Module.load_state_dict(pipe, own_entries(plain, part), strict)
        strays = [key for key in plain if outline and moved(key, outline.to_own) is None]
        if strays and strict:
            raise RuntimeError(f"Unexpected key(s) in state_dict: {some(strays)}.")
        part.unloaded.intersection_update(result.missing_keys)
        return result.missing_keys, [*result.unexpected_keys, *strays], type(result)

    found = part.comm.gather("load_state_dict", load, everywhere=False)
    missing, unexpected, kinds = zip(*found.values(), strict=True)
    return kinds[0](_merged(missing), _merged(unexpected))


def _merged(lists: Iterable[list[str]]) -> list[str]:
    return list(dict.fromkeys(key for keys in lists for key in keys))


def own_entries(state_dict: Mapping[str, Any], part: ModelPart) -> OrderedDict[str, Any]:
    """The entries of a plain state dict that are for this rank, sharded as its tensors are."""
    live = part.module.state_dict(keep_vars=True)
    entries = {key: value for key, value in state_dict.items() if part.holds(key)}
    for tie in part.ties:
        # As in the plain model, a tied tensor ends up with the value under its last name.
        if given := [name for name in tie.names if name in state_dict]:
            entries.update(
                {name: state_dict[given[-1]] for name in tie.local_names if name in live}
            )
    sharded = {key: sharded_like(live.get(key), value) for key, value in entries.items()}
    return with_metadata(sharded, metadata_of(state_dict))
