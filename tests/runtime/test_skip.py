import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close

from pipe_adapter import Pipe
from pipe_adapter.skip import Namespace, pop, skippable, stash, verify_skippables
from tests.support import (
    WORKER_EACH,
    Pop,
    Stash,
    Watch,
    assert_same_gradients,
    assert_trains_alike,
    modes,
    pair,
)


@skippable(stash=["skip"])
class StashItself(nn.Module):
    def forward(self, x):
        yield stash("skip", x)
        return x


def test_works_in_a_plain_sequential():
    inner, x = Namespace(), torch.randn(3)
    model = nn.Sequential(Stash(), nn.ELU(), Stash().isolate(inner), Pop().isolate(inner), Pop())
    verify_skippables(model)
    assert_close(model(x), model[1](x) * model[1](x).tanh() * x.tanh())


@modes
def test_a_skip_goes_straight_to_the_device_that_pops_it(checkpoint, lazy, monkeypatch):
    model = nn.Sequential(nn.Linear(4, 4), Stash(), nn.Linear(4, 4), nn.Sequential(Pop()))
    pipe, plain = pair(model, [2, 1, 1], devices=["cpu", lazy, "cpu"], checkpoint=checkpoint)
    transport, moves = pipe._engine.transport, []
    send = transport.send

    def counted(tensor, target, *args):
        moves.append(target.type)
        return send(tensor, target, *args)

    monkeypatch.setattr(transport, "send", counted)
    assert_trains_alike(pipe, plain, torch.randn(4, 4))
    assert moves == ["lazy", "cpu"]


@pytest.mark.parametrize(
    ("layers", "fault"),
    [
        ([Stash], "no layer pops 'skip'"),
        ([Pop, Stash], "no earlier layer"),
        ([Stash, Pop, Pop], "no earlier layer"),
        ([Stash, Pop, Stash, Pop], "stashes 'skip' again"),
    ],
)
def test_unpaired_skips_are_refused(layers, fault):
    model = nn.Sequential(*(layer() for layer in layers))
    for check in (verify_skippables, lambda m: Pipe(m, [len(m)], devices=["cpu"])):
        with pytest.raises(TypeError, match=fault):
            check(model)


@pytest.mark.parametrize(
    ("commands", "error", "fault"),
    [
        ([], RuntimeError, "did not stash"),
        ([stash("other", None)], RuntimeError, "cannot stash 'other'"),
        ([pop("a")], RuntimeError, "cannot pop 'a'"),
        ([42], TypeError, "not 42"),
    ],
)
def test_a_layer_must_do_what_it_declares(commands, error, fault):
    @skippable(stash=["a"])
    class Layer(nn.Module):
        def forward(self, x):
            yield from (command for command in commands)
            return x

    with pytest.raises(error, match=fault):
        Layer()(torch.ones(1))


def test_train_step_lets_go_of_a_tensor_that_is_both_stashed_and_passed_on():
    storages, alive = [], []

    def count(x):
        storages.append(StorageWeakRef(x.storage()))
        alive.append(sum(not storage.expired() for storage in storages))

    model = nn.Sequential(nn.Linear(4, 4), Watch(count), StashItself(), nn.Tanh(), Pop())
    pipe = Pipe(model, [3, 1, 1], devices=["cpu"] * 3, chunks=8, checkpoint="never", exact=False)
    pipe.train_step(torch.ones(8, 4), target=torch.ones(8, 4), loss_fn=nn.MSELoss())
    assert max(alive) == 3


def test_a_write_to_a_stashed_tensor_is_the_plain_models_or_an_error(lazy):
    def build(devices):
        relu = nn.ReLU(inplace=True)
        model = nn.Sequential(nn.Linear(4, 4), StashItself(), nn.Identity(), relu, Pop())
        return pair(model, [2, 1, 1, 1], devices=devices, chunks=2, checkpoint="never")

    x = torch.randn(4, 4)
    pipe, plain = build(WORKER_EACH)
    pipe(x).sum().backward()
    plain(x).sum().backward()
    assert_same_gradients(pipe, plain)
    with pytest.raises(RuntimeError, match=r"Stage 2 writes in place.*\n.*inplace=False"):
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    with pytest.raises(RuntimeError, match="Stage 2 writes in place"):
        build(["cpu", lazy, "cpu", "cpu"])[0](x)


def test_dispatch_lets_the_caller_keep_the_skips():
    kept, x = {}, torch.randn(3)
    assert Stash().dispatch(x, kept.__setitem__, kept.pop) is x
    assert_close(Pop().dispatch(x, kept.__setitem__, kept.pop), x * x.tanh())
