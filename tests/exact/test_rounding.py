"""Rounding that depends on the batch's size is no reason to run whole, and hides no mixing."""

import pytest
import torch
from torch import nn

from pipe_adapter import explain
from tests.exact.harness import front_ends, is_split, quietly
from tests.support import Do

WIDTH = 16


class Rounded(nn.Linear):
    """A GPU chooses its kernel by the shape, and each kernel rounds in its own way."""

    def forward(self, x):
        output = super().forward(x)
        noise = (torch.arange(output.numel()) * (len(x) + 0.5)).sin().view(output.shape)
        return output * (1 + 0.01 * noise).to(output.dtype)


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = Rounded(WIDTH, 8)
        self.experts = nn.ModuleList(Rounded(WIDTH, WIDTH) for _ in range(8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, choices = self.router(tokens).softmax(-1).topk(2)
        output = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            token, place = torch.where(choices == number)
            output = output.index_add(0, token, expert(tokens[token]) * weights[token, place, None])
        return x + output.view(x.shape) * 4


def deep():
    return nn.Sequential(
        *(m for _ in range(4) for m in (Rounded(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    )


def explained(wrap, layers):
    model = wrap([layer.bfloat16() for layer in layers])
    with quietly():
        model(torch.randn(8, 12, WIDTH).bfloat16())
    return explain(model)


@front_ends
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("block", [deep, Mixture])
def test_noise_stays_split(block, seed, wrap):
    torch.manual_seed(seed)
    assert is_split(found := explained(wrap, [block() for _ in range(4)])), found


@front_ends
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + 0.01 * x.mean(0),
        lambda x: x + 0.01 * torch.cat([x[1:], x[:1]]),
        lambda x: x + len(x) / 4,
    ],
)
def test_noise_hides_no_mixing(function, wrap):
    assert explained(wrap, [deep(), Do(function), deep(), deep()]).reason
