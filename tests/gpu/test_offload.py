"""``offload=True``: its numbers, its memory and its speed. One GPU is enough."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import apply_pipeline, explain
from pipe_adapter._utils import accelerator
from tests.gpu.machine import SIMULATED, layouts, stall
from tests.gpu.test_models import DEVICES, FIRST, call, generate, llama, seconds, step, text

pytestmark = pytest.mark.skipif(torch.__version__ < "2.8", reason="offload=True needs torch 2.8")


def with_trained_norms(model):
    for weight in model.parameters():
        weight.requires_grad_(weight.dim() == 1)
    return model


def gradients(model):
    return [weight.grad for weight in model.parameters() if weight.requires_grad]


@layouts([0], [0, 1])
def test_the_plain_models_numbers(devices):
    plain, batch = with_trained_norms(llama(layers=6, tied=True)), text()
    model = apply_pipeline(copy.deepcopy(plain), devices=devices, chunks=4, offload=True)
    for run in (call, step):
        found = run(model, batch), gradients(model)
        expected = call(plain, batch), gradients(plain)
        assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)
    assert torch.equal(generate(model.eval(), batch), generate(plain.eval(), batch))


class Slow(nn.Linear):
    """The host gets far ahead of it, so a copy that did not wait would overwrite its weights."""

    def forward(self, x):
        return x + super().forward(stall(x))


def test_a_gpu_holds_at_most_three_blocks():
    width = 256 if SIMULATED else 4096
    plain = nn.Sequential(*(Slow(width, width) for _ in range(12))).requires_grad_(False)
    model = apply_pipeline(copy.deepcopy(plain), devices=[0], chunks=2, offload=True)
    x = torch.randn(4, width, device=FIRST, requires_grad=True)
    for _ in range(2):  # The first makes cuBLAS's workspaces.
        accelerator.reset_peak(FIRST)
        before = accelerator.allocated_bytes(FIRST)
        found = torch.autograd.grad(model(x).square().mean(), x)
    assert accelerator.peak_bytes(FIRST) - before < 3 * 4 * width**2
    expected = torch.autograd.grad(plain.to(FIRST)(x).square().mean(), x)
    assert_close(found, expected, rtol=1e-3, atol=1e-3)


def forward(model, batch):
    with torch.no_grad():
        return model(**batch, use_cache=False).logits


def test_times_against_a_resident_model(capsys):
    """The times are printed. Only the numbers can fail."""
    plain = llama() if SIMULATED else llama(2048, 16, vocabulary=32000).half()
    plain, batch = with_trained_norms(plain), text(8 if SIMULATED else 1024)
    baselines = {forward: seconds(forward, plain, batch), step: seconds(call, plain, batch)}
    for devices in {1: DEVICES[:1], len(DEVICES): DEVICES}.values():
        model = apply_pipeline(copy.deepcopy(plain), devices=devices, offload=True)
        assert_close(step(model, batch), call(plain, batch), rtol=1e-2, atol=0)
        for run, baseline in baselines.items():
            speed = baseline / seconds(run, model, batch)
            with capsys.disabled():
                print(
                    f"\noffloaded {run.__name__} on {len(devices)} GPU(s): {speed:.2f}x a resident "
                    f"model's speed, with chunks={explain(model).chunks}",
                    end="",
                )
