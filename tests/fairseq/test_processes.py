"""What only a process of its own can show."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fairseq.toy import SIZES, TRAINING, assert_same_translations, hypotheses, load, pipeline

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("fairseq")]

EXAMPLE = Path(__file__).parents[2] / "examples" / "fairseq_reverse.py"

WITHOUT_FAIRSCALE = """
import sys, threading
from importlib.machinery import PathFinder

class Hiding(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name == "fairscale" else super().find_spec(name, path, target)

sys.meta_path[sys.meta_path.index(PathFinder)] = Hiding

import pipe_adapter
pipe_adapter.install()

import torch
from fairseq_cli import train
from fairseq.models.transformer import TransformerModel

train.cli_main()
hub = TransformerModel.from_pretrained(".", "checkpoints/checkpoint_last.pt", sys.argv[1])
assert type(hub.models[0]).__name__ == "PipelineParallelTransformerModel"
print("translated", len(hub.translate(["w1 w2", "w3", "w4 w5 w6"], max_len_b=5)))
assert sys.modules["fairscale"].__spec__.origin == "pipe-adapter shim"
assert not torch.distributed.rpc.api._is_current_rpc_agent_set()
"""

# Without the fix this ends in SIGABRT: the thread is almost always inside a call to torch.
BUSY_AT_EXIT = """
import pipe_adapter
pipe_adapter.install()

import torch
from fairseq.data.iterators import BufferedIterator

class Batches:
    def __len__(self):
        return 10**6

    def __iter__(self):
        while True:
            yield [torch.ones(8).add(1) for _ in range(20000)]

waiting_for_room = next(BufferedIterator(1, range(100)))
next(BufferedIterator(10, Batches()))
"""


def python(*words, folder):
    environment = {k: v for k, v in os.environ.items() if k != "PIPE_ADAPTER_CPU"}
    done = subprocess.run(
        [sys.executable, *words], cwd=folder, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def test_a_program_of_ones_own_without_fairscale(toy, tmp_path):
    flags = shlex.split(f"{toy.data} {SIZES} {TRAINING} {pipeline()} --max-update 2")
    assert "translated 3" in python("-c", WITHOUT_FAIRSCALE, *flags, folder=tmp_path)
    saved = load(tmp_path / "checkpoints" / "checkpoint_last.pt")
    assert "model.partitions.1.7.embed_tokens" in saved["model"]


def test_hydra_with_the_pipeline_under_distributed_training(toy, tmp_path):
    sizes = re.findall(r"--(\S+) (\S+)", SIZES)
    config = {
        "common": {"cpu": True},
        "task": {"_name": "translation", "data": str(toy.data)},
        "model": {
            "_name": "transformer_iwslt_de_en_pipeline_parallel",
            **{name.replace("-", "_"): int(size) for name, size in sizes},
        },
        "distributed_training": {
            "pipeline_model_parallel": True,
            "pipeline_balance": "[3,5]",
            "pipeline_devices": "[0,1]",
            "pipeline_chunks": 2,
        },
        "dataset": {"batch_size": 16, "num_workers": 0},
        "criterion": {"_name": "cross_entropy"},
        "optimizer": {"_name": "adam"},
        "lr_scheduler": {"_name": "fixed"},
        "optimization": {"max_update": 2, "lr": [0.001]},
        "checkpoint": {"save_dir": str(tmp_path)},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(config))
    flags = ["--config-dir", str(tmp_path), "--config-name", "job"]
    python("-m", "pipe_adapter", "run", "-m", "fairseq_cli.hydra_train", *flags, folder=tmp_path)
    path = tmp_path / "checkpoint_last.pt"
    assert "model.partitions.1.7.embed_tokens" in load(path)["model"]
    assert len(toy.translate(path)) == 11


def test_a_verified_dry_run_translates_as_usual(toy, tmp_path):
    path = toy.trained(pipeline(), 2)
    flags = f"{toy.data} --path {path} --beam 2 --max-len-b 7 --num-workers 0 --pipeline-chunks 2"
    command = f"-m pipe_adapter run --cpu --verify -m fairseq_cli.generate {flags}"
    lines = python(*command.split(), folder=tmp_path).splitlines()
    assert_same_translations(hypotheses(lines), toy.translate(path))


def test_exit_in_the_middle_of_an_epoch(tmp_path):
    python("-c", BUSY_AT_EXIT, folder=tmp_path)


def test_the_example_learns_to_reverse(tmp_path):
    piped, ordinary = re.findall(r"BLEU ([\d.]+)", python(EXAMPLE, folder=tmp_path))
    assert float(piped) > 90
    assert piped == ordinary
