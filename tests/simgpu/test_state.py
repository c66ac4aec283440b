"""Checkpoints and ``verify`` on four simulated GPUs."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe, apply_pipeline, full_state_dict, load_checkpoint, save_checkpoint
from pipe_adapter.verification.api import verify
from tests import simgpu
from tests.blocks import models
from tests.support import Pop, Stash

DEVICES = list(map(torch.device, simgpu.DEVICES))


def layers():
    model = nn.Sequential(
        *(nn.Linear(4, 4), Stash(), nn.Dropout(), nn.Linear(4, 4)),
        *(nn.LayerNorm(4), Pop(), nn.Dropout(), nn.Linear(4, 4)),
    )
    model[-1].weight = model[0].weight
    return model


def places(model):
    return {name: t.device for name, t in (*model.named_parameters(), *model.named_buffers())}


def test_a_pipe_on_the_meta_device_is_filled_on_its_devices(tmp_path):
    source = Pipe(layers(), [2] * 4, devices=DEVICES).eval()
    save_checkpoint(tmp_path, source)
    with torch.device("meta"):
        model = layers()
    load_checkpoint(tmp_path, pipe := Pipe(model, [2] * 4, devices=DEVICES).eval())
    assert places(pipe) == places(source)
    x = torch.randn(4, 4)
    assert_close(pipe(x).cpu(), source(x).cpu())


def test_a_folder_goes_straight_to_a_pipelined_models_devices(tmp_path):
    source = models.qwen()
    source.save_pretrained(tmp_path)
    with pytest.importorskip("accelerate").init_empty_weights():
        model = type(source)(source.config).train(source.training)
    for each in (source, model):
        apply_pipeline(each, devices=DEVICES, chunks=2)
    load_checkpoint(tmp_path, model)
    assert places(model) == places(source)
    batch = models.to(DEVICES[0], models.text_batch())
    assert_close(model(**batch).logits.cpu(), source(**batch).logits.cpu())

    save_checkpoint(tmp_path / "run", model)
    load_checkpoint(tmp_path / "run", plain := models.qwen())
    assert_close(plain.state_dict(), full_state_dict(source))


def test_verify_leaves_each_devices_generator():
    pipe = Pipe(layers(), [2] * 4, devices=DEVICES, chunks=3)
    x, y = torch.randn(7, 4), torch.randn(7, 4)
    torch.manual_seed(1)
    expected = pipe(x).cpu()
    torch.manual_seed(1)
    verify(pipe, x)
    verify(pipe, x, target=y, loss_fn=nn.MSELoss())
    assert_close(pipe(x).cpu(), expected)


@pytest.mark.parametrize("name", ["qwen", "bert", "t5", "llava"])
def test_verify_a_pipelined_model(name):
    make_model, make_batch = models.CASES[name]
    model, _ = models.pipelined(make_model(), DEVICES)
    verify(model, **models.to(DEVICES[0], make_batch()))
