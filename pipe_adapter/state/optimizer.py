"""An optimizer's state and settings, by the names of its parameters in place of their positions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from pipe_adapter.keys.renaming import some

Names = Mapping[Tensor, Sequence[str]]

# These choose kernels for the machine at hand, so the live optimizer keeps its own.
_KERNEL_SETTINGS = ("foreach", "fused", "capturable", "differentiable")
# These change the update, and an older torch would accept them and do nothing.
_LATER_SETTINGS = ("maximize", "decoupled_weight_decay")
_MEMBERS = ("params", "param_names")

_WITHOUT = "or leave the optimizer out to load the weights alone."


@dataclass
class SavedOptimizer:
    kind: str  # The name of its class.
    state: dict[str, Any]  # By parameter name.
    settings: dict[str, dict[str, Any]]  # Each parameter's group, since ranks differ in groups.
    shared_state: dict[Any, Any]  # What `optimizer.state` holds for no parameter.
    extras: dict[str, Any]  # What its state dict holds besides "state" and "param_groups".


def named_state_dict(optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """Return ``optimizer.state_dict()`` with each parameter's first name in place of its index."""
    groups = _group_names(optimizer, names)
    packed = optimizer.state_dict()
    by_index = {
        index: aliases[0]
        for group, members in zip(packed["param_groups"], groups, strict=True)
        for index, aliases in zip(group["params"], members, strict=True)
    }
    return {
        **packed,
        "state": {by_index.get(key, key): value for key, value in packed["state"].items()},
        "param_groups": [
            {**_settings(group), "params": [by_index[index] for index in group["params"]]}
            for group in packed["param_groups"]
        ],
    }


def capture(optimizer: Optimizer, names: Names) -> SavedOptimizer:
    """Take the optimizer's state apart by parameter. The tensors are the live ones."""
    named = named_state_dict(optimizer, names)
    state, groups = named.pop("state"), named.pop("param_groups")
    settings = {name: _settings(group) for group in groups for name in group["params"]}
    return SavedOptimizer(
        kind=type(optimizer).__name__,
        state={key: value for key, value in state.items() if key in settings},
        settings=settings,
        shared_state={key: value for key, value in state.items() if key not in settings},
        extras=named,
    )


def fit(saved: SavedOptimizer, optimizer: Optimizer, names: Names) -> dict[str, Any]:
    """Return the state dict that gives ``optimizer`` the saved state, or say why there is none."""
    groups = [
        [next((name for name in aliases if name in saved.settings), aliases[0]) for aliases in g]
        for g in _group_names(optimizer, names)
    ]
    if saved.kind != type(optimizer).__name__:
        raise ValueError(
            f"the checkpoint holds the state of {saved.kind}, but the optimizer is "
            f"{type(optimizer).__name__}.\nPass a {saved.kind}, {_WITHOUT}"
        )
    _require_same_parameters([name for group in groups for name in group], list(saved.settings))
    state, packed_groups, index = dict(saved.shared_state), [], 0
    for live, members in zip(optimizer.param_groups, groups, strict=True):
        settings = _group_settings(saved, members)
        _require_known_settings(settings, live, optimizer)
        for key, value in settings.items():
            if isinstance(value, Tensor) and isinstance(live.get(key), Tensor):
                settings[key] = value.to(live[key].device)
        indices = range(index, index + len(members))
        index = indices.stop
        packed_groups.append({**live, **settings, "params": list(indices)})
        for i, name in zip(indices, members, strict=True):
            if name in saved.state:
                state[i] = saved.state[name]
    return {**saved.extras, "state": state, "param_groups": packed_groups}


def restore(optimizer: Optimizer, state_dict: dict[str, Any], recast: set[Tensor]) -> None:
    """Load what :func:`fit` returned. The optimizer may go on using its very tensors.

    ``recast`` holds the parameters whose dtype differs from the one that they were saved in.
    """
    optimizer.load_state_dict(state_dict)
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    for index, parameter in enumerate(parameters):
        if index in state_dict["state"] and parameter not in recast:
            live = optimizer.state[parameter]
            live.update(_uncast(live, state_dict["state"][index]))


def _uncast(loaded: Any, saved: Any) -> Any:
    # torch casts all state to the parameter's dtype, which rounds NAdam's float32 `mu_product`
    # or a master copy beside half-precision weights. It also garbles strings.
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device, copy=True)
    if isinstance(saved, dict):
        return {key: _uncast(value, saved.get(key)) for key, value in loaded.items()}
    if isinstance(saved, list | tuple):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in _MEMBERS}


def _group_names(optimizer: Optimizer, names: Names) -> list[list[Sequence[str]]]:
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"expected a torch optimizer, not {type(optimizer).__name__}.")
    for i, group in enumerate(optimizer.param_groups):
        for j, parameter in enumerate(group["params"]):
            if parameter not in names:
                raise ValueError(
                    f"parameter {j} in the optimizer's group {i}, of shape "
                    f"{list(parameter.shape)}, is not one of the model's, so it has no name.\n"
                    "Build the optimizer from the pipe's parameters(). If it trains other modules "
                    "too, pass one module that holds them all, such as an nn.ModuleDict."
                )
    return [[names[p] for p in group["params"]] for group in optimizer.param_groups]


def _require_same_parameters(live: Sequence[str], saved: Sequence[str]) -> None:
    problems = [
        f"only {side} trains {some(sorted(extra))}"
        for side, extra in (("this one", {*live} - {*saved}), ("the saved one", {*saved} - {*live}))
        if extra
    ]
    if problems:
        raise ValueError(
            f"the optimizer differs from the checkpoint's: {'; '.join(problems)}.\n"
            f"Give it the same parameters, {_WITHOUT}"
        )


def _group_settings(saved: SavedOptimizer, members: Sequence[str]) -> dict[str, Any]:
    each = [
        {key: value for key, value in saved.settings[name].items() if key not in _KERNEL_SETTINGS}
        for name in members
    ]
    for name, settings in zip(members, each, strict=True):
        for key in {**each[0], **settings}:
            first, other = each[0].get(key), settings.get(key)
            if not _same(first, other):
                raise ValueError(
                    f'"{members[0]}" and "{name}" are in one group of this optimizer, but were '
                    f"saved with {key}={first} and {key}={other}.\n"
                    f"Group the parameters as they were, {_WITHOUT}"
                )
    return each[0] if each else {}


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return torch.equal(one, other)
    return bool(one == other)


def _require_known_settings(
    settings: Mapping[str, Any], live: Mapping[str, Any], optimizer: Optimizer
) -> None:
    for key in _LATER_SETTINGS:
        implied = key == "decoupled_weight_decay" and isinstance(optimizer, torch.optim.AdamW)
        if settings.get(key) and key not in live and not implied:
            raise ValueError(
                f"the checkpoint's optimizer has {key}=True, which {type(optimizer).__name__} in "
                f"torch {torch.__version__} would ignore.\nUse a newer torch, {_WITHOUT}"
            )
