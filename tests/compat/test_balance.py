import copy
from itertools import chain
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from pipe_adapter import compat
from pipe_adapter.compat import balance, balance_by_size, balance_by_time
from tests.compat.libraries import Apply, skip_pair


def test_time_counts_forward_and_backward_but_not_warm_up(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(balance, "time", clock)

    def spend(seconds):
        clock.now += seconds

    def taking(forward, backward=0):
        def layer(x):
            spend(forward if clock.now else 50)
            output = x * 2
            output.register_hook(lambda gradient: spend(backward))
            return output

        return Apply(layer)

    model = nn.Sequential(taking(1), taking(1), taking(1), taking(1, 3))
    assert balance_by_time(2, model, torch.ones(2, requires_grad=True), timeout=100) == [3, 1]


def test_size_weighs_activations_against_parameters():
    # Per row, the layers hold 8, 64, 64 and 64 new floats. The first has 8,008 parameters.
    model = nn.Sequential(nn.Linear(1000, 8), Apply(lambda x: x.repeat(1, 8)), nn.Tanh(), nn.Tanh())
    batch = torch.ones(1024, 1000)
    assert balance_by_size(2, model, batch) == [2, 2]
    assert balance_by_size(2, model, batch, chunks=64) == [1, 3]
    assert balance_by_size(2, model, batch, chunks=64, param_scale=0) == [2, 2]


def test_size_counts_what_autograd_saves_and_not_views():
    deep = nn.Sequential(*[nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(4)])
    views = [nn.Flatten() for _ in range(4)]
    model = nn.Sequential(deep, nn.Tanh(), nn.Tanh(), nn.Tanh(), *views)
    assert balance_by_size(2, model, torch.ones(9, 4), param_scale=0) == [1, 7]


@pytest.mark.parametrize("name", ["balance_by_time", "balance_by_size"])
def test_any_model_is_measured_and_left_as_it_was(ours, name):
    save, use = skip_pair(ours)
    add = Apply(torch.add) if ours.dialect == "torch" else Apply(lambda pair: torch.add(*pair))
    middle = [nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout()]
    model = nn.Sequential(add, nn.Linear(4, 4), save, *middle, use).eval()
    sample = torch.randn(7, 4), torch.randn(7, 4)
    before = copy.deepcopy((model.state_dict(), sample, torch.get_rng_state()))
    options = {"timeout": 0} if name == "balance_by_time" else {}

    with torch.no_grad():
        sizes = getattr(ours.balance, name)(3, model, sample, device="cpu", **options)

    assert (len(sizes), sum(sizes)) == (3, len(model))
    assert_close((model.state_dict(), sample, torch.get_rng_state()), before)
    assert not any(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())


@given(st.lists(st.integers(0, 50), min_size=1, max_size=12), st.data())
def test_blocks_are_no_worse_than_torchgpipes(costs, data):
    solve = pytest.importorskip("torchgpipe.balance.blockpartition").solve
    count = data.draw(st.integers(1, len(costs)))
    blocks = compat.block_partition(costs, partitions=count)
    assert len(blocks) == count and all(blocks) and list(chain(*blocks)) == costs
    assert max(map(sum, blocks)) <= max(map(sum, solve(costs, count)))
