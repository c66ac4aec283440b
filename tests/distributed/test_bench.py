import pytest

from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.bench.measure import measure
from tests.bench.conftest import case_of


@pytest.mark.slow
def test_the_rivals_in_several_processes_agree_with_the_plain_model():
    rivals = ["distributed:always", "pipelining:never", "pipelining-gpipe:always"]
    outcome = measure(case_of(model="mlp", rivals=["plain-chunks", *rivals]))
    ran = [] if TORCH_VERSION < (2, 10) else rivals[:2]
    assert outcome.failed == {}
    assert [row.rival for row in outcome.rows[1:]] == ran
    assert list(outcome.left_out) == [rival for rival in rivals if rival not in ran]
    assert all(row.difference < 1e-5 for row in outcome.rows)
