import json
import sys
from pathlib import Path

import pytest
import torch

from pipe_adapter.bench.results import write_results
from tests.bench.conftest import QUICK, outcome_of, results_of


@pytest.mark.slow
def test_results_are_written_and_can_be_run_again_and_compared(bench):
    settings = QUICK | {"model": "mlp", "description": "Größe", "rivals": ["pipe-serial"]}
    status, printed = bench("--chunks", "2", "--memory", "--output", "old.json", settings=settings)
    assert status == 0
    assert printed.startswith("Größe\n")
    stored = json.loads(Path("old.json").read_text())
    assert (stored["version"], stored["environment"]["torch"]) == (1, torch.__version__)
    plain, pipe = stored["cases"][0]["rows"]
    assert pipe["rival"] == "pipe-serial:except_last"
    assert pipe["speedup"] == plain["median_seconds"] / pipe["median_seconds"]
    if sys.platform == "linux":
        assert set(pipe["memory"]) == {"activations", "total", "idle"}

    status, printed = bench("--compare", "old.json", "--no-memory")
    assert status == 0
    assert "chunks 2" in printed.partition("Compared with")[2]
    assert "nly in" not in printed


@pytest.mark.slow
def test_the_masks_agree_and_are_measured_against_torchs(bench):
    status, printed = bench("--model", "mask", "--size", "size=130", settings=QUICK)
    assert status == 0
    assert "\n  ours " in printed
    assert "\n  pre-2021 " in printed
    assert "against torch. Largest relative difference from torch: 0." in printed


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--size layers", "--size takes NAME=VALUE"),
        ("--chunks 2,x", "chunks must be a whole number, 1 or more, but it is 'x'"),
        ("--output missing/results.json", "no writable folder"),
        ("--output .", "not a plain file"),
        ("--output settings.json", "would be overwritten"),
        ("--plot plot.txt", "unknown suffix for --plot '.txt'"),
        ("--plot plot.png", "pip install matplotlib"),
        ("--model mask --plot plot.png", "the mask has none"),
        ("--compare missing.json", "cannot read missing.json"),
        ("--compare settings.json", "holds no benchmark results"),
        ("--compare old.json --chunks 2", "no case in common"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_runs(bench, monkeypatch, arguments, message):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    write_results(results_of(outcome_of({"plain": [1.0]})), Path("old.json"))
    status, printed = bench(*arguments.split(), settings={"model": "mlp"})
    assert status == 2
    assert printed.startswith("pipe-adapter bench: ")
    assert message in printed
    assert json.loads(Path("settings.json").read_text()) == {"model": "mlp"}


def test_list_shows_the_cases(bench):
    assert bench("--model", "mlp", "--balance", "1,3", "--rivals", "pipe", "--list") == (
        0,
        "mlp(layers=4, width=8), batch 32, balance [1, 3], chunks 4: plain, pipe:except_last\n",
    )
