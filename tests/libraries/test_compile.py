"""Blocks that are compiled before or after ``apply_pipeline``."""

import copy

import pytest
import torch
from torch import nn

from pipe_adapter import find_blocks, remove_pipeline, train_step
from tests.blocks import models
from tests.libraries.support import WORKERS, assert_split, pipelined

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(nn.Module, "compile"), reason="needs Module.compile"),
]


def in_place(block, **options):
    block.compile(**options)


def its_forward(block, **options):
    block.forward = torch.compile(block.forward, **options)


def compiled_pipeline(model, how, when, devices=WORKERS, fullgraph=False, **options):
    """Returns the list that gets an item whenever a compiled graph runs."""
    torch.compiler.reset()
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(graph) or graph(*args)

    if when == "after":
        pipelined(model, devices, **options)
    for name in find_blocks(model):
        how(model.get_submodule(name), backend=backend, fullgraph=fullgraph)
    if when == "before":
        pipelined(model, devices, **options)
    return runs


def assert_every_call_is_compiled(model, how, when, devices=WORKERS, device="cpu", **options):
    plain, batch = copy.deepcopy(model), models.text_batch(rows=8)
    runs = compiled_pipeline(model, how, when, devices, **options)
    models.assert_trains_alike(model, plain, batch, device)
    runs.clear()
    train_step(model, **models.to(device, batch))
    assert_split(model)
    passes = 2 if options.get("checkpoint") == "always" else 1
    assert len(runs) == passes * 4 * len(find_blocks(model))


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("how", [in_place, its_forward])
def test_more_blocks_than_the_limit_on_recompiles(how, when):
    assert_every_call_is_compiled(models.Stack(blocks=12), how, when)


@pytest.mark.parametrize("how", [in_place, its_forward])
def test_llama(how):
    assert_every_call_is_compiled(models.llama(use_cache=False), how, "after")


@pytest.mark.parametrize("how", [in_place, its_forward])
def test_recomputation_is_compiled(how):
    assert_every_call_is_compiled(models.Stack(), how, "after", checkpoint="always")


@pytest.mark.parametrize(("how", "when"), [(in_place, "after"), (its_forward, "before")])
def test_fullgraph(how, when):
    assert_every_call_is_compiled(models.Stack(), how, when, fullgraph=True)


def test_a_block_of_torchs_own():
    model = models.Stack(lambda: nn.Sequential(nn.Linear(16, 16), nn.Tanh()))
    assert_every_call_is_compiled(model, its_forward, "after")


@pytest.mark.parametrize("how", [in_place, its_forward])
def test_blocks_stay_compiled_without_the_pipeline(how):
    model = models.Stack()
    runs = compiled_pipeline(model, how, "after")
    remove_pipeline(model)
    model(**models.text_batch())
    assert len(runs) == 4
