import argparse
import gzip
import pickle
import sys
import zipfile

import pytest
import torch
from torch import nn

from pipe_adapter.cli.main import main
from tests.state.models import (
    WIDTH,
    WithExtraState,
    assert_same,
    holder,
    imitate,
    linear,
    named,
    numbered,
    saved,
    scrambled,
    tied,
    train,
)
from tests.state.test_folder import disk_full_after


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def convert(capsys):
    def call(command):
        assert main(["convert", *command.split()]) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return call


@pytest.fixture
def refuse(capsys, tmp_path):
    """Run a command that must fail with one line and touch no file."""

    def files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def call(command):
        before = files()
        assert main(["convert", *command.split()]) == 2
        out, err = capsys.readouterr()
        assert out == "" and err.count("\n") == 1
        assert files() == before
        return err

    return call


@pytest.fixture
def safetensors():
    return pytest.importorskip("safetensors.torch")


@pytest.fixture
def model():
    return scrambled(numbered())


def load(path):
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_training_checkpoint_keeps_everything_else(convert, model, key, zipped):
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, range(1))
    old = {"epoch": 3, key: saved("torch", model, [3, 4]), "optimizer": optimizer.state_dict()}
    torch.save(old, "old.pt", _use_new_zipfile_serialization=zipped)
    assert convert("old.pt new.pt --to fairscale --balance 5,2").splitlines()[::2] == [
        f'Converted 11 entries in "{key}" from torch [3, 4] to fairscale [5, 2].',
        'Kept "epoch", "optimizer" unchanged.',
    ]
    assert_same(load("new.pt"), old | {key: saved("fairscale", model, [5, 2])})


def test_the_prefix_of_ddp(convert, model):
    torch.save(holder(module=imitate("fairscale", model, [3, 4])).state_dict(), "old.pt")
    assert 'Removed the prefix "module."' in convert("old.pt plain.pt")
    assert_same(load("plain.pt"), model.state_dict())
    assert 'Kept the prefix "module."' in convert("old.pt new.pt --to torch --balance [2,5]")
    assert_same(load("new.pt"), holder(module=imitate("torch", model, [2, 5])).state_dict())


def test_other_keys(convert, refuse, model):
    state = saved("fairscale", model, [3, 4])
    torch.save({"net": state, "ema": {"decay": 0.9, "shadow": state}}, "old.pt")
    assert 'Choose from "net", "ema.shadow" with --key' in refuse("old.pt new.pt")
    assert 'no state dict under "model"' in refuse("old.pt new.pt --key model")
    assert '"ema.shadow" also has the keys of a pipe' in convert("old.pt one.pt --key net")
    assert 'Kept "ema.decay"' in convert("old.pt new.pt --key net --key ema.shadow")
    plain = model.state_dict()
    assert_same(load("new.pt"), {"net": plain, "ema": {"decay": 0.9, "shadow": plain}})


def test_it_asks_for_what_the_file_does_not_tell(convert, refuse):
    model = nn.Sequential(linear(), nn.Tanh(), linear())
    torch.save(dict(saved("torch", model, [1, 2])), "old.pt")
    assert "--from-balance" in refuse("old.pt new.pt")
    assert "--from fairscale or --from torch" in refuse("old.pt new.pt --from-balance 1,2")
    convert("old.pt new.pt --from-balance 1,2 --from torch")
    assert_same(load("new.pt"), model.state_dict())

    torch.save(dict(saved("fairscale", model, [2, 1])), "old.pt")
    convert("old.pt new.pt --from fairscale --force")
    assert_same(load("new.pt"), model.state_dict())


def test_dtypes_and_shared_storage_are_kept(convert):
    model = tied().bfloat16()
    flat = torch.arange(2.0 * WIDTH).half()
    model[4].bias, model[5].bias = map(nn.Parameter, flat.chunk(2))
    torch.save(imitate("torch", model, [3, 4]).state_dict(), "old.pt")
    convert("old.pt new.pt")
    new = load("new.pt")
    assert_same(new, model.state_dict())
    assert new["1.weight"].data_ptr() == new["5.weight"].data_ptr()
    assert new["5.bias"].data_ptr() - new["4.bias"].data_ptr() == 2 * WIDTH


def test_a_file_from_gpus(convert, model, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:3")
        torch.save(saved("torch", model, [3, 4]), "old.pt")
    with pytest.raises(RuntimeError, match="CUDA"):
        load("old.pt") if torch.cuda.device_count() < 4 else pytest.skip("has that GPU")
    convert("old.pt new.pt")
    assert_same(load("new.pt"), model.state_dict())


def test_an_archive_that_was_compressed_afterwards(convert, model):
    torch.save(saved("torch", model, [3, 4]), "old.pt")
    with zipfile.ZipFile("old.pt") as old, zipfile.ZipFile("small.pt", "w") as small:
        for name in old.namelist():
            small.writestr(name, old.read(name), zipfile.ZIP_DEFLATED)
    convert("small.pt new.pt")
    assert_same(load("new.pt"), model.state_dict())


def test_through_safetensors_and_back(convert, safetensors):
    model = scrambled(named()).bfloat16()
    model.b.weight = model.f.weight
    model.c.weight = nn.Parameter(model.c.weight.t())
    model.a.register_buffer("empty", torch.ones(0, 2))
    torch.save({"model": imitate("fairscale", model, [3, 4]).state_dict(), "epoch": 3}, "old.pt")
    assert 'Left out "epoch"' in convert("old.pt plain.safetensors")
    tensors = safetensors.load_file("plain.safetensors")
    assert_same({key: tensors[key] for key in model.state_dict()}, model.state_dict())

    convert("plain.safetensors split.safetensors --to torchgpipe --balance 1,6")
    convert("split.safetensors new.pt --to torch --balance 5,2")
    new = load("new.pt")
    assert_same(new, saved("torch", model, [5, 2]))
    assert new["partitions.0.1.weight"].data_ptr() == new["partitions.1.0.weight"].data_ptr()


def test_safetensors_from_another_program(convert, refuse, safetensors):
    model = scrambled(tied())
    safetensors.save_model(imitate("torch", model, [4, 3]), "old.bin", {"author": "me"})
    assert "--from-balance" in refuse("old.bin new.safetensors")
    convert("old.bin new.safetensors --from-balance 4,3")
    (fresh := tied()).load_state_dict(safetensors.load_file("new.safetensors"))
    assert_same(fresh.state_dict(), model.state_dict())
    with safetensors.safe_open("new.safetensors", "pt") as file:
        assert file.metadata()["author"] == "me"


def test_what_safetensors_cannot_hold(refuse, convert, safetensors):
    torch.save(nn.Sequential(linear(), WithExtraState("x")).state_dict(), "old.pt")
    assert '"1._extra_state"' in refuse("old.pt new.safetensors")
    torch.save({"0.w": torch.ones(1, dtype=torch.complex128)}, "old.pt")
    assert "complex128" in refuse("old.pt new.safetensors")


def test_without_the_safetensors_package(refuse, model, monkeypatch):
    torch.save(model.state_dict(), "old.pt")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert "pip install -U safetensors" in refuse("old.pt new.safetensors")


def test_it_overwrites_only_with_force(convert, refuse, model):
    torch.save(saved("torch", model, [3, 4]), "old.pt")
    assert "--force" in refuse("old.pt old.pt")
    convert("old.pt old.pt --force")
    assert_same(load("old.pt"), model.state_dict())


@pytest.mark.parametrize("name", ["new.pt", "new.safetensors"])
def test_a_full_disk_leaves_the_file_that_was_there(convert, refuse, name, tmp_path):
    if name.endswith("safetensors"):
        pytest.importorskip("safetensors")
    torch.save(nn.Sequential(nn.Linear(99, 99)).state_dict(), "old.pt")
    convert(f"old.pt {name}")
    assert (tmp_path / name).stat().st_mode == (tmp_path / "old.pt").stat().st_mode
    with disk_full_after(20_000):
        message = refuse(f"old.pt {name} --force")
    assert "too large" in message


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_need_trust(convert, refuse, model, zipped):
    # The float comes first, since torch 1.13 needs our help with it.
    old = {"lr": 0.1, "args": argparse.Namespace(a=1), "model": saved("torch", model, [3, 4])}
    torch.save(old, "old.pt", _use_new_zipfile_serialization=zipped)
    message = refuse("old.pt new.pt")
    assert "argparse.Namespace" in message and "--trust" in message
    convert("old.pt new.pt --trust")
    assert_same(load("new.pt"), old | {"model": model.state_dict()})


def test_a_newer_pickle_protocol_needs_trust(convert, refuse, model):
    torch.save(saved("torch", model, [3, 4]), "old.pt", pickle_protocol=4)
    assert "--trust" in refuse("old.pt new.pt")
    convert("old.pt new.pt --trust")
    assert_same(load("new.pt"), model.state_dict())


def test_a_class_that_is_gone(refuse, model, monkeypatch):
    torch.save({"model": model.state_dict(), "args": WithExtraState()}, "old.pt")
    monkeypatch.delattr("tests.state.models.WithExtraState")
    assert "cannot be imported" in refuse("old.pt new.pt --trust")


@pytest.mark.parametrize("kind", ["zip", "legacy", "safetensors"])
def test_a_file_cut_anywhere(refuse, model, tmp_path, kind):
    if kind == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(model.state_dict(), "whole")
    else:
        torch.save(model.state_dict(), "whole", _use_new_zipfile_serialization=kind == "zip")
    whole = (tmp_path / "whole").read_bytes()
    for size in (*range(20, len(whole), 47), len(whole) - 1):
        (tmp_path / "old").write_bytes(whole[:size])
        message = refuse("old new.pt")
        assert "cut short" in message and "--trust" not in message, size


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("model.pt", "")


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "there is no file old"),
        (lambda path: path.mkdir(), "load_checkpoint"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: path.write_text("<html>"), "not a checkpoint"),
        (lambda path: path.write_bytes(pickle.dumps({"a": 1})), "not a checkpoint"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "git lfs pull"),
        (lambda path: path.write_bytes(gzip.compress(b"x")), "gzip"),
        (write_zip, "not from torch.save"),
        (lambda path: torch.save(torch.ones(1), path), "It holds a Tensor"),
        (lambda path: torch.save({"epoch": 1, 2: 3}, path), 'Its entries are "epoch", "2"'),
        (lambda path: torch.save({"model": numbered()}, path), "whole pickled module"),
    ],
)
def test_a_foreign_file(refuse, tmp_path, write, message):
    write(tmp_path / "old")
    assert message in refuse("old new.pt --trust")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent/new.pt", "there is no folder"),
        (". --force", "is a folder"),
        ("new.pt --to torch --balance 3,3", "covers 6 layers, but the module has 7"),
        ("new.pt --to torch --balance a,b", "whole numbers"),
        ("new.pt --balance 3,4", "plain layout has no balance"),
        ("new.pt --from-balance 4,3", "it has [3, 4]"),
        ("new.pt --from fairscale", "do not have fairscale's layout"),
        ("new.pt --key model", "leave --key out"),
    ],
)
def test_bad_arguments(refuse, model, arguments, message):
    torch.save(saved("torch", model, [3, 4]), "old.pt")
    assert message in refuse(f"old.pt {arguments}")


def test_a_bad_checksum_is_not_replaced_by_a_good_one(refuse, tmp_path):
    torch.save({"0.weight": torch.full((64,), 65, dtype=torch.uint8)}, "old.pt")
    old = tmp_path / "old.pt"
    old.write_bytes(old.read_bytes().replace(b"A" * 64, b"A" * 63 + b"C"))
    assert "is damaged" in refuse("old.pt new.pt")
