"""Trace one ``train_step`` of a transformer, print each stage's busy share and save a picture."""

import argparse

import torch
from torch import nn

from pipe_adapter import Pipe
from pipe_adapter._utils import accelerator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", help="a .svg picture, or a .json trace for Perfetto")
path = parser.parse_args().path

layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
devices = [0, 1] if accelerator.default_count() > 1 else ["cpu:0", "cpu:1"]
pipe = Pipe(nn.Sequential(*layers), [2, 2], devices=devices, chunks=8, checkpoint="never")
x, y = torch.randn(2, 16, 64, 256)

pipe.train_step(x, target=y, loss_fn=nn.MSELoss())  # The first call starts the workers.
with pipe.trace() as trace:
    pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
print(trace.summary())
trace.save(path)
