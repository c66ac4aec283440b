import pytest

from pipe_adapter.planning.units import parse_limits

GIB = 2**30


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("40GiB", [40 * GIB] * 2),
        (" 1.5 gb ", [1_500_000_000] * 2),
        ("1000", [1000] * 2),
        (24e9, [24_000_000_000] * 2),
        ("1GiB, 512MiB", [GIB, GIB // 2]),
        (["1GiB", 7], [GIB, 7]),
    ],
)
def test_limits(value, expected):
    assert parse_limits(value, 2) == expected


@pytest.mark.parametrize(
    ("value", "message"),
    [
        *[(v, "no memory limit") for v in ("", "24G", "-1GiB", 0, 0.9, True, float("nan"), [None])],
        ("1,5GiB", "ambiguous"),
        ([1, 2, 3], "3 memory limits for 2 stage"),
    ],
)
def test_bad_limits(value, message):
    with pytest.raises(ValueError, match=message):
        parse_limits(value, 2)
