import gc
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe
from pipe_adapter.runtime.task import is_checkpointing, is_recomputing
from tests.support import (
    ONE_WORKER,
    Do,
    Scale,
    Watch,
    assert_all_split,
    assert_same_bits,
    assert_same_gradients,
    assert_trains_alike,
    gradients,
    layouts,
    mlp,
    needs_torch,
    on_microbatches,
    pair,
)

ALWAYS = {"devices": ONE_WORKER, "chunks": 2, "checkpoint": "always", "exact": False}


def around(*layers):
    return nn.Sequential(nn.Linear(4, 4), *layers, nn.Linear(4, 4))


@pytest.mark.parametrize(
    ("checkpoint", "again"), [("always", 4), ("except_last", 3), ("never", 0), (["1"], 4), ([0], 0)]
)
def test_what_is_recomputed(checkpoint, again):
    phases = []
    watch = Do(lambda x: phases.append((is_checkpointing(), is_recomputing())) or x.tanh())
    pipe = Pipe(
        around(watch), [2, 1], devices=ONE_WORKER, chunks=4, checkpoint=checkpoint, exact=False
    )
    pipe(torch.randn(8, 4)).sum().backward()
    first = [(True, False)] * again + [(False, False)] * (4 - again)
    assert phases == first + [(False, True)] * again
    phases.clear()
    pipe.eval()(torch.randn(8, 4)).sum().backward()
    assert phases == [(False, False)] * 4


@layouts
@pytest.mark.parametrize(("checkpoint", "held"), [("always", 0), ("except_last", 1), ("never", 4)])
def test_activations_are_freed_without_the_garbage_collector(devices, checkpoint, held):
    from torch.multiprocessing.reductions import StorageWeakRef

    def alive():
        return sum(not reference.expired() for reference in storages)

    storages = []
    watch = Watch(lambda x: storages.append(StorageWeakRef(x.storage())))
    pipe = Pipe(
        around(nn.Tanh(), watch), [4], devices=devices, chunks=4, checkpoint=checkpoint, exact=False
    )
    gc.disable()
    try:
        output = pipe(torch.randn(8, 4))
        assert alive() == held
        output.sum().backward()
        assert alive() == 0
        pipe(torch.randn(8, 4))
        assert alive() == 0
    finally:
        gc.enable()


def test_a_changed_parameter_raises():
    pipe = Pipe(mlp(), [2, 2], **ALWAYS)
    output = pipe(torch.randn(4, 4))
    with torch.no_grad():
        pipe[2].weight.add_(1)
    with pytest.raises(RuntimeError, match=r"Linear\.weight.*modified by an inplace operation"):
        output.sum().backward()


@pytest.mark.parametrize("checkpoint", ["always", "never"])
def test_overwriting_a_saved_tensor_raises_as_in_the_plain_model(checkpoint):
    pipe = Pipe(around(nn.Sigmoid(), nn.ReLU(True)), [4], devices=["cpu"], checkpoint=checkpoint)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        pipe(torch.randn(4, 4)).sum().backward()


class Tunable(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = 2.0
        self.table = torch.full((4,), 3.0)
        self.register_buffer("large", torch.ones(4, 8192))
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.large.detach().numpy()[:, 0] += 1  # A write that no version counter sees.
        noise = torch.rand(4, generator=self.generator)
        return (x * self.gain + self.table + self.large[:, 0] / 8 + noise).sin()


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: model.eval(),
        lambda model, x: model.requires_grad_(False)(x).sum() and model.requires_grad_(True),
        lambda model, x: x.zero_(),
        lambda model, x: setattr(model[3], "gain", 5.0),
        lambda model, x: model[3].table.zero_(),
        lambda model, x: model[3].large.zero_(),
        lambda model, x: setattr(model[2], "p", 0.9),
    ],
)
def test_a_change_after_forward_does_not_reach_recomputation(change):
    def run(checkpoint):
        torch.manual_seed(0)
        model = around(nn.BatchNorm1d(4), nn.Dropout(), Tunable())
        x = torch.randn(8, 4)
        output = Pipe(model, [2, 3], **{**ALWAYS, "checkpoint": checkpoint})(x)
        change(model, x)
        for _ in range(2):
            output.square().sum().backward(retain_graph=True)
        return gradients(model), list(model.buffers()), torch.rand(4, generator=model[3].generator)

    assert_same_bits(run("always"), run("never"))


def test_a_layer_frozen_between_forward_and_backward():
    pipe, plain = pair(mlp(), [4], **ALWAYS)
    x = torch.randn(4, 4)
    for model in (pipe, plain):
        output = model(x)
        model[2].requires_grad_(False)
        output.sum().backward()
    assert_close(pipe[0].weight.grad, plain[0].weight.grad)


def test_a_keyword_overwritten_after_forward():
    pipe, plain = pair(around(Scale()), [3], **ALWAYS)
    x, scale = torch.randn(4, 4), torch.full((4,), 2.0)
    output = pipe(x, scale=NoChunk(scale))
    scale.zero_()
    output.sum().backward()
    plain[2](plain[0](x) * 2).sum().backward()
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, None].expand(-1, 3, -1), lambda x: x.repeat(1, 6).view(-1, 3, 8)[..., ::2]],
)
def test_an_input_with_odd_strides(view):
    strides = []
    model = around(Do(view), Watch(lambda x: strides.append(x.stride())))
    assert_trains_alike(*pair(model, [2, 2], **ALWAYS), torch.randn(4, 4))
    assert len(set(strides)) == 1


