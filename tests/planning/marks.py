import pytest

from pipe_adapter.core.torch_compat import TORCH_VERSION

needs_plan = pytest.mark.skipif(TORCH_VERSION < (2, 3), reason="plan needs torch 2.3")
