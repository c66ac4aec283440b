import copy
import json
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn, optim

from pipe_adapter import load_checkpoint, save_checkpoint
from pipe_adapter.state.values import decode, encode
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
    linear,
    native,
    numbered,
    scrambled,
    torch_dialect,
    train,
)


def plain(model, balance):
    return model


def groups(parameters):
    parameters = list(parameters)
    return optim.AdamW(
        [
            {"params": parameters[1::2], "weight_decay": 0.0},
            {"params": parameters[::2], "lr": 0.05, "betas": (0.8, 0.9)},
        ]
    )


OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True),
    "amsgrad": partial(optim.Adam, lr=0.1, amsgrad=True),
    "adagrad": partial(optim.Adagrad, lr=0.1, lr_decay=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "nadam": partial(optim.NAdam, lr=0.1),
    "asgd": partial(optim.ASGD, t0=1),
    "rprop": optim.Rprop,
    "lbfgs": partial(optim.LBFGS, lr=0.1, max_iter=2),
    "groups": groups,
}


def check_resume(path, make_model, make_optimizer, first, second):
    model = make_model()
    stopped = first(copy.deepcopy(model), [3, 4])
    optimizer = make_optimizer(stopped.parameters())
    train(stopped, optimizer, range(2))
    save_checkpoint(path, stopped, optimizer)

    fresh = make_model()
    resumed = second(fresh, [2, 3, 2])
    optimizer = make_optimizer(resumed.parameters())
    load_checkpoint(path, resumed, optimizer)
    train(resumed, optimizer, range(2, 4))

    train(model, make_optimizer(model.parameters()), range(4))
    assert_same(fresh.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", OPTIMIZERS)
@each("second", [plain, native])
def test_every_optimizer_resumes_as_if_it_never_stopped(tmp_path, name, second):
    check_resume(tmp_path, numbered, OPTIMIZERS[name], torch_dialect, second)


@each("make_pipe", PIPES)
@each("make_model", MODELS)
def test_every_pipe_resumes_from_the_plain_model_and_back(tmp_path, make_model, make_pipe):
    check_resume(tmp_path, make_model, groups, plain, make_pipe)
    check_resume(tmp_path, make_model, groups, make_pipe, plain)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_state_keeps_a_dtype_that_differs_from_its_parameters(tmp_path, dtype):
    def build():
        return nn.Sequential(*(linear() for _ in range(7))).to(dtype)

    check_resume(tmp_path, build, OPTIMIZERS["nadam"], native, plain)


def test_state_follows_a_model_that_was_cast(tmp_path):
    source, model = numbered(), numbered().double()
    optimizer = optim.Adam(source.parameters())
    train(source, optimizer, range(1))
    save_checkpoint(tmp_path, source, optimizer)
    load_checkpoint(tmp_path, model, optimizer := optim.Adam(model.parameters()))
    assert optimizer.state[model[1].weight]["exp_avg"].dtype == torch.float64


def test_the_order_of_parameters_and_groups_may_change(tmp_path):
    source, model = numbered(), numbered()
    expected = groups(source.parameters())
    train(source, expected, range(2))
    save_checkpoint(tmp_path, source, expected)
    optimizer = optim.AdamW([{"params": [p]} for p in reversed(list(model.parameters()))])
    train(model, optimizer, range(1))  # It has state and gradients of its own.
    load_checkpoint(tmp_path, model, optimizer)
    train(source, expected, range(2, 4))
    train(model, optimizer, range(2, 4))
    assert_same(model.state_dict(), source.state_dict())


def test_a_schedulers_settings_are_restored_and_kernel_choices_are_not(tmp_path):
    model = numbered()
    optimizer = optim.Adam(model.parameters(), lr=0.5, foreach=True)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    train(model, optimizer, range(1))
    scheduler.step()
    save_checkpoint(tmp_path, model, optimizer)
    load_checkpoint(tmp_path, model, optimizer := optim.Adam(model.parameters(), foreach=False))
    group = optimizer.param_groups[0]
    assert (group["lr"], group["initial_lr"], group["foreach"]) == (0.25, 0.5, False)


def test_state_of_any_shape_and_state_for_no_parameter(tmp_path):
    model = numbered()
    expected, optimizer = (optim.SGD(model.parameters(), lr=1) for _ in "ab")
    expected.state[model[4].bias] = {"mode": "fast", "codes": [torch.arange(3).byte(), None]}
    expected.state["k"] = torch.tensor([5])
    save_checkpoint(tmp_path, model, expected)
    load_checkpoint(tmp_path, model, optimizer)
    assert_same(optimizer.state["k"], expected.state["k"])
    assert_same(optimizer.state[model[4].bias], expected.state[model[4].bias])
    assert len(optimizer.state) == 2


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_model(tmp_path):
    saved, loaded = (torch.jit.script(nn.Linear(2, 2)) for _ in "ab")
    save_checkpoint(tmp_path, saved)
    load_checkpoint(tmp_path, loaded)
    assert_same(loaded.state_dict(), saved.state_dict())


def test_sparse_momentum(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 2, sparse=True))
    expected, optimizer = (optim.SGD(model.parameters(), lr=1, momentum=0.9) for _ in "ab")
    model(torch.tensor([1, 3])).sum().backward()
    expected.step()
    save_checkpoint(tmp_path, model, expected)
    load_checkpoint(tmp_path, model, optimizer)
    assert_same(optimizer.state_dict(), expected.state_dict())


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary()
    | st.sampled_from([torch.float16, torch.arange(3), torch.tensor(0.5).bfloat16()]),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.sampled_from([1, "1", "tensor", "a/b", (1, 2), None]), inner)
    ),
    max_leaves=6,
)


