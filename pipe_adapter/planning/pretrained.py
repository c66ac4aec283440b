"""Build a model of transformers with no weights, from its configuration alone."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

import torch
from torch import nn

MOST_LAYERS = 4096


def from_configuration(source: str, dtype: torch.dtype | None) -> nn.Module:
    """``source`` is a model's name, its folder or its ``config.json``. No code of its own runs."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    if getattr(config, "quantization_config", None) and dtype is None:
        raise ValueError("its weights are quantized. Pass --dtype to plan for plain weights.")
    _check_depth(config.to_dict())
    name = (config.architectures or [""])[0]
    with torch.device("meta"):
        if hasattr(transformers, name):
            model = getattr(transformers, name)(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config)
        else:
            model = transformers.AutoModel.from_config(config)
    return model.to(dtype or config.dtype or torch.float32)


def dtype_of(keyword: str) -> torch.dtype | None:
    """That of an input of transformers, unless it is the weights'."""
    return torch.long if keyword == "labels" or keyword.endswith(("_ids", "_mask")) else None


def usual_keywords(model: Any, given: Mapping[Any, Any], inference: bool) -> dict[Any, Any]:
    """What training or ``generate`` would pass to a language model beside its tokens."""
    takes, usual = signature(model.forward).parameters, {}
    if inference and model.can_generate():
        usual["logits_to_keep"] = 1
    if "input_ids" in given and model.config.is_encoder_decoder:
        usual["decoder_input_ids"] = given.get("labels", given["input_ids"])
    if "input_ids" in given and model.can_generate() and not inference:
        usual["labels"] = given.get("decoder_input_ids", given["input_ids"])
    return {name: value for name, value in usual.items() if name in takes}


def _check_depth(settings: Mapping[str, Any]) -> None:
    """Even on the meta device, each layer takes time and memory to build."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check_depth(value)
        elif str(name).endswith(("layers", "layer")) and type(value) is int and value > MOST_LAYERS:
            raise ValueError(f"{name} is {value}, but plan takes at most {MOST_LAYERS} layers.")
