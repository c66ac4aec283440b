"""Each old-style example gives the same losses on its real library, under `run` and migrated."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from pipe_adapter.cli.main import main
from tests.compat.libraries import LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"
LIBRARIES = {
    "old_fairscale.py": "fairscale",
    "old_torchgpipe_unet.py": "torchgpipe",
    "old_torch_transformer.py": "torch.distributed.pipeline.sync",
}
# What the real libraries print on a CPU. The first test checks it wherever one is installed.
LOSSES = {
    "old_fairscale.py": "1.422514 1.374270 1.316419 1.075964 0.924417 0.813915 0.704891 0.521665"
    " 0.723452",
    "old_torchgpipe_unet.py": "1.033029 0.849281 0.653501 0.313362 0.409968 0.265342 0.298989"
    " 0.179189",
    "old_torch_transformer.py": "2.958929 2.344244 1.756918 1.227661 0.796827 0.511261 0.356586"
    " 0.262321",
}

pytestmark = [
    pytest.mark.parametrize("name", LIBRARIES),
    pytest.mark.filterwarnings("ignore:.*(deprecated|ProcessGroup)"),
]


@pytest.fixture(autouse=True)
def _on_cpu_and_loopback(monkeypatch):
    for name, value in {**LOOPBACK, "CUDA_VISIBLE_DEVICES": ""}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


def assert_losses(printed, name):
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", printed)]
    assert losses == pytest.approx([float(loss) for loss in LOSSES[name].split()], abs=5e-5)


def test_on_the_real_library(name, capsys):
    pytest.importorskip(LIBRARIES[name])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert_losses(capsys.readouterr().out, name)


@pytest.mark.slow
def test_under_run(name):
    command = [sys.executable, "-m", "pipe_adapter", "run", str(EXAMPLES / name)]
    assert_losses(subprocess.check_output(command, text=True), name)


def test_after_migrate(name, tmp_path, capsys):
    script = shutil.copy(EXAMPLES / name, tmp_path)
    assert main(["migrate", "--write", script]) == 0
    assert main(["migrate", "--check", script]) == 0
    assert not re.search(rf"^(from|import) {LIBRARIES[name]}", Path(script).read_text(), re.M)
    capsys.readouterr()
    runpy.run_path(script, run_name="__main__")
    assert_losses(capsys.readouterr().out, name)
