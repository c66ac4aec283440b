import copy

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, full_optimizer_state_dict, full_state_dict
from tests.state.models import (
    MODELS,
    PIPES,
    assert_same,
    each,
    fairscale_dialect,
    holder,
    linear,
    named,
    native,
    numbered,
    scrambled,
    tied,
    train,
)


@each("make_pipe", PIPES)
@each("make_model", MODELS)
@pytest.mark.parametrize("deferred", [False, True])
def test_it_is_the_plain_models_state_dict(make_model, make_pipe, deferred):
    model = scrambled(make_model())
    state = full_state_dict(make_pipe(copy.deepcopy(model), [3, 4], deferred_batch_norm=deferred))
    assert_same(state, model.state_dict())
    assert state._metadata.items() <= model.state_dict()._metadata.items()


def test_it_is_a_copy_that_keeps_ties():
    model = tied()
    state = full_state_dict(native(model, [3, 4]))
    assert state["1.weight"] is state["5.weight"]
    assert state["1.weight"].data_ptr() != model[1].weight.data_ptr()
    assert type(state["1.weight"]) is torch.Tensor and not state["1.weight"].requires_grad


def test_tensors_come_to_the_cpu(lazy):
    model = numbered()
    pipe = Pipe(copy.deepcopy(model), [3, 4], devices=["cpu", lazy])
    assert_same(full_state_dict(pipe), model.state_dict())


def test_wrappers_around_a_pipe_add_nothing_to_the_names():
    plain = holder(head=linear(), net=named())
    pipe = nn.DataParallel(fairscale_dialect(plain.net, [3, 4]))
    model = nn.DataParallel(holder(head=plain.head, net=pipe))
    assert_same(full_state_dict(model), plain.state_dict())


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(torch, "compile"), reason="needs torch.compile")
def test_a_compiled_pipe_has_plain_names_and_a_compiled_layer_keeps_its_own():
    model = nn.Sequential(linear(), torch.compile(linear(), backend="eager"))
    pipe = torch.compile(fairscale_dialect(model, [1, 1]), backend="eager")
    assert_same(full_state_dict(pipe), model.state_dict())


@each("make_pipe", PIPES)
@each("make_model", [named, tied])
def test_optimizer_state_is_keyed_by_the_plain_names(make_model, make_pipe):
    def optimizer_for(model):
        parameters = list(model.parameters())
        return torch.optim.Adam(
            [{"params": parameters[:2:-1]}, {"params": parameters[:3], "lr": 1}]
        )

    model = make_model()
    pipe = make_pipe(copy.deepcopy(model), [3, 4])
    expected, optimizer = optimizer_for(model), optimizer_for(pipe)
    train(model, expected, range(2))
    train(pipe, optimizer, range(2))
    full = full_optimizer_state_dict(pipe, optimizer)
    train(pipe, optimizer, range(1))  # The copy must not follow.

    parameters = dict(model.named_parameters())
    names = list(parameters)
    assert [group["params"] for group in full["param_groups"]] == [names[:2:-1], names[:3]]
    assert_same(
        {n: full["state"][n] for n in names}, {n: expected.state[parameters[n]] for n in names}
    )
    fresh = optimizer_for(model)
    fresh.load_state_dict(full)
    assert_same(fresh.state_dict(), expected.state_dict())


def test_a_parameter_from_elsewhere_has_no_name():
    pipe = native(numbered(), [3, 4])
    optimizer = torch.optim.SGD([*pipe.parameters(), nn.Parameter(torch.ones(9))], lr=1)
    with pytest.raises(ValueError, match=r"parameter 8 in the optimizer's group 0, of shape \[9\]"):
        full_optimizer_state_dict(pipe, optimizer)
