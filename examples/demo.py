"""Train a transformer language model across devices, and compare it with the unsplit model."""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from torch import nn
from tqdm import trange

from pipe_adapter import NoChunk, Pipe, convert_to_balance, generate_square_subsequent_mask
from pipe_adapter._utils import accelerator

WIDTH, LENGTH, BATCH = 96, 64, 32


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.byte = nn.Embedding(256, WIDTH)
        self.position = nn.Parameter(torch.randn(LENGTH, WIDTH))

    def forward(self, text):
        return self.byte(text) + self.position


def block():
    return nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0.0, batch_first=True, norm_first=True)


def make_model():
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
    return nn.Sequential(Embed(), block(), block(), block(), block(), head)


def run_plain(model, x, mask):
    hidden = model[0](x)
    for layer in model[1:-1]:
        hidden = layer(hidden, src_mask=mask)
    return model[-1](hidden)


def load_text():
    """Python's own reference manual, as bytes."""
    return torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))


def batch(text):
    windows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
    return windows[:, :-1], windows[:, 1:]


def loss_of(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten().to(logits.device))


def main(steps, balance, devices):
    torch.manual_seed(0)
    text, model = load_text(), make_model()
    mask = generate_square_subsequent_mask(LENGTH)
    plain = copy.deepcopy(model)

    pipe = Pipe(convert_to_balance(model, balance, devices), chunks=4)
    print(pipe)

    optimizer = torch.optim.AdamW(pipe.parameters(), lr=3e-3)
    losses = []
    for _ in (progress := trange(steps, desc="training", mininterval=0.5)):
        x, y = batch(text)
        optimizer.zero_grad()
        loss = loss_of(pipe(x, src_mask=NoChunk(mask)), y)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")

    # The same weights, unsplit, on one whole batch.
    plain.load_state_dict(model.state_dict())
    x, y = batch(text)
    expected = run_plain(plain, x, mask)
    loss_of(expected, y).backward()

    optimizer.zero_grad()
    output = pipe(x, src_mask=NoChunk(mask))
    loss_of(output, y).backward()
    pairs = zip(pipe.parameters(), plain.parameters(), strict=True)
    gradients = max((ours.grad.cpu() - theirs.grad).abs().max() for ours, theirs in pairs)
    outputs = (output.cpu() - expected).abs().max()
    print(f"largest output difference from the plain model: {outputs:.1e}")
    print(f"largest gradient difference from the plain model: {gradients:.1e}")


if __name__ == "__main__":
    gpus = accelerator.default_count()
    two = [0, min(1, gpus - 1)] if gpus else ["cpu:0", "cpu:1"]
    example = "example: python examples/demo.py --balance 2,1,1,2 --devices 0,1,2,3"
    parser = argparse.ArgumentParser(description=__doc__, epilog=example)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--balance", default="3,3", help="how many of the 6 layers each stage gets")
    parser.add_argument("--devices", default=two, help="one for each stage")
    main(**vars(parser.parse_args()))
