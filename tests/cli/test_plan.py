import json
import sys

import pytest
import torch

from pipe_adapter import plan
from pipe_adapter._utils import torch_compat
from pipe_adapter.cli.main import main
from tests.planning.marks import needs_plan

SOURCE = """
from collections import OrderedDict
from torch import nn

def build():
    print("building")
    layers = [nn.Embedding(50, 8), *(nn.Linear(8, 8) for _ in range(4)), nn.Linear(8, 50)]
    return nn.Sequential(OrderedDict(zip(["$\\\\embed$", *"abcd", "head"], layers)))

def huge():
    return nn.Sequential(*(nn.Linear(2**20, 2**20) for _ in range(2))).bfloat16()

def broken():
    raise KeyError("width")

def linear():
    return nn.Linear(2, 2)
"""
USUAL = "planned_model:build --input 8x4:int64"


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "planned_model.py").write_text(SOURCE)
    monkeypatch.chdir(tmp_path)

    def run(line):
        status = main(["plan", *line.split()])
        return status, *capsys.readouterr()

    yield run
    sys.modules.pop("planned_model", None)


def test_old_torch_is_named(run, monkeypatch):
    monkeypatch.setattr(torch_compat, "TORCH_VERSION", min(torch_compat.TORCH_VERSION, (2, 2)))
    status, _, error = run(f"{USUAL} --stages 2")
    assert status == 2
    assert "needs torch 2.3 or later" in error


@needs_plan
def test_it_prints_what_plan_prints(run):
    status, output, _ = run(f"{USUAL} --stages 2 --memory 1MiB --schedule gpipe --optimizer sgd")
    model, tokens = sys.modules["planned_model"].build(), torch.zeros(8, 4).long()
    expected = plan(model, tokens, stages=2, memory_limit=2**20, schedule="gpipe", optimizer="sgd")
    assert (status, output) == (0, f"{expected}\n")


@needs_plan
def test_a_file_is_built_on_the_meta_device(run):
    status, output, _ = run("planned_model.py:huge --input 2x1048576 --stages 2 --json")
    assert status == 0
    first = json.loads(output)["layers"][0]
    assert (first["parameters"], first["saved"]) == (2 * (2**40 + 2**20), 2 * 2**20)


@needs_plan
def test_the_json_format(run):
    report = json.loads(run(f"{USUAL} --balance 1,5 --chunks 4 --json")[1])
    assert list(report) == [
        "version",
        "time_unit",
        "plan",
        "yours",
        "layers",
        "alternatives",
        "best",
    ]
    assert (report["version"], report["time_unit"]) == (1, "flops")
    ours, theirs = report["plan"], report["yours"]
    assert (
        " ".join(ours)
        == "balance chunks checkpoint batch_dim schedule step idle stages devices device_map"
    )
    stage = ours["stages"][0]
    assert " ".join(stage) == "layers checkpoint parameter_count memory limit time fits"
    assert (
        " ".join(stage["memory"]) == "peak parameters gradients optimizer activations temporaries"
    )
    assert " ".join(report["layers"][0]) == (
        "name type parameters gradients optimizer saved temporaries crossing flops"
    )
    assert (ours["balance"], theirs["balance"], theirs["chunks"]) == ([5, 1], [1, 5], 4)
    assert theirs["step"] > ours["step"]


@needs_plan
@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        ("--balance 5,1", "is as fast as the planned one"),
        ("--balance 3,3", "times as long a step as [5, 1]"),
        ("--balance 1,5 --memory 1MiB,14KiB", "does not fit; [5, 1] does"),
    ],
)
def test_the_users_balance_is_judged(run, flags, verdict):
    assert verdict in run(f"{USUAL} {flags}")[1].splitlines()[-1]


