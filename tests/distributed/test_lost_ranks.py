"""Processes that die or hang: every other rank is freed, and told which it was."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist
from torch import nn

from pipe_adapter import DistributedPipe
from pipe_adapter._utils import torch_compat
from pipe_adapter.distributed import world
from tests.distributed.models import With, mlp
from tests.distributed.ranks import Ranks, needs_pipelining
from tests.distributed.test_failures import Trap, step

pytestmark = [needs_pipelining, pytest.mark.slow]


def lose_a_rank(how, victim, note, **options):
    def fail():
        if dist.get_rank() == victim:
            Path(note).write_text(str(time.time()))
            if how == "interrupted":
                raise KeyboardInterrupt
            os.kill(os.getpid(), signal.SIGKILL)

    stages = 4 // options.get("data_parallel", 1)
    layers = [
        With(Trap(fail)) if how != "between steps" else nn.Linear(4, 4) for _ in range(stages)
    ]
    pipe = DistributedPipe(nn.Sequential(*layers), [1] * stages, chunks=4, exact=False, **options)
    with pytest.raises((RuntimeError, KeyboardInterrupt)) as caught:
        step(pipe)
        fail()
        step(pipe)
    seconds = time.time() - float(Path(note).read_text())
    with pytest.raises(RuntimeError, match="has stopped") as again:
        step(pipe)
    return seconds, str(caught.value) or str(again.value)


@pytest.mark.parametrize(
    ("how", "victim", "options", "named"),
    [
        ("killed", 3, {}, "rank 3 (stage 3) exited or was killed"),
        ("between steps", 0, {}, "rank 0 (stage 0) exited or was killed"),
        ("killed", 2, {"data_parallel": 2}, "rank 2 (stage 0 of replica 1) exited"),
        ("interrupted", 1, {}, "rank 1 (stage 1) raised KeyboardInterrupt"),
    ],
    ids=["killed", "between steps", "in a replica", "interrupted"],
)
def test_all_stop_when_one_is_lost_though_they_live_on(how, victim, options, named, tmp_path):
    with Ranks(4) as ranks:
        results = ranks.run(lose_a_rank, how=how, victim=victim, note=tmp_path / "t", **options)
    survivors = [result for (result,) in filter(None, results)]
    assert len(survivors) == (4 if how == "interrupted" else 3)
    for seconds, message in survivors:
        assert named in message
        assert seconds < 10


def wait_as_on_a_gpu():
    """Each rank but one waits for something that, like NCCL's kernels, only an abort ends."""
    aborted, ranks = threading.Event(), world.join(names_devices=False)
    ranks._groups["data", "nccl"] = SimpleNamespace(abort=aborted.set)
    dist.barrier()
    if dist.get_rank() == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError) as caught, ranks.communicating("rank {}".format):
        assert aborted.wait(60)
    return str(caught.value)


def test_ranks_that_wait_for_a_gpu_are_freed():
    with Ranks(4) as ranks:
        results = ranks.run(wait_as_on_a_gpu)
    assert ["rank 2 exited or was killed" in text for (text,) in filter(None, results)] == [1] * 3


def hang_a_rank(folder):
    def hang():
        while dist.get_rank() == 1 and len(os.listdir(folder)) < 2:
            time.sleep(0.1)

    # Only one rank times out, and it has to free the other.
    torch_compat.timeout_of = lambda _: timedelta(seconds=4 if dist.get_rank() == 2 else 100)
    dist.barrier()
    pipe = DistributedPipe(
        nn.Sequential(*mlp(1), With(Trap(hang)), *mlp(1)), [1] * 3, chunks=4, exact=False
    )
    with pytest.raises(RuntimeError) as caught:
        step(pipe)
    (folder / str(dist.get_rank())).touch()
    return str(caught.value)


def test_a_rank_that_hangs_is_named(tmp_path):
    with Ranks(3) as ranks:
        for (message,) in ranks.run(hang_a_rank, folder=tmp_path):
            assert "rank 1 (stage 1) did not answer within the timeout" in message
