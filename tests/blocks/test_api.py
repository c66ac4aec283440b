"""A pipelined model is still that model, and what goes wrong is said."""

import copy
import gc
import inspect
import io
import pickle
import threading
import time
import weakref
from contextlib import nullcontext

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipe_adapter import (
    NotSplitWarning,
    Pipe,
    PreChunked,
    apply_pipeline,
    explain,
    remove_pipeline,
    trace,
    train_step,
)
from tests.blocks import models
from tests.blocks.models import Residual, Stack, assert_near, pipelined, take_gradients, text_batch
from tests.support import PATIENCE, WORKER_EACH, assert_same_bits, mlp, needs_torch, printed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TWO, FOUR = WORKER_EACH[:2], WORKER_EACH[:4]


@settings(max_examples=15)
@given(
    cls=st.sampled_from([Stack, models.LongSkips, models.SharedDict, models.Looped]),
    balance=st.sampled_from([[4], [1, 3], [2, 1, 1], [1, 1, 1, 1]]),
    chunks=st.integers(1, 9),
    schedule=st.sampled_from(["1f1b", "gpipe"]),
    recompute=st.sampled_from(["never", "except_last", ["blocks.1"]]),
    devices=st.sampled_from([FOUR, ["cpu"] * 4, TWO * 2]),
)
def test_any_split_gives_the_plain_result(cls, balance, chunks, schedule, recompute, devices):
    options = {"balance": balance, "chunks": chunks, "schedule": schedule, "checkpoint": recompute}
    models.assert_trains_alike(*pipelined(cls(), devices, **options), text_batch())


def test_interleaved():
    models.assert_trains_alike(*pipelined(Stack(), TWO * 2, schedule="interleaved"), text_batch())


def test_it_keeps_its_identity_and_is_undone():
    model = Stack()
    before = [dict(vars(module)) for module in model.modules()]
    signature, keys = inspect.signature(model.forward), list(model.state_dict())
    assert apply_pipeline(model, devices=TWO) is model
    assert (type(model), list(model.state_dict())) == (Stack, keys)
    assert inspect.signature(model.forward) == signature
    remove_pipeline(model)
    assert [vars(module) for module in model.modules()] == before


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_a_pipeline_of_its_own(duplicate):
    model, plain = pipelined(Stack(), TWO)
    model(**text_batch())
    other = duplicate(model)
    nn.init.zeros_(model.blocks[1].linear.weight)
    with trace(other) as timeline:
        models.assert_trains_alike(other, plain, text_batch())
    assert {span.stage for span in timeline.spans} == {0, 1}
    remove_pipeline(other)
    torch.save(other, io.BytesIO())


def test_a_copy_of_a_part_is_plain():
    model, plain = pipelined(Stack(), TWO)
    block, x = copy.deepcopy(model.blocks[3]), torch.randn(2, models.WIDTH)
    assert b"pipe_adapter" not in pickle.dumps(block)
    assert_near([block(x), model.blocks[3](x)], [plain.blocks[3](x)] * 2)


def test_stages_overlap():
    barrier, calls = threading.Barrier(2, timeout=PATIENCE), {0: 0, 3: 0}

    def meet(block, call):
        def hook(*_):
            calls[block] += 1
            if calls[block] == call:
                barrier.wait()

        model.blocks[block].register_forward_hook(hook)

    model, _ = pipelined(Stack(), TWO, balance=[2, 2], exact=False)
    meet(0, call=2)
    meet(3, call=1)
    model(**text_batch())
    assert calls == {0: 4, 3: 4}


def test_train_step_holds_few_microbatches():
    model, _ = pipelined(Stack(), FOUR, chunks=8, exact=False)
    held, peak = [], []

    def hook(module, args, output):
        held.append(None)
        peak.append(len(held))
        output.register_hook(lambda _: held.pop())

    model.blocks[0].register_forward_hook(hook)
    batch = text_batch(rows=8)
    with trace(model) as timeline:
        train_step(model, **batch | {"labels": batch["input_ids"]})
    assert (max(peak), len(timeline.spans)) == (4, 64)


