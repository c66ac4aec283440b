"""Let pickles from earlier releases find the classes and functions that have moved since.

A pickle names each of them by its module. Importing a module that is gone gives one that holds just
those names. An attribute that an old pickle lacks needs a default on its class, as ``Pipe.exact``
has. ``tests/release/`` opens the pickles of each release.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Each old address, and the module that has the name now. The old module must no longer exist.
_MOVED = {
    # In pickles of both releases.
    "engine.engine.Engine": "runtime.engine",
    "engine.timeline.Span": "runtime.timeline",
    "state.checkpoint.load_checkpoint": "checkpoint",
    "state.checkpoint.save_checkpoint": "checkpoint",
    "state.full.full_optimizer_state_dict": "checkpoint",
    "state.full.full_state_dict": "checkpoint",
    # In those of the first, b69c9f8.
    "compat.fairseq.halves.Decoder": "fairseq.halves",
    "compat.fairseq.halves.Encoder": "fairseq.halves",
    "compat.fairseq.halves._BatchFirst": "fairseq.halves",
    "compat.fairseq.halves._Holder": "fairseq.halves",
    "core.layouts.LayerKey": "keys.layouts",
    "core.microbatch.Chunk": "batch.markers",
    "core.microbatch.NoChunk": "batch.markers",
    "core.partitioning.Partitioning": "runtime.partitioning",
    "core.skip.Namespace": "runtime.skip",
    "core.skip.Skippable": "runtime.skip",
    "core.skip.pop": "runtime.skip",
    "core.skip.skippable": "runtime.skip",
    "core.skip.stash": "runtime.skip",
    "core.skip.verify_skippables": "runtime.skip",
    "core.stage.Stage": "runtime.stage",
    "core.task.is_checkpointing": "runtime.task",
    "core.task.is_recomputing": "runtime.task",
    # In those of the second, b399125.
    "blocks.huggingface.dispatch.Dispatch": "huggingface.dispatch",
    "blocks.survey.Block": "blocks.plan",
    "stage.cuts._Cut": "runtime.cuts",  # On a stage's input, if a layer has kept that.
    "stage.partitioning.Partitioning": "runtime.partitioning",
    "stage.skip.Namespace": "runtime.skip",
    "stage.skip.Skippable": "runtime.skip",
    "stage.skip.pop": "runtime.skip",
    "stage.skip.skippable": "runtime.skip",
    "stage.skip.stash": "runtime.skip",
    "stage.skip.verify_skippables": "runtime.skip",
    "stage.stage.Stage": "runtime.stage",
    "stage.task.is_checkpointing": "runtime.task",
    "stage.task.is_recomputing": "runtime.task",
}
_PREFIX = f"{__package__}."


class _Finder:
    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_gone = any(f"{_PREFIX}{old}".startswith(f"{name}.") for old in _MOVED)
        return ModuleSpec(name, self, is_package=True) if is_gone else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        for old, new in _MOVED.items():
            home, _, name = f"{_PREFIX}{old}".rpartition(".")
            if home == module.__name__:
                setattr(module, name, getattr(import_module(_PREFIX + new), name))


sys.meta_path.append(_Finder())  # The last, so it is asked only about modules that do not exist.
