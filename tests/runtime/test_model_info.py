"""A model is surveyed once, and again after any change that bears on how it is run."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe
from tests.support import WORKER_EACH, Do, mlp
from tests.test_equivalence import Drifting


def surveyed(pipe):
    pipe(torch.ones(4, 4))
    return pipe._engine.model_info(pipe.partitions, replicates=True)


def test_a_layers_own_counters_and_caches_cause_no_new_survey():
    keeper = Do(lambda x: setattr(keeper, "kept", x) or x)
    pipe = Pipe(
        nn.Sequential(*mlp(), Drifting(), keeper),
        [3, 3],
        devices=WORKER_EACH,
        chunks=2,
        exact=False,
    )
    assert surveyed(pipe) is surveyed(pipe)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.eval(),
        lambda model: setattr(model[4], "p", 0.5),
        lambda model: setattr(model[4], "inplace", True),
        lambda model: setattr(model[2], "weight", model[0].weight),
        lambda model: setattr(model[1], "forward", torch.sin),
        lambda model: setattr(model[1], "__class__", nn.Sigmoid),
        lambda model: model[1].register_forward_hook(lambda *_: None),
        lambda model: model[1].register_buffer("new", torch.ones(1)),
        lambda model: model[5].append(nn.Tanh()),
        lambda model: model[5].__setitem__(0, nn.Tanh()),
    ],
)
def test_a_change_is_noticed(change):
    model = nn.Sequential(*mlp(), nn.Dropout(0.0), nn.Sequential(nn.Identity()))
    pipe = Pipe(model, [2, 4], devices=WORKER_EACH, chunks=2, checkpoint="never")
    before = surveyed(pipe)
    change(model)
    assert surveyed(pipe) is not before


def test_a_weight_that_is_tied_after_a_call():
    model, x = mlp(), torch.randn(4, 4)
    pipe = Pipe(model, [2, 2], devices=WORKER_EACH, chunks=2)
    pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    weight = model[2].weight = model[0].weight
    weight.grad = None
    pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    assert_close(weight.grad, torch.autograd.grad(nn.MSELoss()(model(x), x), weight)[0])
