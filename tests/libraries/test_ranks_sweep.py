"""``DistributedPipe`` on the causal language models of transformers, each against its plain copy.

``PIPE_ADAPTER_SWEEP=all`` runs every family that shrinks. One may be refused, but none be wrong.
"""

import copy
import warnings

import pytest
import torch

from pipe_adapter import DistributedPipe, find_blocks
from tests.distributed import ranks
from tests.libraries.test_sweep import (
    FAMILIES,
    IS_COMPLETE,
    agrees,
    call,
    generate,
    gradients,
    shrunken,
    unless_it_fails,
)

pytestmark = [ranks.needs_pipelining, pytest.mark.slow]


@pytest.fixture(scope="module", autouse=True)
def _stop_ranks():
    yield
    ranks.close_all()


def compare(family):
    """Returns why the family cannot be compared, if it cannot."""
    warnings.simplefilter("ignore")
    try:
        plain, batch = shrunken.build("causal", family)
    except ValueError:
        return "it does not shrink"
    if len(find_blocks(plain)) < 2:
        return "it has one block"
    pipe = DistributedPipe(copy.deepcopy(plain), chunks=3)
    loss, logits, expected = call(plain, batch)
    tokens = unless_it_fails(generate, plain, batch)
    try:
        assert agrees(pipe.train_step(**batch), loss)
        found = gradients(pipe)
        own = [name for name, _ in pipe.named_parameters() if name in expected]
        assert agrees([found[name] for name in own], [expected[name] for name in own])
        with torch.no_grad():
            assert agrees(pipe(**batch).logits, logits)
        assert tokens is None or agrees(generate(pipe, batch), tokens)
    except (RuntimeError, ValueError) as error:
        if "apply_pipeline" not in str(error):
            raise
        return f"it is refused: {error}"
    return None


@pytest.mark.parametrize("family", FAMILIES["causal"])
def test_the_results_are_the_plain_models(family):
    obstacle = ranks.run_on(2, compare, family=family)[0]
    if obstacle and IS_COMPLETE:
        pytest.skip(obstacle)
    assert not obstacle
