"""``DistributedPipe`` on the GPUs' own backend, such as NCCL: one rank, then one for each GPU."""

import copy
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

import pipe_adapter
from pipe_adapter._utils import accelerator
from tests.gpu.machine import COUNT, KIND, SIMULATED
from tests.support import mlp, needs_torch


def train(rank, size, kind, rendezvous):
    devices = [torch.device(kind, index) for index in range(size)]
    accelerator.select(devices[rank])
    backend, patience = accelerator.collective_backend(devices[rank]), timedelta(seconds=60)
    dist.init_process_group(backend, rendezvous, patience, world_size=size, rank=rank)

    torch.manual_seed(0)
    model = nn.Sequential(*(mlp() for _ in range(2 * size)))
    model[-1][0].weight = model[0][0].weight
    plain = copy.deepcopy(model)
    pipe = pipe_adapter.DistributedPipe(model, [2] * size, devices=devices, chunks=4)
    for x, y in torch.randn(2, 2, 8, 4):
        loss, expected = pipe.train_step(x, target=y, loss_fn=mse_loss), mse_loss(plain(x), y)
        expected.backward()
    norm, expected_norm = (
        pipe.clip_grad_norm_(0.1),
        nn.utils.clip_grad_norm_(plain.parameters(), 0.1),
    )

    assert_close([loss, norm], [expected, expected_norm], check_device=False)
    for name, parameter in pipe.named_parameters():
        assert_close(parameter.grad.cpu(), plain.get_parameter(name).grad)
    dist.destroy_process_group()


@needs_torch(2, 10)
@pytest.mark.parametrize("size", sorted({1, min(COUNT, 2 if SIMULATED else 4)}))
def test_ranks_give_the_plain_models_gradients(size, tmp_path, monkeypatch):
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    kind = "cpu" if SIMULATED else KIND  # The simulator has no collectives.
    torch.multiprocessing.spawn(train, (size, kind, (tmp_path / "store").as_uri()), nprocs=size)
