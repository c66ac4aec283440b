import copy
import functools
import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from pipe_adapter import Chunk, NoChunk, Pipe, PreChunked, apply_pipeline, compat, explain, verify
from tests.support import WORKER_EACH, Do, Pop, Scale, Stash, assert_same_bits, layouts, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")

MSE = nn.MSELoss()
checked_or_not = pytest.mark.parametrize("exact", [False, True])


def around(*layers, devices=WORKER_EACH, chunks=4, kind=Pipe, **options):
    """The layers are 1, 2 and so on, each in a stage of its own."""
    model = nn.Sequential(nn.Linear(6, 6), *layers, nn.Linear(6, 6))
    return kind(model, [1] * len(model), devices=devices, chunks=chunks, **options)


def batch(rows=10):
    return torch.randn(rows, 6), torch.randn(rows, 6)


class DropPath(nn.Module):
    def forward(self, x):
        return x * x.new_empty(len(x), 1).bernoulli_(0.5) if self.training else x


class Sometimes(nn.Module):
    def forward(self, x):
        return -x if self.training and random.random() < 0.5 else x


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2, 2, dropout=0.5, batch_first=True)

    def forward(self, x):
        return self.lstm(x.view(-1, 3, 2))[0].flatten(1)


RANDOM = {
    "dropout": nn.Dropout,
    "scripted": lambda: torch.jit.script(nn.Sequential(nn.Dropout())),
    "always on": lambda: Do(functional.dropout),
    "sampling": lambda: Do(lambda x: x + torch.randn_like(x) * x.exp()),
    "drop path": DropPath,
    "integers": lambda: Do(lambda x: x * torch.randint(9, x.shape)),
    "lstm": Recurrent,
}


@layouts
@checked_or_not
@pytest.mark.parametrize("name", RANDOM)
def test_random_layers_raise_no_alarm(name, exact, devices):
    pipe, (x, y) = around(RANDOM[name](), devices=devices, exact=exact), batch()
    verify(pipe, x)
    verify(pipe, x, target=y, loss_fn=MSE)


@needs_torch(2, 10)
@pytest.mark.slow
def test_a_compiled_layer_stays_compiled():
    calls = []

    def backend(graph, inputs):
        return lambda *args: calls.append(None) or graph(*args)

    pipe = around(torch.compile(Block(nn.Tanh()), backend=backend), chunks=2, checkpoint="never")
    verify(pipe, batch()[0])
    calls.clear()
    pipe(batch()[0])
    assert len(calls) == 2


def test_a_draw_for_the_whole_batch_runs_whole_or_is_named():
    random.seed(0)
    verify(around(Sometimes()), batch()[0])
    with pytest.raises(AssertionError, match="Python's random generator"):
        verify(around(Sometimes(), exact=False), batch()[0])


def transformer(depth):
    blocks = (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True) for _ in range(depth))
    return nn.Sequential(nn.Embedding(20, 16), *blocks, nn.Linear(16, 20))


def token_loss(logits, target):
    return functional.cross_entropy(logits.flatten(0, 1), target.flatten())


@settings(max_examples=12)
@given(
    st.sampled_from([torch.float64, torch.float32, torch.bfloat16, "autocast"]),
    st.integers(1, 11),
    st.integers(1, 5),
    st.integers(0, 99),
)
def test_rounding_and_uneven_batches_raise_no_alarm(dtype, rows, chunks, seed):
    torch.manual_seed(seed)
    pipe = Pipe(transformer(3), [2, 3], devices=WORKER_EACH, chunks=chunks)
    x = torch.randint(20, (rows, 7))
    y = x.masked_fill((torch.rand(x.shape) < 0.3) & (torch.arange(7) > 0), -100)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        verify(pipe if dtype == "autocast" else pipe.to(dtype), x, target=y, loss_fn=token_loss)


def test_a_model_that_magnifies_rounding_raises_no_alarm():
    rounding = Do(lambda x: x * len(x) / len(x))  # Kernels too round differently for other shapes.
    chaos = Do(lambda x: functools.reduce(lambda y, _: (y * 9).sin(), range(5), x))
    verify(around(rounding, chaos), batch()[0])


