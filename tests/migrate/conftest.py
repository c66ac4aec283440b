from tests.compat.conftest import rpc  # noqa: F401
