"""Move a finished draft into its Hugging Face folder, which must load wherever a kill lands.

Old and new shards may have the same names, and only one file can be replaced at a time. So the
folder is first pointed at the shards inside the draft, and back at its own once they are in place.
"""

import json
import os
import re
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipe_adapter.huggingface.pretrained.files import (
    CONFIG,
    INDEX,
    WEIGHTS,
    WEIGHTS_SETTING,
    main_file,
    read_json,
)
from pipe_adapter.state.folder import flush

_DRAFT = re.compile(r"\.draft-[0-9a-f]{16}")
_SHARD = re.compile(r"model-\d{5}-of-\d{5}\.safetensors")


def draft_name() -> str:
    """Return a name for the subfolder in which a save writes its files."""
    return f".draft-{uuid.uuid4().hex[:16]}"


def publish(draft: Path) -> None:
    """Move the draft's files to its parent. If this raises, the parent may still need the draft."""
    folder = draft.parent
    files = sorted(filter(Path.is_file, draft.rglob("*")))
    for path in (*files, draft):
        flush(path)
    for file in files:
        if file.name not in (CONFIG, INDEX) and not _SHARD.fullmatch(file.name):
            _move(file, folder / file.relative_to(draft))
    finished = [draft]
    if (draft / INDEX).exists():
        _publish_model(draft)
        # Nothing points at the drafts of killed saves any more.
        finished = [entry for entry in folder.iterdir() if _DRAFT.fullmatch(entry.name)]
    for each in finished:
        _interim_index(each).unlink(missing_ok=True)
        shutil.rmtree(each, ignore_errors=True)


def _publish_model(draft: Path) -> None:
    folder = draft.parent
    has_old_weights = main_file(folder) is not None
    if has_old_weights:
        _point_at(draft)
    for old in sorted(folder.iterdir()):
        if old.name == WEIGHTS or _SHARD.fullmatch(old.name):
            old.unlink()
    place = _link if has_old_weights else _move
    for file in sorted(draft.iterdir()):
        if _SHARD.fullmatch(file.name):
            place(file, folder / file.name)
    flush(folder)
    # Over old weights, the configuration points at the draft until the end. In a new folder, the
    # index comes last, so that the folder has no weights until it is complete.
    for name in (INDEX, CONFIG) if has_old_weights else (CONFIG, INDEX):
        if (draft / name).exists():
            _move(draft / name, folder / name)


def _interim_index(draft: Path) -> Path:
    return draft.with_name(f"{draft.name}.{INDEX}")


def _point_at(draft: Path) -> None:
    """Make the parent folder load the draft's shards, so that it needs none of its own."""
    index = read_json(draft / INDEX)
    index["weight_map"] = {key: f"{draft.name}/{name}" for key, name in index["weight_map"].items()}
    if (draft / CONFIG).exists():
        # The old weights may not fit the new configuration, so one rename has to switch both.
        interim = _interim_index(draft).name
        _put(draft, interim, index)
        _put(draft, CONFIG, read_json(draft / CONFIG) | {WEIGHTS_SETTING: interim})
    _put(draft, INDEX, index)


def _put(draft: Path, name: str, content: Mapping[str, Any]) -> None:
    """Replace a JSON file in the draft's parent. A link there is replaced, and not followed."""
    scratch = draft / "scratch.json"
    scratch.write_text(json.dumps(content, indent=2) + "\n", "utf-8")
    flush(scratch)
    _move(scratch, draft.parent / name)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(exist_ok=True)
    if not (target.name == "README.md" and target.exists()):  # peft's blank model card.
        source.replace(target)
        flush(target.parent)


def _link(source: Path, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links.
        shutil.copy(source, target)
        flush(target)
