import contextvars
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe
from pipe_adapter.runtime.task import current
from tests.support import (
    ONE_WORKER,
    PATIENCE,
    WORKER_EACH,
    Do,
    Watch,
    assert_trains_alike,
    layouts,
    mlp,
    pair,
    printed,
)


def watching(function, stages, **options):
    model = nn.Sequential(*(Watch(function) for _ in range(stages)))
    return Pipe(model, [1] * stages, **{"devices": WORKER_EACH, **options}, exact=False)


def workers():
    return {t for t in threading.enumerate() if t.name.startswith("pipe-adapter")}


def test_stages_overlap():
    barrier, met = threading.Barrier(3, timeout=PATIENCE), []

    def meet(_):
        if current.task.stage.index + current.task.index == 2:
            met.append(barrier.wait())

    watching(meet, 3, chunks=3)(torch.ones(3))
    assert sorted(met) == [0, 1, 2]


def test_a_task_does_not_wait_for_a_tick():
    first_stage_done = threading.Event()

    def step(_):
        if current.task.stage.index == 1:
            assert first_stage_done.wait(PATIENCE)
        elif current.task.index == 3:
            first_stage_done.set()

    assert watching(step, 2, chunks=4)(torch.ones(4)).tolist() == [1] * 4


def test_backwards_overlap_in_train_step():
    barrier, met = threading.Barrier(2, timeout=PATIENCE), []

    def meet_in_backward(x):
        y = x * 1
        if current.task.stage.index == current.task.index:
            y.register_hook(lambda _: met.append(barrier.wait()))
        return y

    model = nn.Sequential(nn.Linear(1, 1), Do(meet_in_backward), Do(meet_in_backward))
    pipe = Pipe(model, [2, 1], devices=WORKER_EACH, chunks=2, checkpoint="never", exact=False)
    pipe.train_step(torch.ones(2, 1), target=torch.ones(2, 1), loss_fn=nn.MSELoss())
    assert sorted(met) == [0, 1]


def test_each_distinct_device_has_one_long_lived_worker():
    threads = [set(), set(), set()]
    note = lambda _: threads[current.task.stage.index].add(threading.current_thread())  # noqa: E731
    pipe = watching(note, 3, devices=["cpu:0", "cpu:1", "cpu:0"], chunks=2)
    pipe(torch.ones(2)), pipe(torch.ones(2))
    assert list(map(len, threads)) == [1, 1, 1]
    assert threads[0] == threads[2] != threads[1]

    threads = [set(), set(), set()]
    watching(note, 3, devices=ONE_WORKER, chunks=2)(torch.ones(2))
    assert threads == [{threading.current_thread()}] * 3


def test_workers_share_out_the_cores_and_leave_others_their_count():
    counts, before = [], torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        watching(lambda _: counts.append(torch.get_num_threads()), 2, chunks=2)(torch.ones(2))
        with ThreadPoolExecutor() as later:
            counts += [torch.get_num_threads(), later.submit(torch.get_num_threads).result()]
    finally:
        torch.set_num_threads(before)
    assert counts == [2, 2, 2, 2, 4, 4]


def test_one_microbatch_runs_in_the_calling_thread():
    threads = []
    watching(lambda _: threads.append(threading.current_thread()), 2, chunks=4)(torch.ones(1))
    assert threads == [threading.current_thread()] * 2


def test_one_microbatch_draws_in_the_calling_thread_what_it_draws_on_workers():
    drawn = []
    layers = (Watch(lambda _: drawn.append(torch.rand(3))) for _ in range(2))
    pipe = Pipe(nn.Sequential(nn.Linear(1, 1), *layers), [2, 1], devices=WORKER_EACH, exact=False)
    x = torch.ones(1, 1)
    for step in (pipe, lambda x: pipe.train_step(x, target=x, loss_fn=nn.MSELoss())):
        torch.manual_seed(0)
        step(x)
    assert_close(drawn[:2], drawn[2:], rtol=0, atol=0)


class Custom(Exception):
    def __init__(self, code, text):
        super().__init__(code, text)


