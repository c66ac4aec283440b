import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe, explain
from tests.support import assert_same_gradients, layouts, modes, on_microbatches, pair


@layouts
@modes
@pytest.mark.parametrize("momentum", [0.1, None])
@pytest.mark.parametrize("shape", [(8, 3), (7, 3, 5), (2, 3, 5)])
def test_deferred_statistics_are_the_whole_batchs(devices, checkpoint, momentum, shape):
    model = nn.Sequential(nn.Identity(), nn.BatchNorm1d(3, momentum=momentum), nn.Tanh())
    whole = copy.deepcopy(model)
    options = {"devices": devices, "chunks": 4, "checkpoint": checkpoint}
    pipe, plain = pair(model, [1, 2], deferred_batch_norm=True, **options)
    for x in torch.randn(2, *shape) * 3 + 100:
        pipe(x).square().sum().backward()
        on_microbatches(plain, x, 4).square().sum().backward()
        whole(x)
    assert_same_gradients(pipe, plain)
    assert_close(dict(pipe.state_dict()), dict(whole.state_dict()), rtol=1e-4, atol=1e-4)
    assert_close(pipe.eval()(x), whole.eval()(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("options", "updates", "chunks"),
    [({}, 1, 1), ({"exact": False}, 4, 4), ({"deferred_batch_norm": True}, 1, 4)],
)
@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@pytest.mark.parametrize("fused", [False, True])
def test_the_number_of_updates(options, updates, chunks, fused):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Tanh())
    pipe = Pipe(model, [1, 1], devices=["cpu"] * 2, chunks=4, **options)
    x = torch.randn(8, 3)
    if fused:
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    else:
        pipe(x).sum().backward()
    assert (model[0].num_batches_tracked, explain(pipe).chunks) == (updates, chunks)
    assert "forward" not in vars(model[0])


def test_a_deferred_subclass_gets_its_keywords():
    class Gated(nn.BatchNorm1d):
        def forward(self, x, gate=1.0):
            return super().forward(x) * gate

    x = torch.randn(8, 4)
    pipe = Pipe(nn.Sequential(Gated(4)), [1], devices=["cpu"], deferred_batch_norm=True)
    assert_close(pipe(x, gate=3.0), Gated(4)(x, 3.0))
