"""Each wait and ``record_stream`` in the transfers is needed, and these tests would miss it."""

import ast
import inspect
from functools import reduce
from itertools import product
from types import CodeType

import pytest

from pipe_adapter.runtime import transport
from tests.simgpu.steps import CALLS, FEATURES, Training
from tests.simgpu.test_streams import LAYOUTS, train_on_own_streams

SOURCE = inspect.getsource(transport)
ORDERING = {"wait_event", "wait_stream", "record_stream", "synchronize"}


def orderings(node, path=()):
    """Each statement that orders streams, with the names of the definitions around it."""
    for child in ast.iter_child_nodes(node):
        match child:
            case ast.Expr(ast.Call(ast.Attribute(attr=name))) if name in ORDERING:
                yield child, path
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                yield from orderings(child, (*path, name))
            case _:
                yield from orderings(child, path)


def inner_code(code, name):
    return next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)


def remove(index, monkeypatch):
    tree = ast.parse(SOURCE)
    statement, path = list(orderings(tree))[index]
    statement.value = ast.copy_location(ast.Constant(None), statement)
    code = reduce(inner_code, path, compile(tree, transport.__file__, "exec"))
    monkeypatch.setattr(reduce(getattr, path, transport), "__code__", code)


def first_fault():
    for devices, call in product(LAYOUTS.values(), CALLS):
        training = Training(*FEATURES, devices=devices, checkpoint="never")
        if races := train_on_own_streams(training, call).races:
            return races[0]
        try:
            training.assert_plain_numbers()
        except AssertionError as error:
            return str(error)
    return None


STATEMENTS = [ast.unparse(statement) for statement, _ in orderings(ast.parse(SOURCE))]


def test_with_all_of_them_there_is_no_fault():
    assert STATEMENTS
    assert first_fault() is None


@pytest.mark.parametrize("index", range(len(STATEMENTS)), ids=STATEMENTS)
def test_without_any_one_there_is(index, monkeypatch):
    remove(index, monkeypatch)
    assert first_fault() is not None
