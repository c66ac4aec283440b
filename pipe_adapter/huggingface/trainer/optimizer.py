"""Translate between a rank's optimizer and the one that ``Trainer`` has for the whole model."""

from collections.abc import Iterable
from functools import partial
from itertools import chain
from typing import Any

from accelerate.utils import gather_object
from torch import Tensor, nn
from torch.optim import Optimizer

from pipe_adapter._utils.dtensor import sharded_like
from pipe_adapter.batch import tree
from pipe_adapter.checkpoint import full_optimizer_state_dict
from pipe_adapter.distributed import DistributedPipe


class ParameterNames:
    """The whole model's parameters by name. Build it before a pipeline drops or replaces any."""

    def __init__(self, model: nn.Module, optimizer: Optimizer | None) -> None:
        self._model = model
        first = {parameter: name for name, parameter in model.named_parameters()}
        self._position = {name: index for index, name in enumerate(first.values())}
        aliases = model.named_parameters(remove_duplicate=False)
        self._first_name = {name: first[parameter] for name, parameter in aliases}
        self._given: list[list[str]] | None = None
        """The names in each group of the caller's own optimizer."""
        if optimizer is None:
            return
        groups = [group["params"] for group in optimizer.param_groups]
        if optimizer.state or any(parameter not in first for parameter in chain(*groups)):
            raise ValueError(
                "The optimizer has state already, or parameters that are not the model's, so it "
                "cannot follow the model onto its stages.\nPass optimizer_cls_and_kwargs instead."
            )
        self._given = [[first[parameter] for parameter in group] for group in groups]

    def rebind(self, optimizer: Optimizer) -> None:
        """Leave the caller's optimizer with the parameters that this process now has."""
        own = {name: parameter for parameter, name in self._own().items()}
        for group, names in zip(optimizer.param_groups, self._given or (), strict=True):
            group["params"] = [own[name] for name in names if name in own]
            group.pop("param_names", None)

    def gather_state(self, pipe: DistributedPipe, optimizer: Optimizer) -> dict[str, Any]:
        """On rank 0, the state dict of the whole model's optimizer. Every rank calls this."""
        groups = self._whole_groups(optimizer)
        named = full_optimizer_state_dict(pipe, optimizer).get("state", {})
        index = _indices(groups)
        local = optimizer.state_dict()
        return local | {
            "state": {index[self._first_name[name]]: state for name, state in named.items()},
            "param_groups": [
                group | {"params": [index[name] for name in names]}
                for group, names in zip(local["param_groups"], groups, strict=True)
            ],
        }

    def load_state(self, optimizer: Optimizer, whole: dict[str, Any]) -> None:
        """Load this rank's part of the state dict of the whole model's optimizer."""
        groups, own = self._whole_groups(optimizer), self._own()
        saved, live = [len(g["params"]) for g in whole["param_groups"]], list(map(len, groups))
        if saved != live:
            raise ValueError(
                f"The checkpoint's optimizer has groups of {saved} parameters, but this one has "
                f"{live}.\nTrain the same parameters, or start a new run from the saved weights."
            )
        index, state, packed = _indices(groups), {}, []
        for group, settings in zip(optimizer.param_groups, whole["param_groups"], strict=True):
            packed.append(settings | {"params": [index[own[p]] for p in group["params"]]})
            for parameter, key in zip(group["params"], packed[-1]["params"], strict=True):
                if key in whole["state"]:
                    state[key] = tree.map_tensors(partial(_copy, parameter), whole["state"][key])
        optimizer.load_state_dict(whole | {"state": state, "param_groups": packed})

    def _own(self) -> dict[Tensor, str]:
        return {p: self._first_name[name] for name, p in self._model.named_parameters()}

    def _whole_groups(self, optimizer: Optimizer) -> list[list[str]]:
        if self._given is not None:
            return self._given
        own = self._own()
        ranks = gather_object([[[own[p] for p in g["params"]] for g in optimizer.param_groups]])
        if len(set(map(len, ranks))) > 1:
            raise ValueError(
                "The ranks' optimizers have different numbers of parameter groups.\n"
                "Create every group on every rank, even where it is empty."
            )
        groups = zip(*ranks, strict=True)
        return [sorted({*chain(*parts)}, key=self._position.__getitem__) for parts in groups]


def _indices(groups: Iterable[list[str]]) -> dict[str, int]:
    return {name: index for index, name in enumerate(chain(*groups))}


def _copy(parameter: Tensor, saved: Tensor) -> Tensor:
    """A saved tensor is mapped from its file, which a later checkpoint may replace."""
    return sharded_like(parameter, saved).clone()
