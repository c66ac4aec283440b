"""Models whose layers share a Python object."""

from types import SimpleNamespace

import torch
from torch import nn


class Holder(nn.Module):
    def __init__(self, shared=None):
        super().__init__()
        self.shared = shared
        self.linear = nn.Linear(4, 4)


class Push(Holder):
    def forward(self, x):
        self.shared.append(self.linear(x))
        return self.shared[-1].tanh()


class PopLast(Holder):
    def forward(self, x):
        return x + self.shared.pop() if self.shared else x


class SetMask(Holder):
    def forward(self, x):
        self.shared.mask = x > 0
        return self.linear(x)


class ReadMask(Holder):
    def forward(self, x):
        return x if self.shared.mask is None else x * self.shared.mask


class Context(nn.Module):
    mask = None

    def apply_to(self, x):
        return x if self.mask is None else x * self.mask


class AskContext(Holder):
    def forward(self, x):
        return self.shared.apply_to(x)


class ByClass(Holder):
    board = {}

    def forward(self, x):
        if self.shared:
            return x * self.board["first"]
        self.board["first"] = x
        return self.linear(x)


class Keep(Holder):
    kept = None

    def forward(self, x):
        self.kept = self.linear(x)
        return self.kept.tanh()


class ReadKept(Holder):
    def forward(self, x):
        source = self.shared[0] if isinstance(self.shared, list) else self.shared
        return x if source.kept is None else x + source.kept


def sharing(shared, *kinds):
    return nn.Sequential(*(kind(shared) for kind in kinds))


def referring(wrap=lambda layer: layer):
    return nn.Sequential(source := Keep(), ReadKept(wrap(source)))


TALKERS = {
    "Push.shared": lambda: sharing([], Push, PopLast),
    "SetMask.shared.mask": lambda: sharing(SimpleNamespace(mask=None), SetMask, ReadMask),
    "Context.mask": lambda: sharing(Context(), SetMask, AskContext),
    "board": lambda: nn.Sequential(ByClass(False), ByClass(True)),
    "Keep.kept": referring,
    "kept": lambda: referring(lambda layer: [layer]),
}


class Collect(Holder):
    def forward(self, x):
        self.shared.append(self.linear(x).square().mean())
        return self.linear(x)


class Table(nn.Module):
    """Builds its cache on first use, as rotary embeddings do."""

    cos = None

    def fill(self, width):
        if self.cos is None:
            self.cos = torch.arange(width).cos()


class UseTable(Holder):
    def forward(self, x):
        self.shared.fill(4)
        return self.linear(x) * self.shared.cos


class UseCache(Holder):
    def forward(self, x):
        return self.linear(x) * self.shared.setdefault(4, torch.arange(4))


class CallShared(Holder):
    def forward(self, x):
        return self.linear(self.shared(x))


class UseWeight(Holder):
    def forward(self, x):
        return x @ self.shared.linear.weight


class UseOwnWeight(Holder):
    def forward(self, x):
        return self.linear(x)


CACHES = {
    "a cache on a module": lambda: sharing(Table(), UseTable, UseTable),
    "a cache in a dict": lambda: sharing({}, UseCache, UseCache),
}
KEEPERS = {
    "a shared layer that keeps its output": lambda: sharing(Keep(), CallShared, CallShared),
    "a layer that is held for its weight": lambda: sharing(Keep(), CallShared, UseWeight),
    "a log that no other stage reads": lambda: sharing(Context(), SetMask, UseOwnWeight),
    "layers that keep their own outputs": lambda: sharing(SimpleNamespace(), Keep, Keep),
}
