"""What a forward keeps sees the whole batch once, and the check leaves no trace."""

import collections
import copy
import functools
import queue
import random
import threading
import types
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import PreChunked, explain, train_step
from tests.exact import harness
from tests.exact.harness import (
    WIDTH,
    Chain,
    around,
    batch,
    compare,
    dense,
    front_ends,
    is_split,
    quietly,
    uses,
)
from tests.support import Do, assert_same_bits, gradients, needs_torch, printed

CALLS = 0


def count_in_a_global(x):
    global CALLS
    CALLS += 1
    return x


class Stateful(nn.Module):
    """Adds what ``step(self, x)`` returns."""

    def __init__(self, step, **state):
        super().__init__()
        self.step = step
        vars(self).update(state)
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("large", torch.zeros(1 << 17))

    def forward(self, x):
        return x + self.step(self, x)


@dataclass(slots=True)
class Slotted:
    count: int = 0


def bumped(holder, name):
    setattr(holder, name, getattr(holder, name, 0) + 1)
    return getattr(holder, name)


def first_batch_only(layer, x):
    if layer.shift is None:
        layer.shift = x.detach()[-1]
    return layer.shift


def table_for_the_width(layer, x):
    if layer.table is None:
        layer.table = torch.arange(x.shape[1]).cos()
    return layer.table


def same_again(layer, x):
    layer.table, layer.has_run = torch.arange(x.shape[1]).cos(), True
    return layer.table


def with_hook(hook):
    layer = dense()
    layer.register_forward_hook(hook)
    return layer


KEEPING = {
    "attribute": lambda: Stateful(lambda m, x: bumped(m, "calls")),
    "slot": lambda: Stateful(lambda m, x: bumped(m.held, "count"), held=Slotted()),
    "nested": lambda: Stateful(
        lambda m, x: bumped(m.held["a"][0], "n"), held={"a": [types.SimpleNamespace()]}
    ),
    "deque": lambda: Stateful(lambda m, x: m.log.append(0) or len(m.log), log=collections.deque()),
    "set": lambda: Stateful(lambda m, x: m.log.add(len(m.log)) or len(m.log), log=set()),
    "attribute of a tensor": lambda: Stateful(lambda m, x: bumped(m.total, "uses")),
    "buffer": lambda: Stateful(lambda m, x: m.total.add_(1).clone()),
    "large buffer through data": lambda: Stateful(lambda m, x: m.large.data.add_(1)[0].clone()),
    "spectral norm": lambda: nn.utils.spectral_norm(nn.Linear(WIDTH, WIDTH)),
    "own generator": lambda: Stateful(lambda m, x: m.rng.random(), rng=random.Random(0)),
}
SETTING_UP = {
    "table": lambda: Stateful(table_for_the_width, table=None),
    "the same value again": lambda: Stateful(same_again),
    "cached function": lambda: Do(
        lambda x, ones=functools.lru_cache(torch.ones): x + ones(x.shape)  # noqa: B008
    ),
    "hook that computes": lambda: with_hook(lambda module, args, output: output + args[0]),
}


@front_ends
@uses
@pytest.mark.parametrize("name", KEEPING)
def test_a_layer_that_keeps_state_runs_whole(name, use, wrap):
    assert "changes" in compare(lambda: around(KEEPING[name]()), wrap, use).reason


@front_ends
@uses
@pytest.mark.parametrize("name", SETTING_UP)
def test_set_up_is_no_reason_to_run_whole(name, use, wrap):
    assert is_split(compare(lambda: around(SETTING_UP[name]()), wrap, use))


@front_ends
def test_set_up_from_the_data_sees_the_whole_first_batch(wrap):
    assert is_split(compare(lambda: around(Stateful(first_batch_only, shift=None)), wrap, "call"))


@front_ends
def test_a_lazy_layer(wrap):
    model, x = wrap(layers := around(nn.LazyLinear(WIDTH))), batch()[0]
    output = model(x)
    assert is_split(explain(model))
    assert layers[1].weight.std() > 0
    assert_close(output, Chain(*layers)(x))


@front_ends
@uses
def test_hooks_and_globals_see_each_batch_once(use, wrap):
    seen, (x, y), before = [], batch(), CALLS
    layers = [with_hook(lambda _, __, output: seen.append(len(output))), Do(count_in_a_global)]
    model = wrap([*layers, dense(), dense()])
    with quietly():
        for _ in range(2):
            if use == "call":
                model(x).sum().backward()
            else:
                train_step(model, x, target=y, loss_fn=F.mse_loss)
    assert (seen, CALLS - before) == ([8, 8], 2)


@front_ends
def test_a_value_that_cannot_be_taken_back_is_an_error(wrap):
    sink = queue.SimpleQueue()
    model = wrap(around(lambda x: sink.put(x.detach().exp()) or x))
    with pytest.raises(RuntimeError, match=r"test_state.py:\d+\) makes a tensor that is kept"):
        model(batch()[0])


class Bracketed(Chain):
    """Runs its layers inside ``self.bracket(self)``."""

    def forward(self, x):
        with self.bracket(self):
            return super().forward(x)


