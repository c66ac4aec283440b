"""What ``apply_pipeline`` must not hold twice: tied heads, outputs, casts and moving blocks."""

import copy
import gc
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pipe_adapter import apply_pipeline, explain, train_step
from pipe_adapter.blocks.pipeline import pipeline_of
from tests import simgpu
from tests.blocks import models

DEVICES = list(map(torch.device, simgpu.DEVICES))
FIRST = DEVICES[0]


class Model(nn.Module):
    def __init__(self, width=8, vocabulary=16, blocks=4, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(blocks))
        self.head = nn.Linear(width, vocabulary, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        hidden = self.embed(ids)
        for block in self.blocks:
            hidden = block(hidden)
        logits = self.head(hidden)
        loss = functional.cross_entropy(logits.flatten(0, 1), ids.flatten())
        return {"loss": loss, "logits": logits, "hidden": hidden}


def placed(model):
    """As a ``device_map`` has it: a tied head stays with the embedding."""
    each = len(model.blocks) // len(DEVICES)
    is_tied = model.head.weight is model.embed.weight
    model.head.to(DEVICES[-1])
    for index, block in enumerate(model.blocks):
        block.to(DEVICES[index // each])
    model.embed.to(FIRST)
    if is_tied:
        model.head.weight = model.embed.weight
    return model


def tokens(length):
    return torch.randint(16, (8, length), generator=torch.Generator().manual_seed(1))


@contextmanager
def growth():
    """Afterwards, the list has the most bytes that each GPU has gained. There must be no race."""
    gc.collect()
    before, peaks = list(map(torch.sim.memory_allocated, DEVICES)), []
    for device in DEVICES:
        torch.sim.reset_peak_memory_stats(device)
    with simgpu.measure() as report:
        yield peaks
    assert not report.races
    peaks += [torch.sim.max_memory_allocated(d) - b for d, b in zip(DEVICES, before, strict=True)]


def call(model, ids):
    loss = model(ids)["loss"]
    loss.backward()
    return loss


@pytest.mark.parametrize(
    ("is_placed", "run", "chunks"),
    [(True, call, 4), (True, train_step, 1), (False, call, 1), (False, train_step, 1)],
)
def test_a_tied_head_runs_where_its_weight_is(is_placed, run, chunks):
    plain, ids = Model(64, 4096, tied=True), tokens(1)
    model = copy.deepcopy(plain)
    model = placed(model) if is_placed else model
    apply_pipeline(model, [1] * 4, devices=DEVICES, chunks=chunks, exact=False)
    with growth() as peaks:
        loss = run(model, ids.to(FIRST))
    assert peaks[-1] < 8 * 4096 * 4  # Neither the weight nor the logits went there.
    models.assert_near(loss, call(plain, ids))
    models.assert_near(models.take_gradients(model), models.take_gradients(plain))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_joined_logits_are_held_once(mode):
    plain, ids = Model(vocabulary=2048), tokens(16)
    model = apply_pipeline(placed(copy.deepcopy(plain)), chunks=3)
    with mode():
        model(ids.to(FIRST))
        with growth() as peaks:
            logits = model(ids.to(FIRST))["logits"]
    assert peaks[0] < 1.1 * logits.nbytes
    models.assert_near(logits, plain(ids)["logits"])


def test_a_tied_heads_logits_are_held_once_beside_one_micro_batchs():
    plain, ids = Model(vocabulary=2048, tied=True), tokens(16)
    model = apply_pipeline(placed(copy.deepcopy(plain)), chunks=8, exact=False)
    with torch.no_grad(), growth() as peaks:
        logits = model(ids.to(FIRST))["logits"]
    assert peaks[0] < 1.5 * logits.nbytes
    models.assert_near(logits, plain(ids)["logits"])


def test_joined_outputs_stay_in_the_graph_and_may_be_written_to():
    plain, ids = Model(vocabulary=2048), tokens(16)
    model, found = apply_pipeline(placed(copy.deepcopy(plain)), chunks=3), []
    for each, given in ((model, ids.to(FIRST)), (plain, ids)):
        output = each(given)
        output["hidden"].retain_grad()
        with growth():
            (output["loss"] + output["logits"].mul_(2).square().mean()).backward()
        found.append((output["hidden"].grad, models.take_gradients(each)))
    models.assert_near(*found)


@pytest.mark.parametrize("run", [call, train_step])
def test_autocast_keeps_one_copy_of_a_frozen_weight(run):
    model = Model(width=512)
    model.blocks.requires_grad_(False)
    apply_pipeline(placed(model), chunks=8)
    with growth() as peaks, torch.autocast("sim", torch.bfloat16):
        run(model, tokens(1).to(FIRST))
    assert peaks[1] < 2.5 * 512 * 512
    assert explain(model).chunks == 8


@pytest.mark.parametrize("run", [call, train_step])
def test_under_autocast_gradients_add_up_in_float32(run):
    model, ids = Model(width=64), tokens(4).to(FIRST)
    plain = copy.deepcopy(model).to(FIRST)
    apply_pipeline(placed(model), chunks=8, exact=False)
    for _ in range(2):  # The second step must not use the first one's casts.
        with torch.autocast("sim", torch.bfloat16):
            run(model, ids)
        for row in ids.split(1):
            with torch.autocast("sim", torch.bfloat16):
                loss = plain(row)["loss"] / len(ids)
            loss.backward()
        assert_close(models.take_gradients(model), models.take_gradients(plain))
        for weight in (*model.parameters(), *plain.parameters()):
            weight.data.mul_(0.5)


def test_blocks_are_dealt_out_one_at_a_time():
    plain, ids = Model(width=128, blocks=32), tokens(2)
    model = placed(copy.deepcopy(plain))
    with growth() as peaks:
        apply_pipeline(model, schedule="interleaved", chunks=4)
    devices = pipeline_of(model).devices
    assert len(devices) > 4
    assert devices == DEVICES * (len(devices) // 4)
    assert max(peaks) < 2.5 * 128 * 128 * 4
    models.assert_near(train_step(model, ids.to(FIRST)), call(plain, ids))
    models.assert_near(models.take_gradients(model), models.take_gradients(plain))
