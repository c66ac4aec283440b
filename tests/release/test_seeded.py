"""A seeded program draws the random numbers that it drew, and leaves the generator where it did."""

import pytest

from tests.release import FILES, needs_torch, seeded, stored


def recorded(prefix):
    name = f"{prefix}-{seeded.fingerprint()}.json"
    if not (FILES / name).exists():
        pytest.skip("this build of torch draws other numbers; record.py can add them")
    return stored(name)


@pytest.fixture(scope="module")
def results():
    return recorded("seeded")


@pytest.mark.parametrize("case", seeded.CASES)
def test_in_one_process(case, results):
    for checkpoint in ("except_last", "always", "never"):
        assert seeded.run(case, checkpoint) == results[case], checkpoint


@pytest.mark.slow
@needs_torch(2, 10)
def test_on_two_ranks(tmp_path):
    expected = recorded("seeded-ranks")
    assert seeded.on_two_ranks(tmp_path) == expected