@given(VALUES)
def test_extra_state_comes_back_as_it_was(value):
    tensors = {}
    text = json.dumps(encode(value, "x", tensors), allow_nan=False)
    assert_same(decode(json.loads(text), tensors.__getitem__), value)


def test_a_larger_model_with_versions_extra_state_and_deferred_batch_norm(tmp_path):
    def build(extra):
        layers = nn.BatchNorm1d(WIDTH), WithExtraState(extra), Versioned(WIDTH, WIDTH)
        return holder(head=linear(), net=nn.Sequential(*layers))

    source, middle, model = build({"seen": (1, torch.ones(2))}), build(None), build(None)
    middle.net = fairscale_dialect(middle.net, [1, 2], deferred_batch_norm=True)
    save_checkpoint(tmp_path, source)
    load_checkpoint(tmp_path, nn.DataParallel(middle))
    save_checkpoint(tmp_path, nn.DataParallel(middle))
    load_checkpoint(tmp_path, model)
    assert_same(model.state_dict(), source.state_dict())


def test_lazy_layers_take_their_shapes_from_the_checkpoint(tmp_path):
    source, model = nn.Sequential(linear()), nn.Sequential(nn.LazyLinear(WIDTH))
    with pytest.raises(ValueError, match="no values yet"):
        save_checkpoint(tmp_path, model)
    save_checkpoint(tmp_path, source)
    load_checkpoint(tmp_path, model)
    assert_same(model.state_dict(), source.state_dict())


def test_a_failed_load_leaves_lazy_layers_lazy(tmp_path):
    source = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), linear())
    save_checkpoint(tmp_path, source)
    model = nn.Sequential(nn.LazyLinear(1), nn.LazyBatchNorm1d(), nn.Linear(1, 2))
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_checkpoint(tmp_path, model)
    assert model[0].has_uninitialized_params() and model[1].has_uninitialized_params()
    assert model(torch.randn(5, 7)).shape == (5, 2)


needs_swapping = pytest.mark.skipif(
    not hasattr(torch.utils, "swap_tensors"), reason="needs torch 2.3"
)


def emptied(make_model):
    with torch.device("meta"):
        return make_model()


@needs_swapping
@each("make_model", MODELS)
def test_a_model_on_the_meta_device_resumes(tmp_path, make_model):
    source = make_model()
    expected = groups(source.parameters())
    train(source, expected, range(1))
    save_checkpoint(tmp_path, source, expected)

    model = emptied(make_model)
    with pytest.raises(ValueError, match="no values yet"):
        save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, model, optimizer := groups(model.parameters()))
    train(source, expected, range(1, 3))
    train(model, optimizer, range(1, 3))
    assert_same(model.state_dict(), source.state_dict())


@needs_swapping
def test_a_failed_load_leaves_a_model_on_the_meta_device(tmp_path):
    save_checkpoint(tmp_path, nn.Sequential(linear(), linear()))
    model = emptied(lambda: nn.Sequential(linear(), nn.Linear(WIDTH, 1)))
    with pytest.raises(RuntimeError, match="size mismatch"):
        load_checkpoint(tmp_path, model)
    model[1] = emptied(linear)
    model[1].register_buffer("table", torch.empty(3, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r'no checkpoint holds "1\.table"'):
        load_checkpoint(tmp_path, model)
    assert all(parameter.is_meta for parameter in model.parameters())


def test_an_object_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match=r'"model/0._extra_state/where": it is a PosixPath'):
        save_checkpoint(tmp_path / "run", nn.Sequential(WithExtraState({"where": Path()})))
    assert list(tmp_path.iterdir()) == []


