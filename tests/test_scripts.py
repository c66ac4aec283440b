"""The examples and the docs' code run, and show what they claim.

The old-style, fairseq and distributed examples run beside the tests of their own part.
"""

import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def run(name, *args, needs="tqdm"):
    if find_spec(needs) is None:
        pytest.skip(f"needs {needs}")
    command = [sys.executable, ROOT / "examples" / name, *args]
    done = subprocess.run(command, capture_output=True, text=True, timeout=540)
    assert done.returncode == 0, done.stderr
    return done


def differences(text):
    found = [float(value) for value in re.findall(r"difference from .*: (\S+)", text)]
    assert len(found) == 2
    return found


def losses(text):
    return tuple(map(float, re.search(r"loss: (\S+) -> (\S+)", text).groups()))


@pytest.mark.slow
def test_demo():
    done = run("demo.py", "--steps", "12")
    assert len(re.findall(r"stage \d on ", done.stdout)) == 2
    assert "12/12" in done.stderr
    first, last = losses(done.stdout)
    assert last < 0.75 * first
    assert max(differences(done.stdout)) < 1e-4


@pytest.mark.slow
def test_finetune_gpt2():
    output = run("finetune_gpt2.py", "--steps", "3", needs="transformers").stdout
    logits, gradients = differences(output)
    assert logits < 1e-3  # The logits are near -100, where float32 has steps of 1e-5.
    assert gradients < 1e-4
    first, last = losses(output)
    assert last < first


@pytest.mark.slow
def test_before_and_after():
    assert max(differences(run("before_and_after.py", needs="fairscale").stdout)) < 1e-6


@pytest.mark.slow
def test_timeline(tmp_path):
    assert "32 tasks" in run("timeline.py", tmp_path / "step.svg").stdout
    assert (tmp_path / "step.svg").read_text().count("backward ") == 16


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


@pytest.mark.slow
def test_the_readmes_example_of_any_model(capsys):
    pytest.importorskip("transformers")
    example = examples("README.md")[1]
    for code in (example, example.replace("apply_pipeline(model)", "")):
        exec(code, {})
    pipelined, plain = capsys.readouterr().out.splitlines()
    assert pipelined == plain
    assert "France is Paris" in plain


@pytest.mark.parametrize("page", ["README.md", "docs/pipe.md", "docs/exact.md"])
def test_a_pages_first_example(page):
    exec(examples(page)[0], names := {})
    assert all(parameter.grad is not None for parameter in names["model"].parameters())
