"""What the releases promised. Nobody edits the stored files to make a change pass.

Programs written against a release keep working, and the files that it wrote still open. The tests
use public names only, and nothing from the other tests. ``record.py`` wrote ``files/``, which has a
folder for each release, named by its commit.
"""

import json
from pathlib import Path

import pytest
import torch

FILES = Path(__file__).with_name("files")
RELEASES = FIRST, SECOND = "b69c9f8", "b399125"
TORCH = tuple(int(part) for part in torch.__version__.split(".")[:2])


def needs_torch(*version):
    return pytest.mark.skipif(version > TORCH, reason=f"needs torch {version}")


def stored(release, name):
    if name.endswith(".json"):
        return json.loads((FILES / release / name).read_text())
    return torch.load(FILES / release / name, weights_only=False)
