import json

import pytest

from pipe_adapter.bench.memory import MemoryUse
from pipe_adapter.bench.results import Outcome, Results, Row
from pipe_adapter.bench.settings import make_cases
from pipe_adapter.cli.main import main

MIB = 1 << 20
QUICK = {"threads": 1, "rounds": 2, "seconds": 0, "memory": False, "devices": "cpu:0,cpu:1"}
ATTENTION = {"layers": 2, "width": 8, "heads": 2, "hidden": 8, "length": 4}
SMALL = {
    "transformer": ATTENTION | {"vocab": 9, "dropout": 0.5},
    "encoder": ATTENTION | {"dropout": 0.5},
    "llama": ATTENTION | {"vocab": 9},
    "resnet": {"blocks": [1, 1], "width": 2, "classes": 3, "image": 16},
    "unet": {"depth": 1, "width": 2, "image": 8},
    "mlp": {},
    "custom": {"layers": 2},
    "waiting": {"forward_ms": 0.1, "backward_ms": 0.1},
    "waiting-split": {"layers": 2, "ms": 0.1},
}


def case_of(**settings):
    (case,) = make_cases([QUICK], settings)
    return case


def outcome_of(seconds, **settings):
    """An outcome with made-up samples. A rival's peak memory is 1 MiB for each millisecond."""
    rows = [
        Row(rival, 1, samples, 0.0, MemoryUse(MIB, round(samples[0] * 1000) * MIB, 0))
        for rival, samples in seconds.items()
    ]
    return Outcome(case_of(**{"model": "mlp"} | settings), rows)


def results_of(*outcomes, torch="2.13.0"):
    environment = {"torch": torch, "cpu": "a $cpu^$", "cores": "2", "gpus": "none"}
    return Results("", "2025-01-01T00:00:00+00:00", environment, list(outcomes))


@pytest.fixture
def bench(capsys, tmp_path, monkeypatch):
    """Run the command in a scratch folder, and return its status and all that it printed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, settings=None):
        if settings is not None:
            (tmp_path / "settings.json").write_text(json.dumps(settings))
            arguments = ("settings.json", *arguments)
        status = main(["bench", *map(str, arguments)])
        printed = capsys.readouterr()
        return status, printed.out + printed.err

    return run
