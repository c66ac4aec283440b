"""``pipe-adapter convert`` for a fairseq checkpoint."""

from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

from pipe_adapter.fairseq import keys
from pipe_adapter.fairseq.checkpoint import (
    OPTIMIZER,
    is_checkpoint,
    optimizer_for,
    with_weights_for,
)
from pipe_adapter.fairseq.keys import PipelineKeys
from pipe_adapter.fairseq.optimizer import OptimizerError
from pipe_adapter.fairseq.pickles import plain_values_allowed
from pipe_adapter.fairseq.placement import check_balance, read_numbers
from pipe_adapter.fairseq.settings import HALF_FLAGS, Settings, as_flag, flag_for
from pipe_adapter.state.torch_file import NeedsTrustError, read_torch

__all__ = ["convert", "is_checkpoint", "read"]


def read(path: Path, *, trust: bool) -> Any:
    """As ``read_torch``, but the settings in a fairseq checkpoint need no trust."""
    try:
        return read_torch(path, trust=trust)
    except NeedsTrustError:
        with plain_values_allowed():
            value = read_torch(path)
        if not is_checkpoint(value):
            raise
        return value


def convert(
    checkpoint: Mapping[str, Any], to: str, balance: list[int] | None
) -> tuple[dict[str, Any], list[str]]:
    """Return the converted checkpoint and lines that say what changed. It takes over ``cfg``."""
    settings = Settings(checkpoint)
    was_pipeline = keys.is_pipeline(checkpoint["model"])
    before = _describe(settings, was_pipeline)
    if not was_pipeline and to == "plain" and balance is None:
        raise ValueError(
            f"this fairseq checkpoint ({before}) holds no pipeline.\n"
            "To make one of it, give --balance."
        )
    if not was_pipeline:
        settings.check_crossing(to_pipeline=True)

    layout = None
    if to != "plain" or balance is not None:
        encoder, decoder = keys.layer_counts(checkpoint["model"])
        balance = balance or read_numbers(settings.get("pipeline_balance"), "--balance")
        balance = check_balance(balance, "--balance", encoder=encoder, decoder=decoder)
        slots = keys.slots_for(balance, numbered_through=to != "torch")
        layout = PipelineKeys(slots, encoder, settings.table_names())
    converted = with_weights_for(checkpoint, layout)
    notes = _carry_optimizer(checkpoint, converted, layout)

    settings.modernise()
    if balance is None:
        settings.become_ordinary()
    else:
        settings.become_pipeline(settings.arch if was_pipeline else None)
        _place(settings, balance, distinct_devices=to == "torch")
    after = _describe(settings, layout is not None)
    return converted, [f"Converted a fairseq checkpoint from {before} to {after}.", *notes]


def _place(settings: Settings, balance: list[int], *, distinct_devices: bool) -> None:
    devices = read_numbers(settings.get("pipeline_devices"), "--pipeline-devices") or []
    # torch's Pipe makes one stage of neighbours that share a device, which would change the keys.
    if len(devices) != len(balance) or (distinct_devices and len(set(devices)) < len(devices)):
        devices = list(range(len(balance)))
    settings.update(
        pipeline_balance=as_flag(balance),
        pipeline_devices=as_flag(devices),
        **dict.fromkeys(HALF_FLAGS),
    )


def _carry_optimizer(
    old: Mapping[str, Any], new: dict[str, Any], layout: PipelineKeys | None
) -> list[str]:
    if old.get(OPTIMIZER) is None:
        return []
    try:
        new[OPTIMIZER] = optimizer_for(old, layout, fused_copies=_installed_fairseq() == "0.12.2")
    except OptimizerError as error:
        del new[OPTIMIZER]
        return [f"Left out the optimizer state, as {error}. Training would start a new one."]
    settings = Settings(new)
    if settings.get("fp16") and not settings.get("memory_efficient_fp16"):
        settings.update(fp16_no_flatten_grads=True)
        return ["Converted the optimizer state. Resume with --fp16 --fp16-no-flatten-grads."]
    return ["Converted the optimizer state."]


def _installed_fairseq() -> str | None:
    try:
        return metadata.version("fairseq")
    except metadata.PackageNotFoundError:
        return None


def _describe(settings: Settings, is_pipeline: bool) -> str:
    flags = [f"--arch {settings.arch}"]
    for name in ("pipeline_balance", "pipeline_devices") if is_pipeline else ():
        if numbers := read_numbers(settings.get(name), flag_for(name)):
            flags.append(f"{flag_for(name)} {as_flag(numbers)}")
    return " ".join(flags)
