"""The simulator's own rules, each with a program that keeps it and one that breaks it."""

import pytest
import torch

from tests import simgpu


@pytest.mark.parametrize("waits", [True, False])
def test_a_read_on_another_stream_needs_an_event(waits):
    side = torch.Stream("sim:0")
    with simgpu.measure() as report:
        x = torch.ones(3, device="sim:0")
        if waits:
            side.wait_stream(torch.accelerator.current_stream(0))
        with side:
            x.sum()
    assert bool(report.races) != waits
