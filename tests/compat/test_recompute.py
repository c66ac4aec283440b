import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter.compat import GPipe, checkpoint, is_recomputing


class Checkpointed(nn.Module):
    def __init__(self, phases):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Tanh())
        self.note = lambda: phases.append(is_recomputing())

    def compute(self, x):
        self.note()
        return self.body(x)

    def forward(self, x):
        return checkpoint(self.compute, x)


@pytest.mark.parametrize("mode", [None, "never", "always"], ids=lambda mode: f"pipe {mode}")
def test_checkpoint_recomputes_and_changes_no_number(mode):
    phases = []
    layer, x = Checkpointed(phases), torch.randn(6, 4)
    plain = copy.deepcopy(layer.body)
    model = layer if mode is None else GPipe(nn.Sequential(layer), [1], checkpoint=mode)
    for module in (plain, model):
        torch.manual_seed(1)
        module(x).square().sum().backward()
    assert phases == [False, True]
    assert_close(layer.body.state_dict(), plain.state_dict())
    assert_close([p.grad for p in layer.parameters()], [p.grad for p in plain.parameters()])


def test_a_function_that_saves_nothing_is_run_again_too():
    phases, x = [], torch.ones(2, requires_grad=True)
    checkpoint(lambda x: phases.append(is_recomputing()) or x + 1, x).sum().backward()
    assert (phases, x.grad.tolist()) == ([False, True], [1, 1])
