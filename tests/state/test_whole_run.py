"""``extra=`` and ``trainable_only=``."""

import copy
import json
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn, optim

from pipe_adapter import DistributedPipe, full_state_dict, load_checkpoint, save_checkpoint
from tests.distributed.ranks import needs_pipelining, run_on
from tests.state.models import WIDTH, assert_same, each, linear, native, torch_dialect, train


def version(path):
    return json.loads((path / "checkpoint.json").read_text())["version"]


def make_model():
    model = nn.Sequential(linear(), nn.BatchNorm1d(WIDTH), nn.Tanh(), linear())
    model[:2].requires_grad_(False)
    model[0].register_buffer("table", torch.randn(3))
    return model


def test_a_run_with_a_scheduler_and_generators_resumes(tmp_path):
    numpy = pytest.importorskip("numpy")

    def start():
        model = native(nn.Sequential(linear(), nn.Dropout(), linear()), [2, 1])
        optimizer = optim.SGD(model.parameters(), 0.1, momentum=0.9)
        return model, optimizer, optim.lr_scheduler.MultiStepLR(optimizer, [1, 3, 3])

    def step(model, optimizer, scheduler):
        optimizer.zero_grad()
        loss = model(torch.randn(4, WIDTH) * random.random() + numpy.random.rand()).square().mean()
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss.item()

    model, optimizer, scheduler = run = start()
    step(*run)
    generators = torch.get_rng_state(), random.getstate(), numpy.random.get_state()
    extra = {"step": 1, "scheduler": scheduler.state_dict(), "generators": generators}
    save_checkpoint(tmp_path, model, optimizer, extra=extra)
    expected = [step(*run) for _ in range(4)]

    model, optimizer, scheduler = run = start()
    extra = load_checkpoint(tmp_path, model, optimizer)
    scheduler.load_state_dict(extra["scheduler"])
    setters = torch.set_rng_state, random.setstate, numpy.random.set_state
    for setter, state in zip(setters, extra["generators"], strict=True):
        setter(state)
    assert [step(*run) for _ in range(4)] == expected
    assert (extra["step"], sorted(scheduler.milestones.elements())) == (1, [1, 3, 3])


@pytest.mark.parametrize("extra", [None, 0, {}, [None], False])
def test_an_extra_that_is_empty_comes_back(tmp_path, extra):
    save_checkpoint(tmp_path, linear(), extra=extra)
    assert_same(load_checkpoint(tmp_path, linear()), extra)
    assert version(tmp_path) == (1 if extra is None else 2)


def test_a_save_that_is_refused_leaves_the_last_one(tmp_path):
    save_checkpoint(tmp_path, linear(), extra=1)
    with pytest.raises(TypeError, match=r'"extra/generator": it is a Generator'):
        save_checkpoint(tmp_path, linear(), extra={"generator": torch.Generator()})
    with pytest.raises(ValueError, match="no parameter needs a gradient"):
        save_checkpoint(tmp_path, linear().requires_grad_(False), trainable_only=True)
    assert load_checkpoint(tmp_path, linear()) == 1


@each("make_pipe", [native, torch_dialect])
def test_trainable_only_fills_what_training_changes(tmp_path, make_pipe):
    source, model = make_model(), make_model()
    optimizer = optim.Adam(source[3].parameters())
    train(source, optimizer, range(2))
    save_checkpoint(tmp_path, make_pipe(source, [1, 3]), optimizer, trainable_only=True)
    assert version(tmp_path) == 2

    expected = copy.deepcopy(model.state_dict())
    changed = ["1.running_mean", "1.running_var", "1.num_batches_tracked", "3.weight", "3.bias"]
    expected.update({key: source.state_dict()[key] for key in changed})
    load_checkpoint(tmp_path, make_pipe(model, [3, 1]), again := optim.Adam(model[3].parameters()))
    assert_same(model.state_dict(), expected)
    assert_same(again.state_dict(), optimizer.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected key.*3\.weight"):
        load_checkpoint(tmp_path, model[:3])


def save_and_resume(path):
    plain, rank = make_model(), dist.get_rank()
    pipe = DistributedPipe(copy.deepcopy(plain), [1, 3])
    own = {"rows": torch.tensor([rank]), "step": 3}
    save_checkpoint(path / "each", pipe, extra=own, trainable_only=True)
    save_checkpoint(path / "first", pipe, extra=None if rank else own)
    save_checkpoint(path / "alike", pipe, extra=torch.ones(2))

    other = make_model()
    expected = copy.deepcopy(other.state_dict()) | plain[3:].state_dict()
    pipe = DistributedPipe(other, [3, 1])
    assert_same(load_checkpoint(path / "each", pipe), own)
    if state := full_state_dict(pipe):
        torch.testing.assert_close(state, expected)
    assert load_checkpoint(path / "first", pipe)["rows"] == 0


@needs_pipelining
@pytest.mark.slow
@pytest.mark.filterwarnings("error:The 2 ranks")
def test_each_rank_gets_its_own_extra(tmp_path):
    run_on(2, save_and_resume, path=tmp_path)
    with pytest.warns(UserWarning, match="gets the first rank's"):
        assert load_checkpoint(tmp_path / "each", make_model())["rows"] == 0
    assert_same(load_checkpoint(tmp_path / "alike", make_model()), torch.ones(2))
