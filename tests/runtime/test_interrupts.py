"""Ctrl-C at every line of ours that the calling thread runs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pipe_adapter
from pipe_adapter.runtime.task import current, is_recomputing
from tests.support import ONE_WORKER, PATIENCE, WORKER_EACH, Watch, gradients, pair

PACKAGE = Path(pipe_adapter.__file__).parent
UNDO = str(PACKAGE / "_utils" / "undo.py")


class Interrupter:
    """Raises KeyboardInterrupt at the first line that it has not yet raised at."""

    def __init__(self, *parts):
        self.done, self._parts = set(), (UNDO, *(str(PACKAGE / part) for part in parts))

    def __call__(self, frame, event, _):
        if not frame.f_code.co_filename.startswith(self._parts):
            return None
        place = frame.f_code.co_filename, frame.f_lasti, frame.f_lineno
        if frame.f_code.co_filename == UNDO:  # Its lines count again for each use.
            caller = frame
            while caller.f_code.co_filename == UNDO:
                caller = caller.f_back
            place += (caller.f_code.co_name,)
        if event == "line" and place not in self.done:
            self.done.add(place)
            raise KeyboardInterrupt
        return self


def in_new_thread(function):
    """Another thread cannot get past a lock that was left held, as its holder could."""
    pool = ThreadPoolExecutor(1)
    try:
        return pool.submit(function).result(PATIENCE)
    finally:
        pool.shutdown(wait=False)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("devices", "fused"), [(ONE_WORKER, True), (WORKER_EACH, False)])
def test_the_pipe_works_again_wherever_an_interrupt_lands(devices, fused):
    running, x = [], torch.randn(2, 2)
    first, last = nn.Linear(2, 2), nn.Linear(2, 2)
    last.weight = first.weight
    model = nn.Sequential(
        Watch(lambda _: running.extend([] if is_recomputing() else [1])),
        first,
        nn.Tanh(),
        last,
        Watch(lambda _: None),
    )
    pipe, plain = pair(model, [3, 2], devices=devices, chunks=2, checkpoint="always", exact=False)
    nn.MSELoss()(plain(x), x).backward()
    expected = pipe(x).detach()
    # The other parts only read the model and the batch.
    interrupter = Interrupter("pipe.py", "pipe_call.py", "runtime")
    parameters = list(pipe.parameters())

    def step():
        pipe.zero_grad()
        if fused:
            pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
        else:
            nn.MSELoss()(pipe(x), x).backward()

    def interrupted_step():
        sys.settrace(interrupter)
        try:
            step()
        except KeyboardInterrupt as interrupt:
            modes = torch._C._len_torch_dispatch_stack()
            return interrupt, current.task, modes  # As a notebook, keep its frames.
        finally:
            sys.settrace(None)

    with ThreadPoolExecutor(1) as caller:
        while True:
            count = len(interrupter.done)
            _, *left_behind = caller.submit(interrupted_step).result(PATIENCE) or (None, None, None)
            if len(interrupter.done) == count:
                break
            assert left_behind == [None, 0]
            assert all(a is b for a, b in zip(pipe.parameters(), parameters, strict=True))
            started = len(running)
            assert torch.equal(in_new_thread(torch.no_grad()(lambda: pipe(x))), expected)
            assert len(running) - started == 2  # No task of the interrupted call was still to run.
    assert_close(gradients(pipe), gradients(plain))
    assert count > 300
