import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    for mark in item.iter_markers("cuda"):
        needed = mark.args[0] if mark.args else 1
        if torch.cuda.device_count() < needed:
            pytest.skip(f"needs {needed} GPU(s)")


@pytest.fixture(autouse=True, scope="module")
def _quick_collections():
    """Otherwise each full collection would go through all that torch and transformers hold."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed_and_real_devices(monkeypatch):
    monkeypatch.delenv("PIPE_ADAPTER_CPU", raising=False)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def lazy():
    """A real second device on a machine that has only a CPU."""
    backend = pytest.importorskip("torch._lazy.ts_backend")
    backend.init()
    return torch.device("lazy:0")
