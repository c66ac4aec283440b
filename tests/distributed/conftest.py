import pytest

from tests.distributed import ranks


@pytest.fixture(scope="package", autouse=True)
def _stop_ranks():
    yield
    ranks.close_all()
