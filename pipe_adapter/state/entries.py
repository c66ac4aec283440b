"""A run's state as one flat mapping by plain names, and back.

======================  ==========================================================
``model/<key>``         an entry of the plain model's state dict
``module/<path>``       that module's entry in ``_metadata``, which has its version
``state/<parameter>``   the optimizer's state for the parameter
``group/<parameter>``   the settings of the parameter's group
``optimizer``           its class, and the state that belongs to no parameter
======================  ==========================================================

No entry depends on the balance, so the mappings of several processes merge into that of the whole.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pipe_adapter.keys.renaming import metadata_of, some, tagged, under, with_metadata
from pipe_adapter.state import optimizer as optimizers
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.values import on_cpu

MODEL_ENTRIES = ("model/", "module/")


def collect(names: PlainNames, optimizer: Optimizer | None) -> dict[str, Any]:
    """Return the entries of a model and its optimizer. The tensors are the live ones."""
    state_dict = names.state_dict()
    empty = [k for k, v in state_dict.items() if _on_meta(v) or is_lazy(v)]
    if empty:
        raise ValueError(
            f"cannot save {some(empty)}: they have no values yet.\n"
            "Materialise a model built on the meta device, and run one with lazy layers once."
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


def apply(entries: Mapping[str, Any], names: PlainNames, optimizer: Optimizer | None) -> None:
    """Load the entries into a model and its optimizer, or leave both as they were."""
    with applying(entries, names, optimizer):
        pass


@contextmanager
def applying(
    entries: Mapping[str, Any], names: PlainNames, optimizer: Optimizer | None
) -> Iterator[None]:
    """Like :func:`apply`, but an exception in the body undoes the load too."""
    model = names.model
    plain = with_metadata(under(entries, "model/"), under(entries, "module/"))
    if empty := [key for key, value in names.state_dict().items() if _on_meta(value)]:
        raise ValueError(
            f"cannot load into {some(empty)}: they are on the meta device, which keeps no values.\n"
            "Call module.to_empty(device=...) before building the pipe."
        )
    state_dict = names.to_own(plain)
    if optimizer is not None:
        parameters = names.parameters()
        packed = optimizers.fit(_saved_optimizer(entries), optimizer, parameters)
        before = optimizer.state, optimizer.param_groups

    # torch reports a mismatch only after it has loaded all the rest, and checking the keys first
    # would shut out layers that rename those of their older versions.
    backup = model.state_dict(keep_vars=True)
    for key in [key for key, value in backup.items() if is_lazy(value)]:
        del backup[key]
    backup = on_cpu(backup, copy_all=True)
    try:
        model.load_state_dict(state_dict)
        if optimizer is not None:
            recast = {
                p for p, (name, *_) in parameters.items() if plain.get(name, p).dtype != p.dtype
            }
            optimizers.restore(optimizer, packed, recast)
        yield
    except BaseException:
        model.load_state_dict(backup, strict=False)
        if optimizer is not None:
            optimizer.state, optimizer.param_groups = before
        raise


def _on_meta(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_meta


def _saved_optimizer(entries: Mapping[str, Any]) -> optimizers.SavedOptimizer:
    if "optimizer" not in entries:
        raise ValueError(
            "the checkpoint was saved without an optimizer.\n"
            "Leave the optimizer out to load the weights alone."
        )
    head = entries["optimizer"]
    state, settings = under(entries, "state/"), under(entries, "group/")
    return optimizers.SavedOptimizer(head["class"], state, settings, head["state"], head["extras"])
