import subprocess
import sys

import pytest

SCRIPT = """
import torch
from fairscale.nn import Pipe
from torch import nn
from pipe_adapter import apply_pipeline, train_step

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.Dropout()) for _ in "ab")

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))

def pipe_around(layer):
    return Pipe(nn.Sequential(nn.Linear(4, 4), layer), [1, 1], devices=["cpu:0", "cpu:1"], chunks=2)

torch.manual_seed(0)
x, loss_fn = torch.randn(6, 4), nn.MSELoss()
pipe = pipe_around(nn.Dropout())
model = apply_pipeline(Net(), [1, 1], devices=["cpu:0", "cpu:1"], chunks=2)
for _ in range(2):
    pipe(x).sum().backward()
    pipe.train_step(x, target=x, loss_fn=loss_fn)
    model(x).sum().backward()
    train_step(model, x, target=x, loss_fn=loss_fn)
pipe_around(nn.Sequential(nn.Flatten(0), nn.Unflatten(0, (3, 4))))(x)
print([p.grad.tolist() for p in (*pipe.parameters(), *model.parameters())], torch.rand(1))
pipe_around(nn.BatchNorm1d(4))(x)
"""


@pytest.mark.slow
def test_each_pipe_is_verified_once_and_the_numbers_stay(tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    plain, verified = (
        subprocess.run(
            [sys.executable, "-m", "pipe_adapter", "run", *flags, script],
            capture_output=True,
            text=True,
        )
        for flags in ([], ["--verify"])
    )
    assert plain.returncode == 0, plain.stderr
    assert verified.stdout == plain.stdout, verified.stderr
    reports = [line for line in verified.stderr.splitlines() if "run --verify: " in line]
    assert [line.split(": ")[1] for line in reports] == [
        "FairscalePipe's first call gives the plain model's numbers.",
        "FairscalePipe's first train_step gives the plain model's numbers.",
        "Net's first call gives the plain model's numbers.",
        "Net's first train_step gives the plain model's numbers.",
        "FairscalePipe's first call could NOT be verified",
    ]
    assert verified.returncode == 1
    assert "takes its statistics from the whole batch" in verified.stderr
