"""The simulator itself. Tests use it through :mod:`tests.simgpu`."""

import functools

import torch

from tests.simgpu.backend import recurrent
from tests.simgpu.backend.device_module import DeviceModule
from tests.simgpu.backend.library import library


@functools.cache
def install() -> None:
    """Make ``sim`` this process's accelerator, for good.

    Call it before the first backward, when autograd counts the devices and starts their threads.
    """
    torch.utils.rename_privateuse1_backend("sim")
    library().sim_start()
    torch._register_device_module("sim", DeviceModule())
    recurrent.register()
