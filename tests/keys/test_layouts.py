import copy
import warnings
from collections import OrderedDict
from itertools import combinations, pairwise, product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from pipe_adapter.keys.slots import Slots
from pipe_adapter.skip import pop, skippable, stash
from tests.state.models import (
    MODELS,
    PIPES,
    WIDTH,
    Versioned,
    WithExtraState,
    assert_same,
    each,
    fairscale_dialect,
    holder,
    imitate,
    linear,
    native,
    numbered,
    saved,
    scrambled,
    torch_dialect,
)

LAYOUTS = ["plain", "staged", "fairscale", "torch", "torch-flattened"]


def values(module):
    return list(module.state_dict().values())


@each("make_pipe", PIPES)
@each("make_model", MODELS)
def test_any_layout_loads_into_any_pipe(make_model, make_pipe):
    model = make_model()
    pipe = make_pipe(model, [2, 4, 1])
    for layout, balance, form in product(LAYOUTS, [[7], [3, 4], [1] * 7], [copy.copy, dict]):
        source = scrambled(make_model())
        pipe.load_state_dict(form(saved(layout, source, balance)))
        assert_same(model.state_dict(), source.state_dict())


@each("make_pipe", PIPES)
@each("layout", LAYOUTS)
def test_pipes_inside_a_larger_model(layout, make_pipe):
    def larger(split, one, other):
        return holder(
            stem=linear(), body=holder(a=split(numbered(), one)), b=split(numbered(), other)
        )

    source = scrambled(larger(lambda *args: imitate(layout, *args), [3, 4], [1, 1, 5]))
    model = larger(make_pipe, [5, 2], [2, 5])
    model.load_state_dict(source.state_dict())
    assert_same(values(model), values(source))


