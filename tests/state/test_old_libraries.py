"""Files that the real old libraries write and read."""

import copy
import importlib
from functools import partial

import pytest
import torch
from torch import nn

from pipe_adapter import convert_state_dict, full_state_dict
from pipe_adapter.cli.main import main
from tests.state.models import (
    MODELS,
    PIPES,
    WIDTH,
    assert_same,
    cpus,
    each,
    imitate,
    linear,
    named,
    nested,
    numbered,
    scrambled,
    tied,
    train,
)

ROOTS = {
    "fairscale": "fairscale.nn.pipe",
    "torchgpipe": "torchgpipe",
    "torch": "torch.distributed.pipeline.sync",
}


@pytest.fixture(params=ROOTS)
def library(request):
    pytest.importorskip(ROOTS[request.param])
    return request.param


@pytest.fixture
def torch_pipe(monkeypatch):
    package = pytest.importorskip(ROOTS["torch"])
    # RPC only wraps the result, and takes seconds to start.
    monkeypatch.setattr("torch.distributed.rpc._is_current_rpc_agent_set", lambda: True)
    monkeypatch.setattr(package.pipe, "RRef", lambda value: value)
    return package.Pipe


@pytest.fixture
def real(library, request):
    """Build that library's pipe."""
    package = importlib.import_module(ROOTS[library])
    if library != "torch":
        cls = package.GPipe if library == "torchgpipe" else package.Pipe
        return lambda model, balance, **kw: cls(model, balance, devices=cpus(balance), **kw)
    cls = request.getfixturevalue("torch_pipe")
    return lambda model, balance, **kw: cls(imitate("staged", model, balance), **kw)


def through_a_file(state, path):
    torch.save(state, path)
    return torch.load(path, weights_only=True)


@each("make_model", [numbered, named, nested])
def test_the_imitations_in_the_other_tests_are_faithful(library, real, make_model):
    state = real(model := make_model(), [3, 1, 3]).state_dict()
    imitation = imitate(library, model, [3, 1, 3]).state_dict()
    assert_same(imitation, state)
    assert imitation._metadata == state._metadata


def test_torchs_pipe_opens_nested_sequentials(torch_pipe):
    state = torch_pipe(model := scrambled(nested())).state_dict()
    assert_same(imitate("torch-flattened", model, [1] * 7).state_dict(), state)
    assert_same(convert_state_dict(state, model=nested()), model.state_dict())


@each("make_pipe", PIPES)
def test_its_files_load_into_every_pipe(library, real, make_pipe, tmp_path):
    for make_model in MODELS:
        if library == "torchgpipe" and make_model is tied:
            continue  # It refuses tied weights.
        model = scrambled(make_model())
        state = through_a_file(real(model, [3, 4]).state_dict(), tmp_path / "old.pt")
        pipe = make_pipe(make_model(), [1, 4, 2])
        pipe.load_state_dict(state)
        assert_same(full_state_dict(pipe), model.state_dict())


@each("make_pipe", PIPES)
def test_its_deferred_batch_norm_and_skips(library, real, make_pipe):
    def build(skip):
        @skip.skippable(stash=["x"])
        class Stash(nn.Linear):
            def forward(self, x):
                yield skip.stash("x", x)
                return x

        @skip.skippable(pop=["x"])
        class Pop(nn.Linear):
            def forward(self, x):
                return x + (yield skip.pop("x"))

        return nn.Sequential(Stash(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), Pop(WIDTH, WIDTH))

    model = scrambled(build(importlib.import_module(f"{ROOTS[library]}.skip")))
    expected = copy.deepcopy(model.state_dict())
    state = real(model, [2, 1], deferred_batch_norm=True).state_dict()
    assert "partitions.0.1.sum_squares" in state
    assert_same(convert_state_dict(state), expected)
    for deferred in (False, True):
        ours = build(importlib.import_module("pipe_adapter.skip"))
        pipe = make_pipe(ours, [1, 2], deferred_batch_norm=deferred)
        pipe.load_state_dict(state)
        assert_same(full_state_dict(pipe), expected)


def test_it_loads_what_we_write_for_it(library, real):
    source, model = scrambled(named()), named()
    state = convert_state_dict(source.state_dict(), to=library, balance=[2, 3, 2])
    real(model, [2, 3, 2]).load_state_dict(state)
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("balance", [None, [2, 3, 2]])
def test_its_run_resumes_from_a_converted_file(library, real, balance, tmp_path):
    adam = partial(torch.optim.Adam, lr=0.1, amsgrad=True)
    expected = numbered()
    expected[2] = linear()
    old = real(copy.deepcopy(expected), [3, 4], checkpoint="never")
    train(old, optimizer := adam(old.parameters()), range(2))
    torch.save({"model": old.state_dict(), "optimizer": optimizer.state_dict()}, tmp_path / "old")

    options = [] if balance is None else ["--to", library, "--balance", str(balance)]
    assert main(["convert", str(tmp_path / "old"), str(tmp_path / "new"), *options]) == 0

    model = scrambled(copy.deepcopy(expected))
    new = model if balance is None else real(model, balance, checkpoint="never")
    checkpoint = torch.load(tmp_path / "new", weights_only=False)
    new.load_state_dict(checkpoint["model"])
    (optimizer := adam(new.parameters())).load_state_dict(checkpoint["optimizer"])
    train(new, optimizer, range(2, 4))
    train(expected, adam(expected.parameters()), range(4))
    assert_same(model.state_dict(), expected.state_dict())
