"""A run's state as one flat mapping by plain names.

======================  ==========================================================
``model/<key>``         an entry of the plain model's state dict
``module/<path>``       that module's entry in ``_metadata``, which has its version
``state/<parameter>``   the optimizer's state for the parameter
``group/<parameter>``   the settings of the parameter's group
``optimizer``           its class, and the state that belongs to no parameter
======================  ==========================================================

No entry depends on the balance, so the mappings of several processes merge into that of the whole.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pipe_adapter.keys.renaming import metadata_of, some, tagged, under
from pipe_adapter.state import optimizer as optimizers
from pipe_adapter.state.names import PlainNames

MODEL_ENTRIES = ("model/", "module/")


def collect(names: PlainNames, optimizer: Optimizer | None) -> dict[str, Any]:
    """Return the entries of a model and its optimizer. The tensors are the live ones."""
    state_dict = names.state_dict()
    empty = [k for k, v in state_dict.items() if is_meta(v) or is_lazy(v)]
    if empty:
        raise ValueError(
            f"cannot save {some(empty)}: they have no values yet.\n"
            "Load a model that was built on the meta device, and run one with lazy layers once."
        )
    entries = {**tagged("model/", state_dict), **tagged("module/", metadata_of(state_dict))}
    if optimizer is not None:
        saved = optimizers.capture(optimizer, names.parameters())
        entries |= {**tagged("state/", saved.state), **tagged("group/", saved.settings)}
        entries["optimizer"] = {
            "class": saved.kind,
            "state": saved.shared_state,
            "extras": saved.extras,
        }
    return entries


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
