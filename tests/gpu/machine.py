"""The GPUs of this machine, real or simulated."""

import pytest
import torch

from pipe_adapter._utils import accelerator

KIND = accelerator.kind()
COUNT = accelerator.count()
SIMULATED = KIND == "sim"


def layouts(*choices):
    """Run a test with each list of ``devices`` for which there are enough GPUs."""

    def parameter(devices):
        needed = 1 + max(device for device in devices if device != "cpu")
        too_few = pytest.mark.skipif(needed > COUNT, reason=f"needs {needed} GPUs")
        return pytest.param(devices, marks=too_few, id="-".join(map(str, devices)))

    return pytest.mark.parametrize("devices", list(map(parameter, choices)))


def stall(tensor):
    """Keep its stream busy for some milliseconds, so that a missing wait reads too early."""
    if tensor.is_cuda:
        with accelerator.selected(tensor.device):
            torch.cuda._sleep(20_000_000)
    return tensor * 1


def synchronize():
    for index in range(COUNT):
        accelerator.synchronize(torch.device(KIND, index))
