"""Load a Hugging Face folder, one tensor at a time."""

from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import nn

from pipe_adapter.huggingface.pretrained.files import ADAPTER_FILES, main_file, open_weights
from pipe_adapter.huggingface.pretrained.matching import Destination, match_adapter, match_model
from pipe_adapter.keys.renaming import metadata_of, tagged
from pipe_adapter.state.entries import PARTIAL, is_meta
from pipe_adapter.state.loading import Loader
from pipe_adapter.state.names import PlainNames


def load_pretrained(folder: Path, pipe: nn.Module) -> None:
    """Load the folder into a model that this process has all of."""
    plain = PlainNames(pipe)
    with Loader(plain) as loader:
        loader.complete_model()
        whole = plain.state_dict()
        empty = {key for key, value in whole.items() if is_meta(value)}
        read_folder(folder, loader, plain, plain.model, whole, empty)


def read_folder(
    folder: Path,
    loader: Loader,
    names: PlainNames,
    model: nn.Module,
    whole: Mapping[str, Any],
    empty: Collection[str],
) -> None:
    """Load the keys that ``names`` has. ``whole`` and ``empty`` are as in ``Destination``."""
    live, main = names.state_dict(), main_file(folder)
    assert main is not None
    match = match_adapter if main.name in ADAPTER_FILES else match_model
    with ExitStack() as files:
        values = match(open_weights(main, files), folder, Destination(model, whole, live, empty))
        # A folder has no layers' versions, and its keys have been matched with today's.
        entries = tagged("model/", values) | tagged("module/", metadata_of(live))
        loader.load({**entries, PARTIAL: True}, None)
