"""A pipe as a module: its names, copies, casts and autograd."""

import copy
import io
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe
from tests.support import (
    ONE_WORKER,
    WORKER_EACH,
    Do,
    Pop,
    Scale,
    Stash,
    Watch,
    assert_same_gradients,
    assert_trains_alike,
    layouts,
    mlp,
    modes,
    needs_torch,
    pair,
    printed,
)


def tied_mlp():
    model = mlp()
    model[2].weight = model[0].weight
    return model


def test_has_the_plain_models_names_and_layers():
    model = nn.Sequential(OrderedDict(zip("abcd", mlp(), strict=True)))
    model.register_buffer("step", torch.zeros(()))
    pipe = Pipe(model, [1, 3], devices=WORKER_EACH, chunks=2)
    assert list(pipe.state_dict()) == list(model.state_dict())
    assert list(pipe.parameters()) == list(model.parameters())
    assert (list(pipe), len(pipe), pipe[-2], pipe.c) == (list(model), 4, model[2], model.c)
    assert (pipe.balance, pipe.chunks) == ([1, 3], 2)
    assert [list(stage) for stage in pipe.partitions] == [list(model[:1]), list(model[1:])]


def test_print_shows_each_stage():
    lines = str(Pipe(mlp(), [3, 1], devices=WORKER_EACH)).splitlines()
    assert lines[2:4] == ["  stage 0 on cpu:0: 40 parameters", f"    (0): {nn.Linear(4, 4)}"]
    assert lines[-3:] == ["  stage 1 on cpu:1: 0 parameters", "    (3): Tanh()", ")"]


@pytest.mark.parametrize(
    ("options", "error", "advice"),
    [
        ({"chunks": 0}, ValueError, "at least 1"),
        ({"chunks": 2.5}, TypeError, "whole number"),
        ({"checkpoint": "sometimes"}, ValueError, "except_last"),
        ({"checkpoint": True}, ValueError, "except_last"),
        ({"checkpoint": ["0", "9"]}, ValueError, r"\['9'\].*\nIts layers are \['0', '1', '2', '3'"),
        ({"batch_dim": None}, TypeError, "whole number"),
        ({"balance": None}, ValueError, "needs a balance"),
    ],
)
def test_bad_options_are_refused_before_anything_moves(options, error, advice):
    model = mlp()
    with pytest.raises(error, match=advice):
        Pipe(model, **{"balance": [2, 2], "devices": ["meta", "meta"], **options})
    assert not model[0].weight.is_meta


def test_a_layer_may_not_hide_an_attribute():
    with pytest.raises(ValueError, match="another name"):
        Pipe(nn.Sequential(OrderedDict(chunks=nn.Tanh())), [1], devices=ONE_WORKER)


