import json
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe
from pipe_adapter.runtime import trace as trace_module
from tests.support import ONE_WORKER, WORKER_EACH, Watch, layouts, mlp

X = torch.ones(6, 4)
TASKS = sorted((k, s, i) for k in ("forward", "backward") for s in range(2) for i in range(3))


def step(pipe):
    pipe.train_step(X, target=X, loss_fn=nn.MSELoss())


@layouts
@pytest.mark.parametrize("run", [step, lambda pipe: pipe(X).sum().backward()])
def test_every_task_is_recorded_once_and_only_inside(devices, run):
    pipe = Pipe(mlp(), [2, 2], devices=devices, chunks=3)
    with pipe.trace() as trace:
        run(pipe)
    run(pipe)
    spans = {(s.kind, s.stage, s.microbatch): s for s in trace.spans}
    assert (sorted(spans), len(trace.spans)) == (TASKS, 12)
    for i in range(3):
        path = [("forward", 0), ("forward", 1), ("backward", 1), ("backward", 0)]
        times = [t for task in path for t in (spans[(*task, i)].start, spans[(*task, i)].end)]
        assert times[:5] == sorted(times[:5])
        assert times[4] < times[6] < times[7]


def test_the_summary_names_the_bottleneck(monkeypatch):
    ticks = []
    monkeypatch.setattr(trace_module, "perf_counter", lambda: sum(ticks))
    model = nn.Sequential(Watch(lambda _: ticks.append(1)), Watch(lambda _: ticks.append(3)))
    pipe = Pipe(model, [1, 1], devices=ONE_WORKER, chunks=2, exact=False)
    with pipe.trace() as trace:
        assert "No task ran" in trace.summary()
        pipe(X)
    assert trace.summary().splitlines() == [
        "4 tasks in 8000.0 ms",
        "stage 0 on cpu: busy 25% (2000.0 ms)",
        "stage 1 on cpu: busy 75% (6000.0 ms)",
        "bottleneck: stage 1",
    ]


def test_save_chooses_by_suffix(tmp_path):
    pipe = Pipe(mlp(), [2, 2], devices=WORKER_EACH, chunks=3)
    with pipe.trace() as trace:
        step(pipe)
    trace.save(tmp_path / "t.json")
    trace.save(str(tmp_path / "t.SVG"))
    with pytest.raises(ValueError, match=r"\.json or \.svg"):
        trace.save(tmp_path / "t.png")

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    found = [(e["cat"], e["tid"], e["args"]["microbatch"]) for e in events if e["ph"] == "X"]
    assert sorted(found) == TASKS
    titles = [e.text for e in ElementTree.parse(tmp_path / "t.SVG").findall(".//{*}title")]
    assert sum(title.endswith(" ms") for title in titles) == 12
    assert len(list(tmp_path.iterdir())) == 2


@layouts
def test_tasks_show_by_name_in_torchs_profiler(devices):
    pipe = Pipe(mlp(), [2, 2], devices=devices, chunks=3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(pipe)
    names = {event.name for event in profile.events()}
    assert {f"pipe stage {s} {kind} {i}" for kind, s, i in TASKS} | {"aten::tanh"} < names


def test_the_summary_says_why_stages_took_turns():
    pipe = Pipe(mlp(), [2, 2], devices=WORKER_EACH, chunks=3)
    with pipe.trace() as trace, torch.autograd.graph.save_on_cpu():
        step(pipe)
    assert "took turns, because a saved-tensor hook" in trace.summary()