def replace(index, layer):
    def change(model):
        model[index] = layer
        return groups(model.parameters())

    return change


class Interrupted(optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict)
        raise KeyboardInterrupt


Interrupted.__name__ = "AdamW"


@pytest.mark.parametrize(
    ("prepare", "message"),
    [
        (replace(5, nn.Sequential(linear())), 'only this one trains "5.0.bias"'),
        (replace(6, nn.BatchNorm1d(WIDTH, affine=False)), 'Missing key.*"6.running_mean"'),
        (replace(2, nn.LayerNorm(WIDTH)), 'Unexpected key.*"2.running_mean"'),
        (replace(5, nn.Linear(WIDTH, 1)), "size mismatch for 5.weight"),
        (lambda m: optim.SGD(m.parameters(), 0.1), "state of AdamW, but the optimizer is SGD"),
        (lambda m: optim.AdamW(m.parameters()), '"1.weight" and "1.bias" are in one group'),
        (lambda m: optim.AdamW([m[1].weight]), 'only the saved one trains "1.bias"'),
        (lambda m: Interrupted([{"params": [p]} for p in m.parameters()]), None),
    ],
)
def test_a_failed_load_changes_nothing(tmp_path, prepare, message):
    source, model = scrambled(numbered()), numbered()
    optimizer = groups(source.parameters())
    train(source, optimizer, range(2))
    save_checkpoint(tmp_path, source, optimizer)

    optimizer = prepare(model)
    pipe = native(model, [3, 4])
    train(pipe, optimizer, range(1))
    before = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    with pytest.raises((ValueError, RuntimeError, KeyboardInterrupt), match=message):
        load_checkpoint(tmp_path, pipe, optimizer)
    assert_same([model.state_dict(), optimizer.state_dict()], before)


def test_the_optimizer_is_optional_on_load_but_cannot_be_made_up(tmp_path):
    source, model = numbered(), numbered()
    save_checkpoint(tmp_path, source, groups(source.parameters()))
    load_checkpoint(tmp_path, model)
    assert_same(model.state_dict(), source.state_dict())
    save_checkpoint(tmp_path, source)
    with pytest.raises(ValueError, match="saved without an optimizer"):
        load_checkpoint(tmp_path, model, groups(model.parameters()))


def test_a_setting_that_this_torch_would_ignore_is_refused(tmp_path):
    model = numbered()
    newer = optim.SGD([{"params": model.parameters(), "decoupled_weight_decay": True}], lr=1)
    save_checkpoint(tmp_path, model, newer)
    with pytest.raises(ValueError, match="decoupled_weight_decay=True"):
        load_checkpoint(tmp_path, model, optim.SGD(model.parameters(), lr=1))


def sample_run():
    """The run in samples/: two steps of it were saved by each torch that a folder names."""
    model = nn.Sequential(linear(), nn.Tanh(), nn.LayerNorm(WIDTH), linear())
    model[3].weight = model[0].weight
    with torch.no_grad():
        for i, parameter in enumerate(model.parameters()):
            parameter.copy_((torch.arange(parameter.numel()) + i).sin().view_as(parameter))
    return model, groups(model.parameters())


@pytest.mark.parametrize("sample", ["v1-torch-1.13", "v1-torch-2.13"])
def test_a_stored_checkpoint_still_resumes(sample):
    expected, optimizer = sample_run()
    train(expected, optimizer, range(4))
    model, optimizer = sample_run()
    load_checkpoint(Path(__file__).parent / "samples" / sample, native(model, [1, 3]), optimizer)
    train(model, optimizer, range(2, 4))
    torch.testing.assert_close(model.state_dict(), expected.state_dict())


def test_a_stored_checkpoint_of_version_2_still_loads():
    numpy = pytest.importorskip("numpy")
    expected, optimizer = sample_run()
    train(expected, optimizer, range(2))
    model, _ = sample_run()
    frozen = model[2].weight.clone()  # It was saved as if this one were frozen.
    extra = load_checkpoint(Path(__file__).parent / "samples" / "v2-torch-2.13", model)
    torch.testing.assert_close(model.state_dict(), expected.state_dict() | {"2.weight": frozen})
    numpy.testing.assert_array_equal(extra.pop("order"), [2, 0, 1])
    assert sorted(extra.pop("milestones").elements()) == [3, 3]
    assert_same(extra, {"step": 2, "rows": torch.arange(3)})
