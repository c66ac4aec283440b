"""Four simulated GPUs, ``sim:0`` to ``sim:3``, and the tests that run on them. See README.md.

::

    with simgpu.measure() as report:
        step()
    assert not report.races and not report.syncs
"""

from tests.simgpu.backend import install
from tests.simgpu.backend.as_cuda import as_cuda
from tests.simgpu.backend.hardware import GPUS, Hardware, use_hardware
from tests.simgpu.backend.measure import Cost, Report, measure, spend

DEVICES = ["sim:0", "sim:1", "sim:2", "sim:3"]

__all__ = [
    "DEVICES",
    "GPUS",
    "Cost",
    "Hardware",
    "Report",
    "as_cuda",
    "install",
    "measure",
    "spend",
    "use_hardware",
]
