"""Models to measure. Every one takes one tensor, with the batch first.

All but :func:`llama` are a flat ``nn.Sequential`` that passes one tensor from layer to layer,
which is all that the old Pipes accept.
"""

from collections.abc import Generator, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn


def mlp(layers: int = 4, width: int = 8) -> nn.Sequential:
    """Linear layers, by default so small that a step's time is all overhead."""
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(layers)))


class ResidualBlock(nn.Module):
    """A class of the user's own, of which a pipe can assume nothing."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def custom(layers: int = 32, width: int = 64) -> nn.Sequential:
    """Many small blocks, so that whatever a call spends on each module shows."""
    return nn.Sequential(*(ResidualBlock(width) for _ in range(layers)))


def encoder(
    layers: int = 8, width: int = 256, heads: int = 4, hidden: int = 1024, dropout: float = 0.1
) -> nn.Sequential:
    """A stack of torch's encoder layers, from ``(batch, length, width)`` to the same."""
    return nn.Sequential(
        *(
            nn.TransformerEncoderLayer(width, heads, hidden, dropout, batch_first=True)
            for _ in range(layers)
        )
    )


class Embedding(nn.Module):
    """Tokens and their positions."""

    def __init__(self, vocab: int, length: int, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Embedding(length, width)

    def forward(self, tokens: Tensor) -> Tensor:
        positions = torch.arange(tokens.size(1), device=tokens.device)
        return self.tokens(tokens) + self.positions(positions)


class CausalBlock(nn.Module):
    """A transformer block that makes its own mask, since the old Pipes cannot pass one along."""

    def __init__(self, width: int, heads: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(
            width, heads, hidden, dropout, "gelu", batch_first=True, norm_first=True
        )

    def forward(self, x: Tensor) -> Tensor:
        length = x.size(1)
        return self.layer(x, x.new_full((length, length), -torch.inf).triu_(1))


def transformer(
    layers: int = 4,
    width: int = 128,
    heads: int = 4,
    hidden: int = 512,
    dropout: float = 0.1,
    vocab: int = 1024,
    length: int = 64,
) -> nn.Sequential:
    """A language model, from ``(batch, length)`` tokens to ``(batch, length, vocab)`` logits.

    It has ``layers + 2`` layers: the embedding, the blocks and the head.
    """
    return nn.Sequential(
        Embedding(vocab, length, width),
        *(CausalBlock(width, heads, hidden, dropout) for _ in range(layers)),
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab)),
    )


def llama(
    layers: int = 8, width: int = 64, heads: int = 4, hidden: int = 256, vocab: int = 1024
) -> nn.Module:
    """transformers' own ``LlamaForCausalLM``, with random weights and ``layers`` blocks."""
    transformers = import_module("transformers")
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        num_attention_heads=heads,
        intermediate_size=hidden,
        vocab_size=vocab,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config)


def _conv_norm(inputs: int, outputs: int, kernel: int, stride: int = 1) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)
    return [conv, nn.BatchNorm2d(outputs)]


class Bottleneck(nn.Module):
    """ResNet's residual block, with ``4 * width`` output channels."""

    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *_conv_norm(inputs, width, 1),
            nn.ReLU(inplace=True),
            *_conv_norm(width, width, 3, stride),
            nn.ReLU(inplace=True),
            *_conv_norm(width, 4 * width, 1),
        )
        reshapes = stride != 1 or inputs != 4 * width
        self.shortcut = (
            nn.Sequential(*_conv_norm(inputs, 4 * width, 1, stride)) if reshapes else nn.Identity()
        )

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.body(x) + self.shortcut(x))


def resnet(
    blocks: Sequence[int] = (3, 4, 6, 3), width: int = 64, classes: int = 1000
) -> nn.Sequential:
    """A classifier of ``(batch, 3, size, size)`` images. The defaults are ResNet-50.

    It has ``sum(blocks) + 2`` layers: the stem, the blocks and the head.
    """
    stem = [*_conv_norm(3, width, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    layers: list[nn.Module] = [nn.Sequential(*stem)]
    channels = width
    for level, count in enumerate(blocks):
        for index in range(count):
            stride = 2 if level > 0 and index == 0 else 1
            layers.append(Bottleneck(channels, width << level, stride))
            channels = 4 * (width << level)
    head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, classes))
    return nn.Sequential(*layers, head)


def _double_conv(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *_conv_norm(inputs, outputs, 3),
        nn.ReLU(inplace=True),
        *_conv_norm(outputs, outputs, 3),
        nn.ReLU(inplace=True),
    )


class Down(nn.Module):
    """Keep the feature map for the way up, and halve it."""

    def __init__(self, stash: Any) -> None:
        super().__init__()
        self.stash = stash

    def forward(self, x: Tensor) -> Generator[Any, None, Tensor]:
        yield self.stash("features", x)
        return nn.functional.max_pool2d(x, 2)


class Up(nn.Module):
    """Double the feature map, and join it to the one kept on the way down."""

    def __init__(self, pop: Any) -> None:
        super().__init__()
        self.pop = pop

    def forward(self, x: Tensor) -> Generator[Any, Tensor, Tensor]:
        kept = yield self.pop("features")
        return torch.cat([kept, nn.functional.interpolate(x, kept.shape[2:])], dim=1)


def unet(
    depth: int = 3, width: int = 16, classes: int = 2, skip: ModuleType | None = None
) -> nn.Sequential:
    """A U-Net, from ``(batch, 3, size, size)`` images to ``(batch, classes, size, size)`` logits.

    It has ``4 * depth + 2`` layers. Each Pipe knows only its own library's skip connections, so
    ``skip`` is the module to take them from: ``pipe_adapter.skip`` unless another is given.
    """
    skip = skip or import_module("pipe_adapter.skip")
    down = skip.skippable(stash=["features"])(Down)
    up = skip.skippable(pop=["features"])(Up)
    spaces = [skip.Namespace() for _ in range(depth)]

    layers: list[nn.Module] = [_double_conv(3, width)]
    for level in range(depth):
        layers.append(down(skip.stash).isolate(spaces[level]))
        layers.append(_double_conv(width << level, 2 * width << level))
    for level in reversed(range(depth)):
        layers.append(up(skip.pop).isolate(spaces[level]))
        layers.append(_double_conv(3 * width << level, width << level))
    return nn.Sequential(*layers, nn.Conv2d(width, classes, 1))
