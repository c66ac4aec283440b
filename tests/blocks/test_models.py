"""Each kind of model on CPU workers, against itself without a pipeline."""

import pytest

from tests.blocks import models
from tests.support import WORKER_EACH

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("name", models.CASES)
def test_training(name, checkpoint):
    make_model, make_batch = models.CASES[name]
    model, plain = models.pipelined(make_model(), WORKER_EACH[:4], checkpoint=checkpoint)
    models.assert_trains_alike(model, plain, make_batch())


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", models.GENERATORS)
def test_generation(name, beams):
    models.assert_generates_alike(name, WORKER_EACH[:3], num_beams=beams)
