"""How transformers and peft name and lay out a model's tensors in a saved folder."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import parameter_slots
from pipe_adapter._utils.undo import with_bindings

T = TypeVar("T")

# Older versions saved these buffers, which are computed now.
_OUTDATED = (r"rotary_emb\.inv_freq", r"(^|\.)position_ids$", r"\.masked_bias$")
_OPTIONAL = (r"(^|\.)pooler\.", r"\.num_batches_tracked$")


@dataclass
class WeightConversion:
    """Saved tensors that together give some of the model's, as the experts of one layer do."""

    model: Any
    key: str
    """The first of the model's keys that it gives."""
    converter: Any
    sources: list[tuple[str, str]] = field(default_factory=list)
    """Each saved key, with the converter's pattern that it matches."""

    def run(self, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        converter = copy.deepcopy(self.converter)
        for source, pattern in self.sources:
            converter.add_tensor(self.key, source, pattern, read(source))
        made = converter.convert(self.key, model=self.model, config=self.model.config)
        return {key: value[0] if isinstance(value, list) else value for key, value in made.items()}


def match_saved_keys(
    model: Any, saved: Iterable[str], own: Mapping[str, Any]
) -> tuple[dict[str, str], list[WeightConversion]]:
    """Return the saved keys that only change their names, by new name; and the conversions."""
    library = _loading()
    rules = import_module("transformers.conversion_mapping").get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, library.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, library.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    renamed: dict[str, str] = {}
    conversions: dict[str, WeightConversion] = {}
    prefix = model.base_model_prefix
    for source in sorted(saved, key=library.dot_natural_key):  # Experts are stacked in this order.
        key, pattern = library.rename_source_key(source, renamings, converters, prefix, own)
        if key not in own and source in own:
            key, pattern = source, None
        if pattern is None or key not in own:
            renamed[key] = source
        else:
            conversion = conversions.setdefault(
                key, WeightConversion(model, key, by_pattern[pattern])
            )
            conversion.sources.append((source, pattern))
    return renamed, list(conversions.values())


def as_saved(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Turn whole blocks' tensors into those of the model's published folders."""
    return _loading().revert_weight_conversion(model, state)


def may_be_unused(model: Any, key: str) -> bool:
    patterns = (*_OUTDATED, *(model._keys_to_ignore_on_load_unexpected or ()))
    return any(re.search(pattern, key) for pattern in patterns)


def may_be_missing(model: Any, key: str) -> bool:
    """Whether a folder for the same architecture may lack it, as one for another task does."""
    in_base = model.base_model is model or key.startswith(f"{model.base_model_prefix}.")
    patterns = (*_OPTIONAL, *(model._keys_to_ignore_on_load_missing or ()))
    return not in_base or any(re.search(pattern, key) for pattern in patterns)


def save_configuration(model: Any, folder: Path, dtype: torch.dtype | None) -> None:
    config = copy.deepcopy(model.config)
    config.dtype, config.architectures = dtype, [type(model).__name__]
    if model.is_remote_code():
        library = import_module("transformers.dynamic_module_utils")
        library.custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.save_pretrained(folder)


def adapter_keys(
    model: nn.Module, own: Mapping[str, Any], adapter: str, *, embeddings: Any = False
) -> dict[str, str]:
    """Map the keys that peft saves for ``adapter`` to the model's own."""
    marks = {key: torch.empty_like(v, device="meta") for key, v in own.items() if v is not None}
    keys = {id(mark): key for key, mark in marks.items()}
    select = import_module("peft").get_peft_model_state_dict
    work = partial(select, model, dict(marks), adapter, save_embedding_layers=embeddings)
    saved = _as_if_whole(model, own, work)
    if changed := [key for key, value in saved.items() if id(value) not in keys]:
        raise ValueError(
            f"peft computes {changed[0]} as it saves this kind of adapter, which a pipe cannot.\n"
            "Use save_checkpoint(path, pipe, trainable_only=True)."
        )
    return {key: keys[id(value)] for key, value in saved.items()}


def save_adapters(model: nn.Module, folder: Path, state: dict[str, Any]) -> None:
    """``state`` has every key, and values for those that peft saves."""
    # On a rank, the model's own method has been replaced by one that refuses.
    save = partial(type(model).save_pretrained, model, folder, state_dict=state)  # type: ignore[attr-defined]
    _as_if_whole(model, state, save)


def _as_if_whole(model: nn.Module, state: Mapping[str, Any], work: Callable[[], T]) -> T:
    """peft asks modules for their keys, so it would pass over those that another rank holds."""
    held = model.state_dict(keep_vars=True)
    places = {key: key.rpartition(".") for key in state.keys() - held.keys()}
    bindings = [
        (parameter_slots(model.get_submodule(path)), name, state[key])
        for key, (path, _, name) in places.items()
    ]
    return with_bindings(bindings, work)


def _loading() -> Any:
    version = import_module("transformers").__version__
    if int(version.partition(".")[0]) < 5:
        raise RuntimeError(
            f"This needs transformers 5 or later, not {version}: pip install -U transformers"
        )
    return import_module("transformers.core_model_loading")
