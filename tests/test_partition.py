import copy
import pickle
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe, convert_to_balance, partition_model, to_torch_pipe
from pipe_adapter._utils.torch_compat import TORCH_VERSION, rpc_is_started
from tests.support import (
    ONE_WORKER,
    WORKER_EACH,
    assert_same_gradients,
    assert_trains_alike,
    mlp,
    modes,
)

builders = pytest.mark.parametrize(
    "build", [convert_to_balance, lambda m, b, d: Pipe(m, b, devices=d)], ids=["convert", "Pipe"]
)
old_torch = pytest.mark.skipif(TORCH_VERSION > (2, 3), reason="needs torch's own Pipe")


def test_stages_hold_the_users_layers_numbered_from_zero():
    model = nn.Sequential(OrderedDict(zip("abcd", mlp(), strict=True)))
    stages = convert_to_balance(model, [1, 3], ["cpu", "cpu", "spare"])
    assert partition_model is convert_to_balance
    assert [type(stage) for stage in (stages, *stages)] == [nn.Sequential] * 3
    assert [layer for stage in stages for layer in stage] == list(model)
    assert list(stages.state_dict()) == ["0.0.weight", "0.0.bias", "1.1.weight", "1.1.bias"]


def test_a_repeated_layer_keeps_both_places():
    relu = nn.ReLU()
    stages = convert_to_balance(nn.Sequential(relu, nn.Linear(2, 2), relu), [2, 1], WORKER_EACH)
    assert [len(stage) for stage in stages] == [2, 1]


@pytest.mark.parametrize(
    "balance",
    [(1, 3), np.array([1, 3]), torch.tensor([1, 3]), "1,3", "[1, 3]", " (1, 3,) ", "1 3"],
    ids=repr,
)
def test_forms_of_balance(balance):
    assert [len(stage) for stage in convert_to_balance(mlp(), balance, ONE_WORKER)] == [1, 3]


@pytest.mark.parametrize(
    "devices",
    [(0, 1), np.array([0, 1]), "0,1", "[0, 1]", "['cpu:0', 'cpu:1']", "cuda:0,cuda:1", None],
    ids=repr,
)
def test_forms_of_devices_with_gpus_read_as_cpus(devices, monkeypatch):
    monkeypatch.setenv("PIPE_ADAPTER_CPU", "1")
    pipe = Pipe(convert_to_balance(mlp(), [2, 2], devices))
    assert pipe.devices == [torch.device("cpu:0"), torch.device("cpu:1")]


@builders
@pytest.mark.parametrize(
    ("balance", "devices", "error", "advice"),
    [
        ([2, 3], ["meta"] * 2, ValueError, r"covers 5 layers.*has 4\.\n.*balance=\[2, 2\].*plan"),
        ([4, 0], ["meta"] * 2, ValueError, "at least 1 layer"),
        ([5, -1], ["meta"] * 2, ValueError, "at least 1 layer"),
        ([], ["meta"], ValueError, "at least one stage"),
        ([2.0, 2.0], ["meta"] * 2, TypeError, "whole numbers"),
        ([True, 3], ["meta"] * 2, TypeError, "whole numbers"),
        ("2,x", ["meta"] * 2, TypeError, "whole numbers"),
        ("2,,2", ["meta"] * 2, TypeError, "whole numbers"),
        (4, ["meta"], TypeError, "one entry per stage"),
        ({1, 3}, ["meta"] * 2, TypeError, "one entry per stage"),
        ([2, 2], ["meta"], IndexError, "2 stages need 2 devices"),
        ([2, 2], ["meta", 99], ValueError, "PIPE_ADAPTER_CPU=1"),
        ([2, 2], ["meta", -1], ValueError, "no device"),
        ([2, 2], ["meta", "gpu"], ValueError, "no device"),
        ([2, 2], ["meta", "xla"], ValueError, "cannot use device"),
        ([2, 2], ["meta", 1.5], TypeError, "no device"),
    ],
)
def test_bad_input_is_refused_before_anything_moves(build, balance, devices, error, advice):
    model = mlp()
    with pytest.raises(error, match=advice):
        build(model, balance, devices)
    assert not any(parameter.is_meta for parameter in model.parameters())


