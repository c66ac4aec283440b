"""What ``plan`` says of ``offload=True``. tests/simgpu/test_plan.py has its accuracy."""

import json

import pytest
import torch

from pipe_adapter import apply_pipeline, plan
from pipe_adapter.cli.main import main
from tests.blocks import models
from tests.support import needs_torch

pytestmark = needs_torch(2, 3)
WIDTH, BLOCKS = 512, 16
BLOCK_BYTES = 4 * WIDTH**2


class Deep(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.adapter = torch.nn.Linear(8, WIDTH)
        self.blocks = torch.nn.ModuleList(
            torch.nn.Linear(WIDTH, WIDTH, False) for _ in range(BLOCKS)
        )
        self.blocks.requires_grad_(False)

    def forward(self, x):
        x = self.adapter(x)
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def planned(model, blocks_that_fit, **options):
    return plan(model, torch.empty(4, 8), memory_limit=blocks_that_fit * BLOCK_BYTES, **options)


def test_the_error_says_whether_offloading_would_do():
    with pytest.raises(ValueError, match=r"offload=True would do, and takes 16\.00 MiB of host"):
        planned(Deep(), 3, stages=2)
    with pytest.raises(ValueError, match=r"would not do: with 16\.00 MiB of host memory, it is"):
        planned(Deep(), 1.5, stages=2)
    trained = Deep().requires_grad_()
    with pytest.raises(ValueError, match="would not help, as the blocks have no frozen weights"):
        planned(trained, 3, stages=2)
    with pytest.raises(ValueError, match="offload=True would do"):
        planned(trained, 3, stages=2, schedule="inference")


def test_the_error_for_a_sequence_names_apply_pipeline():
    layers = torch.nn.Sequential(*Deep().blocks)
    with pytest.raises(ValueError, match="Under apply_pipeline, offload=True would do"):
        plan(
            layers,
            torch.empty(4, WIDTH),
            stages=2,
            memory_limit=3 * BLOCK_BYTES,
            schedule="inference",
        )


def test_a_plan_with_offloading():
    p = planned(Deep(), 3, offload=True)
    assert (p.offload, set(p.devices), p.host_memory) == (True, {0}, BLOCKS * BLOCK_BYTES)
    assert 2 * BLOCK_BYTES < p.stages[0].memory.peak < 3 * BLOCK_BYTES
    assert p.device_map == {"": "cpu"}
    assert "apply_pipeline(model, devices=[0], offload=True, chunks=1," in str(p)
    assert planned(Deep(), 3, offload=True, stages=3).devices[:5] == [0, 1, 2, 0, 1]
    with pytest.raises(ValueError, match="even with offload=True: it is over by"):
        planned(Deep(), 1.5, offload=True)
    with pytest.raises(ValueError, match="nothing to offload"):
        planned(Deep().requires_grad_(), 3, offload=True)


def test_the_plan_runs():
    model, batch = models.Stack(), models.text_batch()
    model.blocks[1:].requires_grad_(False)
    p = plan(model, **batch, stages=2, offload=True)
    devices = [f"cpu:{index}" for index in p.devices]
    expected = model(**batch)
    apply_pipeline(model, p.balance, devices=devices, chunks=p.chunks, offload=p.offload)
    models.assert_near(model(**batch), expected)


def test_the_command(capsys):
    command = ["plan", f"{__name__}:Deep", "--input", "4x8", "--stages", "1", "--memory", "3MiB"]
    assert main(command) != 0
    assert "--offload would do, and takes 16.00 MiB" in capsys.readouterr().err
    assert main([*command, "--offload", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["plan"]["host_memory"] == BLOCKS * BLOCK_BYTES
