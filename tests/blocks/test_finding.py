import pytest
from torch import nn

from pipe_adapter import find_blocks
from pipe_adapter.blocks.assignment import assign_stages
from pipe_adapter.blocks.finding import parse_blocks
from tests.blocks.models import Residual, Stack


def holding(**children):
    model = nn.Module()
    for name, child in children.items():
        model.add_module(name, child)
    return model


@pytest.mark.parametrize(
    ("children", "expected"),
    [
        ({"a": nn.ModuleList([nn.Embedding(2, 2)]), "b": nn.ModuleList([Residual()])}, ["b.0"]),
        ({"a": nn.Sequential(Residual(), nn.ReLU()), "b": nn.ModuleList([Residual()])}, ["b.0"]),
        ({"a": nn.Sequential(Residual(), Residual())}, ["a.0", "a.1"]),
        ({"a": nn.ModuleList([nn.ModuleList([Residual(), Residual()])])}, ["a.0.0", "a.0.1"]),
        ({"a": nn.ModuleDict({"0": Residual(), "1": Residual()})}, ["a.0", "a.1"]),
        ({"a": nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])}, ["a.0", "a.1"]),
        ({"a": nn.ModuleList([Residual()] * 3)}, ["a.0"]),
        ({"a": nn.ModuleList([Stack()])}, ["a.0"]),
        ({"a": Residual()}, []),
    ],
)
def test_what_counts_as_a_block(children, expected):
    assert find_blocks(holding(**children)) == expected


def test_a_list_stands_for_its_items():
    model = Stack()
    assert parse_blocks(model, "blocks") == parse_blocks(model, ["blocks"]) == find_blocks(model)


def test_other_modules_go_with_the_block_before_them_unless_placed():
    model = Stack()
    model.head = nn.Linear(2, 2)
    stages = assign_stages(model, find_blocks(model), [3, 1])
    assert [stages[name] for name in ("embed", "norm", "blocks.2.linear", "head")] == [0, 0, 0, 1]
    assert assign_stages(model, find_blocks(model), [3, 1], {"norm": -1})["norm"] == 1