def test_a_calls_trace_has_its_backward():
    model, _ = pipelined(Stack(), TWO, chunks=2)
    with trace(model) as timeline:
        model(**text_batch())["loss"].backward()
    assert sorted(span.kind for span in timeline.spans) == ["backward"] * 4 + ["forward"] * 4


def test_train_step_with_a_loss_fn_and_an_input_that_has_a_graph():
    model, plain = pipelined(nn.Sequential(Residual(), Residual()), TWO)
    source, target = torch.randn(2, 5, models.WIDTH).unbind()
    ours, theirs = source.clone().requires_grad_(), source.clone().requires_grad_()
    expected = functional.mse_loss(plain(theirs.exp()), target)
    expected.backward()
    loss = train_step(model, ours.exp(), target=target, loss_fn=functional.mse_loss)
    assert_near((loss, ours.grad), (expected.detach(), theirs.grad))
    assert_near(take_gradients(model), take_gradients(plain))


def test_train_step_and_trace_take_a_pipe():
    pipe, x = Pipe(mlp(), [2, 2], devices=TWO, chunks=2), torch.randn(4, 4)
    with trace(pipe) as timeline:
        loss = train_step(pipe, x, target=x, loss_fn=functional.mse_loss)
    assert len(timeline.spans) == 8
    assert_near(loss, functional.mse_loss(pipe(x), x).detach())


def test_microbatches_of_different_lengths():
    model, plain = pipelined(Stack(), TWO)
    ids = [torch.randint(9, (2, length)) for length in (3, 5)]
    masks = list(map(torch.ones_like, ids))
    assert_near(model(PreChunked(ids), PreChunked(masks)), list(map(plain, ids, masks)))


def test_autocast_and_inference_mode():
    model, plain = pipelined(Stack(), TWO)
    batch = text_batch()
    with torch.autocast("cpu"):
        loss = train_step(model, **batch)
        with torch.inference_mode():
            output, expected = model(**batch), plain(**batch)
    assert output["logits"].dtype == torch.bfloat16
    assert output["logits"].is_inference()
    torch.testing.assert_close((loss, output), (expected["loss"], expected), rtol=0.05, atol=0.05)


def test_under_the_profiler():
    model, plain = pipelined(models.LongSkips(), TWO)
    with torch.profiler.profile():
        models.assert_trains_alike(model, plain, text_batch())


def test_nothing_outlives_the_model():
    model, _ = pipelined(Stack(), TWO)
    output = model(**text_batch())
    logits = weakref.ref(output["logits"])
    del output
    assert logits() is None
    reference, threads = weakref.ref(model), threading.active_count()
    del model
    gc.collect()
    assert reference() is None
    assert threading.active_count() <= threads - 6


# Random numbers.


def dropout_steps(step, devices, **options):
    torch.manual_seed(0)
    model, _ = pipelined(Stack(lambda: Residual(0.5)), devices, **options)
    return [(step(model, text_batch()), take_gradients(model)) for _ in range(2)]


def as_call(model, batch):
    loss = model(**batch)["loss"]
    loss.backward()
    return loss.detach()


def as_step(model, batch):
    return train_step(model, **batch)


@pytest.mark.parametrize("step", [as_call, as_step])
def test_dropout_repeats_from_a_seed_and_in_recomputation(step):
    assert_same_bits(dropout_steps(step, FOUR, checkpoint="always"), dropout_steps(step, FOUR))


def test_random_numbers_by_layer_ignore_the_split():
    expected = dropout_steps(as_call, ["cpu"], rng="layer")
    assert_near(dropout_steps(as_step, FOUR, rng="layer", checkpoint="always"), expected)
    assert_near(dropout_steps(as_step, TWO, rng="layer", schedule="gpipe"), expected)


def test_a_stage_that_is_visited_twice_draws_new_numbers():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Dropout(), nn.Dropout()])

        def forward(self, x):
            return torch.cat([block(x) for block in [*self.blocks] * 2])

    masks = apply_pipeline(Twice(), [1, 1], devices=TWO, exact=False)(torch.ones(4, 64))
    assert len(masks.unique(dim=0)) == 16


