"""One way to write a program for any of the three old libraries, real or served."""

import sys
import warnings
from contextlib import contextmanager
from importlib import import_module

from torch import nn

import pipe_adapter

DIALECTS = {
    "fairscale": ("fairscale.nn.pipe", "Pipe"),
    "torchgpipe": ("torchgpipe", "GPipe"),
    "torch": ("torch.distributed.pipeline.sync", "Pipe"),
}
LOOPBACK = dict.fromkeys(
    ["TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"], "lo0" if sys.platform == "darwin" else "lo"
)


@contextmanager
def shims_on():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*had been imported before")
        pipe_adapter.install()
    try:
        yield
    finally:
        pipe_adapter.uninstall()


class Library:
    """What the old import paths of ``dialect`` lead to just now."""

    def __init__(self, dialect):
        root, name = DIALECTS[dialect]
        self.dialect = dialect
        self.root = import_module(root)
        self.Pipe = getattr(self.root, name)
        self.pipe = import_module(f"{root}.{name.lower()}")
        self.skip = import_module(f"{root}.skip")
        self.batchnorm = import_module(f"{root}.batchnorm")
        self.checkpoint = import_module(f"{root}.checkpoint")
        self.balance = import_module(f"{root}.{'_' * (dialect == 'torch')}balance")
        try:
            self.utils = import_module(f"{root}.utils")
        except ModuleNotFoundError:
            self.utils = None

    def build(self, layers, balance, **options):
        """A pipe of ``layers`` with the given stages, all on the CPU."""
        if self.dialect != "torch":
            devices = ["cpu"] * len(balance)
            return self.Pipe(nn.Sequential(*layers), balance, devices=devices, **options)
        rest = iter(layers)
        stages = [nn.Sequential(*[next(rest) for _ in range(size)]) for size in balance]
        return self.Pipe(nn.Sequential(*stages), **options)

    def call(self, pipe, *inputs):
        if self.dialect == "torch":
            return pipe(*inputs).local_value()
        return pipe(inputs[0] if len(inputs) == 1 else inputs)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def skip_pair(library):
    """A layer that stashes its input, and one that multiplies its own by that."""
    skip = library.skip

    @skip.skippable(stash=["x"])
    class Save(nn.Module):
        def forward(self, x):
            yield skip.stash("x", x)
            return x + 1

    @skip.skippable(pop=["x"])
    class Use(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(4, 4)

        def forward(self, x):
            return self.linear(x) * (yield skip.pop("x")).tanh()

    namespace = skip.Namespace()
    return Save().isolate(namespace), Use().isolate(namespace)
