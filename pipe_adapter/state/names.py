"""Translate between a model's own keys and those that it would have with no pipe in it."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from pipe_adapter._utils.torch_compat import COMPILED_CHILD
from pipe_adapter.keys.layouts import is_pipe
from pipe_adapter.keys.renaming import (
    deferred_sums,
    join,
    match_deferred_sums,
    metadata_of,
    moved,
    renamed,
    with_metadata,
)


class PlainNames:
    """The plain names of a pipe, of a model that holds pipes, or of a plain model.

    DDP and ``torch.compile`` add nothing to a name where they wrap the whole model or a pipe.
    """

    def __init__(self, model: nn.Module) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"expected a pipe or another nn.Module, not {type(model).__name__}.")
        while child := _wrapped_child(model):
            model = model.get_submodule(child)
        self.model = model
        self.pipes: dict[str, nn.Module] = {}  # By plain path.
        self._to_plain: dict[str, str] = {}
        self._scaffolding: set[str] = set()  # Modules that the plain model lacks.
        for path, module in model.named_modules(remove_duplicate=False):
            plain = self._plain(path)
            if is_pipe(module):
                self.pipes[plain] = module
                for name, prefix in module._layer_keys():
                    self._to_plain[join(path, prefix)] = join(plain, name)
                    while prefix := prefix.rpartition(".")[0]:
                        self._scaffolding.add(join(path, prefix))
            elif (child := _wrapped_child(module)) and any(map(is_pipe, module.modules())):
                self._to_plain[join(path, child)] = plain
                self._scaffolding.add(path)
        self._to_own = {plain: own for own, plain in self._to_plain.items()}

    def state_dict(self) -> OrderedDict[str, Any]:
        """Return the live parameters and buffers, under their plain names."""
        state = self.model.state_dict(keep_vars=True)
        deferred = {
            path
            for path, module in self.model.named_modules(remove_duplicate=False)
            if type(module).__name__ == "DeferredBatchNorm"
        }
        for key in deferred_sums(state):
            if key.rpartition(".")[0] in deferred:
                del state[key]
        metadata = {
            self._plain(path): entry
            for path, entry in metadata_of(state).items()
            if path not in self._scaffolding
        }
        return with_metadata(renamed(state, "", self._plain), metadata)

    def parameters(self) -> dict[Tensor, list[str]]:
        """Map each parameter to its plain names, of which a tied one has several."""
        names: dict[Tensor, list[str]] = {}
        # Some wrappers hide themselves in the state dict alone, so its keys come first.
        for name, value in self.state_dict().items():
            if isinstance(value, nn.Parameter):
                names.setdefault(value, []).append(name)
        for name, parameter in self.model.named_parameters():
            names.setdefault(parameter, [self._plain(name)])
        return names

    def to_own(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        """Turn a plain state dict into one for ``self.model.load_state_dict``."""
        entries = renamed(state_dict, "", self._own)
        match_deferred_sums(entries, self.model.state_dict(keep_vars=True))
        metadata: dict[str, Any] = {path: {} for path in self._to_plain}
        metadata.update((self._own(path), entry) for path, entry in metadata_of(state_dict).items())
        return with_metadata(entries, metadata)

    def module(self, plain_path: str) -> nn.Module | None:
        try:
            return self.model.get_submodule(self._own(plain_path))
        except AttributeError:
            return None

    def _own(self, key: str) -> str:
        return moved(key, self._to_own) or key

    def _plain(self, key: str) -> str:
        return moved(key, self._to_plain) or key


def _wrapped_child(module: nn.Module) -> str | None:
    if isinstance(module, DataParallel | DistributedDataParallel):
        return "module"
    return COMPILED_CHILD if COMPILED_CHILD in dict(module.named_children()) else None
