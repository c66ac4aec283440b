"""Fixes to how fairseq reads a checkpoint."""

import pickle
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from fairseq import checkpoint_utils
from fairseq.models.transformer import TransformerModel

from pipe_adapter._utils.errors import add_note
from pipe_adapter.compat.imports import replace
from pipe_adapter.fairseq import keys
from pipe_adapter.fairseq.checkpoint import OPTIMIZER, optimizer_for, with_weights_for
from pipe_adapter.fairseq.model import is_pipeline_model
from pipe_adapter.fairseq.optimizer import OptimizerError
from pipe_adapter.fairseq.patching import Original
from pipe_adapter.fairseq.pickles import plain_values_allowed
from pipe_adapter.fairseq.settings import Settings, is_ordinary_arch, is_pipeline_arch


def allow_saved_settings(original: Original, path: str, *args: Any, **kwargs: Any) -> Any:
    """Since 2.6, ``torch.load`` refuses the ``Namespace`` that is in every checkpoint."""
    try:
        with plain_values_allowed():
            return original(path, *args, **kwargs)
    except pickle.UnpicklingError as error:
        add_note(error, f"If you trust {path}, set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1 to load it.")
        raise


def build_the_model_asked_for(
    original: Original,
    path: str,
    arg_overrides: Mapping[str, Any] | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """fairseq builds the architecture that was saved, whatever the flags or ``arch`` say."""
    overrides = arg_overrides or {}
    arch = overrides.get("_name") or overrides.get("arch")
    if not (is_pipeline_arch(arch) or is_ordinary_arch(arch)):
        arch = None
    if arch is None and not overrides.get("pipeline_model_parallel"):
        return original(path, arg_overrides, *args, **kwargs)

    # fairseq would give the name to the task and the criterion too.
    rest = {key: value for key, value in overrides.items() if arch is None or value != arch}
    checkpoint = original(path, rest, *args, **kwargs)
    settings, weights = Settings(checkpoint), checkpoint["model"]
    if keys.is_pipeline(weights):
        if is_ordinary_arch(arch):
            settings.check_crossing(to_pipeline=False)
            settings.become_ordinary(arch)
    elif keys.SOURCE_TABLE in weights and not is_ordinary_arch(arch):
        settings.check_crossing(to_pipeline=True)
        settings.become_pipeline(arch)
    elif arch is not None:
        settings.update(**dict.fromkeys(overrides.keys() - rest.keys(), arch))
    return checkpoint


def resume_from_either_model(
    original: Original,
    self: Any,
    filename: str,
    reset_optimizer: bool = False,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """The optimizer's state and the moving average must cross over with the weights."""
    read = checkpoint_utils.load_checkpoint_to_cpu

    def read_for_trainer(*args: Any, **kwargs: Any) -> Any:
        return _fitted(read(*args, **kwargs), self, with_optimizer=not reset_optimizer)

    with ExitStack() as undo:
        replace(checkpoint_utils, "load_checkpoint_to_cpu", read_for_trainer, undo)
        return original(self, filename, reset_optimizer, *args, **kwargs)


def _fitted(checkpoint: dict[str, Any], trainer: Any, *, with_optimizer: bool) -> dict[str, Any]:
    model = trainer.get_model()
    if is_pipeline_model(model):
        own = model.state_dict()
        layout = keys.PipelineKeys.of(own)
    elif isinstance(model, TransformerModel) and keys.is_pipeline(checkpoint["model"]):
        own, layout = model.state_dict(), None
    else:
        return checkpoint

    fitted = with_weights_for(checkpoint, layout)
    if with_optimizer and checkpoint.get(OPTIMIZER) is not None:
        common = trainer.cfg.common
        flattens = common.fp16 and not (
            common.fp16_no_flatten_grads or common.memory_efficient_fp16
        )
        if layout is None and flattens:
            raise ValueError(
                "A pipeline's optimizer state is kept by parameter, and --fp16 flattens it.\n"
                "Add --fp16-no-flatten-grads to resume with it, or --reset-optimizer."
            )
        try:
            fused = any(map(keys.is_fused_copy, own))
            fitted[OPTIMIZER] = optimizer_for(checkpoint, layout, fused_copies=fused)
        except OptimizerError as error:
            if not _same_parameters(checkpoint["model"], layout):
                raise ValueError(
                    f"The saved optimizer state cannot be converted, as {error}.\n"
                    "Add --reset-optimizer, or use the architecture that it was saved with."
                ) from None
    return fitted


def _same_parameters(weights: Mapping[str, Any], layout: keys.PipelineKeys | None) -> bool:
    """Whether at most the balance differs, so that state of any kind fits as it is."""
    return bool(
        layout
        and keys.is_pipeline(weights)
        and keys.PipelineKeys.of(weights).tables == layout.tables
    )
