import pytest


@pytest.fixture(autouse=True)
def _plan_for_the_cpu(monkeypatch, _seed_and_real_devices):
    """The oracles run on the CPU, so plan for its kernels on a machine with GPUs too."""
    monkeypatch.setenv("PIPE_ADAPTER_CPU", "1")
