from contextlib import contextmanager

import pytest
import torch

from tests.gpu.machine import COUNT, KIND, SIMULATED


def pytest_configure():
    if not COUNT:
        raise pytest.UsageError("torch sees no GPU. To use the simulator: make test-sim")


@pytest.fixture(autouse=True)
def simulator(monkeypatch):
    """On the simulator, its report, which must show no race in any test. Otherwise None."""
    monkeypatch.delenv("PIPE_ADAPTER_CPU", raising=False)
    torch.manual_seed(0)
    if not SIMULATED:
        yield None
        return
    from tests import simgpu

    with simgpu.measure() as report:
        yield report
    assert report.races == []


@pytest.fixture
def no_host_waits(simulator):
    """A context in which the host must not wait for a GPU."""
    if KIND != "cuda" and not SIMULATED:
        pytest.skip(f"torch cannot report the host's waits for {KIND}")

    @contextmanager
    def simulated():
        simulator.syncs.clear()
        yield
        assert simulator.syncs == []

    @contextmanager
    def real():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    return simulated if SIMULATED else real
