"""Fixes to the pipeline transformer itself."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from torch import Tensor, nn

from pipe_adapter._utils.errors import add_note
from pipe_adapter.compat.fairscale_pipe import FairscalePipe
from pipe_adapter.fairseq import keys
from pipe_adapter.fairseq.halves import halves_of
from pipe_adapter.fairseq.patching import Original
from pipe_adapter.fairseq.placement import Placement, half_placement, whole_placement
from pipe_adapter.fairseq.settings import as_flag, flag_for
from pipe_adapter.model.devices import parse_devices

MODULE = "fairseq.model_parallel.models.pipeline_parallel_transformer.model"


def is_pipeline_model(model: nn.Module) -> bool:
    return any(cls.__module__ == MODULE for cls in type(model).__mro__)


def use_fairscale_pipe(original: Original) -> None:
    """fairseq prefers torch's Pipe, for which it starts RPC and gets other keys."""
    vars(sys.modules[MODULE]).update(Pipe=FairscalePipe, TORCH_PIPE=False)


def check_flags_first(original: Original, cls: Any, args: Any, task: Any) -> Any:
    """Say what is wrong in the flags' own terms, and before a large model has been built."""
    balance, devices = whole_placement(args, args.encoder_layers, args.decoder_layers)
    try:
        parse_devices(devices, len(balance))
    except ValueError as error:
        add_note(
            error,
            f"In fairseq, give --pipeline-devices in place of {as_flag(devices)}. "
            "A GPU may repeat. Or add --cpu.",
        )
        raise
    args.pipeline_balance, args.pipeline_devices = as_flag(balance), as_flag(devices)
    args.pipeline_chunks = args.pipeline_chunks or 1  # The default is 0.
    return original(cls, args, task)


def add_encoder_and_decoder(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    """``--eval-bleu`` generates in the midst of training, when fairseq has neither."""
    original(self, *args, **kwargs)
    _cut_in_two(self)


def forward_in_any_mode(
    original: Original,
    self: Any,
    src_tokens: Tensor,
    src_lengths: Tensor,
    prev_output_tokens: Tensor,
) -> Any:
    """fairseq's own fails in eval mode, and moves the inputs to a GPU that may not exist."""
    logits = self.model((src_tokens, src_lengths, prev_output_tokens))
    # Once prepared for inference, a model returns what its decoder does.
    return (logits.to(src_tokens.device),) if self._is_generation_fast else logits


def keep_the_whole_pipe(original: Original, self: Any, cfg: Any) -> None:
    """fairseq needs four more flags to generate, and throws away the pipe that has the keys."""
    for option in ("print_alignment", "retain_dropout"):
        if getattr(cfg.generation, option, None):
            raise ValueError(
                f"fairseq's pipeline transformer has no {flag_for(option)}.\n"
                "Use the ordinary one: pipe-adapter convert OLD.pt NEW.pt --to plain"
            )
    flags, pipe = cfg.distributed_training, self.model
    front, back = Placement(pipe.balance, pipe.devices).cut(self.num_encoder_modules)
    encoder = half_placement(flags, "encoder", self.num_encoder_modules - 2, front)
    decoder = half_placement(flags, "decoder", self.num_decoder_modules - 2, back)
    if (encoder, decoder) != (front, back):
        balance, self.devices = encoder.join(decoder)
        self.model = FairscalePipe(nn.Sequential(*pipe), balance, devices=self.devices)
    self.model.chunks = flags.pipeline_chunks or 1
    _cut_in_two(self)
    BaseFairseqModel.prepare_for_inference_(self, cfg)


def _cut_in_two(model: Any) -> None:
    encoder, decoder = halves_of(model.model, model.num_encoder_modules)
    # Not as children, or every weight would be saved under a second key.
    vars(model).update(encoder=encoder, decoder=decoder)


def stay_on_own_gpus(original: Original, self: Any, device: Any = None) -> Any:
    """``fairseq-validate`` calls ``cuda()``, which would put every stage on one GPU."""
    return self


def cast_without_moving(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """``--store-ema`` and the data-parallel wrappers call ``to(device)``, to the same effect."""
    given = (getattr(value, "dtype", value) for value in (*args, *kwargs.values()))
    dtype = next((value for value in given if isinstance(value, torch.dtype)), None)
    return self if dtype is None else original(self, dtype)


def bring_targets_to_logits(original: Original, self: Any, sample: Any, net_output: Any) -> Tensor:
    """Only the trainer knows to put them on the last stage's device."""
    logits = net_output if isinstance(net_output, Tensor) else net_output[0]
    return original(self, sample, net_output).to(logits.device)


def load_any_keys(
    original: Original, self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """fairseq's converter misplaces the embeddings, and knows no other balance or chunk count."""
    own = self.state_dict()
    if not state_dict.keys() <= own.keys():
        positions = {key: value for key, value in own.items() if key.endswith("._float_tensor")}
        state_dict = positions | keys.convert_weights(state_dict, keys.PipelineKeys.of(own))
    return original(self, state_dict, *args, **kwargs)


def load_pipeline_keys(
    original: Original, self: Any, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
) -> Any:
    """The ordinary transformer has no converter at all."""
    if keys.is_pipeline(state_dict):
        state_dict = keys.convert_weights(state_dict, None)
    return original(self, state_dict, *args, **kwargs)
