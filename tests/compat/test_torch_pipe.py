import copy
import warnings
from collections import OrderedDict

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.testing import assert_close

from pipe_adapter import full_state_dict
from pipe_adapter.compat import PipeSequential, TorchPipe, WithDevice, partition_model
from tests.compat.libraries import LOOPBACK, Apply


def test_without_rpc_the_result_acts_as_a_local_rref():
    x = torch.randn(4)
    result = TorchPipe(nn.Sequential(nn.Tanh()), 2)(x)
    assert result.local_value() is result.to_here(timeout=1)
    assert_close(result.local_value(), x.tanh())
    assert result.is_owner()
    with pytest.raises(TypeError, match=r"\.local_value\(\)"):
        result[0]


def test_tuples_are_unpacked_unless_the_input_is_one():
    x, y = torch.randn(2, 6)
    unpacking = PipeSequential(Apply(lambda a, b: (a + b, b)), Apply(lambda a, b: a * b))
    packed = nn.Sequential(Apply(lambda p: (p[0] + p[1], p[1])), Apply(lambda p: p[0] * p[1]))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for wrap in (lambda module: module, nn.Sequential):  # Across stages, and within one.
            assert_close(TorchPipe(wrap(unpacking), 3)(x, y).local_value(), (x + y) * y)
            assert_close(TorchPipe(wrap(packed), 3)((x, y)).local_value(), (x + y) * y)


def test_a_module_that_repeats_inside_a_child_runs_each_time():
    model, x = nn.Sequential(nn.Sequential(*[nn.Linear(4, 4)] * 2)), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="more than once"):
        pipe = TorchPipe(model)
    assert_close(pipe(x).local_value(), model(x))


def test_with_device_moves_and_neighbours_share_a_stage(lazy):
    def build(wrap):
        torch.manual_seed(0)
        block = nn.Sequential(OrderedDict(inner=nn.Linear(4, 4), act=nn.Tanh()))
        return nn.Sequential(OrderedDict(a=nn.Linear(4, 4), b=wrap(block), c=wrap(nn.Linear(4, 4))))

    plain, pipe = build(lambda layer: layer), TorchPipe(build(lambda m: WithDevice(m, lazy)), 2)
    assert pipe.devices == [torch.device("cpu"), lazy]
    assert [name for name in pipe.state_dict() if "weight" in name] == [
        f"partitions.{slot}.weight" for slot in ("0.0", "1.0", "1.2")
    ]
    x = torch.randn(4, 4)
    assert_close(pipe(x).local_value().cpu(), plain(x))
    assert_close(full_state_dict(pipe), plain.state_dict())


def test_a_stage_without_parameters_stays_where_partition_model_put_it(lazy):
    layers = [nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)]
    pipe = TorchPipe(partition_model(layers, [1, 1, 1], ["cpu", lazy, lazy]))
    assert pipe.devices == [torch.device("cpu"), lazy, lazy]


def test_a_balance_in_the_place_of_chunks_is_explained():
    with pytest.raises(TypeError, match="is chunks, not a balance"):
        TorchPipe(nn.Sequential(nn.Tanh()), [1])


def test_ddp_finds_the_output_without_rpc(tmp_path, monkeypatch):
    for name, value in LOOPBACK.items():
        monkeypatch.setenv(name, value)
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), torch.randn(4, 4)
    plain = copy.deepcopy(model)
    dist.init_process_group("gloo", (tmp_path / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(TorchPipe(model, 2), find_unused_parameters=True)
        for _ in range(2):
            ddp(x).local_value().sum().backward()
            plain(x).sum().backward()
    finally:
        dist.destroy_process_group()
    assert_close([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