def test_markers_skips_keywords_and_dialects():
    x, y = batch()
    pipe = around(Stash(), Scale(), nn.ReLU(inplace=True), Pop())
    verify(pipe, x.requires_grad_(), scale=NoChunk(torch.randn(6)), target=y, loss_fn=MSE)
    verify(pipe, PreChunked(x.split([7, 3])), target=PreChunked(y.split([7, 3])), loss_fn=MSE)
    verify(around(around(nn.Tanh())), Chunk(x, 0))
    for kind in (compat.FairscalePipe, compat.GPipe):
        verify(around(nn.Dropout(), kind=kind), x, target=y, loss_fn=MSE)
    verify(compat.TorchPipe(nn.Sequential(nn.Linear(6, 6), nn.Dropout()), 4), x)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls, self.log = 0, []
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.log.append(len(x))
        return x + torch.rand(x.shape, generator=self.generator) if self.training else x


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.BatchNorm1d])
def test_everything_is_as_it_was(norm):
    pipe = around(nn.Dropout(), norm(6), counting := Counting(), nn.ReLU(inplace=True), exact=False)
    pipe[4].eval()
    pipe[0].weight.grad = gradient = torch.ones(6, 6)
    temperature, (x, y) = nn.Parameter(torch.ones(())), batch()

    def state():
        modes = [module.training for module in pipe.modules()]
        generators = torch.get_rng_state(), counting.generator.get_state(), random.getstate()[1]
        return copy.deepcopy([pipe.state_dict(), modes, generators, x, gradient, pipe.chunks])

    before = state()
    with pytest.raises(AssertionError) if norm is nn.BatchNorm1d else torch.no_grad():
        verify(pipe, x.requires_grad_(), target=y, loss_fn=lambda o, t: MSE(o * temperature, t))
    assert_same_bits(state(), before)
    assert pipe[0].weight.grad is gradient
    assert pipe[0].bias.grad is temperature.grad is x.grad is None
    assert (counting.calls, counting.log) == (0, [])
    assert not any(module._forward_hooks or "forward" in vars(module) for module in pipe.modules())


@pytest.mark.skipif(
    not hasattr(torch.Tensor, "register_post_accumulate_grad_hook"), reason="needs torch 2.1"
)
def test_an_optimizer_in_backward_takes_no_step():
    pipe, steps = around(), []
    pipe[0].weight.register_post_accumulate_grad_hook(steps.append)
    verify(pipe, batch()[0])
    assert not steps
    pipe(batch()[0]).sum().backward()
    assert len(steps) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: nn.BatchNorm1d(6), "BatchNorm1d '2' .* statistics from the whole batch"),
        (lambda: Do(lambda x: x - x.mean(0)), r"Do '2' \(test_api.py:\d+\) mixes rows in mean"),
        (lambda: Do(lambda x: x.flip(0)), "Do '2'"),
    ],
)
def test_a_layer_that_mixes_rows_is_named(layer, message, dtype):
    x = batch(8)[0].to(dtype)
    with pytest.raises(AssertionError, match=message):
        verify(around(nn.Dropout(), layer(), nn.Tanh(), exact=False).to(dtype), x)
    verify(around(nn.Dropout(), layer(), nn.Tanh()).to(dtype), x)


@pytest.mark.parametrize("step", [{}, {"target": torch.ones(16, 6), "loss_fn": MSE}])
def test_coupling_that_starts_above_the_rows_that_are_checked(step):
    pipe, x = around(Do(lambda x: x - x.mean(0) if len(x) > 8 else x)), batch(16)[0]
    pipe(x)
    assert explain(pipe).split == [""]
    with pytest.raises(AssertionError, match=r"differs from the plain model(.|\n)*chunks=1"):
        verify(pipe, x, **step)
    pipe.chunks = 1
    verify(pipe, x, **step)


def test_a_layer_that_mixes_rows_only_in_training_is_named():
    layer = Do(lambda x: x + x.roll(1, 0) if layer.training else x)
    pipe = around(Do(torch.t), Do(torch.t), layer, nn.Dropout(), exact=False)
    with pytest.raises(AssertionError, match="Do '3'"):
        verify(pipe, batch()[0])
    verify(pipe.eval(), batch()[0])


def talkers():
    held = None

    def write(x):
        nonlocal held
        held = x
        return x.tanh()

    return Do(write), Do(lambda x: x * held)


@layouts
@pytest.mark.parametrize("step", [{}, {"target": torch.ones(8, 6), "loss_fn": MSE}])
def test_layers_that_talk_through_a_closure(devices, step):
    with pytest.raises(AssertionError, match=r"Do '1' .* closure variable held"):
        verify(
            around(*talkers(), devices=devices, checkpoint="never", exact=False),
            batch(8)[0],
            **step,
        )


def test_an_error_that_only_the_pipe_raises():
    with pytest.raises(AssertionError, match=r"but the pipe raises RuntimeError(.|\n)*layer 2"):
        verify(around(*talkers(), exact=False), batch(11)[0])


def test_a_forward_that_recomputation_does_not_repeat():
    # Its output is the same, so the pipe's own check passes, but what it saves is not.
    layer = Do(lambda x: x + (x - x.detach()) * torch.full_like(x, compat.is_recomputing()))
    with pytest.raises(AssertionError, match=r'gradient(.|\n)*checkpoint="never"'):
        verify(around(layer, checkpoint="always"), batch()[0])


class ClipGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / gradient.norm()


def test_a_backward_that_mixes_rows():
    pipe = around(nn.Linear(6, 6), Do(ClipGradient.apply), exact=False)
    with pytest.raises(AssertionError, match=r"gradient of 1\..*\n.*Linear '1'"):
        verify(pipe, batch()[0])
    pipe.exact = True
    verify(pipe, batch()[0])


