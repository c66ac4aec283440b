"""What migrate believes of torch and of the native Pipe, against the real things."""

import inspect
from functools import reduce

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe
from pipe_adapter.migrate import torch_facts as facts
from pipe_adapter.migrate.verdict import NATIVE_ATTRIBUTES


def resolve(path):
    return reduce(getattr, path.split(".")[1:], torch)


def test_the_layers_are_declared_to_return_a_tensor():
    returns = {
        path: inspect.signature(resolve(path).forward).return_annotation
        for path in facts.TENSOR_LAYERS
    }
    undeclared = {path for path, kind in returns.items() if kind not in (torch.Tensor, "Tensor")}
    assert undeclared <= {"torch.nn.GLU"}


@pytest.mark.parametrize(("path", "position"), facts.POOLS.items())
def test_the_position_of_return_indices(path, position):
    assert list(inspect.signature(resolve(path)).parameters)[position] == "return_indices"


def test_no_overload_of_an_operation_returns_several_values():
    several = set()
    for path in facts.TENSOR_FUNCTIONS | {f"torch.Tensor.{m}" for m in facts.TENSOR_METHODS}:
        assert callable(resolve(path))
        operator = getattr(torch.ops.aten, path.rpartition(".")[2], None)
        for overload in operator.overloads() if operator else ():
            if len(getattr(operator, overload)._schema.returns) > 1:
                several.add(path)
    assert several == set()


def test_the_names_that_a_layer_cannot_have():
    layers = nn.Sequential(nn.ReLU())
    taken = set(dir(Pipe(layers))) - set(dir(layers))
    assert {name for name in taken if not name.startswith("_")} == set(NATIVE_ATTRIBUTES)
