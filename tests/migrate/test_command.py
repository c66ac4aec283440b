"""The command on real files."""

import codecs
import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from pipe_adapter.cli.main import main
from tests.migrate.helpers import TORCH

OLD = "import torchgpipe  # café\nfrom torchgpipe.skip import pop\ntorchgpipe.is_recomputing()\n"
NEW = (
    "import pipe_adapter.compat  # café\nfrom pipe_adapter.skip import pop\n"
    "pipe_adapter.compat.is_recomputing()\n"
)
PIPE = f"""from torch import nn
from torch.distributed import rpc
from {TORCH} import Pipe
rpc.init_rpc("worker", rank=0, world_size=1)
model = Pipe(nn.Sequential(nn.ReLU()))
size = 3
"""


@pytest.fixture
def migrate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    return lambda *args: (main(["migrate", *args]), *capsys.readouterr())


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def test_diff_then_write_then_check(migrate):
    path = write("a.py", OLD)
    status, out, _ = migrate("a.py")
    assert status == 0
    assert out.startswith("--- a.py\n+++ a.py\n@@ -1,3 +1,3 @@\n-import torchgpipe")
    assert migrate("--check", ".")[0] == 1
    assert path.read_bytes() == OLD.encode()

    path.chmod(0o750)
    assert migrate("--write", ".", "a.py") == (0, out, "Rewrote 1 of 1 file(s).\n")
    assert (path.read_bytes(), path.stat().st_mode & 0o777) == (NEW.encode(), 0o750)
    inode = path.stat().st_ino
    assert migrate("--write", "--check", ".") == (0, "", "Nothing to migrate in 1 file(s).\n")
    assert (path.stat().st_ino, os.listdir()) == (inode, ["a.py"])


def test_check_counts_what_is_left_by_hand(migrate):
    write("a.py", f"{OLD}from fairscale.nn import AsyncPipe\n")
    status, _, err = migrate("--write", "--check", "a.py")
    assert status == 1
    assert err.startswith("a.py:4: todo: fairscale.nn.AsyncPipe has no stand-in.")


SAVED = {
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "mixed": lambda text: text.replace("\n", "\r\n", 1).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "latin-1": lambda text: f"#!/bin/python\n# é -*- coding: latin-1 -*-\n{text}".encode("latin-1"),
    "odd breaks": lambda text: f"\f\n'\u2028\x85'\n{text}".encode(),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_a_file_stays_as_it_was_saved(migrate, save):
    path = write("a.py", save(OLD))
    assert migrate("--write", "--check", "a.py")[0] == 0
    assert path.read_bytes() == save(NEW)


def test_a_new_line_ends_like_its_neighbour(migrate):
    path = write("a.py", f"x = 1\r\nfrom {TORCH} import NoChunk, WithDevice")
    migrate("--write", "a.py")
    assert path.read_bytes().count(b"\r\n") == path.read_bytes().count(b"\n") == 2


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.py", f"{OLD}print 'x'\n", "a.py:4: todo: left alone: it does not parse"),
        ("a.py", f"{OLD}x = (\n", "a.py:4: todo: left alone: it does not parse"),
        ("a.py", f"{OLD}x = 'open\n\n\ny = 1\n", "a.py:4: todo: left alone: it does not parse"),
        ("a.py", OLD.encode("latin-1"), "a.py:1: todo: left alone: it is not valid utf-8"),
        ("a.py", OLD.encode("utf-16"), "UTF-16"),
        ("a.py", f"# coding: klingon\n{OLD}", "names no text encoding"),
        ("a.py", f"{OLD}x = {' + '.join('1' * 900)}\n", "nested too deeply"),
        ("a.ipynb", '{"cells": ["torchgpipe"', "not valid JSON"),
        ("a.ipynb", '["torchgpipe"]', "no notebook"),
        ("a.ipynb", '{"cells": [{"cell_type": "code"}], "torchgpipe": 1}', "cell 1 is no text"),
    ],
    ids=range(10),
)
def test_a_bad_file_is_reported_and_the_rest_go_on(migrate, name, content, message):
    bad, good = write(name, content), write("b.py", OLD)
    before = bad.read_bytes()
    status, _, err = migrate("--write", "--check", ".")
    assert (status, bad.read_bytes(), good.read_bytes()) == (1, before, NEW.encode())
    assert message in err


def test_a_broken_file_with_nothing_old_is_only_noted(migrate):
    write("a.py", "def f(:\n")
    status, _, err = migrate("--check", ".")
    assert status == 0
    assert err.startswith("a.py:1: note: left alone")


