"""Load this rank's part of a whole model's state dict."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from pipe_adapter.distributed.share import Share
from pipe_adapter.distributed.ties import is_sharded
from pipe_adapter.keys.renaming import metadata_of, with_metadata


def own_entries(state_dict: Mapping[str, Any], share: Share) -> OrderedDict[str, Any]:
    """The entries of a plain state dict that are for this rank, sharded as its tensors are."""
    live = share.layers.state_dict(keep_vars=True)
    entries = {key: value for key, value in state_dict.items() if share.holds(key)}
    for tie in share.ties:
        # As in the plain model, a tied tensor ends up with the value under its last name.
        if given := [name for name in tie.names if name in state_dict]:
            entries.update(
                {name: state_dict[given[-1]] for name in tie.local_names if name in live}
            )
    sharded = {key: sharded_like(live.get(key), value) for key, value in entries.items()}
    return with_metadata(sharded, metadata_of(state_dict))


def sharded_like(model: Any, value: Any) -> Any:
    """This rank's shard of the whole tensor ``value``, if ``model`` is a DTensor of its shape."""
    whole = isinstance(value, Tensor) and not is_sharded(value)
    if not (whole and is_sharded(model) and value.shape == model.shape):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(
        value.detach(), model.device_mesh, model.placements, src_data_rank=None
    )
