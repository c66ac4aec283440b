"""Train a transformer language model across devices, and compare it with the unsplit model."""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from torch import nn
from tqdm import trange

from pipe_adapter import NoChunk, Pipe, convert_to_balance, generate_square_subsequent_mask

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


def batch(text):
    windows = text[torch.randint(len(text) - LENGTH, (BATCH, 1)) + torch.arange(LENGTH + 1)]
    return windows[:, :-1], windows[:, 1:]


def loss_of(logits, target):
    return nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten().to(logits.device))


def main(steps):
    torch.manual_seed(0)
    text = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()))
    mask = generate_square_subsequent_mask(LENGTH)
    head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))
    model = nn.Sequential(Embed(), block(), block(), block(), block(), head)
    plain = copy.deepcopy(model)

    gpus = torch.cuda.device_count()
    devices = [0, min(1, gpus - 1)] if gpus else ["cpu:0", "cpu:1"]
    pipe = Pipe(convert_to_balance(model, [3, 3], devices), chunks=4)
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
    hidden = plain[0](x)
    for layer in plain[1:-1]:
        hidden = layer(hidden, src_mask=mask)
    expected = plain[-1](hidden)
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
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    main(parser.parse_args().steps)
