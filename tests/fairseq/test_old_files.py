"""A tiny model in the shape of the published M2M-100 12B, saved as fairseq did in 2020."""

import logging
import re
from argparse import Namespace

import pytest
import torch

from pipe_adapter.cli.main import main
from tests.fairseq.toy import ORDINARY, SHARED, assert_same_translations, load, pipeline

PIPELINE = f"{pipeline('[5,2,1]')} --pipeline-devices [0,1,0] {SHARED} --num-embedding-chunks 2"
# As in fairseq's instructions for that model.
PLACEMENT = (
    "--distributed-world-size 1 --distributed-no-spawn --pipeline-model-parallel "
    "--pipeline-chunks 1 --pipeline-encoder-balance [1,2,1] --pipeline-encoder-devices [0,1,0] "
    "--pipeline-decoder-balance [1,1,1,1] --pipeline-decoder-devices [0,2,3,0]"
)
PUBLISHED = {
    "ddp_backend": "simple",
    "pipeline_balance": [5, 2, 1],
    "pipeline_devices": [0, 1, 0],
    "print_alignment": False,
    "data": "/a/folder/that/is/gone",
    "fixed_dictionary": "/a/file/that/is/gone",
    "min_lr": -1,
    "fast_stat_sync": False,
}
OTHERS = {"log_format": "plain", "optimizer": "adam_cpu", "lr_scheduler": "gone", "seed": None}


@pytest.fixture(scope="module")
def task(toy):
    words = (toy.data / "dict.src.txt").read_text()
    (fixed := toy.folder / "model_dict.txt").write_text(words + "madeupword 0\n")
    (pairs := toy.folder / "language_pairs.txt").write_text("src-tgt")
    return (
        f"--task translation_multi_simple_epoch --fixed-dictionary {fixed} --lang-pairs {pairs} "
        "--decoder-langtok --encoder-langtok src"
    )


@pytest.fixture(scope="module")
def modern(toy, task):
    return toy.trained(f"{task} {PIPELINE}", 4)


def aged(modern, path, settings):
    saved = load(modern)
    assert "model.partitions.0.0.embed_tokens.1.weight" in saved["model"]
    args = vars(saved["cfg"]["model"]) | settings
    for newer in ("_name", "source_dict", "target_dict", "stop_min_lr", "store_ema", "amp"):
        del args[newer]
    rest = {key: saved[key] for key in ("model", "optimizer_history", "extra_state")}
    torch.save({"args": Namespace(**args), **rest}, path)
    return path


@pytest.fixture(scope="module")
def old(toy, modern):
    return aged(modern, toy.folder / "12b.pt", PUBLISHED)


@pytest.fixture(scope="module")
def translate(toy, task):
    return lambda path, flags="", **kw: toy.translate(path, f"{task} -s src -t tgt {flags}", **kw)


@pytest.fixture(scope="module")
def expected(translate, modern):
    return translate(modern, """--model-overrides "{'arch': 'transformer'}" """)


def test_generate(translate, old, expected):
    assert_same_translations(translate(old, PLACEMENT), expected)


def test_other_dropped_settings_are_named(translate, modern, expected, tmp_path, caplog):
    path = aged(modern, tmp_path / "old.pt", PUBLISHED | OTHERS)
    assert_same_translations(translate(path), expected)
    ignored = set(re.findall(r"ignoring the checkpoint's --(\S+)", caplog.text))
    assert ignored == {n.replace("_", "-") for n in (*OTHERS, "ddp_backend", "print_alignment")}


def test_interactive(toy, translate, old, expected):
    flags = f"{PLACEMENT} --input {toy.folder / 'test.src'} --buffer-size 11 --batch-size 11"
    assert_same_translations(translate(old, flags, command="interactive"), expected)


def test_validate(toy, task, modern, old, caplog, monkeypatch):
    monkeypatch.setattr("fairseq_cli.validate.reset_logging", lambda: None)
    caplog.set_level(logging.INFO)
    for path in (modern, old):
        toy.run("validate", f"{toy.data} {task} --path {path} --batch-size 16 --num-workers 0")
    first, second = re.findall(r"valid.*?\| loss (\S+)", caplog.text)
    assert first == second


def test_finetuning(toy, task, modern, old, tmp_path):
    flags = f"{task} {PIPELINE} --finetune-from-model"
    runs = [load(toy.train(tmp_path / p.stem, f"{flags} {p}", 1))["model"] for p in (old, modern)]
    torch.testing.assert_close(*({k: v for k, v in r.items() if "_float" not in k} for r in runs))


@pytest.mark.parametrize("flags", [["--to", "plain"], ["--balance", "4,4"]])
def test_convert_writes_what_fairseq_reads_unaided(
    translate, old, expected, tmp_path, flags, caplog
):
    new = tmp_path / "new.pt"
    assert main(["convert", str(old), str(new), *flags]) == 0
    assert_same_translations(translate(new), expected)
    assert "ignoring" not in caplog.text


def test_an_ordinary_model_of_that_time(toy, task, translate, tmp_path):
    saved = load(path := toy.train(tmp_path, f"{task} {ORDINARY}", 1))
    args = Namespace(**vars(saved.pop("cfg")["model"]) | {"ddp_backend": "simple"})
    torch.save(saved | {"args": args}, tmp_path / "old.pt")
    assert_same_translations(translate(tmp_path / "old.pt"), translate(path))
