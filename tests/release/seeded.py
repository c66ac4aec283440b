"""Seeded programs. Every value in them is a small integer, so no machine rounds it differently."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import pipe_adapter
from pipe_adapter import Pipe, compat
from tests.release import models

ROWS = 8
WIDTHS = {"small": 16, "large": 2048}  # A large micro-batch has at least 4,096 elements.
DEVICES = {
    "one": ["cpu"] * 3,
    "each": ["cpu:0", "cpu:1", "cpu:2"],
    "shared": ["cpu:0", "cpu:1", "cpu:0"],
}


class Noise(nn.Module):
    def forward(self, x):
        x = nn.functional.dropout(x, 0.5, self.training)
        return x + (torch.rand_like(x) * 4).floor() + torch.randint(4, x.shape[1:])


class Double(nn.Module):
    def forward(self, x):
        return x * 2


LAYERS = {
    "builtin": lambda: [nn.Dropout(), nn.ReLU(), nn.Dropout(), nn.Dropout(0.75)],
    "custom": lambda: [Noise(), Double(), Noise(), Noise()],
    "mixed": lambda: [nn.Dropout(), Noise(), nn.ReLU(), nn.Dropout()],
    "not-random": lambda: [nn.ReLU(), Double(), Double(), nn.Identity()],
}


def digest(*tensors):
    text = str([tensor.long().tolist() for tensor in tensors])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def fingerprint():
    """Tells apart builds of torch whose own seeded numbers differ, as with and without MKL."""
    torch.manual_seed(0)
    outputs = [Noise()(torch.ones(ROWS, width)) for width in WIDTHS.values()]
    return digest(*outputs, torch.empty(8, dtype=torch.int64).random_(-(2**63), None))


def backward(pipe, x):
    output = models.output_of(pipe, x)
    output.sum().backward()
    return output.detach(), x.grad


def no_grad(pipe, x):
    with torch.no_grad():
        return (models.output_of(pipe, x),)


def train_step(pipe, x):
    loss = pipe.train_step(x, target=-torch.ones_like(x), loss_fn=nn.L1Loss(reduction="sum"))
    return loss, x.grad


def backward_in_thread(pipe, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(backward, pipe, x).result()


CALLS = {call.__name__: call for call in (backward, no_grad, train_step, backward_in_thread)}
KINDS = {
    "pipe": lambda model, **options: Pipe(model, [2, 1, 1], chunks=4, **options),
    "one-chunk": lambda model, **options: Pipe(model, [2, 1, 1], **options),
    "fairscale": lambda model, **options: compat.FairscalePipe(
        model, [2, 1, 1], chunks=4, **options
    ),
    "torch": lambda model, devices, **options: compat.TorchPipe(model, 4, **options),
}

CASES = [
    " ".join(case)
    for axes in (
        (["pipe"], ["builtin", "custom"], WIDTHS, DEVICES, ["backward", "no_grad", "train_step"]),
        (["pipe"], ["mixed", "not-random"], ["large"], ["one", "each"], CALLS),
        (
            ["one-chunk", "fairscale"],
            ["mixed"],
            WIDTHS,
            ["one", "each"],
            ["backward", "train_step"],
        ),
        (["torch"], ["mixed"], WIDTHS, ["one"], ["backward"]),
    )
    for case in itertools.product(*axes)
]


def two_steps(pipe, call, width):
    """The results, and the number that the program draws next."""
    torch.manual_seed(7)
    inputs = [torch.ones(ROWS, width, requires_grad=True) for _ in range(2)]
    results = [tensor for x in inputs for tensor in call(pipe, x) if tensor is not None]
    return f"{digest(*results)} {int(torch.randint(10**6, ()))}"


def run(case, checkpoint="except_last"):
    kind, layers, width, devices, call = case.split()
    model = nn.Sequential(*LAYERS[layers]())
    pipe = KINDS[kind](model, devices=DEVICES[devices], checkpoint=checkpoint)
    return two_steps(pipe, CALLS[call], WIDTHS[width])


def on_two_ranks(folder):
    """Return the results of ``DistributedPipe``, and leave its checkpoint in ``folder``."""
    environment = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    # The ranks must import the same two packages, which may be in different checkouts.
    homes = [str(Path(file).parents[n]) for file, n in ((__file__, 2), (pipe_adapter.__file__, 1))]
    start = "import sys; sys.path[0] = {!r}; import tests; sys.path[0] = {!r}".format(*homes)
    command = [sys.executable, "-c", f"{start}; from {__name__} import main; main()"]
    ranks = [subprocess.Popen([*command, rank], cwd=folder, env=environment) for rank in "01"]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return json.loads((folder / "results.json").read_text())


def main():
    rank = int(sys.argv[1])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", Path("store").resolve().as_uri(), world_size=2, rank=rank)
    results = {}
    for schedule, balance in (("1f1b", [2, 2]), ("gpipe", [2, 2]), ("interleaved", [1] * 4)):
        for layers in ("builtin", "custom", "not-random"):
            model = nn.Sequential(*LAYERS[layers]())
            pipe = pipe_adapter.DistributedPipe(model, balance, chunks=4, schedule=schedule)
            for width, call in itertools.product(WIDTHS, (no_grad, train_step)):
                case = f"{schedule} {layers} {width} {call.__name__}"
                results[case] = two_steps(pipe, call, WIDTHS[width])

    pipe = pipe_adapter.DistributedPipe(models.normed(), [2, 2])
    optimizer = models.adam(pipe)
    models.train(pipe, optimizer)
    pipe_adapter.save_checkpoint("checkpoint", pipe, optimizer)
    if rank == 0:
        Path("results.json").write_text(json.dumps(results))
    dist.barrier()
