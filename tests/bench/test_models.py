import time

import pytest
import torch

from pipe_adapter import explain, train_step
from pipe_adapter.bench import models, waiting
from pipe_adapter.bench.jobs import data_of, model_of, our_pipe
from pipe_adapter.bench.workloads import WORKLOADS
from tests.bench.conftest import SMALL, case_of


@pytest.mark.parametrize("name", WORKLOADS)
def test_every_model_is_measured_in_micro_batches(name):
    if name == "llama":
        pytest.importorskip("transformers")
    case, workload = case_of(model=name, sizes=SMALL[name], batch=8, chunks=4), WORKLOADS[name]
    pipe, devices = our_pipe(case, model_of(case), serial=False)
    x, target = data_of(case, devices)
    workload.loss_of(pipe, x, target).backward()
    of_call = explain(pipe)
    train_step(pipe, x, **workload.step_keywords(target))
    for explanation in (of_call, explain(pipe)):
        assert (explanation.chunks, explanation.split, explanation.reason) == (4, [""], None)


def test_the_default_resnet_has_the_parameters_of_resnet_50():
    assert sum(p.numel() for p in models.resnet().parameters()) == 25_557_032


def test_the_language_model_does_not_see_the_future():
    model = models.transformer(2, 8, 2, 16, dropout=0.0, vocab=10, length=6)
    before, after = model(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 9, 9]]))
    torch.testing.assert_close(before[:3], after[:3])
    assert not torch.allclose(before[3], after[3])


@pytest.mark.parametrize("library", ["pipe_adapter", "torchgpipe", "fairscale.nn.pipe"])
def test_the_unet_is_the_same_with_any_library_of_skips(library):
    model = models.unet(depth=1, width=2, skip=pytest.importorskip(f"{library}.skip"))
    x = torch.randn(2, 3, 7, 7)
    top = model[0](x)
    bottom = torch.nn.functional.interpolate(model[2](torch.max_pool2d(top, 2)), (7, 7))
    assert torch.equal(model(x), model[5](model[4](torch.cat([top, bottom], dim=1))))


def test_waiting_layers_wait_once_in_each_direction(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    model = waiting.waiting(2, forward_ms=20, backward_ms=40)
    model(torch.tensor([3.0])).backward()
    assert waits == [0.02, 0.02, 0.04, 0.04]
    assert [float(p.grad) for p in model.parameters()] == [3.0, 3.0]


def test_a_split_layer_waits_for_its_weights_gradient_only_when_that_is_asked_for(monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    model, x = waiting.waiting_split(1, ms=1000), torch.ones(1, requires_grad=True)
    torch.autograd.grad(model(x), x)
    assert sum(waits) == 2
    model(x).backward()
    assert sum(waits) == 2 + 3
