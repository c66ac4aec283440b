"""Random layers on GPUs, each of which has a generator of its own."""

import pytest
import torch
from torch import nn

from tests.simgpu.steps import CALLS, Training, four_stages
from tests.support import MODES, assert_same_bits, gradients

calls = pytest.mark.parametrize("call", CALLS)


def two_steps(call, balance=None, **options):
    torch.manual_seed(0)
    model, usual = four_stages(extra=nn.Dropout)
    training = Training(layers=(model, balance or usual), **options)
    first = training.step(call)
    training.zero_grad()
    report = training.measure(call)
    assert (report.syncs, report.races) == ([], [])
    assert not first.equal(training.loss)
    return first.cpu(), training.loss.cpu(), gradients(training.pipe)


@calls
@pytest.mark.parametrize("devices", [[0, 1, 2, 3], [0, 1, 0, 1]], ids=str)
def test_dropout_does_not_depend_on_recomputation(devices, call):
    first, *others = (two_steps(call, devices=devices, checkpoint=mode) for mode in MODES)
    assert_same_bits(others, [first] * len(others))


def test_checking_the_loss_leaves_the_generators_of_running_stages_alone():
    def extra():
        return nn.Sequential(*(nn.Dropout(0.1) for _ in range(6)))

    def first_step():
        torch.manual_seed(0)
        training = Training(extra=extra, checkpoint="always", exact=False)
        return training.step("train_step").cpu(), gradients(training.pipe)

    first, *others = (first_step() for _ in range(6))  # The threads' timing differs each time.
    assert_same_bits(others, [first] * len(others))


@calls
def test_dropout_on_a_gpu_leaves_the_cpus_generator_alone(call):
    training = Training(extra=nn.Dropout)
    before = torch.get_rng_state()
    training.step(call)
    assert_same_bits(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "options"),
    [
        ("pipe(x)", {}),
        ("train_step", {"checkpoint": "always"}),
        ("train_step", {"checkpoint": ["1", "4"]}),
        ("train_step", {"balance": [8], "devices": [2]}),
        ("train_step", {"balance": [1, 4, 3], "devices": [3, 1, 0]}),
        ("train_step", {"schedule": "gpipe"}),
        ("train_step", {"schedule": "interleaved", "devices": [0, 1, 0, 1]}),
        ("train_step", {"schedule": "zero_bubble_v", "devices": [0, 1, 1, 0]}),
    ],
    ids=str,
)
def test_rng_layer_does_not_depend_on_the_split(call, options):
    expected = two_steps("train_step", rng="layer", checkpoint="never")
    torch.testing.assert_close(two_steps(call, rng="layer", **options), expected)
