"""How transformers' ``generate`` is cut into micro-batches, and its sequences are joined."""

import inspect
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo
from pipe_adapter.batch import tree
from pipe_adapter.huggingface import is_cache
from pipe_adapter.huggingface.adapters import WithRowNumbers
from pipe_adapter.huggingface.dispatch import DEVICE_MAP

# These see the whole batch, keep state of their own, or give more than the sequences.
_NEED_WHOLE_BATCH = (
    "assistant_model",
    "cache_implementation",
    "custom_generate",
    "logits_processor",
    "prefix_allowed_tokens_fn",
    "return_dict_in_generate",
    "stopping_criteria",
    "streamer",
    "synced_gpus",
)
_INFER_MASK = "_prepare_attention_mask_for_generation"


class GenerateCall:
    """One call's arguments: the ``inputs``, which have rows, and the ``settings``."""

    def __init__(
        self, model: nn.Module, generate: Callable[..., Any], args: Any, kwargs: Any
    ) -> None:
        self._model: Any = model
        mixin = sys.modules["transformers.generation.utils"].GenerationMixin
        generate = generate.__wrapped__ if isinstance(generate, WithRowNumbers) else generate
        self._is_standard = getattr(generate, "__func__", None) is mixin.generate
        self.args: tuple[Any, ...] = () if self._is_standard else args
        if self._is_standard:
            inspect.signature(generate).bind(*args, **kwargs)
            kwargs = dict(zip(inspect.signature(generate).parameters, args, strict=False)) | kwargs
        names = {"generation_config", "tokenizer", *_NEED_WHOLE_BATCH}
        names.update(vars(self._model.generation_config))
        self.settings = {name: value for name, value in kwargs.items() if name in names}
        self.inputs = {name: value for name, value in kwargs.items() if name not in names}

    def can_split(self) -> bool:
        """Whether each row's tokens depend on that row of the inputs alone."""
        if not self._is_standard or any(map(self._setting, _NEED_WHOLE_BATCH)):
            return False
        rows = {tensor.shape[:1] for tensor in tree.tensors(self.inputs, objects=False)}
        return len(rows) <= 1 and not any(map(is_cache, self.inputs.values()))

    def most_new_tokens(self) -> int:
        """An upper bound. Without either setting, transformers makes 20."""
        return self._setting("max_new_tokens") or self._setting("max_length") or 20

    def samples(self) -> bool:
        return bool(self._setting("do_sample"))

    def prepare_model(self, undo: Undo) -> None:
        """With a device map in sight, ``generate`` would give the encoder an accelerate hook."""
        state = vars(self._model)
        # A static cache needs the map, or all its layers would be made on one device.
        if DEVICE_MAP in state and not self._setting("cache_implementation"):
            undo.later(state.__setitem__, DEVICE_MAP, state[DEVICE_MAP])
            del state[DEVICE_MAP]
        # It asks if any row has padding, yet a row gets the same mask whatever the answer.
        if self._is_standard and self.inputs.get("attention_mask") is None:
            unseen = torch_compat.without_dispatch_modes()(getattr(self._model, _INFER_MASK))
            undo.bind([(state, _INFER_MASK, unseen)])

    def join(self, sequences: Sequence[Tensor]) -> Tensor:
        """Fill up the micro-batches that ended early, as ``generate`` does its rows."""
        length = max(part.shape[1] for part in sequences)
        return torch.cat(
            [
                part
                if part.shape[1] == length
                else nn.functional.pad(part, (0, length - part.shape[1]), value=self._filler())
                for part in sequences
            ]
        )

    def _filler(self) -> int:
        pad, eos = (self._first_id(name) for name in ("pad_token_id", "eos_token_id"))
        if (self._setting("num_beams") or 1) > 1:  # Beam search takes a pad token of 0 for none.
            return -1 if eos is None else pad or eos
        return next(token for token in (pad, eos, 0) if token is not None)

    def _first_id(self, name: str) -> int | None:
        value = self._setting(name)
        return None if value is None else int(torch.as_tensor(value).flatten()[0])

    def _setting(self, name: str) -> Any:
        if name in self.settings:
            return self.settings[name]
        configs = (self.settings.get("generation_config"), self._model.generation_config)
        return next((v for c in configs if (v := getattr(c, name, None)) is not None), None)
