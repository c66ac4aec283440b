"""Load entries into a model and its optimizer, so that a failure leaves both as they were."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from pipe_adapter._utils.undo import Undo
from pipe_adapter.keys.renaming import metadata_of, under, with_metadata
from pipe_adapter.state import allocation
from pipe_adapter.state import optimizer as optimizers
from pipe_adapter.state.entries import PARTIAL, is_meta, saved_optimizer
from pipe_adapter.state.names import PlainNames
from pipe_adapter.state.stored import for_copying, in_memory
from pipe_adapter.state.values import on_cpu


class Loader:
    """An exception anywhere in its ``with`` block undoes the load, such as another rank's."""

    def __init__(self, names: PlainNames, unloaded: set[str] | None = None) -> None:
        """``unloaded`` has the keys that have memory but no values. Those loaded are removed."""
        self._names = names
        self._unloaded = set() if unloaded is None else unloaded
        self._undo = Undo()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, kind: Any, *details: Any) -> None:
        if kind is not None:
            self._undo.unwind()
        self._undo.clear()

    def complete_model(self) -> None:
        """Give a model on the meta device what no file holds. This may tie its weights."""
        allocation.complete(self._names.model, self._undo)

    def load(self, entries: Mapping[str, Any], optimizer: Optimizer | None) -> None:
        self.complete_model()
        partial = PARTIAL in entries
        names, saved = self._names, under(entries, "model/")
        live = names.state_dict()
        if optimizer is not None:
            parameters = names.parameters()
            packed = optimizers.fit(saved_optimizer(entries), optimizer, parameters)

        # Where all is loaded, a layer may rename a key, so any of its tensors may change.
        changing = {key: value for key, value in live.items() if key in saved or not partial}
        self._back_up(changing)
        allocation.allocate(names.model, list(filter(is_meta, changing.values())), self._undo)
        values = {**(live if partial else {}), **self._readable(saved, live)}
        _load_strictly(names.model, names.to_own(with_metadata(values, under(entries, "module/"))))
        self._undo.later(self._unloaded.update, set(self._unloaded))
        self._unloaded.difference_update(changing)

        if optimizer is not None:
            recast = {
                p for p, (name, *_) in parameters.items() if saved.get(name, p).dtype != p.dtype
            }
            for table in ("state", "param_groups"):
                self._undo.later(setattr, optimizer, table, getattr(optimizer, table))
            optimizers.restore(optimizer, packed, recast)

    def _readable(self, saved: Mapping[str, Any], live: Mapping[str, Any]) -> dict[str, Any]:
        """Parameters and buffers are copied from the file. A layer may keep any other value."""
        model = self._names.model
        copied = set(map(id, chain(model.parameters(), model.buffers())))
        return {
            key: for_copying(value) if id(live.get(key)) in copied else in_memory(value)
            for key, value in saved.items()
        }

    def _back_up(self, changing: Mapping[str, Any]) -> None:
        """torch reports a mismatch only after it has loaded all the rest.

        Checking the keys first would shut out layers that rename those of their older versions.
        """
        for tensor in filter(is_lazy, changing.values()):
            self._undo.later(_make_lazy, tensor, type(tensor), tensor.data)
        model, own = self._names.model, self._names.to_own
        live = model.state_dict(keep_vars=True)
        values = {key: value for key, value in live.items() if not is_lazy(value)}
        at_risk = set(own({k: v for k, v in changing.items() if k not in self._unloaded}))
        at_risk &= {key for key, value in values.items() if not is_meta(value)}
        values |= on_cpu({key: values[key] for key in at_risk}, copy_all=True)
        self._undo.later(_restore, model, with_metadata(values, metadata_of(live)))


def _load_strictly(model: nn.Module, state: Mapping[str, Any]) -> None:
    """Load ``state``, and accept a key that no layer reads if the model has its value already.

    A 4-bit layer of bitsandbytes puts its scales in its state dict, but does not take them back.
    """

    def accept_unchanged(module: nn.Module, keys: Any) -> None:
        live = module.state_dict() if keys.unexpected_keys else {}
        for key in set(keys.unexpected_keys) & live.keys() & state.keys():
            both = live[key], state[key]
            if all(isinstance(v, Tensor) for v in both) and both[0].cpu().equal(both[1].cpu()):
                keys.unexpected_keys.remove(key)

    # A ScriptModule overrides this method with one that refuses.
    with nn.Module.register_load_state_dict_post_hook(model, accept_unchanged):
        model.load_state_dict(state)


def _restore(model: nn.Module, backup: Mapping[str, Any]) -> None:
    model.load_state_dict(backup, strict=False)


def _make_lazy(tensor: Tensor, kind: type[Tensor], data: Tensor) -> None:
    tensor.data = data
    tensor.__class__ = kind