@layouts
@pytest.mark.parametrize("kind", [ValueError, KeyError, lambda text: Custom(1, text)])
@pytest.mark.parametrize("fused", [False, True])
def test_a_failure_is_clean(devices, kind, fused):
    errors = [kind("boom")]

    def explode(_):
        if errors and current.task and current.task.index == 2:
            raise errors[0]

    model = nn.Sequential(*mlp(), Watch(explode), nn.Linear(4, 4))
    model[5].weight = model[0].weight
    pipe, plain = pair(model, [2, 3, 1], devices=devices, chunks=4, exact=False)
    x = torch.randn(8, 4)
    with pytest.raises(type(errors[0])) as caught:
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss()) if fused else pipe(x)
    assert caught.value is errors.pop()
    assert caught.traceback[-1].name == "explode"
    assert f"stage 1 on {devices[1]}, micro-batch 2, layer 4 (Watch)" in printed(caught)
    assert_trains_alike(pipe, plain, x)


@pytest.mark.parametrize("accumulating", [False, True])
def test_a_failed_backward_says_so_only_if_it_may_have_spoilt_a_gradient(accumulating):
    def fail_in_backward(x):
        y = x * 1
        y.register_hook(lambda _: 1 / 0)
        return y

    model = nn.Sequential(nn.Linear(4, 4), Do(fail_in_backward), nn.Linear(4, 4))
    if accumulating:
        model[2].bias.grad = torch.ones(4)
    pipe, x = Pipe(model, [2, 1], devices=WORKER_EACH, chunks=2, exact=False), torch.ones(2, 4)
    with pytest.raises(ZeroDivisionError) as caught:
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    assert model[2].weight.grad is None
    assert ("may now hold part" in printed(caught)) == accumulating


@layouts
def test_ctrl_c(devices):
    interrupted, started = threading.Event(), []

    def on_signal(*_):
        interrupted.set()
        raise KeyboardInterrupt

    def press(_):
        if not interrupted.is_set():
            started.append(current.task.index)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert interrupted.wait(PATIENCE)

    pipe, plain = pair(
        nn.Sequential(*mlp(), Watch(press)), [2, 3], devices=devices, chunks=4, exact=False
    )
    before = signal.signal(signal.SIGINT, on_signal)
    try:
        with pytest.raises(KeyboardInterrupt):
            pipe(torch.randn(8, 4))
    finally:
        signal.signal(signal.SIGINT, before)
    assert started == [0]
    assert_trains_alike(pipe, plain, torch.randn(8, 4))


@layouts
def test_several_threads_may_call_one_pipe(devices):
    model = nn.Sequential(*mlp(), nn.Linear(4, 4))
    model[4].weight = model[0].weight
    pipe, plain = pair(model, [2, 2, 1], devices=devices, chunks=3)
    weights = {pipe: model[0].weight, plain: plain[0].weight}
    batches = torch.randn(32, 6, 4)

    def slope(module, x):
        return torch.autograd.grad(module(x).square().sum(), weights[module])

    with ThreadPoolExecutor(4) as threads:
        ours = list(threads.map(slope, [pipe] * 32, batches))
    assert_close(ours, [slope(plain, x) for x in batches])


def test_no_thread_outlives_the_pipe():
    gc.collect()
    before = workers()
    pipe = Pipe(mlp(), [2, 2], devices=WORKER_EACH, chunks=2)
    assert workers() == before
    output = pipe(torch.ones(2, 4))
    pipe.train_step(output.detach(), target=output.detach(), loss_fn=nn.MSELoss())
    assert len(workers() - before) == 2
    gc.disable()
    try:
        del pipe
        assert workers() == before
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_global_pipe_survives_a_fork_and_lets_the_interpreter_exit():
    program = """
import os, torch
from pipe_adapter import Pipe
torch.set_num_threads(1)
model = torch.nn.Sequential(torch.nn.Tanh(), torch.nn.Tanh())
pipe = Pipe(model, [1, 1], devices="cpu:0,cpu:1", chunks=2)
pipe(torch.ones(2))
if os.fork() == 0:
    os._exit(len(pipe(torch.ones(7))))
print(os.waitstatus_to_exitcode(os.wait()[1]))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, b"7")


@layouts
def test_layers_see_the_callers_context_variables_also_when_recomputed(devices):
    variable, seen = contextvars.ContextVar("variable", default="default"), []
    layers = (Do(lambda x: seen.append(variable.get()) or x.tanh()) for _ in range(2))
    pipe = Pipe(
        nn.Sequential(*layers), [1, 1], devices=devices, chunks=2, checkpoint="always", exact=False
    )
    token = variable.set("the caller's")
    output = pipe(torch.ones(2, requires_grad=True))
    variable.reset(token)
    output.sum().backward()
    assert seen == ["the caller's"] * 8
