import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import NoChunk, Pipe
from pipe_adapter.skip import skippable
from tests.support import WORKER_EACH, Scale, layouts, modes, needs_torch


class Collect(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x, **kwargs):
        self.seen.append(kwargs)
        return x


@skippable()
class SkippableScale(nn.Module):
    def forward(self, x, *, scale):
        return x * scale


def wrapped(module):
    from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as ac

    return ac.checkpoint_wrapper(module, checkpoint_impl=ac.CheckpointImpl.NO_REENTRANT)


@layouts
@modes
@pytest.mark.parametrize(
    "build",
    [
        Scale,
        SkippableScale,
        lambda: nn.Sequential(nn.Identity(), nn.Sequential(Scale())),
        pytest.param(lambda: wrapped(Scale()), marks=needs_torch(2, 0)),
        pytest.param(lambda: wrapped(nn.Sequential(Scale())), marks=needs_torch(2, 0)),
    ],
)
def test_a_keyword_reaches_every_layer_that_takes_it(devices, checkpoint, build):
    model = nn.Sequential(build(), nn.Tanh(), build(), build())
    pipe = Pipe(model, [1, 2, 1], devices=devices, chunks=3, checkpoint=checkpoint)
    x, scale = torch.randn(7, 2), torch.randn(7, 2, requires_grad=True)
    output, expected = pipe(x, scale=scale), (x * scale).tanh() * scale * scale
    assert_close(output, expected)
    assert_close(*(torch.autograd.grad(y.sum(), scale) for y in (output, expected)))


@needs_torch(2, 0)
def test_a_wrapper_does_not_take_what_its_layer_would_refuse():
    pipe = Pipe(nn.Sequential(wrapped(nn.Tanh()), Scale()), [1, 1], devices=WORKER_EACH)
    assert pipe(torch.ones(1), scale=0).item() == 0


def test_hooks_on_a_nested_sequential_still_fire():
    inner = nn.Sequential(Scale())
    inner.register_forward_hook(lambda module, args, output: output + 1)
    assert Pipe(nn.Sequential(inner), [1], devices=["cpu"])(torch.ones(1), scale=2).item() == 3


def test_an_open_signature_takes_all_and_a_whole_tensor_is_copied_once(lazy):
    collect = Collect()
    pipe = Pipe(
        nn.Sequential(nn.Identity(), collect), [1, 1], devices=["cpu", lazy], chunks=2, exact=False
    )
    pipe(torch.ones(4), mask=NoChunk(torch.ones(3)), flag=True)
    first, second = collect.seen
    assert first["mask"] is second["mask"]
    assert (first["mask"].device, first["flag"]) == (lazy, True)


@pytest.mark.parametrize("name", ["scael", "x"])
def test_a_keyword_that_no_layer_takes(name):
    pipe = Pipe(nn.Sequential(Scale(), nn.Tanh()), [1, 1], devices=WORKER_EACH)
    with pytest.raises(TypeError, match=f"No layer takes the keyword '{name}'"):
        pipe(torch.ones(2), **{name: 2})


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_writing_to_a_keyword_is_refused(mode):
    class Halve(nn.Module):
        def forward(self, x, scale):
            return x * scale.div_(2)

    pipe = Pipe(nn.Sequential(Halve(), Scale()), [1, 1], devices=WORKER_EACH, chunks=2, exact=False)
    with mode(), pytest.raises(RuntimeError, match="in place to the keyword 'scale'"):
        pipe(torch.ones(4), scale=NoChunk(torch.ones(1)))
