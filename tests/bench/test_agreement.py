import pytest
import torch

from pipe_adapter.bench.agreement import check_agreement
from pipe_adapter.bench.child import Failed

LOSS, BIG, ZERO = "the loss", "the gradient of weight", "the gradient of bias"
WANTED = {LOSS: torch.tensor(2.0), BIG: torch.tensor([3.0, 4.0]), ZERO: torch.tensor([1e-9])}


def test_the_difference_is_relative_to_the_norm():
    found = WANTED | {BIG: torch.tensor([3.0, 4.5])}
    assert check_agreement(found, WANTED, tolerance=0.2) == pytest.approx(0.1)


def test_rounding_noise_in_a_zero_gradient_agrees():
    assert check_agreement(WANTED | {ZERO: torch.tensor([-1e-9])}, WANTED, 1e-4) < 1e-6


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (LOSS, 2.001, "the loss is off by 5.0e-04"),
        (LOSS, torch.nan, "the loss is off by inf"),
        (BIG, [3.0, torch.inf], "weight is off by inf"),
        (ZERO, [1e-4], "bias is off"),
        (BIG, [[3.0, 4.0]], r"shape \[1, 2\], not \[2\]"),
        ("the gradient of other", [0.0], "other is not expected"),
    ],
)
def test_a_difference_is_named(name, value, message):
    with pytest.raises(Failed, match=message):
        check_agreement(WANTED | {name: torch.tensor(value)}, WANTED, 1e-4)


def test_a_missing_gradient_is_named():
    with pytest.raises(Failed, match="bias is missing"):
        check_agreement({LOSS: WANTED[LOSS], BIG: WANTED[BIG]}, WANTED, 1e-4)


def test_masks_agree_only_if_they_are_equal():
    mask = torch.full((3, 3), -torch.inf).triu(1)
    assert check_agreement({"the mask": mask.clone()}, {"the mask": mask}, 1e-4) == 0
    for other in mask.T, mask + 1e-9, mask.clamp(min=-1e9):
        with pytest.raises(Failed, match="the mask is off"):
            check_agreement({"the mask": other}, {"the mask": mask}, 1e-4)
