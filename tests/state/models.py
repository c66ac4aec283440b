"""Models, and the state dicts that each library saves for them."""

import copy
from collections import OrderedDict
from itertools import accumulate, pairwise

import pytest
import torch
from torch import nn

WIDTH = 4


def linear():
    return nn.Linear(WIDTH, WIDTH)


def numbered():
    """Layers of one shape, so that a misplaced one loads without complaint."""
    return nn.Sequential(
        nn.Tanh(), linear(), nn.BatchNorm1d(WIDTH), nn.Tanh(), linear(), linear(), nn.Tanh()
    )


def named():
    return nn.Sequential(OrderedDict(zip("gfedcba", numbered(), strict=True)))


def nested():
    def block():
        return nn.Sequential(linear(), nn.Tanh(), nn.Sequential(linear()))

    return nn.Sequential(block(), linear(), nn.Tanh(), block(), block(), nn.Tanh(), linear())


def tied():
    model = numbered()
    model[5].weight = model[1].weight
    return model


MODELS = [numbered, named, nested, tied]  # Each has 7 layers.


def scrambled(model):
    """Give every entry, buffers too, a value of its own."""
    with torch.no_grad():
        for tensor in model.state_dict().values():
            tensor.copy_(torch.rand(tensor.shape) * 0.5 + (0.1 if tensor.dim() else 7))
    return model


def holder(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


def imitate(layout, model, balance):
    """A module with the keys of that layout. test_old_libraries.py checks it against them."""
    layers = list(model.named_children())
    stages = [layers[a:b] for a, b in pairwise(accumulate(balance, initial=0))]
    if layout == "plain":
        return model
    if layout in ("fairscale", "torchgpipe"):
        return holder(partitions=nn.ModuleList(nn.Sequential(OrderedDict(s)) for s in stages))
    counted = [[layer for _, layer in stage] for stage in stages]
    if layout == "torch-flattened":
        counted = [
            [part for x in stage for part in (x if isinstance(x, nn.Sequential) else [x])]
            for stage in counted
        ]
    staged = nn.Sequential(*(nn.Sequential(*stage) for stage in counted))
    return staged if layout == "staged" else holder(partitions=staged)


def saved(layout, model, balance):
    return copy.deepcopy(imitate(layout, model, balance).state_dict())


def cpus(balance):
    return ["cpu"] * len(balance)


def native(model, balance, **options):
    from pipe_adapter import Pipe

    return Pipe(model, balance, devices=cpus(balance), **options)


def converted(model, balance, **options):
    from pipe_adapter import Pipe, convert_to_balance

    return Pipe(convert_to_balance(model, balance, cpus(balance)), **options)


def fairscale_dialect(model, balance, **options):
    from pipe_adapter.compat import FairscalePipe

    return FairscalePipe(model, balance, devices=cpus(balance), **options)


def torchgpipe_dialect(model, balance, **options):
    from pipe_adapter.compat import GPipe

    return GPipe(model, balance, devices=cpus(balance), **options)


def torch_dialect(model, balance, **options):
    from pipe_adapter import convert_to_balance
    from pipe_adapter.compat import TorchPipe

    return TorchPipe(convert_to_balance(model, balance, cpus(balance)), **options)


def flattening_torch_dialect(model, balance, **options):
    from pipe_adapter.compat import TorchPipe

    return TorchPipe(model, **options)


DIALECTS = [fairscale_dialect, torchgpipe_dialect, torch_dialect, flattening_torch_dialect]
PIPES = [native, converted, *DIALECTS]


def each(name, values):
    return pytest.mark.parametrize(name, values, ids=lambda v: getattr(v, "__name__", None))


def assert_same(actual, expected):
    """The same keys in the same order, with the same bits."""
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        assert actual == expected


def run(model, x):
    output = model(x)
    return output.local_value() if hasattr(output, "local_value") else output


def train(model, optimizer, steps):
    """Take these steps, each on a batch that depends only on its number."""
    dtype = next(model.parameters()).dtype
    for step in steps:
        x = torch.randn(6, WIDTH, generator=torch.Generator().manual_seed(step)).to(dtype)

        def closure(x=x):
            optimizer.zero_grad()
            loss = (run(model, x) - x).square().mean()
            loss.backward()
            return loss

        optimizer.step(closure)


class Versioned(nn.Linear):
    """A layer whose first version stored its weight halved."""

    _version = 2

    def _load_from_state_dict(self, state_dict, prefix, local_metadata, *args):
        if local_metadata.get("version", 1) < 2:
            state_dict[prefix + "weight"] = state_dict[prefix + "weight"] * 2
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args)


class WithExtraState(nn.Tanh):
    def __init__(self, extra=None):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra
