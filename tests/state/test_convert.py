import copy
from collections import OrderedDict
from itertools import product

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from pipe_adapter import convert_state_dict
from tests.keys.test_layouts import KINDS, balances
from tests.state.models import (
    DIALECTS,
    MODELS,
    PIPES,
    WIDTH,
    Versioned,
    assert_same,
    each,
    fairscale_dialect,
    holder,
    imitate,
    linear,
    named,
    native,
    nested,
    numbered,
    saved,
    scrambled,
    tied,
)

LAYOUTS = ["plain", "fairscale", "torchgpipe", "torch"]


def target(to, balance):
    return {"to": to, "balance": None if to == "plain" else balance}


@each("make_model", [numbered, nested, tied])
@each("source", LAYOUTS)
@each("to", LAYOUTS)
def test_between_layouts_with_no_model(to, source, make_model):
    model = scrambled(make_model())
    result = convert_state_dict(saved(source, model, [3, 1, 3]), **target(to, [5, 2]))
    expected = saved(to, model, [5, 2])
    assert_same(result, expected)
    assert list(result._metadata.keys() - expected._metadata.keys()) == []
    assert list(expected._metadata.keys() - result._metadata.keys()) == []


def test_names_survive_where_the_layout_keeps_them():
    model = scrambled(named())
    for source, to in product(["plain", "fairscale"], LAYOUTS):
        result = convert_state_dict(saved(source, model, [3, 4]), **target(to, [5, 2]))
        assert_same(result, saved(to, model, [5, 2]))


@each("make_model", MODELS)
@each("source", [*LAYOUTS, "staged", "torch-flattened"])
def test_the_model_places_keys_that_have_no_metadata(source, make_model):
    model = scrambled(make_model())
    state = dict(sorted(saved(source, model, [3, 1, 3]).items()))
    for to in LAYOUTS:
        result = convert_state_dict(state, model=make_model().to("meta"), **target(to, [5, 2]))
        assert_same(dict(sorted(result.items())), dict(sorted(saved(to, model, [5, 2]).items())))


@each("make_pipe", DIALECTS)
def test_a_pipe_gives_the_balance_and_the_deferred_sums(make_pipe):
    pipe = make_pipe(nested().append(nn.BatchNorm1d(WIDTH)), [5, 3], deferred_batch_norm=True)
    to = "torch" if "torch_dialect" in make_pipe.__name__ else "fairscale"
    state = nested().append(nn.BatchNorm1d(WIDTH)).state_dict()
    assert list(convert_state_dict(state, to=to, model=pipe)) == list(pipe.state_dict())


@each("make_pipe", PIPES)
def test_a_larger_model_with_two_pipes(make_pipe):
    plain = scrambled(holder(a=named(), head=linear(), b=nested()))
    a, b = imitate("torch", plain.a, [3, 4]), imitate("fairscale", plain.b, [1, 6])
    state = holder(a=a, head=plain.head, b=b).state_dict()
    piped = holder(a=make_pipe(named(), [5, 2]), head=linear(), b=make_pipe(nested(), [2, 5]))
    for model in (plain, piped):
        assert_same(convert_state_dict(state, model=model), plain.state_dict())
    with pytest.raises(ValueError, match=r'pipes under "a.", "b."'):
        convert_state_dict(state, to="torch", balance=[3, 4])


def test_a_larger_model_gets_a_new_balance():
    model, head = numbered(), linear()
    old, new = (holder(net=imitate("torch", model, b), head=head) for b in ([3, 4], [5, 2]))
    assert_same(convert_state_dict(old.state_dict(), to="torch", balance=[5, 2]), new.state_dict())


def test_a_pipe_inside_a_pipe():
    first, inner = linear(), numbered()
    plain = nn.Sequential(first, inner)
    state = saved("torch", nn.Sequential(first, imitate("torch", inner, [3, 4])), [1, 1])
    for model in (None, plain, native(nn.Sequential(linear(), native(numbered(), [7])), [2])):
        assert_same(convert_state_dict(state, model=model), plain.state_dict())


@pytest.mark.parametrize("wrapper", ["module", "_orig_mod"])
def test_a_wrappers_prefix_stays_except_in_the_plain_layout(wrapper):
    model = numbered()
    old, new = (holder(**{wrapper: imitate("torch", model, b)}) for b in ([3, 4], [5, 2]))
    assert_same(convert_state_dict(old.state_dict()), model.state_dict())
    result = convert_state_dict(old.state_dict(), to="torch", balance=[5, 2])
    assert_same(result, new.state_dict())
    assert_same(convert_state_dict(result), model.state_dict())


def test_the_balance_is_the_saved_one_by_default():
    model = numbered()
    result = convert_state_dict(saved("fairscale", model, [3, 4]), to="torch")
    assert_same(result, saved("torch", model, [3, 4]))


@each("source", ["fairscale", "torch", "staged"])
def test_from_balance_stands_in_for_the_metadata(source):
    model = nn.Sequential(*numbered()[:6])
    result = convert_state_dict(dict(saved(source, model, [4, 2])), from_balance="4,2")
    assert_same(result, model.state_dict())
    again = convert_state_dict(result, to="torch", balance=[1, 5])
    assert_same(again, saved("torch", model, [1, 5]))


@each("source", ["fairscale", "torch"])
def test_with_nothing_to_go_on_it_asks(source):
    with pytest.raises(ValueError, match=r"hides the layers(.|\n)*from_balance"):
        convert_state_dict(dict(saved(source, numbered(), [3, 4])))


def test_keys_that_fit_both_layouts_are_not_guessed_at():
    state = dict(saved("torch", nn.Sequential(linear(), nn.Tanh(), linear()), [1, 2]))
    with pytest.raises(ValueError, match="layer 1 in fairscale's layout and layer 2 in torch's"):
        convert_state_dict(state, from_balance=[1, 2])


@given(st.data(), st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=6), st.booleans())
def test_a_chain_of_conversions_is_right_or_refused(data, kinds, has_metadata):
    model = nn.Sequential(*(KINDS[kind]() for kind in kinds))
    steps = st.tuples(st.sampled_from(LAYOUTS), balances(len(kinds)))
    layout, old = data.draw(steps)
    state = saved(layout, model, old)
    from_balance = old if layout != "plain" and data.draw(st.booleans()) else None
    state = state if has_metadata else dict(state)
    for to, new in data.draw(st.lists(steps, min_size=1, max_size=3)):
        try:
            state = convert_state_dict(state, from_balance=from_balance, **target(to, new))
        except ValueError as error:
            assert not has_metadata
            assert "lost its _metadata" in str(error) or "fit both" in str(error)
            return
        assert_same(state, saved(to, model, new))
        from_balance = None


def test_stale_metadata_is_not_believed():
    model = numbered()
    state = saved("torch", model, [5, 2])
    state._metadata = saved("torch", model, [3, 4])._metadata
    with pytest.raises(ValueError, match="from_balance"):
        convert_state_dict(state)


def test_versions_follow_their_layers():
    source, model = (nn.Sequential(linear(), nn.Tanh(), Versioned(WIDTH, WIDTH)) for _ in "ab")
    state = convert_state_dict(saved("torch", source, [1, 2]), to="fairscale", balance=[2, 1])
    model.load_state_dict(convert_state_dict(state))
    assert_same(model.state_dict(), source.state_dict())


def test_the_tensors_are_shared_and_the_original_is_unchanged():
    state = saved("torch", numbered(), [3, 4])
    before = copy.deepcopy(state)
    result = convert_state_dict(state)
    assert all(a is b for a, b in zip(result.values(), state.values(), strict=True))
    assert_same(state, before)
    assert state._metadata == before._metadata


def test_deferred_sums_leave_only_for_the_plain_layout():
    state = fairscale_dialect(numbered(), [3, 4], deferred_batch_norm=True).state_dict()
    assert list(convert_state_dict(state)) == list(numbered().state_dict())
    assert list(convert_state_dict(state, model=numbered())) == list(numbered().state_dict())
    assert "partitions.1.0.sum" in convert_state_dict(state, to="torch", balance=[2, 5])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "gpipe"}, "to must be one of"),
        ({"balance": [3, 4]}, "plain layout has no balance"),
        ({"to": "torch", "balance": [3, 3]}, "covers 6 layers, but the module has 7"),
        ({"to": "torch", "balance": [7, 0]}, "at least 1 layer"),
        ({"from_balance": [4, 3]}, r"not saved with balance \[4, 3\]: it has \[3, 4\]"),
        ({"model": nn.Sequential(*numbered()[:5])}, 'no place for "partitions.1.2.weight"'),
        ({"model": linear()}, "expected an nn.Sequential or a pipe_adapter pipe"),
        ({"model": "net"}, "not str"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert_state_dict(saved("torch", numbered(), [3, 4]), **options)


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        (numbered(), {}, "not this Sequential"),
        ({"model": numbered().state_dict(), "epoch": 3}, {}, r'checkpoint\["model"\]'),
        (numbered().state_dict(), {"to": "torch"}, "needs a balance"),
        (dict(named().state_dict()), target("torch", [3, 4]), "model="),
        (dict(numbered().state_dict()), target("torch", [2, 2]), "covers 4 layers"),
        (
            OrderedDict({"partitions.0.a.w": torch.ones(1), "a.w": torch.ones(1)}),
            {},
            'two names for "a.w"',
        ),
    ],
)
def test_bad_state_dicts(state, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        convert_state_dict(state, **options)
