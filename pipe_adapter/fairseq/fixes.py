"""Every change that is made to fairseq, in memory, once it has been imported."""

import sys
import warnings
from contextlib import ExitStack
from types import ModuleType
from typing import Any, NoReturn

from pipe_adapter.compat.imports import replace
from pipe_adapter.fairseq import loading, model, outdated, running
from pipe_adapter.fairseq.patching import Fix, MismatchError

_PIPELINE = f"{model.MODULE}:PipelineParallelTransformerModel"
_ORDINARY = "fairseq.models.transformer:TransformerModel"
_READ = "fairseq.checkpoint_utils:load_checkpoint_to_cpu"
_TRAINER = "fairseq.trainer:Trainer"

#: Without any one of these, a pipeline could compute something else, so none is built.
ESSENTIAL = (
    Fix(f"{model.MODULE}:import_pipe", model.use_fairscale_pipe),
    Fix(f"{_PIPELINE}.build_model", model.check_flags_first),
    Fix(f"{_PIPELINE}.__init__", model.add_encoder_and_decoder),
    Fix(f"{_PIPELINE}.forward", model.forward_in_any_mode, "bd936436"),
    Fix(f"{_PIPELINE}.prepare_for_inference_", model.keep_the_whole_pipe, "d2d372e9"),
    Fix(f"{_PIPELINE}.cuda", model.stay_on_own_gpus),
    Fix(f"{_PIPELINE}.to", model.cast_without_moving),
    Fix(f"{_PIPELINE}.get_targets", model.bring_targets_to_logits),
    Fix(f"{_PIPELINE}.load_state_dict", model.load_any_keys),
    Fix(f"{_TRAINER}.load_checkpoint", loading.resume_from_either_model),
    Fix(f"{_TRAINER}._build_optimizer", running.update_every_stage_in_fp16),
    Fix("fairseq.utils:clip_grad_norm_", running.clip_on_every_device),
)

HELPFUL = (
    Fix(f"{_ORDINARY}.load_state_dict", model.load_pipeline_keys),
    Fix(_READ, loading.allow_saved_settings),
    Fix(_READ, loading.build_the_model_asked_for),
    Fix("fairseq.checkpoint_utils:_upgrade_state_dict", outdated.drop_outdated_settings),
    Fix("fairseq.distributed.utils:call_main", running.share_pipeline_settings),
    Fix("fairseq.options:parse_args_and_arch", running.read_pipeline_flags),
    Fix("fairseq.distributed.utils:infer_init_method", running.skip_the_gpu_count),
    Fix("fairseq.data.iterators:BackgroundConsumer.__init__", running.stop_prefetching_at_exit),
)


def apply(fairseq: ModuleType, undo: ExitStack) -> None:
    """Apply each fix that fits this fairseq, and name those that do not."""
    misfits = {}
    for fix in ESSENTIAL + HELPFUL:
        try:
            fix.apply(undo)
        except MismatchError as error:
            misfits[fix] = f"\n  {fix.function.__name__}: {error}"
    if not misfits:
        return
    message = (
        f"These fixes of pipe-adapter do not fit fairseq {getattr(fairseq, '__version__', '')} at "
        f"{fairseq.__path__[0]}, and are off:{''.join(misfits.values())}\n"
        "They are written for fairseq 0.12.2 and 0.12.3. Install one of those."
    )
    warnings.warn(message, stacklevel=1)
    pipeline = getattr(sys.modules.get(model.MODULE), _PIPELINE.partition(":")[2], None)
    if pipeline is not None and misfits.keys() & set(ESSENTIAL):

        def refuse(*args: Any, **kwargs: Any) -> NoReturn:
            raise RuntimeError(f"fairseq's pipeline transformer cannot be used. {message}")

        replace(pipeline, "__init__", refuse, undo)