def test_foreign_folders_are_skipped_unless_named(migrate):
    folders = [".git", "env", "conda", "lib/site-packages", "torchgpipe"]
    for mark in ("env/pyvenv.cfg", "conda/conda-meta/history", "torchgpipe/gpipe.py"):
        write(mark, "")
    skipped = [write(f"{folder}/a.py", OLD) for folder in folders] + [write("a.txt", OLD)]
    mine = write("src/deep/a.py", OLD)
    migrate("--write", ".")
    assert {path.read_bytes() for path in skipped} == {OLD.encode()}
    assert mine.read_bytes() == NEW.encode()
    migrate("--write", ".git", "a.txt")
    assert skipped[0].read_bytes() == skipped[-1].read_bytes() == NEW.encode()


def test_a_link_stays_a_link(migrate):
    target = write("a.py", OLD)
    os.symlink("a.py", "b.py")
    os.symlink("missing.py", "c.py")
    os.symlink(".", "loop")
    assert migrate("--write", "b.py", ".")[0] == 0
    assert Path("b.py").is_symlink()
    assert target.read_bytes() == NEW.encode()


def test_a_missing_path_changes_nothing(migrate):
    path = write("a.py", OLD)
    status, _, err = migrate("--write", "a.py", "b.py")
    assert (status, path.read_bytes()) == (2, OLD.encode())
    assert "no file or folder b.py" in err


def test_a_failed_write_leaves_the_file_whole(migrate, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = write("a.py", OLD)
    monkeypatch.setattr(os, "fsync", full_disk)
    status, _, err = migrate("--write", "a.py")
    assert (status, path.read_bytes(), os.listdir()) == (2, OLD.encode(), ["a.py"])
    assert "cannot write a.py: No space left" in err


@pytest.mark.parametrize(
    ("other", "native"),
    [
        ("from net import size\nmodel = 1", True),
        ("import net\nnet.size", True),
        ("from net import model", False),
        ("from . import (\n a,  # (b)\n net)\nnet.model", False),
        ("import a, \\\n net\nnet.model", False),
        ("from net import Pipe", False),
        ("from net import *", False),
        ("import net as n\nn.model(x).local_value()", False),
        ("import net\nuse(net)", False),
        ("import importlib\nimportlib.import_module('net')", False),
        ("import net\nprint 'x'", False),
    ],
)
def test_a_pipe_that_a_neighbour_uses_keeps_its_dialect(migrate, other, native):
    path = write("net.py", PIPE)
    write("other.py", other)
    migrate("--write", "net.py")
    assert ("from pipe_adapter import Pipe" in path.read_text()) == native
    assert ("TorchPipe" in path.read_text()) != native


def test_the_whole_package_is_looked_at(migrate):
    for name in ("pkg/__init__.py", "pkg/a/__init__.py", "pkg/b/__init__.py"):
        write(name, "")
    path = write("pkg/a/net.py", PIPE)
    write("pkg/b/use.py", "from ..a.net import model")
    migrate("--write", "pkg/a")
    assert "TorchPipe" in path.read_text()


@pytest.mark.parametrize(
    ("imports", "other", "reason"),
    [
        ("import os, numpy, helper", "import torch", None),
        ("", "from torch.distributed import rpc", None),
        ("import helper", "from torch.distributed import rpc", "helper.py may use RPC"),
        ("", "import net\nfrom torch.distributed import rpc", "helper.py may use RPC"),
        ("import helper", "import parameter_server", "whether parameter_server uses RPC"),
    ],
)
def test_rpc_stays_for_other_files(migrate, imports, other, reason):
    path = write("net.py", f"{imports}\n{PIPE}")
    write("helper.py", other)
    _, _, err = migrate("--write", "net.py")
    assert ("init_rpc" in path.read_text()) == (reason is not None)
    assert (reason or "Rewrote") in err


def notebook(*sources, indent=1, as_text=False):
    cells = [{"cell_type": "markdown", "metadata": {}, "source": [OLD]}]
    for source in sources:
        text = source if as_text else source.splitlines(keepends=True)
        outputs = [{"output_type": "stream", "source": OLD}]
        cells.append({"cell_type": "code", "outputs": outputs, "source": text})
    return json.dumps({"cells": cells, "nbformat": 4}, indent=indent, ensure_ascii=as_text)


@pytest.mark.parametrize("style", [{}, {"indent": None}, {"indent": 4, "as_text": True}])
def test_a_notebook_is_one_program(migrate, style):
    magics = "!pip install torchgpipe \\\n  it's\n%matplotlib inline\nfiles = !ls\nnn.ReLU?"
    text = "s = '''\n%d café\n''' \\\n% 3\nif s:\n    !echo"
    bash = "%%bash\nif true; then ls; fi"
    before = notebook(
        *(magics, f"from torch import nn\nfrom {TORCH} import Pipe", "", text, bash),
        "from torch.distributed import rpc",
        "p = Pipe(nn.Sequential(nn.ReLU()), 2)\nrpc.init_rpc('é', rank=0, world_size=1)",
        "%%time\np(x).local_value()  # é\n",
        **style,
    )
    after = notebook(
        *(magics, "from torch import nn\nfrom pipe_adapter import Pipe", "", text, bash),
        *("", "p = Pipe(nn.Sequential(nn.ReLU()), chunks=2, exact=False)", "%%time\np(x)  # é\n"),
        **style,
    )
    path = write("a.ipynb", before)
    status, out, _ = migrate("--write", "--check", ".")
    assert (status, path.read_bytes().decode()) == (0, after)
    assert "--- a.ipynb:cell 3\n" in out
    assert migrate("--check", ".")[:2] == (0, "")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%timeit model(x).local_value()", "a.ipynb:cell 2:5: note: uses pipe_adapter.compat."),
        ("%%writefile b.py\nimport torchgpipe", "a.ipynb:cell 3:2: todo: an old Pipe is named"),
        ("x = 1\nprint 'x'", "a.ipynb:cell 3:2: todo: left alone: it does not parse"),
    ],
)
def test_a_notebook_s_remarks_name_the_cell(migrate, cell, message):
    write("a.ipynb", notebook(PIPE, cell))
    assert message in migrate(".")[2]


