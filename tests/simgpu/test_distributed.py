"""DistributedPipe on a simulated GPU: one rank, whose two stages hand values to each other."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, Pipe
from tests import simgpu
from tests.distributed.models import Apply, mlp
from tests.distributed.ranks import LOOPBACK

GPU = simgpu.DEVICES[2]


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    # Among one rank, a collective that does nothing is right.
    from torch.testing._internal.distributed.fake_pg import _create_fake_pg

    dist.Backend.register_backend("simccl", _create_fake_pg, extended_api=True, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simccl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK["GLOO_SOCKET_IFNAME"])
        store = tmp_path_factory.mktemp("ranks") / "store"
        dist.init_process_group("gloo", store.as_uri(), world_size=1, rank=0)
        yield
    dist.destroy_process_group()


def on_the_gpu(model, balance, **options):
    return DistributedPipe(model, balance, devices=[GPU], schedule="zero_bubble_v", **options)


def test_an_accelerator_is_used_only_if_it_is_named():
    assert DistributedPipe(mlp(), [4]).device == torch.device("cpu")
    assert DistributedPipe(mlp(), [4], devices=[2]).device == torch.device(GPU)


@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_no_task_makes_the_host_wait(checkpoint):
    with_lengths = Apply(lambda x: (x, torch.tensor([len(x)])))
    model = nn.Sequential(*mlp(1), with_lengths, Apply(lambda v: v[0] / int(v[1] > 0)), *mlp(1))
    plain, x, y = copy.deepcopy(model), torch.randn(8, 4), torch.randn(8, 4)
    pipe, waits = on_the_gpu(model, [2, 2], checkpoint=checkpoint), []
    F.mse_loss(plain(x), y).backward()
    x, y = x.to(GPU), y.to(GPU)
    for pipe.chunks in (2, 8):
        pipe.train_step(x, target=y, loss_fn=F.mse_loss)
        pipe.zero_grad()
        with simgpu.measure() as report:
            pipe.train_step(x, target=y, loss_fn=F.mse_loss)
        assert not report.races
        waits.append(list(report.syncs))
        assert_close(*([p.grad.cpu() for p in model.parameters()] for model in (pipe, plain)))
    # To compare the batch, to read the loss, and to be sure that no rank was lost.
    assert list(map(len, waits)) == [3, 3], waits


def test_random_numbers_by_layer_are_those_of_a_pipe():
    model, x, found = nn.Sequential(nn.Dropout(), *mlp(1), nn.Dropout()), torch.randn(8, 4), []
    local = Pipe(copy.deepcopy(model), [2, 1], devices=simgpu.DEVICES, chunks=2, rng="layer")
    for pipe in (local, on_the_gpu(model, [1, 2], chunks=2, rng="layer")):
        torch.manual_seed(0)
        found.append(pipe(x).detach().cpu())
    assert_close(*found)


def test_random_numbers_by_stage_follow_the_seed_and_leave_the_gpus_generator_alone():
    pipe, x = on_the_gpu(nn.Sequential(nn.Dropout(), nn.Dropout()), [1, 1]), torch.ones(64, 4)
    torch.manual_seed(0)
    state, first, second = torch.sim.get_rng_state(GPU), pipe(x).cpu(), pipe(x).cpu()
    assert torch.equal(state, torch.sim.get_rng_state(GPU))
    torch.manual_seed(0)
    assert torch.equal(first, pipe(x).cpu())
    assert not torch.equal(first, second)
