"""Print the times of a step and of the mask. Only the numbers can fail, never the times."""

import pytest
import torch

from pipe_adapter.bench.case import Trial
from pipe_adapter.bench.child import Requests
from pipe_adapter.bench.labels import find_rival
from pipe_adapter.bench.measure import measure
from pipe_adapter.bench.report import format_outcome
from pipe_adapter.bench.settings import make_cases
from tests.gpu.machine import COUNT, SIMULATED

STAGES = max(2, min(COUNT, 4))
STEP = {
    "model": "encoder",
    "sizes": {"layers": 8, "width": 512, "heads": 8, "hidden": 2048, "length": 256},
    "stages": STAGES,
    "chunks": 8,
    "devices": [stage % COUNT for stage in range(STAGES)],
    "rivals": ["plain", "pipe", "train-step:never"],
    "tolerance": 1e-3,
}
MASK = {"model": "mask", "sizes": {"size": 2048}, "devices": [0], "rivals": ["torch", "ours"]}
QUICK = {"threads": 1, "warmup": 3, "rounds": 5, "memory": False}


@pytest.mark.parametrize("settings", [STEP, MASK], ids=["a step", "the mask"])
def test_times(settings, capsys):
    flags = QUICK
    if SIMULATED:  # Each rival has a process of its own, and there is no simulator in those.
        sizes = dict.fromkeys(settings["sizes"], 8)
        flags = QUICK | {"devices": ["cpu"] * STAGES, "sizes": sizes, "rounds": 1, "seconds": 0}
    (case,) = make_cases([settings], flags)
    outcome = measure(case)
    with capsys.disabled():
        print(f"\n{format_outcome(outcome)}")
    assert outcome.failed == {}
    assert len(outcome.rows) == len(case.rivals)


def test_the_benchmark_counts_a_gpus_memory(monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)  # This process has more to do.
    settings = {"model": "mlp", "sizes": {"layers": 2, "width": 1024}, "batch": 2, "chunks": 1}
    (case,) = make_cases([settings], {"devices": [0, COUNT - 1]})
    rival, case = find_rival(case, "pipe:never")
    memory = Requests(rival, Trial(case, torch.get_num_threads(), 0, "")).memory()
    weights = 2 * 1024 * 1024 * 4
    assert weights <= memory.idle <= memory.total - weights
