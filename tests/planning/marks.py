import pytest

from pipe_adapter._utils.torch_compat import TORCH_VERSION

needs_plan = pytest.mark.skipif(TORCH_VERSION < (2, 3), reason="plan needs torch 2.3")