@pytest.mark.slow
def test_it_imports_no_torch_and_fits_an_ascii_terminal(tmp_path):
    write(tmp_path / "a.py", OLD)
    script = (
        "import sys; from pipe_adapter.cli.main import main\n"
        "status = main(['migrate', '--check', sys.argv[1]]); print(status, 'torch' in sys.modules)"
    )
    env = {**os.environ, "PYTHONIOENCODING": "ascii"}
    done = subprocess.run([sys.executable, "-c", script, tmp_path], env=env, capture_output=True)
    assert done.stdout.endswith(b"1 False\n")
    assert rb"caf\xe9" in done.stdout


@pytest.mark.parametrize("cuts", [[], [1], [2], [1, 2]])
def test_a_cell_keeps_the_items_that_it_was_cut_into(migrate, cuts):
    def saved(code):
        lines = code.splitlines(keepends=True)
        items = ["".join(lines[start:stop]) for start, stop in pairwise([0, *cuts, None])]
        return json.dumps({"cells": [{"cell_type": "code", "source": items}]}, indent=1)

    path = write("a.ipynb", saved(OLD))
    assert migrate("--write", "a.ipynb")[0] == 0
    assert path.read_text() == saved(NEW)


DEEP = 100_000


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.ipynb", '{"cells": [], "metadata": ' + "[" * DEEP + "]" * DEEP + "}"),
        ("a.py", "x = " + "[" * DEEP + "]" * DEEP),
        ("a.py", "x = " + "-" * DEEP + "1"),
        ("a.py", "import torchgpipe\nx = " + "1 + " * DEEP + "1"),
        # Python's own tree for these is flat, or its parser stops at the syntax of another version.
        ("a.py", "import torchgpipe\nx = " + "a or " * DEEP + "1"),
        ("a.py", "import torchgpipe\nx = (\n" + "'a'\n" * DEEP + ")"),
        ("a.py", "import torchgpipe" + ".a" * DEEP),
        ("a.py", "type X = int\nx = " + "-" * DEEP + "1"),
        ("a.py", "type X = int\nif a: pass\n" + "elif a:\n    pass\n" * DEEP),
    ],
    ids=["notebook", "brackets", "signs", "sum", "or", "strings", "dots", "newer", "newer elif"],
)
def test_a_file_nested_too_deeply_is_one_line_and_the_rest_go_on(migrate, name, content):
    write(name, content)
    other = write("b.py", OLD)
    status, _, err = migrate("--write", ".")
    [remark, _] = err.splitlines()
    assert status == 0 and remark.startswith(name) and "nested too deeply" in remark
    assert other.read_text(encoding="utf-8") == NEW


@pytest.mark.parametrize("length", [100, 400, 600, 1500])
@pytest.mark.parametrize("name", ["a.py", "a.ipynb"])
def test_an_elif_chain_is_migrated_or_its_place_is_named(migrate, name, length):
    chain = "if a: pass\n" + "elif a: pass\n" * length
    cells = {"cells": [{"cell_type": "code", "source": OLD + chain}]}
    path = write(name, OLD + chain if name == "a.py" else json.dumps(cells))
    before = path.read_bytes()
    status, _, err = migrate("--write", "--check", ".")
    if length == 100:
        assert status == 0 and b"pipe_adapter" in path.read_bytes()
    else:
        last_line = (OLD + chain).count("\n")
        assert (status, path.read_bytes()) == (1, before)
        assert f":{last_line}: todo: left alone: it is nested too deeply" in err


def test_a_long_flat_file_is_not_taken_for_a_deep_one(migrate):
    flat = "x = [" + "-1, " * 1100 + "]\n" + "if a: b\nelif c: d\n" * 100 + "a.b; " * 800 + "\n"
    path = write("a.py", OLD + flat)
    assert migrate("--write", "--check", ".")[0] == 0
    assert path.read_text(encoding="utf-8") == NEW + flat
