"""What the stored files were made from. The pickles name these classes by this module's path."""

from collections import Counter, OrderedDict

import torch
from torch import nn

import pipe_adapter
from pipe_adapter import Pipe, compat, convert_to_balance
from pipe_adapter.skip import Namespace, pop, skippable, stash
from tests.release import FIRST, SECOND

TWO_WORKERS = ["cpu:0", "cpu:1"]
SETTINGS = ["balance", "devices", "chunks", "checkpoint", "deferred_batch_norm", "batch_dim"]


@skippable(stash=["residual"])
class Save(nn.Module):
    def forward(self, x):
        yield stash("residual", x)
        return x


@skippable(pop=["residual"])
class Add(nn.Module):
    def forward(self, x):
        return x + (yield pop("residual"))


class Residual(nn.Module):
    """No ``nn.Sequential``: it has code between its blocks, and a head tied to its first layer."""

    def __init__(self, norm):
        super().__init__()
        self.embed = nn.Linear(4, 4)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), norm()) for _ in range(2))
        self.head = nn.Linear(4, 4)
        self.head.weight = self.embed.weight

    def forward(self, x):
        x = self.embed(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


def filled(model):
    """Give it weights that do not depend on torch's initialisers."""
    for index, parameter in enumerate(model.parameters()):
        parameter.data = wave(*parameter.shape, phase=index) / 2
    return model


def wave(*shape, phase=0):
    return (torch.arange(torch.Size(shape).numel()) * 0.7 + phase).sin().view(shape)


def mlp():
    return filled(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 4)))


def named():
    return nn.Sequential(OrderedDict(zip(["first", "act", "middle", "last"], mlp(), strict=True)))


def tied():
    model = mlp()
    model[3].weight = model[0].weight
    return model


def normed():
    model = tied()
    model[1] = nn.BatchNorm1d(4)
    return model


def skipping():
    inner = Namespace()
    first, _, middle, last = mlp()
    return nn.Sequential(
        first, Save(), Save().isolate(inner), middle, Add().isolate(inner), Add(), last
    )


def residual():
    return filled(Residual(nn.Tanh))


def normed_residual():
    return filled(Residual(lambda: nn.BatchNorm1d(4)))


def _native(**options):
    return lambda model: Pipe(model, [2, len(model) - 2], devices=TWO_WORKERS, chunks=2, **options)


def _dialect(kind, **options):
    return lambda model: kind(model, [2, len(model) - 2], devices=TWO_WORKERS, chunks=2, **options)


def _converted(model):
    return convert_to_balance(model, [2, 2], TWO_WORKERS)


def _with_device(model):
    return compat.TorchPipe(nn.Sequential(compat.WithDevice(model[0], "cpu"), *model[1:]), 2)


def _scheduled(schedule, workers):
    devices = [TWO_WORKERS[worker] for worker in workers]
    return lambda model: Pipe(model, [1] * 4, devices=devices, chunks=2, schedule=schedule)


#: Each release's stored pipes: the plain model, and what makes the pipe of it.
PIPES = {}
PIPES[FIRST] = {
    "pipe": (named, _native()),
    "one-worker": (mlp, lambda model: Pipe(model, [1, 3], devices=["cpu", "cpu"], chunks=2)),
    "no-balance": (mlp, lambda model: Pipe(model, chunks=2, checkpoint="never")),
    "listed-layers": (named, _native(checkpoint=["first", "last"])),
    "tied": (tied, _native(checkpoint="always")),
    "skips": (skipping, _native()),
    "deferred": (normed, _native(deferred_batch_norm=True)),
    "of-converted": (named, lambda model: Pipe(_converted(model), chunks=2)),
    "fairscale": (named, _dialect(compat.FairscalePipe)),
    "fairscale-deferred": (normed, _dialect(compat.FairscalePipe, deferred_batch_norm=True)),
    "gpipe-skips": (skipping, _dialect(compat.GPipe)),
    "torch": (mlp, lambda model: compat.TorchPipe(model, 2)),
    "torch-with-device": (mlp, _with_device),
}
PIPES[SECOND] = PIPES[FIRST] | {
    "interleaved": (mlp, _scheduled("interleaved", [0, 1, 0, 1])),
    "zero-bubble-v": (mlp, _scheduled("zero_bubble_v", [0, 1, 1, 0])),
    "layer-rng": (mlp, _native(rng="layer", schedule="gpipe")),
    "batch-norm": (normed, _native()),
    "gpipe-batch-norm": (normed, _dialect(compat.GPipe)),
}

#: The stored models that had ``apply_pipeline``: the plain model, and the options.
APPLIED = {
    "defaults": (residual, {}),
    "options": (residual, {"checkpoint": ["blocks.0"], "schedule": "gpipe", "rng": "layer"}),
    "batch-norm": (normed_residual, {"checkpoint": "always", "placement": {"head": 0}}),
}


def applied(name):
    build, options = APPLIED[name]
    return pipe_adapter.apply_pipeline(build(), [1, 1], devices=TWO_WORKERS, chunks=2, **options)


def extra(rank=0):
    """With this, or with ``trainable_only``, a checkpoint folder has version 2."""
    return {"rank": rank, "milestones": Counter([3, 3, 5]), "rng": (wave(3), b"\x00\xff", None)}


def frozen():
    model = normed()
    model[2].requires_grad_(False)
    return model


def other_objects():
    """What else a program may have pickled."""
    return {
        "converted": _converted(named()),
        "partitioned": compat.partition_model(mlp(), [2, 2], ["cpu", "cpu"]),
        "skipping": skipping(),
        "holder": nn.Sequential(nn.Identity(), _native()(mlp())),
    }


def output_of(pipe, x):
    output = pipe(x)
    return output.local_value() if isinstance(pipe, compat.TorchPipe) else output


def adam(model):
    # A large eps, or the step for a bias that batch norm cancels is magnified rounding error.
    return torch.optim.Adam(model.parameters(), lr=0.01, eps=0.01)


def train(model, optimizer):
    """One step on the whole batch."""
    optimizer.zero_grad()
    x, target = wave(8, 4), wave(8, 4, phase=1)
    if hasattr(model, "train_step"):
        model.train_step(x, target=target, loss_fn=nn.MSELoss())
    else:
        nn.MSELoss()(model(x), target).backward()
    optimizer.step()
