"""The plain model's numbers, with an event wherever two streams share memory."""

from contextlib import ExitStack

import pytest
import torch

from pipe_adapter._utils import accelerator
from tests import simgpu
from tests.simgpu.steps import CALLS, FEATURES, Training
from tests.support import MODES

calls = pytest.mark.parametrize("call", CALLS)
# Each feature comes alone as well, since another's waits could cover for its own.
cases = pytest.mark.parametrize(
    ("features", "checkpoint"),
    [(FEATURES, mode) for mode in (*MODES, ["0", "2"])] + [([one], "never") for one in FEATURES],
    ids=lambda value: value if isinstance(value, str) else "+".join(value),
)

LAYOUTS = {
    "four GPUs": simgpu.DEVICES,
    "two GPUs, twice": ["sim:0", "sim:1"] * 2,
    "one GPU": ["sim:1"] * 4,
    "the CPU between": ["sim:0", "cpu", "sim:1", "sim:2"],
    "the CPU at both ends": ["cpu", "sim:0", "sim:1", "cpu"],
}


def overwrite(training):
    """Write to all that the caller owns, as an optimizer and a data loader would."""
    owned = [training.x, training.target, *training.keywords.values(), *training.pipe.parameters()]
    with torch.no_grad():
        for tensor in owned + [each.grad for each in owned if each.grad is not None]:
            tensor.mul_(1)


def train_on_own_streams(training, call):
    """Report on an evaluation and a step, with a stream of the caller's own on each GPU."""
    training.step(call)
    training.zero_grad()
    with simgpu.measure() as report, ExitStack() as stack:
        for device in simgpu.DEVICES:
            stack.enter_context(accelerator.using(torch.Stream(device)))
        overwrite(training)
        with torch.no_grad():
            training.forward().mul_(1)
        overwrite(training)
        training.loss = training.step(call) * 1
        overwrite(training)
    return report


@calls
@cases
def test_on_default_streams(features, checkpoint, call):
    training = Training(*features, checkpoint=checkpoint)
    assert training.measure(call).races == []
    training.assert_plain_numbers()


@calls
@cases
def test_on_the_callers_own_streams(features, checkpoint, call):
    training = Training(*features, checkpoint=checkpoint)
    assert train_on_own_streams(training, call).races == []
    training.assert_plain_numbers()


@calls
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("api", ["torch.accelerator", "the device's module"])
def test_each_layout_through_each_api(api, layout, call, monkeypatch):
    if api == "the device's module":  # As with CUDA before torch 2.8.
        monkeypatch.setattr(accelerator, "_IS_GENERIC", False)
        monkeypatch.setattr(accelerator, "kind", lambda: "sim")
    training = Training(*FEATURES, devices=LAYOUTS[layout])
    report = train_on_own_streams(training, call)
    assert report.races == []
    assert bool(report.side_copies) == (layout != "one GPU")
    training.assert_plain_numbers()
