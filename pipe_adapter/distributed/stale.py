"""Keep the user's own model object from being saved, since no rank has all of its new weights."""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

from torch import nn

_guarded: WeakKeyDictionary[nn.Module, list[Any]] = WeakKeyDictionary()


def _refuse(name: str) -> NoReturn:
    raise RuntimeError(
        f"{name} is trained on another rank of a DistributedPipe, so this rank would save its old "
        "values.\nCall save_checkpoint(path, pipe) on every rank; or call full_state_dict(pipe) on "
        "every rank, and on rank 0 load the result into the model before saving that."
    )


class StaleGuard:
    """Makes ``state_dict`` raise on other ranks' layers, from a training step until a load."""

    def __init__(self, own: Iterable[nn.Module], others: Iterable[nn.Module]) -> None:
        self.steps = 0
        for module in own:  # An earlier pipe may have had it elsewhere.
            for handle in _guarded.pop(module, ()):
                handle.remove()
        for module in others:
            hooks = _Hooks(self)
            _guarded.setdefault(module, []).extend(
                [
                    module.register_state_dict_pre_hook(hooks.saving),
                    module.register_load_state_dict_pre_hook(hooks.loading),
                ]
            )


class _Hooks:
    def __init__(self, guard: StaleGuard) -> None:
        self._guard = guard
        self._loaded_at = 0

    def saving(self, module: nn.Module, prefix: str, keep_vars: bool) -> None:
        if self._loaded_at < self._guard.steps and not keep_vars:
            for name in _trained(module):
                _refuse(prefix + name)

    def loading(self, module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        if all(prefix + name in state for name in _trained(module)):
            self._loaded_at = self._guard.steps


def _trained(module: nn.Module) -> list[str]:
    return [name for name, p in module.named_parameters(recurse=False) if p.requires_grad]


def refuse_save_pretrained(*args: Any, **kwargs: Any) -> NoReturn:
    """Takes the place of that method on a model that has lost the other ranks' tensors."""
    raise RuntimeError(
        "This model is part of a DistributedPipe, so this rank has only some of its weights.\n"
        "Call pipe.save_pretrained(folder) on every rank."
    )