def squares(output, target):
    return (output - target).square().sum()


def preference(output, target):
    chosen, rejected = output.sum(1).chunk(2)
    return -functional.logsigmoid(chosen - rejected).mean()


@pytest.mark.parametrize("loss_fn", [squares, lambda output, target: squares(output, target) / 48])
def test_a_loss_that_sums(loss_fn):
    pipe, (x, y) = around(), batch(8)
    verify(pipe, x, target=y, loss_fn=loss_fn)
    with pytest.raises(AssertionError, match=r"differs(.|\n)*Leave out loss_weight and loss_red"):
        verify(pipe, x, target=y, loss_fn=loss_fn, loss_reduction="mean")
    verify(pipe, x, target=y, loss_fn=loss_fn, loss_reduction="sum", loss_scale=128.0)


def test_a_loss_that_pairs_the_halves_of_the_batch():
    pipe, (x, y) = around(), batch(8)
    verify(pipe, x * 9, target=y, loss_fn=preference)
    with pytest.raises(AssertionError, match=r"differs(.|\n)*do not add up"):
        verify(pipe, x * 9, target=y, loss_fn=preference, loss_reduction="mean")


def test_the_models_own_loss():
    def last(function, **options):
        model = nn.Sequential(nn.Linear(6, 6), Do(function))
        return Pipe(model, [1, 1], devices=WORKER_EACH, chunks=4, **options)

    verify(last(lambda x: x.square().mean()), batch()[0])
    verify(last(lambda x: x.square().sum()), batch()[0])
    unchecked = last(lambda x: x.square().sum() / 7, exact=False)
    with pytest.raises(AssertionError, match='loss_reduction="sum"'):
        verify(unchecked, batch()[0])
    verify(unchecked, batch()[0], loss_reduction="sum")


def test_an_output_with_its_batch_elsewhere():
    pipe = Pipe(nn.Sequential(nn.Linear(6, 6), Do(torch.t)), [1, 1], devices=WORKER_EACH, chunks=2)
    verify(pipe, batch()[0])
    pipe.exact = False
    with pytest.raises(AssertionError, match=r"in shape(.|\n)*joined wrongly"):
        verify(pipe, batch()[0])


def test_what_cannot_be_verified():
    with pytest.raises(TypeError, match="not a Linear"):
        verify(nn.Linear(6, 6), batch()[0])
    with pytest.raises(ValueError, match="no values yet"):
        verify(around(nn.LazyLinear(6)), batch()[0])
    with pytest.raises(RuntimeError, match="nothing to train"):
        verify(around().requires_grad_(False), batch()[0], target=batch()[1], loss_fn=MSE)


class Block(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra, self.linear, self.dropout = extra, nn.Linear(6, 6), nn.Dropout()

    def forward(self, x):
        return self.dropout(self.linear(self.extra(x)))


class Net(nn.Module):
    def __init__(self, *extras):
        super().__init__()
        self.blocks = nn.ModuleList(map(Block, extras))

    def forward(self, x, labels=None):
        for block in self.blocks:
            x = block(x)
        return {"logits": x} if labels is None else {"logits": x, "loss": MSE(x, labels)}


@layouts
def test_a_model_under_apply_pipeline(devices):
    def pipelined(*extras, exact=True):
        return apply_pipeline(Net(*extras), [1, 1], devices=devices[:2], chunks=4, exact=exact)

    model, (x, y) = pipelined(nn.Tanh(), nn.Tanh()), batch(8)
    verify(model, x)
    verify(model, x, labels=y)
    assert model.training and model.blocks[0].dropout.training
    with pytest.raises(AssertionError, match=r"BatchNorm1d 'blocks.1.extra' .* statistics"):
        verify(pipelined(nn.Tanh(), nn.BatchNorm1d(6), exact=False), x, labels=y)
    with pytest.raises(AssertionError, match="closure variable held"):
        verify(pipelined(*talkers(), exact=False), x)
    verify(pipelined(nn.Tanh(), nn.BatchNorm1d(6)), x, labels=y)
    verify(pipelined(*talkers()), x)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_language_model_with_padding_and_lora(dtype):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    config = transformers.GPT2Config(vocab_size=32, n_embd=16, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).to(dtype)
    apply_pipeline(model, [1, 1], devices=WORKER_EACH[:2], chunks=3)
    ids = torch.randint(32, (7, 6))
    mask = torch.arange(6) < torch.randint(2, 7, (7, 1))
    inputs = {"input_ids": ids, "attention_mask": mask.long()}
    verify(model, **inputs)
    lora = peft.LoraConfig(r=2, lora_dropout=0.5, fan_in_fan_out=True, target_modules=["c_attn"])
    verify(peft.get_peft_model(model, lora), **inputs, labels=ids.masked_fill(~mask, -100))
