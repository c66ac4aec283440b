"""What the release, commit b69c9f8, promised. Nobody edits this folder to make a change pass.

Programs written against it keep working, and the files that it wrote still open. The tests use
public names only, and nothing from the other tests. ``record.py`` wrote ``files/``.
"""

import json
from pathlib import Path

import pytest
import torch

FILES = Path(__file__).with_name("files")
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH, reason=f"needs torch {version}")


def stored(name):
    if name.endswith(".json"):
        return json.loads((FILES / name).read_text())
    return torch.load(FILES / name, weights_only=False)
