import json
import os
import random
import re
import signal
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from pipe_adapter import load_checkpoint, save_checkpoint


def filled(value, width=64):
    model = nn.Sequential(nn.Linear(width, width), nn.Linear(width, width))
    for parameter in model.parameters():
        nn.init.constant_(parameter, value)
    return model


def value_in(path):
    load_checkpoint(path, model := filled(-1))
    (value,) = torch.cat([p.flatten() for p in model.parameters()]).unique().tolist()
    return value


def generations(path):
    return list(path.glob("data-*"))


@contextmanager
def disk_full_after(size):
    """Make the kernel refuse to let any file of ours grow beyond ``size`` bytes."""
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_save_replaces_the_last_one_and_nothing_else(tmp_path):
    path = tmp_path / "runs" / "é 1"
    save_checkpoint(str(path), filled(1))
    (path / "data-notes").mkdir()
    (path / "scheduler.pt").write_text("mine")
    save_checkpoint(path, filled(2))
    assert value_in(path) == 2
    assert len(generations(path)) == 2 and (path / "data-notes").exists()
    assert (path / "scheduler.pt").read_text() == "mine"


@pytest.mark.parametrize("room", [0, 100, 20_000, 33_500])
def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, room):
    save_checkpoint(tmp_path, filled(1))
    with pytest.raises(OSError, match="too large"), disk_full_after(room):
        save_checkpoint(tmp_path, filled(2))
    assert value_in(tmp_path) == 1
    assert len(generations(tmp_path)) == 1


# Each child is killed just before its nth operation on the file system, until one gets through.
KILLED_SAVES = """
import itertools, os, shutil, signal, sys
from pipe_adapter import save_checkpoint
from tests.state.test_folder import filled

root = sys.argv[1]
save_checkpoint(f"{root}/start", filled(1))
model = filled(2)
for n in itertools.count():
    shutil.copytree(f"{root}/start", f"{root}/{n:03}")
    if os.fork() == 0:
        count = itertools.count()
        def hook(event, args):
            if event.startswith(("open", "os.", "shutil.")) and next(count) == n:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(hook)
        save_checkpoint(f"{root}/{n:03}", model)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.wait()[1])
    if status != -signal.SIGKILL:
        sys.exit(status)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL"), reason="needs fork and SIGKILL")
def test_a_kill_at_any_point_leaves_one_whole_checkpoint(tmp_path, pytestconfig):
    subprocess.run(
        [sys.executable, "-c", KILLED_SAVES, tmp_path],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        check=True,
    )
    paths = sorted(tmp_path.glob("[0-9]*"))
    values = [value_in(path) for path in paths]
    assert values == sorted(values) and values.count(1) > 5 and values.count(2) > 1
    for path in paths:
        save_checkpoint(path, filled(3))
        assert value_in(path) == 3
        assert len(list(path.iterdir())) == 3  # The manifest, one generation and the lock.


def test_saves_and_loads_at_the_same_time(tmp_path):
    save_checkpoint(tmp_path, filled(0))

    def work(value):
        save_checkpoint(tmp_path, filled(value))
        return value_in(tmp_path)

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(work, range(1, 17))) <= set(range(1, 17))


@pytest.mark.parametrize("name", ["index.json", "tensors.pt"])
@pytest.mark.parametrize("kept", [None, 0, 0.5])
def test_a_damaged_checkpoint(tmp_path, name, kept):
    save_checkpoint(tmp_path, filled(1))
    file = generations(tmp_path)[0] / name
    if kept is None:
        file.unlink()
    else:
        os.truncate(file, int(file.stat().st_size * kept))
    with pytest.raises(ValueError, match="is damaged"):
        value_in(tmp_path)
    save_checkpoint(tmp_path, filled(2))
    assert value_in(tmp_path) == 2


@pytest.mark.parametrize("name", ["index.json", "tensors.pt", "../checkpoint.json"])
def test_no_flipped_bit_changes_a_value(tmp_path, name):
    source = filled(1, width=8)
    save_checkpoint(tmp_path, source)
    file = generations(tmp_path)[0] / name
    content, draws, refusals = file.read_bytes(), random.Random(0), 0
    for _ in range(60):
        damaged = bytearray(content)
        damaged[draws.randrange(len(content))] ^= 1 << draws.randrange(8)
        file.write_bytes(damaged)
        model, expected = filled(-1, width=8), source
        try:
            load_checkpoint(tmp_path, model)
        except ValueError as error:
            assert re.search("is damaged|Upgrade", str(error))
            expected, refusals = filled(-1, width=8), refusals + 1
        torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert refusals > 50


def test_a_checkpoint_without_checksums_has_those_of_its_archive(tmp_path):
    save_checkpoint(tmp_path, filled(1))
    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    del manifest["crc32"]
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    assert value_in(tmp_path) == 1
    file = generations(tmp_path)[0] / "tensors.pt"
    file.write_bytes(file.read_bytes().replace(struct.pack("<f", 1), struct.pack("<f", 4), 1))
    with pytest.raises(ValueError, match="is damaged"):
        value_in(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 9}, "format version 9(.|\n)*Upgrade"),
        ({"storage": "tape"}, "storage 'tape'(.|\n)*Upgrade"),
        ({"data": "../elsewhere"}, "not the name of a data folder"),
        ({"format": "other"}, "another program wrote it"),
    ],
)
def test_an_unknown_manifest_is_neither_read_nor_replaced(tmp_path, change, message):
    save_checkpoint(tmp_path, filled(1))
    manifest = tmp_path / "checkpoint.json"
    original = manifest.read_text()
    manifest.write_text(json.dumps(json.loads(original) | change))
    for call in (load_checkpoint, save_checkpoint):
        with pytest.raises(ValueError, match=message):
            call(tmp_path, filled(2))
    manifest.write_text(original)
    assert value_in(tmp_path) == 1


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_that_went_through_a_windows_editor(tmp_path, encoding):
    save_checkpoint(tmp_path, filled(1))
    for file in tmp_path.rglob("*.json"):
        file.write_text(file.read_text(), encoding, newline="\r\n")
    assert value_in(tmp_path) == 1


def test_paths_that_are_no_checkpoint(tmp_path):
    (tmp_path / "old.pt").write_text("mine")
    with pytest.raises(FileExistsError, match="a checkpoint is a folder"):
        save_checkpoint(tmp_path / "old.pt", filled(1))
    assert (tmp_path / "old.pt").read_text() == "mine"
    with pytest.raises(NotADirectoryError, match="load_state_dict"):
        value_in(tmp_path / "old.pt")
    with pytest.raises(FileNotFoundError, match="no such folder"):
        value_in(tmp_path / "absent")
    with pytest.raises(FileNotFoundError, match=r"has no checkpoint.json"):
        value_in(tmp_path)
    with pytest.raises(TypeError, match="not OrderedDict"):
        save_checkpoint(tmp_path, filled(1).state_dict())
