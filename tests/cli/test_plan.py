import argparse
import inspect
import json
import re
import sys

import pytest
import torch

from pipe_adapter import plan
from pipe_adapter._utils import torch_compat
from pipe_adapter.cli.main import main
from pipe_adapter.cli.plan import add_arguments
from tests.planning.marks import needs_plan
from tests.planning.quantized import held_bytes, load_quantized, save_model, with_lora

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

class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x, mask=1):
        return self.b(self.a(x) * mask)

class NeedsValues(nn.Linear):
    def forward(self, x):
        return x * [1][int(x.sum().item() > 0)]

def needs_values():
    return nn.Sequential(NeedsValues(4, 4))

def time_first():
    return nn.Sequential(nn.TransformerEncoderLayer(4, 1, 4))
"""
USUAL = "planned_model:build --input 8x4:int64"
MASKED = "planned_model:Masked --input 8x4 --blocks a,b --stages 2"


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
def test_a_files_extension_may_be_in_capitals(run, tmp_path):
    (tmp_path / "COPY.PY").write_text(SOURCE)
    assert run("COPY.PY:build --input 8x4:int64 --stages 2")[:2] == run(f"{USUAL} --stages 2")[:2]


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
        "dtypes",
    ]
    assert (report["version"], report["time_unit"]) == (1, "flops")
    ours, theirs = report["plan"], report["yours"]
    assert " ".join(ours) == (
        "balance chunks checkpoint batch_dim schedule step idle stages devices device_map "
        "workspaces offload host_memory pinned_memory"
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
        ({"quantization_config": {"load_in_4bit": True}}, "--lora 16"),
        ({"quantization_config": {"load_in_4bit": "false"}}, "must be true or false"),
        ({"hidden_size": "32"}, "hidden_size"),
        ({"model_type": None}, "has no model_type"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "is never run"),
    ],
)
def test_bad_configuration(run, tmp_path, changes, message):
    folder_of(tmp_path, **changes)
    status, _, error = run("model --input 4x16 --stages 2")
    assert status == 2
    assert message in error
    assert_advises_only_flags(error)


@needs_plan
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_configuration_that_windows_saved(run, tmp_path, encoding):
    folder_of(tmp_path)
    text = (tmp_path / "model" / "config.json").read_text()
    (tmp_path / "copy.json").write_text(text, encoding=encoding)
    assert run("copy.json --input 4x16 --stages 2") == run("model --input 4x16 --stages 2")


@needs_plan
@pytest.mark.parametrize(
    ("top", "text", "vision", "expected"),
    [
        (None, "bfloat16", None, "bfloat16"),
        (None, None, "float16", "float16"),
        (None, "bfloat16", "float32", "bfloat16"),
        ("float32", "bfloat16", None, "float32"),
        (None, None, None, "float32"),
    ],
)
@pytest.mark.parametrize("key", ["dtype", "torch_dtype"])
def test_the_dtype_may_be_in_any_part_of_the_configuration(
    run, tmp_path, key, top, text, vision, expected
):
    sizes = {"hidden_size": 32, "intermediate_size": 64}
    language = sizes | {"num_hidden_layers": 1, "vocab_size": 100, key: text}
    parts = {"text_config": language, "vision_config": sizes | {"depth": 1, key: vision}}
    config = {"model_type": "qwen3_vl", "architectures": ["Qwen3VLForConditionalGeneration"]}
    (tmp_path / "config.json").write_text(json.dumps(config | parts | {key: top}))
    pytest.importorskip("transformers.models.qwen3_vl")
    report = json.loads(run("config.json --input 1x8 --stages 1 --json")[1])
    count = report["plan"]["stages"][0]["parameter_count"]
    size = sum(layer["parameters"] for layer in report["layers"])
    assert (report["dtypes"], size) == ([expected], count * getattr(torch, expected).itemsize)


@needs_plan
def test_weights_that_transformers_keeps_in_float32(run, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=1)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    real = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "t5", dtype=torch.float16)
    report = json.loads(run("t5 --input 2x8 --stages 1 --dtype float16 --json")[1])
    assert report["dtypes"] == ["float16", "float32"]
    size = report["plan"]["stages"][0]["memory"]["parameters"]
    assert size == sum(weight.nbytes for weight in real.parameters())


@needs_plan
@pytest.mark.parametrize("name", ["4bit", "4bit-double", "8bit"])
def test_quantized_weights_with_lora(run, tmp_path, name):
    real = load_quantized(save_model(tmp_path / "plain"), name)
    real.save_pretrained(tmp_path / "quantized")
    real = with_lora(real, rank=4, targets=["q_proj", "v_proj"])
    flags = "--input 2x16 --stages 1 --lora 4 --lora-targets q_proj,v_proj --json"
    for model in (f"plain --quantization {name}", "quantized"):
        report = json.loads(run(f"{model} {flags}")[1])
        memory = report["plan"]["stages"][0]["memory"]
        assert report["dtypes"] == [f"{name[0]}-bit", "bfloat16", "float32"]
        assert memory["parameters"] == pytest.approx(held_bytes(real), abs=64)  # Rotary buffers.
        assert memory["gradients"] == sum(p.nbytes for p in real.parameters() if p.requires_grad)
    assert "bfloat16 weights" in run("quantized --input 2x16 --stages 1 --dtype bfloat16")[1]


@needs_plan
@pytest.mark.parametrize("flags", ["", "--measure"])
def test_a_sequential_with_lora_is_planned_for_pipe(run, flags):
    pytest.importorskip("peft")
    line = f"{USUAL} --stages 2 --chunks 2 --quantization 8bit --lora 2 {flags}"
    assert run(line)[1].splitlines()[-1].startswith("Pipe(module")
    layer = json.loads(run(f"{line} --json")[1])["layers"][1]
    adapter, frozen = 2 * (2 * 8) * 4, 8 * 8 + 2 * 8 * 4
    assert (layer["parameters"], layer["gradients"]) == (frozen + adapter, adapter)


@needs_plan
def test_whole_inputs_named_blocks_and_the_workspace(run):
    line = "planned_model:Masked --input 8x4 --whole-input mask=1x4 --blocks a,b --stages 2"
    status, output, _ = run(f"{line} --chunks 4 --cublas-workspace 1MiB")
    assert status == 0
    assert "Each temp includes 4.00 MiB for cuBLAS's workspaces." in output
    assert output.endswith("blocks=['a', 'b'])\n")


@needs_plan
@pytest.mark.filterwarnings("default")
def test_a_warning_advises_a_flag(run):
    status, _, error = run("planned_model:time_first --input 4x4x4 --stages 1 --chunks 2")
    assert status == 0
    assert "pass --batch-dim 1" in error


def assert_advises_only_flags(error):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    assert set(re.findall(r"--[a-z-]+", error)) <= set(
        re.findall(r"--[a-z-]+", parser.format_help())
    )
    keywords = "|".join([*inspect.signature(plan).parameters, "balance", "batch_dim", "token"])
    assert not re.search(rf"\b({keywords})=|trust_remote_code|Chunk|\b(plan|find_blocks)\(", error)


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
        ("planned_model:Masked --input 8x4 --stages 2", "for example --blocks a,b."),
        ("planned_model:Masked --input 8x4 --stages 2 --blocks ,", "Leave --blocks out"),
        (f"{MASKED} --input mask=3x4", "--whole-input"),
        (f"{MASKED} --batch-dim 2 --input mask=8x4x8", "which --batch-dim sets"),
        (f"{MASKED} --whole-input 1x4", "has no name"),
        (f"{MASKED} --schedule zero_bubble", "Use --schedule 1f1b"),
        (f"{USUAL} --stages 4 --schedule interleaved", "or --schedule 1f1b"),
        (f"{USUAL} --balance 0,6", "--balance 2,2"),
        (f"{USUAL} --balance 3,5", "for example --balance 3,3."),
        ("planned_model:needs_values --input 8x4 --stages 1", "pass --measure to"),
        ("planned_model:needs_values --input 8x4 --stages 1 --measure", "plan from Python"),
        ("planned_model:build --input input=8x4:int64 --stages 2", "with no name"),
        (f"{USUAL} --stages 2 --lora 0", "a rank of 1 or more"),
        (f"{USUAL} --stages 2 --lora-targets a", "--lora 16"),
        (f"{USUAL} --stages 2 --cublas-workspace some", "no size for cuBLAS's workspace"),
    ],
)
def test_bad_input(run, line, message):
    status, output, error = run(line)
    assert (status, output) == (2, "")
    assert message in error
    assert_advises_only_flags(error)
