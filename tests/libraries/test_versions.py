"""The lowest versions of transformers, peft and accelerate."""

import re
import sys
from pathlib import Path

import pytest

from pipe_adapter.huggingface.versions import LOWEST
from tests.blocks import models
from tests.libraries.support import pipelined, with_adapter


def test_the_extra_declares_the_same_bounds():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    (extra,) = re.findall(r"^huggingface = (.*)", project, re.MULTILINE)
    assert dict(re.findall(r'"(\w+)>=([\d.]+)"', extra)) == LOWEST


@pytest.mark.parametrize("library", LOWEST)
def test_an_older_release_is_refused_only_if_the_model_uses_it(library, monkeypatch):
    hooks = pytest.importorskip("accelerate.hooks")
    model = with_adapter(models.llama())
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook())
    monkeypatch.setattr(sys.modules[library], "__version__", "0.9.2.dev0")
    with pytest.raises(RuntimeError, match=f"{library} 0.9.2.dev0, .* needs {LOWEST[library]}"):
        pipelined(model)
    assert "forward" not in vars(model.get_base_model()) and "_hf_hook" in vars(model.lm_head)
    pipelined(models.Stack())
