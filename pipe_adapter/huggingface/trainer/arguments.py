"""Check a ``PipelineTrainer``'s arguments, before anything changes the model."""

import inspect
import os
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from torch import nn
from transformers import TrainingArguments
from transformers.training_args import ParallelMode

from pipe_adapter.blocks.api import apply_pipeline
from pipe_adapter.distributed import DistributedPipe
from pipe_adapter.distributed.layout import stages_per_rank
from pipe_adapter.distributed.stale import refuse_save_pretrained
from pipe_adapter.huggingface import base_model
from pipe_adapter.huggingface.pretrained.files import is_pretrained_folder
from pipe_adapter.model.balance import parse_balance
from pipe_adapter.model.layers import Pipeline
from pipe_adapter.model.options import parse_count

_SHARD = "Use pipeline={'data_parallel': 2, 'shard': True} under torchrun."
_LEAVE_OUT = "Leave it out."

# Fields of TrainingArguments that must not be set, each with what to do instead.
_NEVER = {
    "deepspeed": _SHARD,
    "fsdp": _SHARD,
    "parallelism_config": "Use pipeline={'data_parallel': 2} under torchrun.",
    "torch_compile": "Leave it out, and compile the model's blocks yourself.",
    "use_liger_kernel": "Apply the kernels to the model before you build the trainer.",
    "debug": _LEAVE_OUT,
}
_NOT_ON_RANKS = {
    "fp16": "Use bf16=True.",
    "fp16_full_eval": "Cast the model before you build the trainer.",
    "bf16_full_eval": "Cast the model before you build the trainer.",
    "auto_find_batch_size": "Leave it out, and raise pipeline['chunks'] to save memory.",
    "save_on_each_node": "Give all ranks one output_dir, on a file system that they share.",
    "enable_jit_checkpoint": "Use save_steps.",
    "eval_use_gather_object": _LEAVE_OUT,
    "ddp_bucket_cap_mb": _LEAVE_OUT,
    "ddp_static_graph": _LEAVE_OUT,
}


def runs_on_ranks(args: TrainingArguments) -> bool:
    """Whether this process is one of ``torchrun``'s."""
    if "LOCAL_RANK" in os.environ and args.device.type == "cpu" and not args.use_cpu:
        # Without a GPU, accelerate starts a process group only if it is told to use the CPU.
        args.use_cpu = True
        del args._setup_devices  # It is a cached property, and reading it starts the group.
        args._setup_devices  # noqa: B018
    return args.parallel_mode == ParallelMode.DISTRIBUTED


def check_model(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(
            "PipelineTrainer places the model when it is built, so it needs model=, and cannot "
            "use model_init or hyperparameter_search.\nBuild a model and a trainer for each run."
        )
    if isinstance(model, Pipeline | DistributedPipe | nn.parallel.DistributedDataParallel):
        raise TypeError(
            f"PipelineTrainer builds the pipeline itself, but the model is a "
            f"{type(model).__name__}.\nPass the plain model, with the keywords in pipeline=."
        )
    if vars(model).get("save_pretrained") is refuse_save_pretrained:
        raise ValueError(
            "The model is part of another DistributedPipe, so this rank has only some of its "
            "weights.\nCall save_model on the first trainer, and build a model from that folder."
        )


def check_arguments(args: TrainingArguments, *, on_ranks: bool, replicas: int) -> None:
    """Raise for the first of the training arguments that a pipeline cannot honour."""
    for setting, fix in _unsupported(args, on_ranks, replicas):
        where = " under torchrun" if on_ranks else ""
        raise ValueError(f"PipelineTrainer cannot honour {setting}{where}.\n{fix}")


def _unsupported(args: Any, on_ranks: bool, replicas: int) -> Iterator[tuple[str, str]]:
    for name, fix in (_NEVER | _NOT_ON_RANKS if on_ranks else _NEVER).items():
        if value := getattr(args, name, None):
            yield f"{name}={value!r}", fix
    optimizer = getattr(args.optim, "value", args.optim)
    steps_in_backward = optimizer.endswith(("lomo", "layerwise"))
    if steps_in_backward or (on_ranks and optimizer.startswith(("galore", "apollo"))):
        yield f"optim={optimizer!r}", "Choose another optimizer, such as 'adamw_torch'."
    if on_ranks and args.train_sampling_strategy == "batch_rebalance":
        yield "train_sampling_strategy='batch_rebalance'", "Use 'group_by_length'."
    if replicas > 1:
        for name in ("average_tokens_across_devices", "ddp_broadcast_buffers"):
            if getattr(args, name) is False:
                yield f"{name}=False", _LEAVE_OUT
        if args.accelerator_config.split_batches:
            yield "split_batches=True", "Make per_device_train_batch_size a replica's batch."


def pipeline_keywords(pipeline: Any, args: TrainingArguments, *, on_ranks: bool) -> dict[str, Any]:
    """The keywords for ``DistributedPipe`` or ``apply_pipeline``, with the same defaults."""
    if not isinstance(pipeline, Mapping | None):
        raise TypeError(
            f"pipeline must be a dict, such as {{'chunks': 8}}, but it is {pipeline!r}."
        )
    keywords = dict(pipeline or {})
    replicas = parse_count(keywords.pop("data_parallel", 1), "data_parallel")
    if on_ranks:
        keywords["data_parallel"] = replicas
    elif replicas > 1:
        raise ValueError(
            f"pipeline has data_parallel={replicas}, but there is only one process.\nStart the "
            "script with torchrun --nproc-per-node STAGES_TIMES_REPLICAS, or leave that key out."
        )
    else:
        keywords.pop("shard", None)  # With one replica there is nothing to shard over.
    function: Any = DistributedPipe if on_ranks else apply_pipeline
    known = list(inspect.signature(function).parameters)[1:]
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(
            f"pipeline has the key {unknown[0]!r}, which {function.__name__} does not take.\n"
            f"Its keywords are {', '.join(known)}."
        )
    if on_ranks:
        width = max(1, args.world_size // replicas)
        stages = width * stages_per_rank(keywords.get("schedule", "1f1b"))
        keywords.setdefault("checkpoint", "never")
        if keywords.get("chunks") is None:
            keywords["chunks"] = 2 * stages if stages > 1 else 1
    if args.use_cpu and keywords.get("devices") is None:
        balance = keywords.get("balance")
        stages = 1 if balance is None else len(parse_balance(balance))
        keywords["devices"] = ["cpu"] * (args.world_size if on_ranks else stages)
    return keywords


def folder_to_fill_from(model: nn.Module) -> Path | None:
    """The folder with the weights of a model on the meta device; None for a model with values."""
    if not any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        return None
    config = getattr(base_model(model), "config", None)
    name = getattr(config, "name_or_path", "")
    if name and not Path(name).exists():
        from huggingface_hub import snapshot_download

        revision = getattr(config, "_commit_hash", None)
        files = ["*.json", "model*.safetensors"]
        name = snapshot_download(name, revision=revision, allow_patterns=files)
    if not (name and is_pretrained_folder(Path(name))):
        raise ValueError(
            f"The model is on the meta device, and its config.name_or_path, {name!r}, is no folder "
            "with weights.\nBuild it from AutoConfig.from_pretrained(folder), or give it values."
        )
    return Path(name)
