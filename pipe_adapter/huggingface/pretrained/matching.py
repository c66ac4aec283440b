"""Work out which tensors of a folder go to which of a model's, or why the two do not belong."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils.errors import warn
from pipe_adapter.huggingface import base_model, is_pretrained, weights
from pipe_adapter.huggingface.empty import base_keys
from pipe_adapter.huggingface.pretrained.files import Weights, read_json
from pipe_adapter.keys.renaming import some
from pipe_adapter.state.stored import StoredTensor, in_memory

# They scale an adapter's output, and its tensors do not show them.
_ADAPTER_SETTINGS = ("peft_type", "lora_alpha", "alpha_pattern", "use_rslora")


@dataclass(frozen=True)
class Destination:
    model: nn.Module
    whole: Mapping[str, Any]
    """The whole model's state dict, perhaps on the meta device. Tied keys have one tensor."""
    held: Collection[str]
    """The keys that this process has."""
    empty: Collection[str]
    """Those of them that have no values yet."""


def match_model(saved: Weights, folder: Path, to: Destination) -> Weights:
    """The values for the keys that are held. An adapter that the model has gets none."""
    if read_json(folder / "config.json").get("quantization_config"):
        raise ValueError(
            f"{folder} holds a quantised model, which load_checkpoint cannot read.\n"
            "Load it with from_pretrained, or use a folder that is not quantised."
        )
    base, names = base_model(to.model), base_keys(to.model, to.whole)
    # peft's copy of a module comes after the original, which has the ties.
    expected = {names[key]: to.whole[key] for key in reversed(names)}
    tied: dict[int, list[str]] = defaultdict(list)
    for name, tensor in expected.items():
        tied[id(tensor)].append(name)
    aliases = {key: tied[id(expected[names[key]])] for key in to.held if key in names}

    if is_pretrained(base):
        saved = _converted(saved, base, expected, {n for each in aliases.values() for n in each})
    _check_unused(saved.keys() - expected.keys(), expected, base, folder)
    sources = {key: [name for name in each if name in saved] for key, each in aliases.items()}
    _check_missing({key: names[key] for key in sources if not sources[key]}, base, folder, to)
    for several in {tuple(each) for each in sources.values() if each[1:]}:
        _check_tied(saved, several, folder)
    return {key: saved[each[0]] for key, each in sources.items() if each}


def match_adapter(saved: Weights, folder: Path, to: Destination) -> Weights:
    """The values for the active adapter of a ``PeftModel``."""
    model: Any = to.model
    if base_model(model) is model:
        raise ValueError(
            f"{folder} holds an adapter, but {type(model).__name__} has none.\n"
            "Wrap it first: peft.get_peft_model(model, peft.PeftConfig.from_pretrained(folder))."
        )
    settings, config = read_json(folder / "adapter_config.json"), model.active_peft_config
    for name in _ADAPTER_SETTINGS:
        if name in settings and settings[name] != getattr(config, name, None):
            raise ValueError(
                f"the adapter in {folder} has {name}={settings[name]!r}, but the model's has "
                f"{getattr(config, name, None)!r}.\nBuild the model's from that folder's "
                "configuration: peft.PeftConfig.from_pretrained(folder)."
            )
    own = weights.adapter_keys(model, to.whole, model.active_adapter)
    if missing := own.keys() - saved.keys():
        raise _misfit(folder, f"it lacks {some(sorted(missing))}")
    if unused := saved.keys() - own.keys() - to.whole.keys():  # It may have the embeddings too.
        raise _misfit(folder, f"the model has no place for {some(sorted(unused))}")
    return {own.get(k, k): value for k, value in saved.items() if own.get(k, k) in to.held}


def _converted(
    saved: Weights, model: nn.Module, expected: Mapping[str, Any], wanted: Collection[str]
) -> Weights:
    """The saved tensors under the model's keys. Conversions are planned, but not yet run."""

    def outline(source: str) -> Tensor:
        return torch.empty(saved[source].shape, dtype=saved[source].dtype, device="meta")

    def read(conversion: weights.WeightConversion, key: str) -> Tensor:
        return conversion.run(lambda source: in_memory(saved[source]))[key]

    renamed, conversions = weights.match_saved_keys(model, saved, expected)
    found = {key: saved[source] for key, source in renamed.items()}
    for conversion in conversions:
        if conversion.key in wanted:
            for key, value in conversion.run(outline).items():
                found[key] = StoredTensor(value.shape, value.dtype, partial(read, conversion, key))
    return found


def _check_unused(unused: Collection[str], keys: Collection[str], model: Any, folder: Path) -> None:
    if is_pretrained(model):
        unused = [key for key in unused if not weights.may_be_unused(model, key)]
        # A further block means another model. Other keys may be the head for another task.
        roles = {_role(key, model) for key in keys}
        if unused and not any(_role(key, model) in roles for key in unused):
            warn(f"The model has no place for {some(sorted(unused))} of {folder}.")
            return
    if unused:
        raise _misfit(folder, f"the model has no place for {some(sorted(unused))}")


def _role(key: str, model: Any) -> str:
    return re.sub(r"\b\d+\b", "*", key.removeprefix(f"{model.base_model_prefix}."))


def _check_missing(missing: Mapping[str, str], model: Any, folder: Path, to: Destination) -> None:
    """``missing`` maps the model's keys to those that the folder would have."""
    names = list(missing.values())
    if needed := [
        n for n in names if not (is_pretrained(model) and weights.may_be_missing(model, n))
    ]:
        raise _misfit(folder, f"it lacks {some(needed)}")
    if empty := [name for key, name in missing.items() if key in to.empty]:
        path = empty[0].rpartition(".")[0]
        raise ValueError(
            f"{folder} lacks {some(empty)}, which the model was built without values for.\n"
            "If they are new, initialise them before building the pipe, for example with "
            f'model.get_submodule("{path}").to_empty(device="cpu").reset_parameters().'
        )
    if missing:
        warn(f"{folder} lacks {some(names)}, which keep the values that they had.")


def _check_tied(saved: Weights, names: tuple[str, ...], folder: Path) -> None:
    first = in_memory(saved[names[0]])
    for name in names[1:]:
        if not torch.equal(first, in_memory(saved[name]).to(first.dtype)):
            raise ValueError(
                f'the model ties "{names[0]}" to "{name}", but they differ in {folder}.\n'
                "Untie them before building the pipe, with tie_word_embeddings=False or by giving "
                "the head a new nn.Parameter on the CPU."
            )


def _misfit(folder: Path, reason: str) -> ValueError:
    return ValueError(
        f"{folder} is not for this model: {reason}.\n"
        "Build the model from that folder's configuration."
    )
