"""What ``Pipe``, ``apply_pipeline`` and ``DistributedPipe`` all promise."""

import copy
import functools
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, Pipe, apply_pipeline, explain, train_step
from tests.distributed.ranks import needs_pipelining, run_on
from tests.support import MODES, WORKER_EACH, Do, assert_same_bits, mlp, modes, printed

pytestmark = pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")

RANKS = pytest.param("DistributedPipe", marks=[needs_pipelining, pytest.mark.slow])
Output = namedtuple("Output", ["value", "parts"])


def everywhere(body):
    """Run ``body`` with each front end; with ``DistributedPipe``, on two ranks."""

    @functools.wraps(body)
    def test(front_end, **kwargs):
        if front_end == "DistributedPipe":
            run_on(2, body, front_end=front_end, **kwargs)
        else:
            body(front_end, **kwargs)

    return pytest.mark.parametrize("front_end", ["Pipe", "apply_pipeline", RANKS])(test)


def split(front_end, model, **options):
    options = {"chunks": 4, "checkpoint": "never"} | options
    if front_end == "DistributedPipe":
        return DistributedPipe(model, [2, 2], **options)
    if front_end == "Pipe":
        return Pipe(model, [2, 2], devices=WORKER_EACH[:2], **options)
    return apply_pipeline(model, [2, 2], devices=WORKER_EACH[:2], blocks=list("0123"), **options)


def both(front_end, model, **options):
    return split(front_end, copy.deepcopy(model), **options), model


def batch(rows=8):
    return torch.randn(2, rows, 4, generator=torch.Generator().manual_seed(rows)).unbind()


def step(pipe, x, y, loss_fn=F.mse_loss):
    run = (
        pipe.train_step
        if isinstance(pipe, DistributedPipe)
        else functools.partial(train_step, pipe)
    )
    return run(x, target=y, loss_fn=loss_fn)


def gradients(model):
    return {name: p.grad for name, p in model.state_dict(keep_vars=True).items()}


def assert_steps_alike(pipe, plain, x, y, loss_fn=F.mse_loss, **tolerances):
    expected = loss_fn(plain(x), y)
    expected.backward()
    assert_close(step(pipe, x, y, loss_fn), expected, **tolerances)
    found = gradients(pipe)
    assert_close(found, {name: gradients(plain)[name] for name in found}, **tolerances)


def with_dropout():
    return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Linear(4, 4), nn.Dropout())


@modes
@everywhere
def test_steps_of_any_size_add_up(front_end, checkpoint):
    pipe, plain = both(front_end, mlp(), checkpoint=checkpoint)
    for rows in (8, 7, 1, 13):
        assert_steps_alike(pipe, plain, *batch(rows))


@everywhere
def test_a_tied_weight_gets_the_gradients_of_all_its_uses(front_end):
    model = mlp()
    model[2].weight = model[0].weight
    pipe, plain = both(front_end, model)
    for _ in range(2):
        assert_steps_alike(pipe, plain, *batch())


@everywhere
def test_a_gradient_hook_sees_the_whole_gradient(front_end):
    pipe, plain = both(front_end, mlp())
    for parameter in (*pipe.parameters(), *plain.parameters()):
        parameter.register_hook(lambda gradient: gradient / gradient.norm())
    assert_steps_alike(pipe, plain, *batch())
    assert explain(pipe).split == [""]


@everywhere
def test_a_forward_hook_is_part_of_the_model(front_end):
    model = mlp()
    model[2].register_forward_hook(lambda module, inputs, output: output * inputs[0])
    assert_steps_alike(*both(front_end, model), *batch())


@everywhere
def test_a_loss_that_compares_rows(front_end):
    def contrastive(output, target):
        return F.cross_entropy(output @ target.T, torch.arange(len(target)))

    assert_steps_alike(*both(front_end, mlp()), *batch(), contrastive)


@everywhere
def test_outputs_keep_their_structure(front_end):
    model = mlp()
    model[3] = Do(lambda x: Output(x, {"sign": x > 0, "none": None}))
    pipe, plain = both(front_end, model)
    with torch.no_grad():
        output = pipe(x := batch(7)[0])
    assert type(output) is Output
    assert_close(output, plain(x))


@everywhere
def test_autocast_reaches_every_stage(front_end):
    pipe, plain = both(front_end, mlp(), checkpoint="always")
    x, y = batch()
    with torch.autocast("cpu", cache_enabled=False):
        assert pipe(x).dtype == torch.bfloat16
        assert_steps_alike(
            pipe, plain, x, y, lambda a, b: F.mse_loss(a.float(), b), rtol=0.05, atol=0.01
        )


@everywhere
def test_a_seed_repeats_dropout_whatever_is_recomputed(front_end):
    model, results = with_dropout(), []
    for checkpoint in MODES:
        pipe = split(front_end, copy.deepcopy(model), checkpoint=checkpoint)
        torch.manual_seed(1)
        results.append((step(pipe, *batch()), gradients(pipe)))
    assert_same_bits(results[1:], results[:1] * 2)


@everywhere
def test_a_model_that_draws_nothing_leaves_the_generator_alone(front_end):
    pipe = split(front_end, mlp())
    before = torch.get_rng_state()
    step(pipe, *batch())
    assert torch.equal(torch.get_rng_state(), before)


@everywhere
def test_frozen_weights_get_no_gradient(front_end):
    model = mlp()
    model[0].requires_grad_(False)
    assert_steps_alike(*both(front_end, model), *batch())


@everywhere
def test_dropout_by_layer_is_that_of_one_worker(front_end):
    pipe, plain = both(front_end, with_dropout(), rng="layer")
    losses = []
    for each in (pipe, Pipe(plain, [4], devices=["cpu"], chunks=4, rng="layer")):
        torch.manual_seed(1)
        losses.append(step(each, *batch()))
    assert_close(*losses)


@pytest.mark.parametrize("run", [step, lambda pipe, x, y: pipe(x)], ids=["train_step", "call"])
def test_one_seed_gives_the_same_masks_in_one_process(run):
    model, results = with_dropout(), []
    for front_end in ("Pipe", "apply_pipeline"):
        pipe = split(front_end, copy.deepcopy(model))
        torch.manual_seed(1)
        results.append([run(pipe, *batch()) for _ in range(2)])
    assert_close(*results)


def refuse_nan(x):
    if x.isnan().any():
        raise ZeroDivisionError("a row is NaN")
    return x


@everywhere
def test_an_error_keeps_its_type_and_names_its_stage(front_end):
    model = mlp()
    model[3] = Do(refuse_nan)
    pipe, plain = both(front_end, model)
    x, y = batch()
    step(pipe, x, y)
    pipe.zero_grad(set_to_none=True)
    with pytest.raises(ZeroDivisionError, match="a row is NaN") as caught:
        step(pipe, x.index_fill(0, torch.tensor([5]), torch.nan), y)
    assert "stage 1" in printed(caught)
    assert_steps_alike(pipe, plain, x, y)
