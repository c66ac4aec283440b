"""Write a ``DistributedPipe`` as a folder that ``from_pretrained`` loads."""

import json
import os
import re
import shutil
import uuid
from collections import ChainMap
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from pipe_adapter._utils.files import replacing
from pipe_adapter.blocks.huggingface import base_model, is_pretrained, weights
from pipe_adapter.blocks.huggingface.empty import base_keys, tied_keys
from pipe_adapter.distributed import DistributedPipe
from pipe_adapter.state.pretrained.files import INDEX, WEIGHTS
from pipe_adapter.state.ranks import RankState, require_shared, whole_tensor
from pipe_adapter.state.safetensors_file import write_safetensors
from pipe_adapter.state.values import on_cpu

_CALL = "save_pretrained"
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")
_SMALLEST_SHARD, _LARGEST_SHARD = 32 * 10**6, 5 * 10**9
_BLOCK = re.compile(r"(.*?\.)?\d+\.")


def save_pretrained(pipe: DistributedPipe, folder: str | os.PathLike[str]) -> None:
    """Every rank calls this. The folder's old weights stay until all the new ones are written."""
    local, path = RankState(pipe), Path(folder)
    model: Any = local.part.model
    has_adapter = model is not None and base_model(model) is not model

    def begin() -> str:
        local.part.check_loaded()
        if getattr(model, "peft_config", None) and not has_adapter:
            raise TypeError(
                "save_pretrained needs an adapter that peft.get_peft_model added.\n"
                "For another, use save_checkpoint(path, pipe, trainable_only=True)."
            )
        if path.is_file():
            raise FileExistsError(f"{path} is a file, but a model is a folder. Use another path.")
        return f".draft-{uuid.uuid4().hex[:16]}"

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
            on_first_rank(partial(_describe, draft, model, *_write_shards(local, model, draft)))
        on_first_rank(partial(_publish, draft))
    except BaseException:
        if local.comm.rank == 0:
            shutil.rmtree(draft, ignore_errors=True)
        raise


def _gather_adapters(local: RankState, model: Any) -> dict[str, Any]:
    """On rank 0, the whole state dict, with values for just what peft saves."""
    whole = local.part.whole

    def wanted() -> set[str]:
        found = (
            weights.adapter_keys(model, whole, a, embeddings="auto") for a in model.peft_config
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
        shards[rank] = _shards(_only(whole, (key for key in left if key in held[rank][0])))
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
        return {key: (name, _size(tensor)) for key, tensor in tensors.items()}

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


def _shards(state: Mapping[str, Any]) -> list[list[str]]:
    """Share a rank's keys out over files. A file may be copied in memory, so each is small."""

    def group(key: str) -> str:  # transformers may join the tensors of a block, or of neighbours.
        return block[0] if (block := _BLOCK.match(key)) else key.rsplit(".", 2)[0]

    limit = min(max(sum(map(_size, state.values())) // 8, _SMALLEST_SHARD), _LARGEST_SHARD)
    shards: list[list[str]] = []
    room = 0
    for _, members in groupby(state, group):
        keys = list(members)
        size = sum(_size(state[key]) for key in keys)
        if size > room or not shards:
            shards.append([])
            room = limit
        shards[-1] += keys
        room -= size
    return shards


def _size(value: Any) -> int:
    return value.numel() * value.element_size() if isinstance(value, Tensor) else 0


def _describe(draft: Path, model: Any, index: Mapping[str, Any], dtype: Any) -> None:
    (draft / INDEX).write_text(json.dumps(index, indent=2) + "\n", "utf-8")
    if is_pretrained(model):
        weights.save_configuration(model, draft, dtype)


def _publish(draft: Path) -> None:
    """The index goes first and comes last, so that no kill leaves old and new shards as a model."""
    folder = draft.parent
    if (draft / INDEX).exists():
        shards = [file for file in folder.iterdir() if _SHARD.fullmatch(file.name)]
        for old in (folder / INDEX, folder / WEIGHTS, *shards):
            old.unlink(missing_ok=True)
    for file in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda f: f.name == INDEX):
        target = folder / file.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        if not (target.name == "README.md" and target.exists()):  # peft's blank model card.
            file.replace(target)
    shutil.rmtree(draft)
