"""Give a model that was built without weights all that its folder of weights will not."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import buffer_slots, is_persistent, parameter_slots
from pipe_adapter._utils.undo import Binding, with_bindings
from pipe_adapter.huggingface import _is_instance, base_model, is_pretrained
from pipe_adapter.keys.renaming import moved

# What peft puts into the name of a module that it wraps or copies.
_WRAPPING = re.compile(r"\.(base_layer|original_module|token_adapter|modules_to_save\.\w+)(?=\.)")


def complete_empty_model(model: nn.Module) -> None:
    """Tie its weights, compute its unsaved buffers and initialise its LoRA layers, on the CPU.

    What is in a checkpoint stays on the meta device, and so does what cannot be computed.
    """
    if not any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        return
    if is_pretrained(base_model(model)):
        _tie(model)
    for owner in _outermost_pretrained(model):
        with torch.device("cpu"):
            _compute_buffers(owner)
    for layer in model.modules():
        if _is_instance(layer, "peft.tuners.lora", "LoraLayer"):
            for adapter, config in getattr(model, "peft_config", {}).items():
                _initialise_lora(layer, adapter, getattr(config, "init_lora_weights", None))


def base_keys(model: nn.Module, keys: Iterable[str]) -> dict[str, str]:
    """Map keys of ``model`` to those that it had before peft. Adapters' keys are left out."""
    base = base_model(model)
    modules = dict(model.named_modules(remove_duplicate=False))
    prefix = next(f"{path}.".lstrip(".") for path, module in modules.items() if module is base)
    tuners = {
        path: path
        for path, module in modules.items()
        if _is_instance(module, "peft.tuners.tuners_utils", "BaseTunerLayer")
    }
    if base is model and not tuners:
        return {key: key for key in keys}
    return {
        key: _WRAPPING.sub("", key.removeprefix(prefix))
        for key in keys
        if key.startswith(prefix) and (".base_layer." in key or moved(key, tuners) is None)
    }


def tied_keys(model: nn.Module) -> dict[str, str]:
    """The base model's keys that its configuration ties, each to the one that gets saved."""
    return getattr(base_model(model), "all_tied_weights_keys", {})


def _tie(model: nn.Module) -> None:
    """``init_empty_weights`` makes a new parameter on every assignment, which undoes ties."""
    named = dict(model.named_parameters(remove_duplicate=False))
    names = base_keys(model, (name for name in named if ".modules_to_save." not in name))
    originals = {key: named[name] for name, key in names.items()}
    replacements = {
        id(originals[target]): originals[source]
        for target, source in tied_keys(model).items()
        if all(key in originals and originals[key].is_meta for key in (target, source))
    }
    for table in map(parameter_slots, model.modules()):
        table.update({name: replacements.get(id(value), value) for name, value in table.items()})


def _outermost_pretrained(module: nn.Module) -> Iterator[nn.Module]:
    if is_pretrained(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost_pretrained(child)


def _compute_buffers(model: nn.Module) -> None:
    """As ``from_pretrained`` does, by the model's ``_init_weights``, which may overlook some."""
    unsaved = [
        (module, name)
        for module in model.modules()
        for name, buffer in buffer_slots(module).items()
        if buffer is not None and buffer.is_meta and not is_persistent(module, name)
    ]
    if not unsaved:
        return
    holders = {module for module, _ in unsaved}

    def initialise(module: nn.Module, owner: Any) -> bool:
        owner = module if is_pretrained(module) else owner
        below = [initialise(child, owner) for child in module.children()]
        if needed := module in holders or any(below):
            owner._init_weights(module)
        return needed

    def computed() -> list[Tensor]:
        with torch.no_grad(), torch.random.fork_rng(devices=()):
            initialise(model, model)
        return [buffer_slots(module)[name] for module, name in unsaved]

    def starting_from(value: int) -> list[Tensor]:
        blanks = [
            (table := buffer_slots(module), name, torch.full_like(table[name], value, device="cpu"))
            for module, name in unsaved
        ]
        return with_bindings([*_hiding_values(model), *blanks], computed)

    # A buffer that was overlooked still shows what it started from.
    for (module, name), one, other in zip(unsaved, *map(starting_from, (0, 1)), strict=True):
        if torch.equal(one, other):
            buffer_slots(module)[name] = one


def _hiding_values(model: nn.Module) -> list[Binding]:
    """So that initialising a module overwrites no tensor that has values already."""
    return [
        (table, name, tensor.detach().to("meta"))
        for module in model.modules()
        for table in (parameter_slots(module), buffer_slots(module))
        for name, tensor in table.items()
        if tensor is not None and not tensor.is_meta
    ]


def _initialise_lora(layer: Any, adapter: str, method: Any) -> None:
    """peft puts an adapter on its layer's device, so on an empty model it loses its values."""
    # The other methods, and variants such as DoRA, start from the base model's weights.
    if method not in (True, "gaussian") or adapter in layer.lora_variant:
        return
    linear = [side[adapter] for side in (layer.lora_A, layer.lora_B) if adapter in side]
    slots = [(parameter_slots(part), name) for part in linear for name in parameter_slots(part)]
    embeddings = (layer.lora_embedding_A, layer.lora_embedding_B)
    slots += [(parameter_slots(side), adapter) for side in embeddings]
    empty = [(table, name) for table, name in slots if getattr(table.get(name), "is_meta", False)]
    for table, name in empty:
        blank = torch.empty_like(table[name], device="cpu")
        table[name] = nn.Parameter(blank, table[name].requires_grad)
    if empty:
        layer.reset_lora_parameters(adapter, method)
