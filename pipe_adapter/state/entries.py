"""A run's state as one flat mapping by plain names.

======================  ==========================================================
``model/<key>``         an entry of the plain model's state dict
``module/<path>``       that module's entry in ``_metadata``, which has its version
``state/<parameter>``   the optimizer's state for the parameter
``group/<parameter>``   the settings of the parameter's group
``optimizer``           its class, and the state that belongs to no parameter
``trainable_only``      present if the model's other entries were left out
``extra``               the user's own value, from each rank
======================  ==========================================================

No entry depends on the balance, so the mappings of several processes merge into that of the whole.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pipe_adapter.keys.renaming import metadata_of, some, tagged, under
from pipe_adapter.state import optimizer as optimizers
from pipe_adapter.state.names import PlainNames

PARTIAL = "trainable_only"
EXTRA = "extra"


def collect(names: PlainNames, optimizer: Optimizer | None, trainable_only: bool) -> dict[str, Any]:
    """Return the entries of a model and its optimizer. The tensors are the live ones."""
    state_dict = names.state_dict()
    if trainable_only:
        for key in state_dict.keys() - _trained(names, state_dict):
            del state_dict[key]
    empty = [k for k, v in state_dict.items() if is_meta(v) or is_lazy(v)]
    if empty:
        raise ValueError(
            f"cannot save {some(empty)}: they have no values yet.\n"
            "Load a model that was built on the meta device, and run one with lazy layers once."
        )
    entries = {**tagged("model/", state_dict), **tagged("module/", metadata_of(state_dict))}
    if trainable_only:
        entries[PARTIAL] = True
    if optimizer is not None:
        saved = optimizers.capture(optimizer, names.parameters())
        entries |= {**tagged("state/", saved.state), **tagged("group/", saved.settings)}
        entries["optimizer"] = {
            "class": saved.kind,
            "state": saved.shared_state,
            "extras": saved.extras,
        }
    return entries


def _trained(names: PlainNames, state_dict: Mapping[str, Any]) -> set[str]:
    """Batch norm's statistics change in training too, even where its weights are frozen."""
    norms = [m for m in names.model.modules() if getattr(m, "track_running_stats", False)]
    trained = {id(buffer) for norm in norms for buffer in norm.buffers(recurse=False)}
    trained |= {id(p) for p in names.model.parameters() if p.requires_grad}
    return {key for key, value in state_dict.items() if id(value) in trained}


def keys_to_load(keys: Iterable[str], optimizer: Optimizer | None) -> list[str]:
    sections = ["model", "module", PARTIAL]
    if optimizer is not None:
        sections += ["state", "group", "optimizer"]
    return [key for key in keys if key.partition("/")[0] in sections]


def is_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def saved_optimizer(entries: Mapping[str, Any]) -> optimizers.SavedOptimizer:
    if "optimizer" not in entries:
        raise ValueError(
            "the checkpoint was saved without an optimizer.\n"
            "Leave the optimizer out to load the weights alone."
        )
    head = entries["optimizer"]
    state, settings = under(entries, "state/"), under(entries, "group/")
    return optimizers.SavedOptimizer(head["class"], state, settings, head["state"], head["extras"])