@each("make_pipe", [native, fairscale_dialect, torch_dialect])
def test_under_ddp(make_pipe, tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(make_pipe(numbered(), [5, 2]))
        for layout in LAYOUTS:
            source = scrambled(holder(module=imitate(layout, numbered(), [3, 4])))
            ddp.load_state_dict(source.state_dict())
            assert_same(values(ddp), values(source))
    finally:
        torch.distributed.destroy_process_group()


@each("make_pipe", [native, fairscale_dialect])
@each("layout", LAYOUTS[:4])
def test_a_pipe_inside_a_pipe(layout, make_pipe):
    inner = imitate(layout, numbered(), [3, 4])
    source = scrambled(imitate(layout, nn.Sequential(linear(), nn.Tanh(), inner), [1, 2]))
    pipe = make_pipe(nn.Sequential(linear(), nn.Tanh(), make_pipe(numbered(), [5, 2])), [2, 1])
    pipe.load_state_dict(source.state_dict())
    assert_same(values(pipe), values(source))


@skippable(stash=["x"])
class Stash(nn.Linear):
    def forward(self, x):
        yield stash("x", x)
        return super().forward(x)


@skippable(pop=["x"])
class Pop(nn.Linear):
    def forward(self, x):
        return super().forward(x) + (yield pop("x"))


@each("make_pipe", PIPES)
def test_skippable_layers_and_extra_state(make_pipe):
    def build(extra):
        return nn.Sequential(Stash(WIDTH, WIDTH), WithExtraState(extra), Pop(WIDTH, WIDTH))

    for layout in LAYOUTS:
        source, model = build({"steps": 3}), build(None)
        make_pipe(model, [1, 2]).load_state_dict(saved(layout, source, [2, 1]))
        assert_same(model.state_dict(), source.state_dict())


@each("make_pipe", PIPES)
@pytest.mark.parametrize("deferred", [False, True])
def test_the_sums_of_deferred_batch_norm_are_optional(make_pipe, deferred):
    pipe = make_pipe(numbered(), [5, 2], deferred_batch_norm=deferred)
    for sums in ([], ["sum", "sum_squares"]):
        source = scrambled(numbered())
        expected = values(source)
        for name in sums:
            source[2].register_buffer(name, torch.zeros(WIDTH))
        pipe.load_state_dict(saved("torch", source, [2, 5]))
        assert_same([v for k, v in pipe.state_dict().items() if ".sum" not in k], expected)


@each("make_pipe", PIPES)
@each("layout", LAYOUTS)
def test_a_layer_is_told_its_own_version(layout, make_pipe):
    source, model = (nn.Sequential(linear(), nn.Tanh(), Versioned(WIDTH, WIDTH)) for _ in "ab")
    make_pipe(model, [2, 1]).load_state_dict(saved(layout, source, [1, 2]))
    assert_same(model.state_dict(), source.state_dict())


def test_a_version_that_cannot_be_passed_on_is_a_warning():
    def build():
        return nn.Sequential(linear(), Versioned(WIDTH, WIDTH))

    state = holder(net=imitate("torch", build(), [1, 1])).state_dict()
    with pytest.warns(UserWarning, match='"Versioned" will not be told'):
        holder(net=native(build(), [2])).load_state_dict(state)


def test_the_state_dict_is_left_alone():
    state = saved("torch", numbered(), [3, 4])
    before = copy.deepcopy(state)
    native(numbered(), [5, 2]).load_state_dict(state)
    assert_same(state, before)
    assert state._metadata == before._metadata


@each("layout", LAYOUTS)
@pytest.mark.parametrize("form", [copy.copy, dict])
def test_mismatches_are_reported_by_name(layout, form):
    source = numbered()
    source[1] = nn.Linear(WIDTH, 9)
    source[4] = nn.Linear(WIDTH, WIDTH, bias=False)
    source[5].register_buffer("scale", torch.ones(1))
    with pytest.raises(RuntimeError) as error:
        native(numbered(), [5, 2]).load_state_dict(form(saved(layout, source, [3, 4])))
    assert 'Missing key(s) in state_dict: "4.bias". ' in str(error.value)
    assert 'Unexpected key(s) in state_dict: "5.scale". ' in str(error.value)
    assert "size mismatch for 1.weight" in str(error.value)


def test_the_layers_of_a_longer_model_do_not_pass_for_others():
    source = nn.Sequential(linear(), linear(), linear())
    model = nn.Sequential(linear(), linear())
    # Both have a "partitions.1.0", which is layer 2 in one and layer 1 in the other.
    result = torch_dialect(model, [1, 1]).load_state_dict(saved("torch", source, [2, 1]), False)
    assert_same(model.state_dict(), source[:2].state_dict())
    assert [key.split()[-1] for key in result.unexpected_keys] == [
        "partitions.1.0.weight",
        "partitions.1.0.bias",
    ]


def test_keys_that_fit_two_ways_are_refused():
    model = nn.Sequential(linear(), linear(), linear())
    before = copy.deepcopy(model.state_dict())
    part = {"partitions.1.0.weight": torch.ones(WIDTH, WIDTH)}
    with pytest.raises(ValueError, match=r'"1.weight" or for "2.weight"(.|\n)*from_balance'):
        native(model, [1, 2]).load_state_dict(part, strict=False)
    assert_same(model.state_dict(), before)


def test_part_of_a_dialects_own_state_dict_loads_as_it_always_did():
    model = nn.Sequential(linear(), linear(), linear())
    part = {"partitions.1.0.weight": torch.ones(WIDTH, WIDTH)}
    with pytest.warns(UserWarning, match=r'"2.weight" or for "1.weight"'):
        torch_dialect(model, [2, 1]).load_state_dict(part, strict=False)
    assert [bool((layer.weight == 1).all()) for layer in model] == [False, False, True]


def test_a_layer_that_is_named_partitions():
    def build():
        return nn.Sequential(OrderedDict(partitions=nn.Sequential(nn.Sequential(linear()))))

    for layout in LAYOUTS:
        source, model = build(), build()
        fairscale_dialect(model, [1]).load_state_dict(saved(layout, source, [1]))
        assert_same(model.state_dict(), source.state_dict())


KINDS = {
    "none": nn.Tanh,
    "linear": linear,
    "norm": lambda: nn.BatchNorm1d(WIDTH),
    "block": lambda: nn.Sequential(nn.Tanh(), linear()),
}


@st.composite
def balances(draw, layers):
    cuts = [i for i in range(1, layers) if draw(st.booleans())]
    return [b - a for a, b in pairwise([0, *cuts, layers])]


@settings(max_examples=200)
@given(st.data(), st.lists(st.sampled_from(list(KINDS)), min_size=1, max_size=7))
def test_no_key_silently_reaches_another_layer(data, kinds):
    has_metadata, whole = data.draw(st.booleans()), data.draw(st.booleans())
    # It takes the metadata and every key to tell that the state dict is of a longer model.
    kept = data.draw(st.integers(1, len(kinds))) if has_metadata and whole else len(kinds)
    source, model = (nn.Sequential(*(KINDS[k]() for k in ks)) for ks in (kinds, kinds[:kept]))
    layout = data.draw(st.sampled_from(LAYOUTS))
    state = saved(layout, scrambled(source), data.draw(balances(len(kinds))))
    expected = copy.deepcopy(model.state_dict())
    for key, plain_key in zip(list(state), source.state_dict(), strict=True):
        if whole or data.draw(st.booleans()):
            expected[plain_key] = state[key]
        else:
            del state[key]
    pipe = data.draw(st.sampled_from(PIPES))(model, data.draw(balances(kept)))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pipe.load_state_dict(state if has_metadata else dict(state), strict=False)
    except (ValueError, UserWarning) as error:
        assert "cannot tell" in str(error) and (not whole or kept < len(kinds))
    else:
        assert_same(list(model.parameters()), [expected[k] for k, _ in model.named_parameters()])


@given(st.data(), st.integers(1, 6))
def test_the_best_placements_are_those_of_a_full_search(data, layers):
    stages = data.draw(st.dictionaries(st.integers(0, 3), st.integers(0, 2), min_size=1))
    slots = Slots.find("", [f"{stage}.{index}.w" for stage, index in stages.items()], [])
    names = [str(i) for i in range(layers)]
    gains = {(s, n): data.draw(st.integers(0, 2)) for s in slots.by_name() for n in names}

    def placed(starts):
        return slots.by_position(starts, names)

    def total(starts):
        return sum(gains[pair] for pair in placed(starts).items())

    everything = [
        slots.starts(sizes)
        for cuts in combinations(range(1, layers + 10), max(stages))
        if (sizes := [b - a for a, b in pairwise([0, *cuts, 99])])
        and all(index < sizes[stage] for stage, index in stages.items())
    ]
    most = max(map(total, everything))
    best = [starts for starts in everything if total(starts) == most]
    found = slots.best_starts(names, lambda *pair: gains[pair])
    extremes = [list(map(pick, zip(*best, strict=True))) for pick in (min, max)]
    assert list(map(placed, found)) == list(map(placed, extremes))