def saved_and_loaded(pipe):
    file = io.BytesIO()
    torch.save(pipe, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@layouts
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_of_a_used_pipe_is_independent(devices, duplicate):
    model = nn.Sequential(Stash(), *tied_mlp(), Pop())
    pipe, plain = pair(model, [3, 3], devices=devices, chunks=2)
    pipe(torch.randn(4, 4))
    other = duplicate(pipe)
    assert_trains_alike(other, plain, torch.randn(4, 4))
    assert all(parameter.grad is None for parameter in pipe.parameters())


def test_casts_work_and_moves_are_refused():
    pipe, plain = pair(tied_mlp(), [2, 2], devices=WORKER_EACH, chunks=2)
    pipe(torch.randn(4, 4))
    assert pipe.cpu() is pipe.to("cpu") is pipe.half().to(torch.float64)
    assert_trains_alike(pipe, plain.half().double(), torch.randn(4, 4).double())
    for move in (
        pipe.cuda,
        lambda: pipe.to(0),
        lambda: pipe.to("meta"),
        lambda: pipe.to(torch.ones(1, device="meta")),
    ):
        with pytest.raises(TypeError, match="cannot move"):
            move()


def test_train_and_eval_reach_the_stages():
    pipe = Pipe(mlp().eval(), [2, 2], devices=ONE_WORKER)
    assert not any(module.training for module in (pipe, *pipe, *pipe.partitions))
    pipe.train()
    assert all(module.training for module in (pipe, *pipe, *pipe.partitions))


def test_a_replaced_layer_is_the_one_that_runs():
    pipe, plain = pair(mlp(), [2, 2], devices=WORKER_EACH, chunks=2)
    plain[0], plain[2] = nn.Linear(4, 4), nn.Linear(4, 4)
    setattr(pipe, "0", copy.deepcopy(plain[0]))
    pipe.partitions[1][0] = copy.deepcopy(plain[2])
    assert_trains_alike(pipe, plain, torch.randn(4, 4))


@layouts
@modes
class TestAutograd:
    @pytest.fixture
    def both(self, devices, checkpoint):
        return pair(tied_mlp().double(), [2, 2], devices=devices, chunks=3, checkpoint=checkpoint)

    @pytest.fixture
    def x(self):
        return torch.randn(6, 4, dtype=torch.float64, requires_grad=True)

    def test_autograd_grad(self, both, x):
        ours, theirs = (torch.autograd.grad(m(x).sum(), [x, *m.parameters()]) for m in both)
        assert_close(ours, theirs)
        assert all(parameter.grad is None for parameter in both[0].parameters())

    def test_second_backward(self, both, x):
        for model in both:
            output = model(x)
            output.sum().backward(retain_graph=True)
            output.square().sum().backward()
        assert_same_gradients(*both)

    def test_double_backward(self, both, x):
        for model in both:
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().sum().backward()
        assert_same_gradients(*both)

    def test_gradient_hooks_fire_once_with_the_whole_gradient(self, both, x):
        seen = ([], [])
        for model, gradients in zip(both, seen, strict=True):
            model[0].weight.register_hook(gradients.append)
            model[0].bias.register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))
            model(x).sum().backward()
        assert_close(*seen)
        assert_same_gradients(*both)

    @pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
    @pytest.mark.parametrize("exact", [False, True])
    def test_side_losses(self, both, x, exact):
        both[0].exact = exact
        for model in both:
            sides = []
            model[1].register_forward_hook(lambda m, i, out, sides=sides: sides.append(out.sum()))
            (model(x).sum() + sum(sides)).backward()
        assert_same_gradients(*both)

    def test_two_forwards_before_backward(self, both, x):
        for model in both:
            (model(x) * model(x + 1)).sum().backward()
        assert_same_gradients(*both)

    def test_inside_torchs_checkpoint(self, both, x):
        from torch.utils.checkpoint import checkpoint

        for model in both:
            checkpoint(model, x, use_reentrant=False).sum().backward()
        assert_same_gradients(*both)

    @needs_torch(2, 0)
    def test_functional_call_and_func_grad(self, both, x):
        def slopes(model):
            doubled = {name: 2 * p.detach() for name, p in model.named_parameters()}
            return torch.func.grad(lambda p: torch.func.functional_call(model, p, x).sum())(doubled)

        assert_close(*map(slopes, both))


@layouts
@modes
def test_pipes_nest(devices, checkpoint):
    options = {"devices": devices, "chunks": 2, "checkpoint": checkpoint}
    inner = nn.Sequential(nn.Linear(4, 4), Scale(), nn.Tanh())
    plain = copy.deepcopy(nn.Sequential(nn.Linear(4, 4), inner))
    pipe = Pipe(
        nn.Sequential(copy.deepcopy(plain[0]), Pipe(inner, [1, 2], **options)), [1, 1], **options
    )
    x, scale = torch.randn(8, 4), torch.randn(4)
    pipe(x, scale=NoChunk(scale)).sum().backward()
    (plain[1][0](plain[0](x)) * scale).tanh().sum().backward()
    assert_same_gradients(pipe, plain)


