"""Where the old Pipes refused or went wrong, the dialects give what the plain model gives."""

import copy
import io
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import pipe_adapter
from pipe_adapter import NoChunk
from pipe_adapter.compat import FairscalePipe, GPipe, TorchPipe, partition_model
from pipe_adapter.skip import pop, skippable, stash
from tests.compat.libraries import Apply, skip_pair


def layers():
    return [nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4), nn.Tanh()]


def gradients(output, module):
    return torch.autograd.grad(output.square().sum(), list(module.parameters()))


def test_any_value_goes_in_and_out(ours):
    first = Apply(lambda b: {"x": b["x"] * b["scale"], "ids": b["x"].long(), "none": None})
    model = nn.Sequential(first, nn.Identity())
    batch = {"x": torch.randn(6, 4), "scale": 3}
    assert_close(ours.call(ours.build(list(model), [1, 1], chunks=3), batch), model(batch))


def test_keywords_reach_the_layers_that_take_them(ours):
    class Shift(nn.Module):
        def forward(self, x, by):
            return x + by

    x, by = torch.randn(6, 4), torch.randn(4)
    output = ours.build([Shift(), nn.Tanh(), Shift()], [1, 2], chunks=3)(x, by=NoChunk(by))
    assert_close(output.to_here() if ours.dialect == "torch" else output, (x + by).tanh() + by)


@pytest.mark.parametrize(
    ("other", "message"), [((1, 3), r"8 \(.*1 \("), ((12, 12), "NoChunk")], ids=["row", "mask"]
)
def test_inputs_that_cannot_be_cut_together_are_explained(ours, other, message):
    pipe = ours.build([Apply(lambda *inputs: inputs)], [1], chunks=4)
    with pytest.raises(ValueError, match=message):
        ours.call(pipe, torch.ones(8, 12), torch.ones(other))


def test_in_place_first_layer_autograd_grad_and_second_backward(ours):
    model, x = nn.Sequential(*layers()), torch.randn(6, 4)
    output = ours.call(ours.build(list(model), [1, 3], chunks=3), x)
    output.sum().backward(retain_graph=True)
    assert_close(gradients(output, model), gradients(model(x), model))


def test_train_step(ours):
    model, x, y = nn.Sequential(*layers()), torch.randn(7, 4), torch.randn(7, 4)
    expected = nn.MSELoss()(model(x), y)
    pipe = ours.build(list(model), [1, 3], chunks=3)
    assert_close(pipe.train_step(x, target=y, loss_fn=nn.MSELoss()), expected.detach())
    parameters = list(model.parameters())
    assert_close([p.grad for p in parameters], torch.autograd.grad(expected, parameters))


@pytest.mark.parametrize("second", ["cpu:1", "lazy"])
@pytest.mark.parametrize("kind", [FairscalePipe, GPipe, TorchPipe])
def test_weights_tied_across_devices(kind, second, request):
    devices = ["cpu:0", request.getfixturevalue("lazy") if second == "lazy" else second]
    model, x = nn.Sequential(*layers()), torch.randn(6, 4)
    model[2].weight = model[0].weight
    plain = copy.deepcopy(model)
    if kind is TorchPipe:
        pipe = TorchPipe(partition_model(model, [2, 2], devices), 3)
        output = pipe(x).local_value()
    else:
        pipe = kind(model, [2, 2], devices=devices, chunks=3)
        output = pipe(x)
    assert pipe.devices == [torch.device(device) for device in devices]
    assert_close(gradients(output, pipe), gradients(plain(x), plain), check_device=False)


@skippable(stash=["x"])
class Save(nn.Module):
    def forward(self, x):
        yield stash("x", x)
        return x


@skippable(pop=["x"])
class Add(nn.Module):
    def forward(self, x):
        return x + (yield pop("x"))


def test_a_whole_pipe_pickles_and_copies(ours, shims):
    model = [Save(), *layers(), nn.BatchNorm1d(4), Add()]
    pipe, x = ours.build(model, [2, 5], chunks=2, deferred_batch_norm=True), torch.randn(6, 4)
    ours.call(pipe, x)
    file = io.BytesIO()
    torch.save(pipe.eval(), file)
    file.seek(0)
    for other in (torch.load(file, weights_only=False), copy.deepcopy(pipe)):
        assert type(other) is ours.Pipe
        assert_close(ours.call(other, x), ours.call(pipe, x))


def test_weights_load_from_the_plain_model_and_from_another_balance(ours):
    def make():
        return [*layers(), *skip_pair(ours)]

    def build(model, balance):
        if ours.dialect == "torch":
            return TorchPipe(partition_model(model, balance))
        return ours.build(list(model), balance)

    plain, x = nn.Sequential(*make()), torch.randn(2, 4)
    for source in (plain, build(plain, [1, 4, 1])):
        pipe = build(nn.Sequential(*make()), [3, 3])
        pipe.load_state_dict(source.state_dict())
        assert_close(ours.call(pipe, x), plain(x))
        assert_close(pipe_adapter.full_state_dict(pipe), plain.state_dict())


class Doubling(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)


def hooked(*layers):
    module = nn.Sequential(*layers)
    module.register_forward_hook(lambda module, inputs, output: 2 * output)
    return module


@pytest.mark.parametrize(("make", "message"), [(Doubling, "forward of its own"), (hooked, "hooks")])
@pytest.mark.parametrize(
    "build",
    [
        lambda module: GPipe(module, [1]),
        TorchPipe,
        lambda module: TorchPipe(nn.Sequential(module)),
        lambda module: partition_model(module, [1]),
    ],
)
def test_ignored_code_is_warned_of_at_the_callers_line(make, message, build):
    with pytest.warns(UserWarning, match=message) as caught:
        build(make(nn.Tanh()))
    assert [warning.filename for warning in caught] == [__file__]


def test_a_refused_model_is_left_as_it_was(ours):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Sequential(nn.ReLU(), nn.LazyBatchNorm1d()))
    before = list(model.modules())
    arguments = [] if ours.dialect == "torch" else [[1, 1]]
    with pytest.raises(ValueError, match="has no size yet"):
        ours.Pipe(model, *arguments, deferred_batch_norm=True)
    assert list(model.modules()) == before


def test_an_ordinary_model_draws_no_warning(ours):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        pipe = ours.build(
            [*layers(), nn.BatchNorm1d(4)], [2, 3], chunks=2, deferred_batch_norm=True
        )
        ours.call(pipe, torch.randn(8, 4)).sum().backward()


def test_gpu_indices_become_cpus_on_request(monkeypatch):
    monkeypatch.setenv("PIPE_ADAPTER_CPU", "1")
    expected = [torch.device("cpu:0"), torch.device("cpu:1")]
    assert FairscalePipe(nn.Sequential(*layers()), [2, 2], devices=[0, 1]).devices == expected
    assert TorchPipe(partition_model(nn.Sequential(*layers()), [3, 1])).devices == expected
    placed = [pipe_adapter.compat.WithDevice(nn.ReLU(), index) for index in (0, 1)]
    assert TorchPipe(nn.Sequential(*placed)).devices == expected