@builders
def test_modules_that_splitting_would_change_are_refused(build):
    class Residual(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    hooked = mlp()
    hooked.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.raises(TypeError, match=r"must be an nn\.Sequential"):
        build(nn.ModuleList(mlp()), [2, 2], ONE_WORKER)
    with pytest.raises(TypeError, match="Residual has a forward of its own"):
        build(Residual(*mlp()), [2, 2], ONE_WORKER)
    with pytest.raises(ValueError, match="hooks"):
        build(hooked, [2, 2], ONE_WORKER)
    with pytest.raises((ValueError, RuntimeError), match="meta device"):
        build(mlp().to("meta"), [2, 2], ONE_WORKER)(torch.ones(2, 4))


def test_default_devices_follow_the_number_of_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert Pipe(mlp(), [2, 2]).devices == [torch.device("cpu")] * 2
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(IndexError, match=r"sees only 2.*\n.*devices=\[0, 0, 1, 1\]"):
        Pipe(mlp(), [1, 1, 1, 1])


def test_ties_across_devices_point_to_pipe():
    model = mlp()
    model[2].weight = model[0].weight
    with pytest.raises(ValueError, match=r"tied to 1\.0\.weight.*\n.*pipe_adapter\.Pipe"):
        convert_to_balance(model, [2, 2], WORKER_EACH)
    stages = convert_to_balance(model, [2, 2], ONE_WORKER)
    assert stages[0][0].weight is stages[1][0].weight


@pytest.mark.parametrize(
    "trip", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_pipe_reads_the_recorded_stages(trip):
    stages = trip(convert_to_balance(mlp(), [3, 1], WORKER_EACH))
    plain = copy.deepcopy(stages)
    pipe = Pipe(stages, chunks=2)
    assert pipe.balance == [3, 1]
    assert pipe.devices == [torch.device("cpu:0"), torch.device("cpu:1")]
    assert list(pipe.state_dict()) == list(plain.state_dict())
    assert_trains_alike(pipe, plain, torch.randn(4, 4))


def test_hooks_on_converted_stages_fire():
    stages = convert_to_balance(mlp(), [2, 2], WORKER_EACH)
    pipe = Pipe(stages, chunks=2)
    stages[0].register_forward_hook(lambda module, args, output: output * 3)
    x = torch.randn(4, 4)
    assert_close(pipe(x), stages(x))


@pytest.mark.skipif(TORCH_VERSION <= (2, 3), reason="needs a torch without its own Pipe")
def test_to_torch_pipe_names_the_successors():
    with pytest.raises(RuntimeError, match=r"removed.*\n.*\.Pipe.*DistributedPipe"):
        to_torch_pipe(mlp(), [2, 2])


@pytest.fixture(scope="class")
def rpc(tmp_path_factory):
    from torch.distributed import rpc

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TP_SOCKET_IFNAME", "lo")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        address = f"file://{tmp_path_factory.mktemp('rpc')}/store"
        options = rpc.TensorPipeRpcBackendOptions(init_method=address)
        rpc.init_rpc("worker", rank=0, world_size=1, rpc_backend_options=options)
        yield
        rpc.shutdown()


@old_torch
def test_to_torch_pipe_asks_for_rpc_before_anything_moves():
    assert not rpc_is_started()
    model = mlp()
    with pytest.raises(RuntimeError, match="init_rpc"):
        to_torch_pipe(model, [2, 2], devices=["meta", "meta"])
    assert not model[0].weight.is_meta


@old_torch
@pytest.mark.usefixtures("rpc")
class TestOnTorchsOwnPipe:
    @modes
    @pytest.mark.parametrize("balance", [[4], [2, 2], [1, 2, 1]])
    def test_trains_like_the_plain_model(self, balance, checkpoint):
        from torch.distributed.pipeline import sync

        model = mlp()
        plain = copy.deepcopy(model)
        pipe = to_torch_pipe(model, balance, devices=WORKER_EACH, chunks=3, checkpoint=checkpoint)
        assert type(pipe) is sync.Pipe
        assert [len(partition) for partition in pipe.partitions] == balance

        optimizer = torch.optim.SGD([*pipe.parameters(), *plain.parameters()], lr=0.1)
        for x in torch.randn(3, 7, 4):
            optimizer.zero_grad()
            pipe(x).local_value().square().sum().backward()
            plain(x).square().sum().backward()
            assert_same_gradients(pipe, plain)
            optimizer.step()

    def test_passes_deferred_batch_norm_on(self):
        model = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())
        pipe = to_torch_pipe(model, [1, 1], devices=ONE_WORKER, chunks=4, deferred_batch_norm=True)
        pipe(torch.randn(8, 4, 3))
        assert pipe[0].num_batches_tracked == 1

    def test_takes_a_converted_model(self):
        from torch.distributed.pipeline import sync

        model, x = mlp(), torch.randn(4, 4)
        pipe = sync.Pipe(convert_to_balance(model, [3, 1], ONE_WORKER), chunks=2)
        assert_close(pipe(x).local_value(), model(x))
