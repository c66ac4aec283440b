"""Each kind of model on CPU workers, against itself without a pipeline."""

import pytest

from tests.blocks import models
from tests.support import WORKER_EACH

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("name", models.CASES)
def test_training(name, checkpoint):
    models.assert_case_trains_alike(name, WORKER_EACH[:4], checkpoint=checkpoint)


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", models.GENERATORS)
def test_generation(name, beams):
    models.assert_generates_alike(name, WORKER_EACH[:3], num_beams=beams)