def test_random_numbers_that_begin_late_warn():
    model, _ = pipelined(Stack(), TWO)
    step = [1]
    model.blocks[0].register_forward_hook(
        lambda _, __, x: x + torch.rand_like(x) if step[0] > 100 else x
    )
    model(**text_batch())
    step[0] += 100
    with pytest.warns(UserWarning, match="cannot be repeated"):
        model(**text_batch())


class Checkpointed(Stack):
    def body(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True)
        return x


def test_the_models_own_checkpointing():
    models.assert_trains_alike(*pipelined(Checkpointed(), TWO), text_batch())
    model, _ = pipelined(Checkpointed(lambda: Residual(0.5)), TWO, rng="layer")
    with pytest.raises(RuntimeError, match="checkpoint='always'"):
        train_step(model, **text_batch())


# State.


def test_what_is_left_on_self_is_the_whole_batchs():
    model, plain = pipelined(models.StateOnSelf(), TWO)
    batch = text_batch()
    with pytest.warns(NotSplitWarning, match="StateOnSelf .* changes first"):
        model(**batch), plain(**batch)
    assert_near((model.first, model.seen), (plain.first, []))


class LateSum(Stack):
    """The first stage's write does not show, and the class has the other half of the state."""

    def __init__(self):
        super().__init__()
        self.total = 0

    def body(self, x):
        self.total = 0
        for index, block in enumerate(self.blocks):
            x = block(x)
            if index == 1:
                self.total, LateSum.kept = self.total + x, x.cos()
                time.sleep(0.01)  # Gives the next micro-batches every chance to interfere.
        x, self.total = x + self.total * vars(LateSum)["kept"], 0
        del LateSum.kept
        return x


def test_state_that_begins_in_a_later_stage():
    with pytest.warns(NotSplitWarning, match="LateSum .* changes total"):
        models.assert_trains_alike(*pipelined(LateSum(), FOUR, balance=[1] * 4), text_batch())


class Caching(Residual):
    def __init__(self):
        super().__init__()
        self.length = 1
        self.register_buffer("table", torch.zeros(1, 1), persistent=False)

    def forward(self, x):
        if self.length != x.shape[1]:
            self.length, self.table = x.shape[1], torch.arange(x.shape[1])[:, None].cos()
        return super().forward(x + self.table)


def test_a_cached_table_stays_with_its_length():
    models.assert_trains_alike(*pipelined(Stack(Caching), TWO), text_batch())


@pytest.mark.parametrize(("exact", "rows"), [(True, [7]), (False, [2, 2, 2, 1])])
def test_a_log_on_a_block_gets_every_row_once(exact, rows):
    model, _ = pipelined(Stack(), TWO, exact=exact)
    block = model.blocks[0]
    block.log = []
    block.register_forward_hook(lambda module, args, output: module.log.append(len(output)))
    with pytest.warns(NotSplitWarning, match="blocks.0.log") if exact else nullcontext():
        model(**text_batch())
    assert block.log == rows


class SideLoss(Stack):
    def body(self, x):
        self.penalty = x.square().mean()
        return super().body(x)


class Normalised(Residual):
    def __init__(self):
        super().__init__()
        self.dropout = nn.BatchNorm1d(models.LENGTH)


@pytest.mark.parametrize(
    ("make", "reason"),
    [(SideLoss, "SideLoss .* changes penalty"), (lambda: Stack(Normalised), "BatchNorm1d")],
)
def test_what_cannot_be_split_runs_whole_and_warns_once(make, reason):
    model, plain = pipelined(make(), TWO)
    with pytest.warns(NotSplitWarning, match=reason) as caught:
        for batch in (text_batch(), text_batch()):
            assert_near(model(**batch), plain(**batch))
    assert [each.category for each in caught].count(NotSplitWarning) == 1
    assert explain(model).split == []
    assert_near(model.state_dict(), plain.state_dict())
    assert_near(vars(model).get("penalty"), vars(plain).get("penalty"))


