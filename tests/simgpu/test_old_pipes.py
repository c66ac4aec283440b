"""The old libraries' helpers on an accelerator that is not CUDA."""

import torch
from torch import nn

from pipe_adapter import compat
from pipe_adapter._utils import accelerator
from tests import simgpu


def test_a_number_in_with_device_names_this_machines_accelerator():
    layers = [compat.WithDevice(nn.Linear(2, 2), index) for index in (1, 1, 2)]
    pipe = compat.TorchPipe(nn.Sequential(*layers))
    assert (pipe.balance, list(map(str, pipe.devices))) == ([2, 1], ["sim:1", "sim:2"])


def test_balancing_waits_for_the_device_and_leaves_its_generator_alone():
    device = torch.device("sim:1")
    model, before = nn.Sequential(nn.Linear(2, 2), nn.Dropout()), accelerator.get_rng_state(device)
    with simgpu.measure() as report:
        assert compat.balance_by_time(2, model, torch.ones(4, 2), timeout=0, device=1) == [1, 1]
    assert torch.equal(accelerator.get_rng_state(device), before)
    assert any("accelerator.py" in str(wait) for wait in report.syncs)
