"""A pipe inside other modules and wrappers."""

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, convert_to_balance
from pipe_adapter.compat import GPipe
from pipe_adapter.runtime.partitioning import Partitioning
from tests.support import WORKER_EACH, assert_trains_alike, mlp, pair


def test_a_parents_move_leaves_the_stages_where_they_are():
    pipe, plain = pair(mlp(), [2, 2], devices=WORKER_EACH, chunks=2)
    parent = nn.Sequential(pipe, nn.Linear(4, 4))
    with pytest.warns(UserWarning, match="stages stay"):
        parent.to("meta", torch.float64)
    assert parent[1].weight.is_meta
    assert_trains_alike(pipe, plain.double(), torch.randn(4, 4).double())


def test_a_layer_that_would_never_run_cannot_be_added():
    pipe = Pipe(mlp(), [2, 2], devices=WORKER_EACH)
    with pytest.raises(TypeError, match="never run"):
        pipe.add_module("head", nn.Linear(4, 4))
    pipe.add_module("1", replacement := nn.ReLU())
    assert (pipe[1], len(pipe.state_dict())) == (replacement, 4)


@pytest.mark.parametrize(
    "build",
    [
        lambda model: Pipe(model, [1, 3], devices=WORKER_EACH),
        lambda model: Pipe(convert_to_balance(model, [1, 3], WORKER_EACH)),
        lambda model: GPipe(model, [1, 3], devices=WORKER_EACH),
    ],
)
def test_indexing_looks_at_one_layer(build, monkeypatch):
    pipe = build(model := mlp())
    assert pipe[1:3] == list(model[1:3])
    monkeypatch.delattr(Partitioning, "synchronised_with")
    assert [pipe[index] for index in range(-4, 4)] == [*model, *model]


@pytest.mark.parametrize("nested", [False, True])
def test_train_step_refuses_to_go_past_ddp(nested, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pipe, x = Pipe(mlp(), [2, 2], devices=WORKER_EACH, chunks=2), torch.ones(4, 4)
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
        ddp = nn.parallel.DistributedDataParallel(nn.Sequential(pipe) if nested else pipe)
        with pytest.raises(RuntimeError, match=r"not be averaged.*\n.*DistributedPipe"):
            pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
        with ddp.no_sync():  # The next backward through the wrapper averages this too.
            pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    finally:
        torch.distributed.destroy_process_group()