class Scaling:
    def __init__(self, model):
        self.weight = model.layers[3][0].weight

    def __enter__(self):
        self.weight.data.mul_(2)

    def __exit__(self, *_):
        self.weight.data.div_(2)


@pytest.mark.parametrize(
    "bracket",
    [
        Scaling,
        lambda model: model.lock,
        lambda model: model.layers[2].register_forward_hook(lambda _, __, output: output * 2),
        lambda model: warnings.catch_warnings(),
    ],
)
def test_a_change_that_is_undone_before_the_forward_returns(bracket):
    def build():
        torch.manual_seed(0)
        model = Bracketed(*(dense() for _ in range(4)))
        model.bracket, model.lock = bracket, threading.Lock()
        return model

    model, x = harness.pipelined(build()), batch()[0]
    with quietly():
        assert_close(model(x), build()(x))
    assert explain(model).chunks == 1


@needs_torch(2, 3)
@front_ends
def test_a_setting_of_the_process_stays_as_it_was(wrap):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    def with_math(x):
        with sdpa_kernel(SDPBackend.MATH):
            return x.sin()

    found = compare(lambda: around(with_math), wrap, "call")
    assert "setting of the whole process" in found.reason
    assert torch.backends.cuda.flash_sdp_enabled()


@front_ends
def test_the_callers_thread_local(wrap):
    local = threading.local()
    local.scale = 3
    assert compare(lambda: around(lambda x: x * getattr(local, "scale", 1)), wrap, "call").reason


def test_a_shallow_copy_runs_itself():
    class Scaled(Chain):
        def forward(self, x):
            return super().forward(x) * self.scale

    model, x = harness.pipelined(Scaled(dense(), dense())), batch()[0]
    model.scale = 1
    other = copy.copy(model)
    other.scale = 2
    assert_close(other(x), 2 * model(x))


@front_ends
def test_pre_chunked_parts_that_share_state_run_in_turn(wrap):
    def make():
        torch.manual_seed(0)
        shared = {}
        write, read = Do(lambda x: shared.update(x=x) or x), Do(lambda x: x * shared["x"])
        return [write, dense(), dense(), read]

    parts = batch()[0].split([3, 1, 4])
    with quietly():
        assert_close(wrap(make())(PreChunked(parts)), list(map(Chain(*make()), parts)))


@front_ends
@uses
def test_the_first_call_does_just_what_an_unchecked_one_does(use, wrap):
    def run(exact):
        torch.manual_seed(0)
        layers = [dense(), nn.Dropout(), SETTING_UP["table"](), dense()]
        hooked, temperature = [], nn.Parameter(torch.ones(()))
        weight = layers[0][0].weight
        weight.grad = earlier = torch.ones_like(weight)
        if use == "call":
            weight.register_hook(hooked.append)
        model, (x, y) = wrap(layers, exact=exact), batch()
        source = x.clone().requires_grad_()

        def loss_fn(output, target):
            return F.mse_loss(output * temperature, target)

        if use == "call":
            loss_fn(model(source.exp()), y).backward()
        else:
            train_step(model, source.exp(), target=y, loss_fn=loss_fn)
        assert weight.grad is earlier
        found = [weight.grad, source.grad, temperature.grad, torch.get_rng_state(), hooked]
        return found, [sorted(vars(module)) for module in layers]

    (found, names), (expected, expected_names) = run(True), run(False)
    assert_same_bits(found, expected)
    assert names == expected_names


@front_ends
def test_bad_input_is_no_verdict_on_the_model(wrap):
    model, x = wrap(around(torch.sin)), batch()[0]
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        model(x[:, :2])
    model(x)
    assert is_split(explain(model))


@front_ends
def test_a_check_that_runs_out_of_memory_says_so(wrap):
    def small_gpu(x):
        if len(x) > 2:
            raise torch.cuda.OutOfMemoryError
        return x

    with pytest.raises(torch.cuda.OutOfMemoryError) as caught:
        wrap(around(small_gpu))(batch()[0])
    assert "exact=False" in printed(caught)


@front_ends
@uses
def test_a_write_to_the_input_that_changes_no_value(use, wrap):
    layers, (x, y) = around(lambda x: x.clamp_(-9, 9), 0), map(torch.clone, batch())
    plain, model = Chain(*layers), wrap(copy.deepcopy(layers))
    F.mse_loss(plain(x), y).backward()
    with quietly():
        if use == "call":
            F.mse_loss(model(x), y).backward()
        else:
            train_step(model, x, target=y, loss_fn=F.mse_loss)
    assert_close(gradients(model), gradients(plain))


@front_ends
def test_later_calls_are_not_checked(wrap, capsys):
    model, x = wrap(layers := around(lambda x: print(len(x)) or x)), batch()[0]
    for step in range(3):
        layers[1].step = step + 1
        capsys.readouterr()
        with torch.no_grad():
            model(x * step)
    assert capsys.readouterr().out.split() == ["2"] * 4
