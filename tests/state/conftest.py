from tests.distributed.conftest import _stop_ranks  # noqa: F401
