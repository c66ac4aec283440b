"""Write a ``DistributedPipe`` as a folder that ``from_pretrained`` loads."""

import os
import shutil
from collections import ChainMap
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from pipe_adapter._utils.dtensor import whole_tensor
from pipe_adapter._utils.files import replacing
from pipe_adapter.distributed.state import RankState, require_shared
from pipe_adapter.huggingface import adapter_names, base_model, is_pretrained, weights
from pipe_adapter.huggingface.empty import base_keys, tied_keys
from pipe_adapter.huggingface.pretrained.publishing import draft_name, publish
from pipe_adapter.huggingface.pretrained.shards import describe, size_in_bytes, split_into_shards
from pipe_adapter.state.safetensors_file import write_safetensors
from pipe_adapter.state.signals import deferring_signals
from pipe_adapter.state.values import on_cpu

_CALL = "save_pretrained"


@deferring_signals()
def save_pretrained(local: RankState, folder: str | os.PathLike[str]) -> None:
    """Every rank calls this. At every moment the folder loads, with the old weights or the new."""
    path = Path(folder)
    model: Any = local.part.model
    has_adapter = model is not None and base_model(model) is not model

    def begin() -> str:
        local.part.check_loaded()
        if adapter_names(model) and not has_adapter:
            raise TypeError(
                "save_pretrained needs an adapter that peft.get_peft_model added.\n"
                "For another, use save_checkpoint(path, pipe, trainable_only=True)."
            )
        if path.is_file():
            raise FileExistsError(f"{path} is a file, but a model is a folder. Use another path.")
        return draft_name()

    def on_first_rank(work: Any) -> None:
        local.comm.gather(_CALL, lambda: None if local.comm.rank else work())

    draft = path / local.comm.gather(_CALL, begin)[0]
    try:
        on_first_rank(partial(draft.mkdir, parents=True))
        if has_adapter:
            state = _gather_adapters(local, model)
            on_first_rank(partial(weights.save_adapters, model, draft, state))
        else:
            local.comm.gather(_CALL, partial(require_shared, draft))
            on_first_rank(partial(describe, draft, model, *_write_shards(local, model, draft)))
    except BaseException:
        if local.comm.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        raise
    on_first_rank(partial(publish, draft))


def _gather_adapters(local: RankState, model: Any) -> dict[str, Any]:
    """On rank 0, the whole state dict, with values for just what peft saves."""
    whole = local.part.whole

    def wanted() -> set[str]:
        found = (
            weights.adapter_keys(model, whole, a, embeddings="auto") for a in adapter_names(model)
        )
        return set() if local.comm.rank else {key for keys in found for key in keys.values()}

    keys = local.comm.gather(_CALL, wanted)[0] | (whole.keys() - base_keys(model, whole).keys())
    parts = local.gathered(_CALL, lambda: _only(local.names.state_dict(), keys))
    return dict(ChainMap(*parts, whole))


def _only(state: Mapping[str, Any], keys: Iterable[str]) -> dict[str, Any]:
    return {key: state[key] for key in keys if key in state}


def _write_shards(local: RankState, model: Any, draft: Path) -> tuple[dict[str, Any], Any]:
    """Return the folder's index, and the model's dtype."""
    comm, whole, state = local.comm, local.part.whole, local.names.state_dict()
    own = [v.dtype for v in local.names.model.parameters() if v.is_floating_point()]
    held = comm.gather(_CALL, lambda: (set(state), own[:1]))
    tied = {key for key, source in tied_keys(model).items() if whole.get(key) is whole.get(source)}
    left = [key for key in whole if key not in tied]
    shards: dict[int, list[list[str]]] = {}
    for rank in comm.pp_ranks:
        shards[rank] = split_into_shards(
            _only(whole, (key for key in left if key in held[rank][0]))
        )
        left = [key for key in left if key not in held[rank][0]]
    before = sum(len(shards[rank]) for rank in comm.pp_ranks if rank < comm.rank)
    count = sum(map(len, shards.values()))

    def write(number: int, tensors: dict[str, Tensor]) -> dict[str, tuple[str, int]]:
        if comm.replica or not tensors:
            return {}
        name = f"model-{before + number + 1:05}-of-{count:05}.safetensors"
        tensors = on_cpu(tensors, copy_all=False)
        tensors = weights.as_saved(model, tensors) if is_pretrained(model) else tensors
        with replacing(draft / name) as file:
            write_safetensors(file, tensors, {})
        return {key: (name, size_in_bytes(tensor)) for key, tensor in tensors.items()}

    written: dict[str, tuple[str, int]] = {}
    # In rounds, since replicas that share tensors must make them whole together.
    for number in range(max(map(len, shards.values()))):
        keys = shards[comm.rank][number] if number < len(shards[comm.rank]) else []
        with comm.communicating():
            tensors = {key: whole_tensor(state[key]) for key in keys}
        written |= ChainMap(*comm.gather(_CALL, partial(write, number, tensors)).values())
        del tensors
    index = {
        "metadata": {"total_size": sum(size for _, size in written.values())},
        "weight_map": {key: name for key, (name, _) in sorted(written.items())},
    }
    return index, next((dtype for rank in comm.pp_ranks for dtype in held[rank][1]), None)
