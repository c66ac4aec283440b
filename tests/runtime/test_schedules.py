"""All five schedules in one process, and random numbers that do not depend on the split."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import mse_loss
from torch.testing import assert_close

from pipe_adapter import Pipe
from pipe_adapter.runtime.task import is_recomputing
from tests.support import (
    MODES,
    WORKER_EACH,
    Do,
    Watch,
    assert_same_bits,
    gradients,
    mlp,
    on_microbatches,
)
from tests.test_equivalence import deterministic, random

ROUND, V = ["cpu:0", "cpu:1", "cpu:0", "cpu:1"], ["cpu:0", "cpu:1", "cpu:1", "cpu:0"]
LAYOUTS = [
    ("gpipe", WORKER_EACH[:3]),
    ("1f1b", ["cpu"]),
    ("1f1b", WORKER_EACH[:2]),
    ("interleaved", ROUND),
    ("zero_bubble", WORKER_EACH[:3]),
    ("zero_bubble", ROUND),
    ("zero_bubble_v", V),
    ("zero_bubble_v", ["cpu"] * 2),
]


def split(case, model, layout, **options):
    schedule, devices = layout
    balance = [1] * len(devices)
    for extra in range(len(model) - len(devices)):
        balance[case.cuts[extra % len(case.cuts)] % len(devices)] += 1
    checkpoint = options.pop("checkpoint", case.checkpoint)
    if isinstance(checkpoint, list):
        checkpoint = [str(index % len(model)) for index in checkpoint]
    options.update(devices=devices, chunks=case.chunks, checkpoint=checkpoint, schedule=schedule)
    return Pipe(model, balance, exact=False, **options)


@settings(max_examples=80)
@given(deterministic, st.sampled_from(LAYOUTS))
def test_every_schedule_gives_the_plain_models_gradients(case, layout):
    plain = case.model()
    pipe = split(case, copy.deepcopy(plain), layout)
    x, y = case.data()
    ours, theirs = x.clone().requires_grad_(), x.clone().requires_grad_()
    loss = pipe.train_step(ours, target=y, loss_fn=mse_loss)
    expected = mse_loss(on_microbatches(plain, theirs, case.chunks), y)
    expected.backward()
    assert_close((loss, ours.grad, gradients(pipe)), (expected, theirs.grad, gradients(plain)))
    assert_close(dict(pipe.state_dict()), dict(plain.state_dict()))


def test_both_halves_of_a_backward_share_one_recomputation_and_are_traced():
    again = []
    model = nn.Sequential(*mlp(), Watch(lambda _: again.append(is_recomputing())), *mlp())
    options = {"devices": WORKER_EACH[:3], "chunks": 4, "checkpoint": "always"}
    pipe = Pipe(model, [2, 3, 4], schedule="zero_bubble", **options, exact=False)
    with pipe.trace() as trace:
        pipe.train_step(torch.ones(4, 4), target=torch.ones(4, 4), loss_fn=mse_loss)
    assert sum(again) == 4
    assert sorted(span.kind for span in trace.spans) == sorted(
        ["forward", "backward", "weights"] * 12
    )


def test_devices_that_do_not_suit_a_schedule_are_refused_before_anything_moves():
    with pytest.raises(ValueError, match="devices="):
        Pipe(mlp(), [1] * 4, devices=ROUND, schedule="zero_bubble_v")
    with pytest.raises(ValueError, match="rng must be"):
        Pipe(mlp(), [1] * 4, devices=ROUND, rng="task")


@settings(max_examples=25)
@given(random, st.sampled_from(LAYOUTS), st.sampled_from(MODES), st.booleans())
def test_with_rng_layer_the_split_changes_no_random_number(case, layout, checkpoint, fused):
    def run(layout, fused, **options):
        pipe, losses = split(case, case.model(), layout, rng="layer", **options), []
        for x, y in (case.data() for _ in range(2)):
            if fused:
                losses.append(pipe.train_step(x, target=y, loss_fn=mse_loss))
            else:
                losses.append(mse_loss(pipe(x), y))
                losses[-1].backward()
        return losses, gradients(pipe), torch.rand(1)

    assert_close(run(layout, fused, checkpoint=checkpoint), run(("1f1b", ["cpu"]), False))


def test_with_rng_layer_every_layer_microbatch_and_call_has_other_numbers():
    def run():
        drawn = []
        torch.manual_seed(0)
        layers = (Do(lambda x: drawn.append(float(torch.rand(()))) or x) for _ in range(3))
        pipe = Pipe(
            nn.Sequential(*layers), [2, 1], devices=["cpu"] * 2, chunks=2, rng="layer", exact=False
        )
        pipe(torch.ones(2)), pipe(torch.ones(2))
        return drawn

    assert len(set(run())) == 12
    assert_same_bits(run(), run())
