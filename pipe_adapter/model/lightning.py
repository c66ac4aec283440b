"""Keep Lightning from gathering an optimizer's state on its root device.

It does so when it resumes from a checkpoint, and has no hook or setting for that. Moving the state
back afterwards would be too late, as the state of all stages rarely fits on one GPU.
"""

import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_FUNCTION = "_optimizer_to_device"
_MODULES = (
    "lightning.fabric.utilities.optimizer",
    "lightning.pytorch.strategies.strategy",
    "lightning_fabric.utilities.optimizer",
    "pytorch_lightning.strategies.strategy",
)


def keep_optimizer_state_with_parameters() -> None:
    """Wrap the function that moves it, if Lightning has been imported."""
    for module in filter(None, map(sys.modules.get, _MODULES)):
        move = getattr(module, _FUNCTION, None)
        if move is not None and not isinstance(move, _MoveState):
            setattr(module, _FUNCTION, _MoveState(move))


class _MoveState:
    """Differs from ``move`` only for parameters on another GPU, with which no step could run."""

    def __init__(self, move: Callable[[Any, Any], None]) -> None:
        self._move = move

    def __call__(self, optimizer: Any, device: torch.device | str) -> None:
        root = torch.device(device)
        for key, state in list(optimizer.state.items()):
            is_on_a_gpu = isinstance(key, Tensor) and key.device.type == root.type != "cpu"
            one = SimpleNamespace(state={key: state})
            self._move(one, key.device if is_on_a_gpu else device)
            optimizer.state[key] = one.state[key]