def test_a_layer_that_differentiates_in_its_forward():
    def force(x):
        return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]

    assert_trains_alike(*pair(around(Do(force)), [1, 2], **ALWAYS), torch.randn(4, 4))


@pytest.mark.parametrize("exact", [False, True])
def test_a_lazy_layer(exact):
    pipe = Pipe(nn.Sequential(nn.LazyLinear(3), nn.Tanh()), [2], **{**ALWAYS, "exact": exact})
    assert "0 parameters" in str(pipe)
    x = torch.randn(4, 5)
    ours = torch.autograd.grad(pipe(x).sum(), list(pipe.parameters()))
    assert_close(ours, torch.autograd.grad(pipe[0](x).tanh().sum(), list(pipe.parameters())))
    assert_all_split(pipe)


class PythonNoise(nn.Module):
    def forward(self, x):
        return (x * random.random()).sin()


class NumpyNoise(nn.Module):
    def forward(self, x):
        return (x * np.random.rand()).sin()


@pytest.mark.parametrize(
    ("layers", "balance", "reason"),
    [
        (lambda: [PythonNoise()], [3], "Python's or numpy's generator"),
        (lambda: [NumpyNoise()], [3], "Python's or numpy's generator"),
        (
            lambda: [Do(lambda x: (x, x[:, :1])), Do(lambda v: v[0].mul_(2).sin() * v[1])],
            [2, 2],
            "shares memory",
        ),
    ],
)
def test_a_forward_that_cannot_be_repeated_keeps_its_activations(layers, balance, reason):
    def train(call):
        random.seed(0)
        np.random.seed(0)
        call(torch.ones(4, 4)).sum().backward()

    pipe, plain = pair(around(*layers()), balance, **ALWAYS)
    with pytest.warns(UserWarning, match=f"keeps its activations.*{reason}"):
        train(pipe)
    train(lambda x: on_microbatches(plain, x, 2))
    assert_same_gradients(pipe, plain)


@needs_torch(2, 3)  # Before that, the plain model refuses two such forwards too.
def test_a_forward_that_writes_to_its_parameter():
    pipe, plain = pair(nn.Sequential(nn.Embedding(5, 4, max_norm=1.0), nn.Tanh()), [2], **ALWAYS)
    with pytest.warns(UserWarning, match=r"writes to the parameter Embedding\.weight"):
        assert_trains_alike(pipe, plain, torch.arange(4))


@pytest.mark.parametrize(
    "layer", [lambda x, n: (x * n).sin(), lambda x, n: x.sin() if n == 1 else x.sin() + 0 * x.sin()]
)
def test_a_forward_that_goes_another_way_raises(layer):
    setting = {"n": 1}
    output = Pipe(around(Do(lambda x: layer(x, setting["n"]))), [3], **ALWAYS)(torch.randn(4, 4))
    setting["n"] = 2
    with pytest.raises(RuntimeError, match=r"went another way.*\nUse checkpoint='never'"):
        output.sum().backward()


def test_a_graph_does_not_keep_the_pipe_alive():
    pipe = Pipe(mlp(), [2, 2], **ALWAYS)
    weight, gone = pipe[0].weight, weakref.ref(pipe)
    output = pipe(torch.randn(4, 4))
    del pipe
    assert gone() is None
    output.sum().backward()
    assert weight.grad is not None


def test_pythons_generator_is_seen_wherever_it_is_drawn_from():
    def jitter():
        return 1 + random.random() / 100  # Too little for bfloat16's tolerance to tell.

    pipe, plain = pair(around(Do(lambda x: (x * jitter()).sin())).bfloat16(), [3], **ALWAYS)
    x = torch.ones(4, 4).bfloat16()
    with pytest.warns(UserWarning, match="Python's or numpy's"):
        for call in (pipe, lambda x: on_microbatches(plain, x, 2)):
            random.seed(0)
            call(x).sum().backward()
    assert_same_bits(gradients(pipe), gradients(plain))


@needs_torch(2, 3)
@layouts
def test_the_attention_kernel_of_the_forward_is_used_again(devices):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    layers = (nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True) for _ in range(2))
    pipe, plain = pair(nn.Sequential(*layers), [1, 1], **{**ALWAYS, "devices": devices})
    x = torch.randn(4, 3, 4)
    with sdpa_kernel(SDPBackend.MATH):
        outputs = pipe(x), plain(x)
    sum(output.sin().sum() for output in outputs).backward()
    assert_same_gradients(pipe, plain)
    assert torch.backends.cuda.flash_sdp_enabled()


@needs_torch(2, 3)
@layouts
def test_a_layer_that_uses_torch_func(devices):
    def run(checkpoint):
        torch.manual_seed(0)
        jacobian = Do(lambda x: torch.func.vmap(torch.func.jacrev(torch.sin))(x).sum(1) * x)
        model = around(nn.BatchNorm1d(4), nn.Dropout(), Tunable(), jacobian)
        pipe = Pipe(model, [5, 1], devices=devices, chunks=2, checkpoint=checkpoint, exact=False)
        pipe(torch.randn(8, 4)).square().sum().backward()
        return gradients(model), list(model.buffers())

    with pytest.warns(UserWarning, match=r"keeps its activations.*torch\.func"):
        assert_same_bits(run("always"), run("never"))
