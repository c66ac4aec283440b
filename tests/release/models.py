"""What the stored files were made from. The pickles name these classes by this module's path."""

from collections import OrderedDict

import torch
from torch import nn

from pipe_adapter import Pipe, compat, convert_to_balance
from pipe_adapter.skip import Namespace, pop, skippable, stash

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


def _native(**options):
    return lambda model: Pipe(model, [2, len(model) - 2], devices=TWO_WORKERS, chunks=2, **options)


def _dialect(kind, **options):
    return lambda model: kind(model, [2, len(model) - 2], devices=TWO_WORKERS, chunks=2, **options)


def _converted(model):
    return convert_to_balance(model, [2, 2], TWO_WORKERS)


def _with_device(model):
    return compat.TorchPipe(nn.Sequential(compat.WithDevice(model[0], "cpu"), *model[1:]), 2)


#: Each stored pipe's plain model, and what makes the pipe of it.
PIPES = {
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
