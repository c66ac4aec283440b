import multiprocessing
import platform
from contextlib import closing
from functools import partial
from importlib.util import find_spec

import pytest
import torch

from pipe_adapter.bench.agreement import check_agreement
from pipe_adapter.bench.case import Trial
from pipe_adapter.bench.child import Requests
from pipe_adapter.bench.labels import find_rival, labels
from pipe_adapter.bench.measure import Timer, measure
from pipe_adapter.bench.rivals import MODEL_RIVALS, Rival
from pipe_adapter.bench.runner import Runner
from tests.bench import fakes
from tests.bench.conftest import SMALL, case_of

pytestmark = pytest.mark.slow

OLD = {
    "fairscale": find_spec("fairscale") is not None,
    "torchgpipe": find_spec("torchgpipe") is not None,
    "torch": torch.__version__ < (2, 4),
}


@pytest.fixture
def add_rival(monkeypatch):
    def add(name, setup, **traits):
        monkeypatch.setitem(MODEL_RIVALS, name, Rival(setup, **traits))

    yield add
    assert multiprocessing.active_children() == []


def names(labels):
    return [label.partition(":")[0] for label in labels]


def test_every_rival_that_can_be_imported_agrees_on_the_unet_and_the_rest_are_named():
    case = case_of(model="unet", sizes=SMALL["unet"], batch=5, chunks=2)
    outcome = measure(case)
    assert outcome.failed == {}
    assert names(outcome.left_out) == [name for name, there in OLD.items() if not there]
    assert [row.rival for row in outcome.rows] == [
        label for label in labels(case) if label not in outcome.left_out
    ]
    plain, *pipes = outcome.rows
    assert plain.difference is None
    assert "plain is unchecked: its batch norm" in outcome.notes[0]
    assert all(row.difference < 1e-5 and len(row.seconds) == 2 for row in pipes)


@pytest.mark.parametrize("model", ["transformer", "encoder", "resnet", "waiting"])
def test_each_model_agrees_on_an_uneven_batch(model):
    case = case_of(model=model, sizes=SMALL[model], batch=5, chunks=2, rivals="train-step-serial")
    outcome = measure(case)
    assert outcome.failed == {}
    assert outcome.rows[1].difference < 1e-5
    assert ("dropout at 0" in " ".join(outcome.notes)) == ("dropout" in SMALL[model])


def test_a_transformers_model_agrees_under_our_pipeline_and_under_accelerate():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    case = case_of(model="llama", sizes=SMALL["llama"], batch=5, chunks=2)
    for label in ("plain-chunks", "pipe", "train-step", "accelerate"):
        rival, own = find_rival(case, label)  # In this process, which has imported them once.
        values = Requests(rival, Trial(own, 1, 0, "")).values()
        if label == "plain-chunks":
            wanted = values
        check_agreement(values, wanted, tolerance=1e-5)


def test_rivals_run_with_their_own_schedule_and_rng():
    rivals = ["train-step:schedule=interleaved:rng=layer", "distributed:schedule=zero_bubble_v"]
    outcome = measure(case_of(model="waiting-split", sizes={"layers": 5, "ms": 0.1}, rivals=rivals))
    assert outcome.failed == {}
    assert names(outcome.left_out) == ["distributed"] * (torch.__version__ < (2, 10))


def test_train_step_is_left_out_of_a_forward_only_run():
    outcome = measure(case_of(model="mlp", backward=False, rivals="pipe,train-step"))
    assert names(row.rival for row in outcome.rows) == ["plain", "pipe"]
    assert names(outcome.left_out) == ["train-step"]


def test_a_rival_that_is_wrong_or_fails_is_not_timed(add_rival, bench):
    add_rival("wrong", fakes.wrong_gradient)
    add_rival("raises", fakes.raises)
    add_rival("dies", fakes.dies)
    add_rival("half", fakes.one_of_two_raises, process_per_stage=True)
    case = case_of(model="mlp", rivals="wrong,raises,dies,half")
    status, printed = bench(settings=case.settings())
    assert status == 1
    assert "FAILED wrong: the gradient of 1.bias is off by 1.0e-02" in printed
    assert "FAILED raises: RuntimeError: out of luck" in printed
    assert "FAILED dies: its process ended with status 3" in printed
    assert "FAILED half: RuntimeError: out of luck" in printed
    assert [line.split()[0] for line in printed.splitlines() if " 1.00x" in line] == ["plain"]
    assert "\n  wrong" not in printed


def test_a_shim_never_stands_in_for_an_old_library(add_rival):
    for name in OLD:
        add_rival(f"shimmed-{name}", partial(fakes.behind_shims, name), takes=("checkpoint",))
    outcome = measure(case_of(model="mlp", rivals=[f"shimmed-{name}" for name in OLD]))
    assert outcome.failed == {}
    assert names(outcome.left_out) == [f"shimmed-{n}" for n, there in OLD.items() if not there]


def test_each_rival_keeps_its_best_thread_count(add_rival):
    add_rival("plain-fussy", fakes.best_on_three_threads)
    # With one row, torch starts no threads, so only the rival's own wait differs.
    case = case_of(model="mlp", batch=1, chunks=1, rivals="plain-fussy", threads="1,3,4")
    assert [row.threads for row in measure(case).rows] == [3]


def test_rivals_take_turns(monkeypatch):
    turns = []
    monkeypatch.setattr(Timer, "sample", lambda timer: turns.append(timer))
    measure(case_of(model="mlp", rivals="plain,plain-chunks", rounds=3))
    assert [turns.index(timer) for timer in turns] == [0, 1, 1, 0, 0, 1]


def test_a_sample_is_one_steps_time_over_enough_steps():
    class Clock:
        def time(self, steps):
            asked.append(steps)
            return steps / 1024

    asked = []
    timer = Timer(Clock(), seconds=0.25)
    timer.sample()
    timer.sample()
    assert (asked, timer.samples) == ([1, 256, 256], [1 / 1024] * 2)


def test_a_rival_may_have_a_process_for_each_stage(add_rival):
    add_rival("ranks", fakes.two_processes, process_per_stage=True)
    outcome = measure(case_of(model="mlp", rivals="ranks"))
    assert outcome.failed == {}
    assert outcome.rows[1].difference < 1e-5


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="CPU memory needs glibc")
def test_memory_counts_every_thread(add_rival):
    add_rival("blocks", fakes.allocates_in_a_thread)
    with closing(Runner(case_of(model="mlp"), "blocks", threads=1)) as runner:
        memory = runner.memory()
    blocks = [size / fakes.BLOCK for size in (memory.idle, memory.activations, memory.total)]
    assert blocks == pytest.approx([1, 3, 6], abs=0.15)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="CPU memory needs glibc")
@pytest.mark.parametrize("rival", ["pipe", *OLD])
def test_a_pipe_is_charged_for_its_weights_and_gradients_once(rival):
    if not OLD.get(rival, True):
        pytest.skip(f"needs the real {rival} Pipe")
    case = case_of(model="mlp", sizes={"layers": 8, "width": 512}, batch=2, chunks=1)
    with closing(Runner(case, f"{rival}:never", threads=1)) as runner:
        memory = runner.memory()
    weights = 8 * 512 * 512 * 4
    assert [memory.idle / weights, memory.total / weights] == pytest.approx([1, 2], abs=0.3)
