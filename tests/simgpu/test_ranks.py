"""Several processes, each with a simulated GPU, on a process group that follows NCCL's rules."""

import copy
import functools
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, NotSplitWarning, explain
from pipe_adapter.distributed import world
from tests import simgpu
from tests.distributed import ranks
from tests.distributed.models import (
    SCHEDULES,
    assert_same_gradients,
    batch,
    language_model,
    mlp,
    token_loss,
    tokens,
)
from tests.distributed.test_any_model import Net, dense_skips
from tests.distributed.test_exact import contrastive
from tests.simgpu.backend import collectives

pytestmark = [ranks.needs_pipelining, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def _stop_ranks():
    ranks.close_all()  # These need processes that have not run a backward yet.
    yield
    ranks.close_all()


@functools.cache
def start_gpu():
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "1"  # As torchrun sets it.
    simgpu.install()
    collectives.register()


def on_gpus(model, balance, **options):
    start_gpu()
    plain, devices = copy.deepcopy(model), simgpu.DEVICES[: dist.get_world_size()]
    return DistributedPipe(model, balance, devices=devices, **options), plain


def check_step(pipe, plain, x, y, loss_fn):
    loss_fn(plain(x), y).backward()
    x, y = (tensor.chunk(pipe.data_parallel)[pipe.replica] for tensor in (x, y))
    pipe.train_step(x, target=y, loss_fn=loss_fn)
    assert_same_gradients(pipe, plain, check_device=False)


def run_schedule(schedule, replicas):
    width = dist.get_world_size() // replicas
    stages = width if schedule in ("gpipe", "1f1b") else 2 * width
    model = language_model()
    for _ in range(stages - 4):
        model.insert(1, *mlp(1))
    options = {"schedule": schedule, "chunks": 5, "data_parallel": replicas}
    pipe, plain = on_gpus(model, [len(model) // stages] * stages, **options)
    for length in (9, 9, 3):  # The first step's values do not fit their frames.
        x, y = tokens(10, length)
        check_step(pipe, plain, x, y, token_loss)
        assert explain(pipe).chunks == 5
    assert_close(pipe(x).cpu(), plain(x))
    expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.1)
    assert_close(pipe.clip_grad_norm_(0.1).cpu(), expected)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_schedule_sends_in_an_order_that_nccl_takes(schedule, replicas):
    ranks.run_on(4, run_schedule, schedule=schedule, replicas=replicas)


def run_other_ways():
    check_step(*on_gpus(Net(dense_skips, count=4), None, chunks=2), *batch(), F.mse_loss)
    check_step(*on_gpus(mlp(), [2, 2], chunks=2, data_parallel=2), *batch(), contrastive)
    pipe, plain = on_gpus(nn.Sequential(*mlp(3), nn.BatchNorm1d(4)), [1] * 4, chunks=2)
    with pytest.warns(NotSplitWarning, match="BatchNorm1d"):
        check_step(pipe, plain, *batch(), F.mse_loss)
    pipe, plain = on_gpus(mlp(), [1] * 4, chunks=2)
    x, _ = batch()
    assert_close((pipe() if dist.get_rank() else pipe(x)).cpu(), plain(x))


def test_replay_two_passes_a_coupled_model_and_a_batch_on_one_rank():
    ranks.run_on(4, run_other_ways)


def lose_a_rank(how, folder):
    """Rank 1 fails in a gradient hook, while rank 0 waits for it in the GPUs' all-reduce."""
    is_armed = threading.Event()

    def fail(_):
        if is_armed.is_set() and dist.get_rank() == 1:
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            while not (folder / "freed").exists():
                time.sleep(0.1)

    pipe, _ = on_gpus(mlp(1), [1], data_parallel=2)
    next(pipe.parameters()).register_hook(fail)
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    is_armed.set()
    if how == "hung" and dist.get_rank() == 0:
        world.join(names_devices=True)._timeout = timedelta(seconds=2)
    with pytest.raises(RuntimeError, match="The pipeline has stopped") as caught:
        pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    (folder / "freed").touch()
    return str(caught.value), os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]


@pytest.mark.parametrize(
    ("how", "cause"), [("killed", "exited or was killed"), ("hung", "did not answer within")]
)
def test_a_lost_rank_is_an_error_under_torchruns_setting(how, cause, tmp_path):
    with ranks.Ranks(2) as pair:
        ((message, setting),), _ = pair.run(lose_a_rank, how=how, folder=tmp_path)
    assert f"rank 1 (stage 0 of replica 1) {cause}" in message
    assert setting == "1"
