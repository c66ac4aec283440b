"""All that we know of transformers, peft and accelerate. None of them is imported unless in use."""

import sys
from typing import Any

from torch import nn

from pipe_adapter.huggingface.caches import is_cache as is_cache

LIBRARIES = ("transformers", "peft")


def _is_instance(value: Any, module: str, name: str) -> bool:
    """An object of a library's class can exist only once that library has been imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_pretrained(model: Any) -> bool:
    return _is_instance(model, "transformers.modeling_utils", "PreTrainedModel")


def base_model(model: nn.Module) -> nn.Module:
    """The model inside a ``PeftModel``, whose ``generate`` goes past its own ``forward``."""
    wrapper: Any = model
    return wrapper.get_base_model() if _is_instance(model, "peft", "PeftModel") else model


def adapter_names(model: Any) -> list[str]:
    """Those of the adapters that peft has added, in whichever way."""
    return list(getattr(model, "peft_config", None) or ())


def own_place(module: nn.Module) -> tuple[str, ...]:
    """The attributes that only say where a module is: its index in a cache, or peft's path."""
    return ("layer_idx", "kwargs") if hasattr(module, "adapter_layer_names") else ("layer_idx",)


def output_embeddings(model: nn.Module) -> nn.Module | None:
    """A language model's head."""
    base: Any = base_model(model)
    return base.get_output_embeddings() if is_pretrained(base) else None


def prompt_modules(model: nn.Module) -> set[nn.Module]:
    """Those with which a ``PeftModel`` makes its virtual tokens, before it calls the model."""
    if base_model(model) is model:
        return set()
    parts = (getattr(model, name, None) for name in ("prompt_encoder", "word_embeddings"))
    return {module for part in parts if isinstance(part, nn.Module) for module in part.modules()}


def layer_numbers(model: nn.Module) -> dict[nn.Module, int]:
    """The modules of a model's decoder that use a layer of its cache, with that layer's number."""
    base: Any = model
    modules = base.get_decoder().modules() if is_pretrained(model) else ()
    return {m: m.layer_idx for m in modules if type(vars(m).get("layer_idx")) is int}


def can_generate(model: nn.Module) -> bool:
    return is_pretrained(model) and hasattr(type(model), "generate")