@needs_plan
def test_autocast_batch_dim_and_measure(run):
    flags = "--stages 2 --chunks 2 --autocast bfloat16 --batch-dim 1 --measure --json"
    report = json.loads(run(f"{USUAL} {flags}")[1])
    assert (report["time_unit"], report["plan"]["batch_dim"]) == ("seconds", 1)
    assert report["layers"][1]["crossing"] == 8 * 2 * 8 * 2


@needs_plan
def test_the_picture(run, tmp_path):
    matplotlib = pytest.importorskip("matplotlib")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        assert run(f"{USUAL} --balance 3,3 --memory 1MiB --plot plan.svg")[0] == 0
    picture = (tmp_path / "plan.svg").read_text(encoding="utf-8")
    for text in ("Planned: 8 micro-batches", "Yours:", r"0: $\embed$..d", ">limit<"):
        assert text in picture


def folder_of(tmp_path, **changes):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = {"model_type": "llama", "num_hidden_layers": 4, "vocab_size": 100, "dtype": "bfloat16"}
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "config.json").write_text(json.dumps(config | sizes | changes))


@needs_plan
def test_a_folder_needs_only_its_configuration(run, tmp_path):
    folder_of(tmp_path)
    status, output, _ = run("model --input 4x16 --memory 300KiB")
    assert status == 0
    assert output.splitlines()[-1].startswith("apply_pipeline(model, balance=[2, 2], chunks=4")
    flags = "--input input_ids=4x16 --stages 1 --schedule inference --dtype float32 --json"
    (stage,) = json.loads(run(f"model {flags}")[1])["plan"]["stages"]
    assert stage["memory"]["activations"] == 4 * 2 * (4 * 16 * 32) * 4


@needs_plan
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 10**9}, "at most 4096 layers"),
        ({"model_type": "unheard_of"}, "unheard_of"),
        ({"quantization_config": {"quant_method": "awq"}}, "Pass --dtype"),
    ],
)
def test_bad_configuration(run, tmp_path, changes, message):
    folder_of(tmp_path, **changes)
    status, _, error = run("model --input 4x16 --stages 2")
    assert status == 2
    assert message in error


@needs_plan
@pytest.mark.parametrize(
    ("line", "message"),
    [
        (USUAL, "--stages 4"),
        (f"{USUAL} --stages 1000000000", "between 1 and 6 stages"),
        (f"{USUAL} --balance 2,2,2 --schedule interleaved", "an even number of stages"),
        ("planned_model:build --input 2000000000x4:int64 --stages 2 --chunks 1000000000", "4096"),
        (f"{USUAL} --stages 9", "between 1 and 6 stages"),
        (f"{USUAL} --stages 3 --balance 3,3", "--balance has 2 stage(s), but --stages is 3"),
        (f"{USUAL} --balance 3,4", "covers 7 layers, but the module has 6"),
        (f"{USUAL} --stages 2 --memory lots", "'lots' is no memory limit"),
        (f"{USUAL} --stages 2 --memory 1KiB", "does not fit"),
        (f"{USUAL} --stages 2 --plot planned_model.py", "must end in one of .png"),
        (f"{USUAL} --stages 2 --plot nowhere/plan.png", "there is no folder nowhere"),
        ("planned_model:build --input 8x --stages 2", "'8x' is no shape"),
        ("planned_model:build --input 8x4:tensor --stages 2", "names no dtype"),
        ("planned_model:huge --input 8x4 --stages 2", "Layer '0' (Linear) cannot run"),
        ("planned_model --input 8 --stages 2", "Write MODULE:NAME"),
        ("no_such_model:build --input 8 --stages 2", "No module named 'no_such_model'"),
        ("planned_model:make --input 8 --stages 2", "planned_model has no 'make'"),
        ("planned_model:broken --input 8 --stages 2", "raised KeyError: 'width'"),
        ("planned_model:linear --input 8 --stages 2", "no ModuleList or Sequential"),
    ],
)
def test_bad_input(run, line, message):
    status, output, error = run(line)
    assert (status, output) == (2, "")
    assert message in error