# Failures.


@pytest.mark.parametrize("step", [as_call, as_step])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_says_where_and_leaves_the_model_usable(step, error):
    model, plain = pipelined(Stack(), FOUR, exact=False)  # The hook counts micro-batches.
    calls = []

    def fail(*_):
        calls.append(None)
        if len(calls) == 3:
            raise error("no")

    model.blocks[2].linear.register_forward_hook(fail)
    with pytest.raises(error) as caught:
        step(model, text_batch())
    if error is ValueError:
        assert "stage 2 on cpu:2, block blocks.2, micro-batch 2" in printed(caught)
    models.assert_trains_alike(model, plain, text_batch())


@pytest.mark.parametrize("step", [as_call, as_step])
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_a_failure_in_the_check_leaves_the_model_usable_and_split(step, error):
    def fail(*_):
        raise error("no")

    model, plain = pipelined(Stack(), FOUR)
    handle = model.blocks[2].linear.register_forward_hook(fail)
    with pytest.raises(error, match="no"):
        step(model, text_batch())
    handle.remove()
    models.assert_trains_alike(model, plain, text_batch())
    assert explain(model).split == [""]


def test_a_failure_in_backward_says_where():
    def hook(module, args, output):
        output.register_hook(lambda _: 1 / 0)

    model, plain = pipelined(Stack(), FOUR, exact=False)  # Or the check would meet it first.
    handle = model.blocks[1].linear.register_forward_hook(hook)
    with pytest.raises(ZeroDivisionError) as caught:
        train_step(model, **text_batch())
    assert "backward of stage 1 on cpu:1, micro-batch 0" in printed(caught)
    handle.remove()
    models.assert_trains_alike(model, plain, text_batch())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": [2, 3]}, r"covers 5 blocks.*\n.*balance=\[2, 2\]"),
        ({"devices": WORKER_EACH[:5]}, "5 stages need 5 blocks"),
        ({"blocks": ["block.0"]}, "Did you mean 'blocks.0'"),
        ({"blocks": ["blocks.0", "blocks.0.linear"]}, "inside"),
        ({"placement": {"norm": 2}}, "stages are 0 to 1"),
        ({"placement": {"blocks.0": 1}}, "with balance"),
        ({"schedule": "zero_bubble"}, "Use schedule='1f1b'"),
        ({"schedule": "fast"}, "schedule"),
        ({"checkpoint": ["norm"]}, "no such layer"),
        ({"chunks": 0}, "at least 1"),
        ({"rng": "all"}, "rng"),
    ],
)
def test_bad_options_change_nothing(options, message):
    model = Stack()
    with pytest.raises(ValueError, match=message):
        apply_pipeline(model, **{"devices": TWO} | options)
    assert not any("forward" in vars(module) for module in model.modules())


def test_misuse():
    model, plain = pipelined(Stack(), TWO)
    with pytest.raises(ValueError, match="remove_pipeline"):
        apply_pipeline(model)
    with pytest.raises(TypeError, match="apply_pipeline"):
        train_step(plain, **text_batch())
    with pytest.raises(TypeError, match="apply_pipeline"):
        Pipe(plain, [1])
    with pytest.raises(ValueError, match="blocks="):
        apply_pipeline(Residual())


def test_sequence_first_layers_run_whole():
    layers = (nn.TransformerEncoderLayer(4, 1, 4, dropout=0.0) for _ in range(2))
    (model, plain), x = pipelined(nn.Sequential(*layers), TWO), torch.randn(8, 3, 4)
    with pytest.warns(NotSplitWarning):
        assert_near(model(x), plain(x))


@pytest.mark.slow
@needs_torch(2, 3)
def test_compiled():
    model, plain = pipelined(Stack(), TWO)
    compiled, batch = torch.compile(model, backend="eager"), text_batch()
    assert_near([as_call(compiled, batch), as_step(compiled, batch)], [as_call(plain, batch)] * 2)
