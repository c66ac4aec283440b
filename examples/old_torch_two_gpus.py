"""A language model for torch's Pipe that insists on GPUs: it counts them, starts RPC with CUDA
channels, and places its layers with ``.cuda(i)``.

pipe-adapter run --cpu examples/old_torch_two_gpus.py
"""

import sys
import tempfile

import torch
from torch import nn
from torch.distributed import rpc
from torch.distributed.pipeline.sync import Pipe

WORDS, WIDTH, LENGTH, LAYERS = 20, 16, 10, 4


class Embed(nn.Module):
    """The pipe splits dimension 0, so the batch comes first there, and time first in between."""

    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)

    def forward(self, tokens):
        return self.words(tokens.t())


class Predict(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores = nn.Linear(WIDTH, WORDS)

    def forward(self, states):
        return self.scores(states).transpose(0, 1)


if torch.cuda.device_count() < 2:
    sys.exit("This program needs two GPUs.")

rendezvous = tempfile.NamedTemporaryFile()  # noqa: SIM115
rpc.init_rpc(
    "worker",
    rank=0,
    world_size=1,
    rpc_backend_options=rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{rendezvous.name}",
        # Tensors go from GPU to GPU directly.
        _transports=["ibv", "uv"],
        _channels=["cuda_ipc", "cuda_basic"],
    ),
)

torch.manual_seed(0)
layers = [Embed().cuda(0)]
for number in range(LAYERS):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.1)
    layers.append(layer.to(2 * number // LAYERS))
layers.append(Predict().cuda(1))
model = Pipe(nn.Sequential(*layers), chunks=4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)

for step in range(6):
    tokens = torch.randint(WORDS, (16, LENGTH), device="cuda:0")
    optimizer.zero_grad()
    scores = model(tokens).local_value()
    successors = (tokens.cuda(1) + 1) % WORDS
    loss = nn.functional.cross_entropy(scores.flatten(0, 1), successors.flatten())
    loss.backward()
    optimizer.step()
    torch.cuda.synchronize(1)
    print(f"step {step} loss {loss.item():.6f}")

print(f"{len(model.partitions)} stages, {torch.cuda.max_memory_allocated(0)} bytes on GPU 0")
rpc.shutdown()
