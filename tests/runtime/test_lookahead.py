"""Recomputation starts before the gradient is there."""

import threading

import pytest
import torch
from torch import nn

from pipe_adapter.runtime.task import current, is_recomputing
from tests.support import (
    PATIENCE,
    WORKER_EACH,
    Do,
    assert_same_gradients,
    assert_trains_alike,
    pair,
)
from tests.test_equivalence import Drifting

OPTIONS = {"devices": WORKER_EACH, "chunks": 2, "checkpoint": "always", "exact": False}


@pytest.fixture(autouse=True)
def _spare_cores(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 1024)


@pytest.mark.parametrize("fused", [False, True])
def test_a_worker_recomputes_during_another_backward(fused):
    recomputed, waited = threading.Event(), []

    def note(x):
        if is_recomputing() and threading.current_thread() is not threading.main_thread():
            recomputed.set()
        return x.tanh()

    def wait_in_backward(x):
        y = x * 1
        if current.task is not None:
            y.register_hook(lambda _: waited.append(recomputed.wait(PATIENCE)))
        return y.sin()

    model = nn.Sequential(nn.Linear(4, 4), Do(note), Do(wait_in_backward), Do(note))
    pipe, plain = pair(model, [2, 2], **OPTIONS)
    x = torch.randn(4, 4)
    pipe.train_step(x, target=x, loss_fn=nn.MSELoss()) if fused else nn.MSELoss()(
        pipe(x), x
    ).backward()
    nn.MSELoss()(plain(x), x).backward()
    assert waited == [True, True]
    assert_same_gradients(pipe, plain)


def test_a_stage_whose_state_must_be_restored_waits_for_autograd():
    threads = set()

    def note(x):
        threads.update([threading.current_thread()] if is_recomputing() else [])
        return x.tanh()

    stage = lambda: (nn.Linear(4, 4), Drifting(), Do(note))  # noqa: E731
    assert_trains_alike(
        *pair(nn.Sequential(*stage(), *stage()), [3, 3], **OPTIONS), torch.ones(4, 4)
    )
    assert threads == {threading.current_thread()}
