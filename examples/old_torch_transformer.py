"""A transformer language model written for torch's Pipe, with its RPC start-up and RRefs.

pipe-adapter run examples/old_torch_transformer.py
"""

import tempfile

import torch
from torch import nn
from torch.distributed import rpc
from torch.distributed.pipeline.sync import Pipe

WORDS, WIDTH, LENGTH = 20, 32, 12


class Embed(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.positions = nn.Parameter(torch.zeros(LENGTH, WIDTH))

    def forward(self, tokens):
        return self.words(tokens) + self.positions


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
        self.register_buffer("future", torch.ones(LENGTH, LENGTH, dtype=torch.bool).triu(1))

    def forward(self, x):
        return self.layer(x, src_mask=self.future)


def batch(size=16):
    """Runs of consecutive numbers, and each number's successor."""
    text = (torch.randint(WORDS, (size, 1)) + torch.arange(LENGTH + 1)) % WORDS
    return text[:, :-1], text[:, 1:]


def main():
    with tempfile.TemporaryDirectory() as folder:
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{folder}/rendezvous")
        rpc.init_rpc("worker", rank=0, world_size=1, rpc_backend_options=options)
        train()
        rpc.shutdown()


def train():
    torch.manual_seed(0)
    first, last = (0, 1) if torch.cuda.device_count() >= 2 else ("cpu", "cpu")
    front = nn.Sequential(Embed(), Block()).to(first)
    back = nn.Sequential(Block(), nn.Linear(WIDTH, WORDS)).to(last)
    model = Pipe(nn.Sequential(front, back), 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)

    for step in range(8):
        tokens, targets = batch()
        optimizer.zero_grad()
        scores = model(tokens.to(first)).local_value()
        loss = nn.functional.cross_entropy(scores.flatten(0, 1), targets.flatten().to(last))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        print(f"step {step} loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
