"""Convert all that a fairseq checkpoint keeps by key or by parameter."""

from collections.abc import Mapping
from typing import Any

from pipe_adapter.fairseq import keys, optimizer
from pipe_adapter.fairseq.keys import PipelineKeys
from pipe_adapter.fairseq.settings import Settings
from pipe_adapter.keys.renaming import some

OPTIMIZER = "last_optimizer_state"
_AVERAGES = ("ema", "ema_fp32_params")


def is_checkpoint(value: Any) -> bool:
    """Whether ``value`` is what fairseq's trainer saves."""
    return (
        isinstance(value, Mapping)
        and isinstance(value.get("model"), Mapping)
        and "optimizer_history" in value
        and ("cfg" in value or "args" in value)
    )


def with_weights_for(checkpoint: Mapping[str, Any], layout: PipelineKeys | None) -> dict[str, Any]:
    """Return the checkpoint with its weights and their moving averages converted."""
    if keys.is_pipeline(checkpoint["model"]) != (layout is not None):
        Settings(checkpoint).check_crossing(to_pipeline=layout is not None)
    weights = keys.convert_weights(checkpoint["model"], layout)
    if strays := [key for key in weights if keys.is_pipeline([key]) != (layout is not None)]:
        raise ValueError(
            f"the model has no place for the checkpoint's {some(strays)}.\n"
            "Give it the layers and options that the checkpoint was trained with."
        )
    converted = {**checkpoint, "model": weights}
    if extra := checkpoint.get("extra_state"):
        averages = {
            key: keys.convert_weights(extra[key], layout) for key in _AVERAGES if key in extra
        }
        converted["extra_state"] = {**extra, **averages}
    return converted


def optimizer_for(
    checkpoint: Mapping[str, Any], layout: PipelineKeys | None, *, fused_copies: bool
) -> dict[str, Any]:
    """Return the checkpoint's optimizer state for the model with ``layout``.

    ``fused_copies`` says that the ordinary model is that of fairseq 0.12.2.
    """
    weights, tied = checkpoint["model"], Settings(checkpoint).tied_tables
    origins = keys.key_map(weights, layout)
    names = optimizer.parameter_names(origins, tied)
    if layout is None and fused_copies:
        names = optimizer.with_fused_copies(names)
    return optimizer.convert_optimizer(
        checkpoint[OPTIMIZER],
        old={name: weights[name] for name in optimizer.parameter_names(weights, tied)},
        new={name: origins.get(name) for name in names},
        criterion_has_parameters=bool(checkpoint.get("criterion")),
    )
