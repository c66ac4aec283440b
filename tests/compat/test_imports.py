import runpy
import sys
from contextlib import ExitStack
from importlib import import_module
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

import pytest

from pipe_adapter.compat.imports import after_import, replace


@pytest.fixture(autouse=True)
def _patient(tmp_path, monkeypatch):
    (tmp_path / "patient.py").write_text("value = 1\n")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("patient", None)


def add_one(module, undo):
    replace(module, "value", module.value + 1, undo)


@pytest.mark.parametrize("imported", [False, True])
def test_a_patch_is_applied_once_and_undone(imported):
    if imported:
        import_module("patient")
    finders = list(sys.meta_path)
    with ExitStack() as undo:
        after_import({"patient": add_one, "no_such_module": add_one}, undo)
        assert ("patient" in sys.modules) == imported
        patient = import_module("patient")
        assert patient.value == 2
        assert type(patient.__loader__) is type(patient.__spec__.loader) is SourceFileLoader
        with pytest.raises(ModuleNotFoundError):
            import_module("no_such_module")
    assert patient.value == 1
    assert sys.meta_path == finders


def test_a_watched_module_still_runs_as_main():
    with ExitStack() as undo:
        after_import({"patient": add_one}, undo)
        assert runpy.run_module("patient")["value"] == 1


def test_a_module_that_fails_is_not_patched(tmp_path):
    (tmp_path / "patient.py").write_text("1 / 0\n")
    with ExitStack() as undo, pytest.raises(ZeroDivisionError):
        after_import({"patient": add_one}, undo)
        import_module("patient")


def test_a_new_attribute_is_removed_again():
    owner = SimpleNamespace()
    with ExitStack() as undo:
        replace(owner, "value", 1, undo)
        assert owner.value == 1
    assert vars(owner) == {}