@layouts
@modes
def test_under_ddp(devices, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        pipe, plain = pair(tied_mlp(), [2, 2], devices=devices, chunks=4, checkpoint=checkpoint)
        for model in (nn.parallel.DistributedDataParallel(pipe), plain):
            for x in torch.linspace(-1, 1, 64).view(2, 8, 4):
                model(x).sum().backward()
        assert_same_gradients(pipe, plain)
    finally:
        torch.distributed.destroy_process_group()


@layouts
class TestThreadState:
    @modes
    def test_autocast(self, devices, checkpoint):
        pipe, plain = pair(mlp(), [2, 2], devices=devices, chunks=2, checkpoint=checkpoint)
        x = torch.randn(4, 4)
        with torch.autocast("cpu"):
            output, expected = pipe(x), torch.cat([plain(half) for half in x.chunk(2)])
        (output.float().sum() + expected.float().sum()).backward()
        assert output.dtype == torch.bfloat16
        assert_close(output, expected)
        assert_same_gradients(pipe, plain)
        assert pipe(x).dtype == torch.float32

    @pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
    def test_grad_modes(self, devices, mode):
        def state(_=None):
            return torch.is_grad_enabled(), torch.is_inference_mode_enabled()

        seen = []
        model = nn.Sequential(*tied_mlp(), Scale(), Watch(lambda _: seen.append(state())))
        pipe = Pipe(model, [2, 4], devices=devices, chunks=2, exact=False)
        with mode():
            x = torch.randn(4, 4)
            assert_close(pipe(x, scale=x), model[:4](x) * x)
            assert seen == [state()] * 2

    @needs_torch(2, 0)
    def test_default_device(self, devices):
        seen = []
        model = nn.Sequential(
            nn.Identity(), Watch(lambda _: seen.append(torch.ones(1).device.type))
        )
        pipe, x = Pipe(model, [1, 1], devices=devices, chunks=2, exact=False), torch.ones(2)
        with torch.device("meta"):
            pipe(x)
        pipe(x)
        assert seen == ["meta", "meta", "cpu", "cpu"]

    def test_saved_tensor_hooks(self, devices):
        def packed_by(model):
            shapes = []
            hooks = (lambda t: shapes.append(t.shape) or t), (lambda t: t)
            with torch.autograd.graph.saved_tensors_hooks(*hooks):
                model(torch.randn(4, 4))
            return shapes

        pipe, plain = pair(mlp(), [2, 2], devices=devices, chunks=2, checkpoint="never")
        expected = packed_by(lambda x: list(map(plain, x.chunk(2))))
        assert sorted(packed_by(pipe)) == sorted(expected) != []


@pytest.mark.slow
@needs_torch(2, 3)
@layouts
@pytest.mark.parametrize(
    "how", ["wrapped layers", "layers", pytest.param("stages", marks=needs_torch(2, 10)), "pipe"]
)
def test_compiled(devices, how):
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    class Block(nn.Linear):
        def forward(self, x, scale=1):
            return super().forward(x).tanh() * scale

    torch.compiler.reset()
    model = nn.Sequential(Block(4, 4), nn.Sequential(Block(4, 4)))
    plain = copy.deepcopy(model)
    if how == "wrapped layers":
        model = nn.Sequential(*(torch.compile(layer, backend=backend) for layer in model))
    pipe = call = Pipe(model, [1, 1], devices=devices, chunks=3, exact=False)
    if how == "pipe":
        call = torch.compile(pipe, backend=backend)
    elif how != "wrapped layers":
        for module in pipe.partitions if how == "stages" else [model[0], model[1][0]]:
            module.compile(backend=backend)

    x = torch.randn(6, 4)
    for _ in range(2):  # While one worker compiles a frame, another may run it uncompiled.
        runs.clear()
        call(x, scale=2).sum().backward()
        pipe.train_step(x, scale=2, target=None, loss_fn=lambda output, _: output.sum())
    (4 * plain[1][0](plain[0](x, 2), 2).sum()).backward()
    assert_same_gradients(pipe, plain)
    assert how == "pipe" or len(runs) >= 12


def test_an_error_after_a_move_names_the_move(lazy):
    model = mlp()
    pipe = Pipe(model, [2, 2], devices=ONE_WORKER)
    model[2].to(lazy).register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        pipe(torch.randn(2, 4))
    assert "moved after the pipe was built" in printed(caught)


def test_a_torchscript_layer_runs_and_takes_keywords():
    class Shift(nn.Module):
        def forward(self, x, shift: float = 0.0):
            return x + shift

    model = nn.Sequential(Do(torch.tanh), torch.jit.script(Shift()))
    x = torch.randn(4, 4)
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=2)
    with pytest.warns(UserWarning, match="keeps its activations.*TorchScript"):
        assert_close(pipe(x, shift=1.0), x.tanh() + 1)


@pytest.mark.slow
def test_import_has_no_side_effects():
    program = """
import sys, threading
import pipe_adapter
assert "torch" not in sys.modules
import torch
before = list(sys.meta_path), set(sys.modules)
from pipe_adapter import *
added = {name.partition(".")[0] for name in set(sys.modules) - before[1]}
assert not added & {"libcst", "matplotlib", "safetensors", "fairscale", "fairseq"}, added
assert sys.meta_path == before[0] and threading.active_count() == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
