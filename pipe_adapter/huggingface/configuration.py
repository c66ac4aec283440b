"""Build a model of transformers with no weights, from its configuration alone."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import nn

MOST_LAYERS = 4096


class UnknownModelError(ValueError):
    """There is no such model, or transformers cannot build it."""


def read_configuration(source: str) -> Any:
    """``source`` is a model's name, its folder or its ``config.json``. No code of its own runs."""
    if find_spec("transformers") is None:
        raise UnknownModelError(f"reading {source!r} needs transformers: pip install transformers")
    import transformers

    file = _configuration_file(source)
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot read {file} as JSON. {error}.") from None
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise UnknownModelError(f"{file} has no model_type, so it is no model's configuration.")
    if kind not in transformers.CONFIG_MAPPING:
        raise UnknownModelError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and code "
            "that comes with a model is never run. A newer transformers may have it."
        )
    _check_depth(settings)
    with TemporaryDirectory() as folder:  # transformers reads only UTF-8 with no byte-order mark.
        Path(folder, "config.json").write_text(json.dumps(settings))
        try:
            return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # Each class of configuration has checks of its own.
            raise ValueError(f"transformers refuses a setting in {file}.\n{error}") from error


def from_configuration(config: Any, dtype: torch.dtype | None) -> nn.Module:
    """Build the model on the meta device, in ``dtype`` or else in the one that it was saved in."""
    import transformers

    dtype = dtype or next(_saved_dtypes(config), torch.float32)
    name = (config.architectures or [""])[0]
    with torch.device("meta"):
        if hasattr(transformers, name):
            model = getattr(transformers, name)(config)
        elif type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            model = transformers.AutoModelForCausalLM.from_config(config, trust_remote_code=False)
        else:
            model = transformers.AutoModel.from_config(config, trust_remote_code=False)
    model.to(dtype)
    # from_pretrained keeps some weights in float32, such as T5's `wo` under float16.
    kept = list(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == torch.float16:
        kept += model._keep_in_fp32_modules or ()
    for path, parameter in model.named_parameters():
        if any(re.search(pattern.replace("*", ".*"), path) for pattern in kept):
            parameter.data = parameter.data.float()
    return model


def with_lora(model: Any, rank: int, targets: str | list[str], *, wraps: bool) -> nn.Module:
    """Add empty adapters as a user's script will. If it ``wraps``, the result is a PeftModel."""
    peft = import_module("peft")
    config = peft.LoraConfig(r=rank, target_modules=targets)
    add = peft.get_peft_model if wraps else peft.inject_adapter_in_model
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft corrects that by itself.
        return add(model=model, peft_config=config, low_cpu_mem_usage=True)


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


def _configuration_file(source: str) -> Path:
    from transformers.utils import cached_file

    if (path := Path(source)).exists():
        if path.is_dir() and not (path := path / "config.json").is_file():
            raise UnknownModelError(f"the folder {source} has no config.json.")
        return path
    try:
        return Path(cached_file(source, "config.json"))
    except (OSError, ValueError) as error:  # Its message advises arguments of from_pretrained.
        raise UnknownModelError(
            f"{source!r} is no file or folder, and the Hub gave no config.json by that name "
            f"({type(error.__cause__ or error).__name__}). For a gated or private model, run "
            "`hf auth login` first."
        ) from error


def _saved_dtypes(config: Any) -> Iterator[torch.dtype]:
    """The configuration's own dtype, then its language model's, then those of its other parts."""
    dtype = config.dtype.get("") if isinstance(config.dtype, Mapping) else config.dtype
    if dtype is not None:
        yield getattr(torch, dtype) if isinstance(dtype, str) else dtype
    parts = [part for part in vars(config).values() if hasattr(part, "sub_configs")]
    for part in sorted(parts, key=lambda part: not hasattr(part, "vocab_size")):
        yield from _saved_dtypes(part)


def _check_depth(settings: Mapping[str, Any]) -> None:
    """Even on the meta device, each layer takes time and memory to build."""
    for name, value in settings.items():
        if isinstance(value, Mapping):
            _check_depth(value)
        elif str(name).endswith(("layers", "layer")) and type(value) is int and value > MOST_LAYERS:
            raise ValueError(f"{name} is {value}, but plan takes at most {MOST_LAYERS} layers.")
