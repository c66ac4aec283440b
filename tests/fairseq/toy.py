"""A tiny translation task, and fairseq's commands run on it in this process."""

import io
import os
import random
import shlex
import sys
from contextlib import redirect_stdout
from functools import cached_property
from importlib import import_module
from unittest import mock

import torch

SIZES = (
    "--encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 24 --decoder-embed-dim 24 "
    "--encoder-ffn-embed-dim 32 --decoder-ffn-embed-dim 32 --dropout 0"
)
ORDINARY = "--arch transformer_iwslt_de_en"
TRAINING = (
    "--optimizer adam --lr 3e-3 --lr-scheduler inverse_sqrt --warmup-updates 3 --clip-norm 1 "
    "--batch-size 16 --num-workers 0 --no-epoch-checkpoints --cpu"
)
SHARED = "--share-all-embeddings --encoder-normalize-before --decoder-normalize-before"


def pipeline(balance="[3,5]", chunks=2):
    return (
        "--arch transformer_iwslt_de_en_pipeline_parallel --pipeline-model-parallel "
        f"--pipeline-balance {balance} --pipeline-chunks {chunks}"
    )


class Toy:
    def __init__(self, folder):
        self.folder, self.data = folder, folder / "bin"
        draw = random.Random(0)
        for split, size in {"train": 96, "valid": 11, "test": 11}.items():
            rows = [
                [f"w{draw.randrange(9)}" for _ in range(draw.randint(2, 6))] for _ in range(size)
            ]
            (folder / f"{split}.src").write_text("".join(" ".join(r) + "\n" for r in rows))
            (folder / f"{split}.tgt").write_text("".join(" ".join(r[::-1]) + "\n" for r in rows))
        splits = " ".join(f"--{s}pref {folder / s}" for s in ("train", "valid", "test"))
        self.run("preprocess", f"-s src -t tgt --joined-dictionary --destdir {self.data} {splits}")
        self._trained = {}

    def run(self, command, flags):
        """Run ``fairseq-<command>``, and return what it printed."""
        main = import_module(f"fairseq_cli.{command}").cli_main
        vars(import_module("fairseq.checkpoint_utils").save_checkpoint).pop("best", None)
        with (
            mock.patch.object(sys, "argv", [command, *shlex.split(flags)]),
            mock.patch.dict(os.environ),
            redirect_stdout(io.StringIO()) as output,
        ):
            main()
        return output.getvalue()

    def train(self, folder, flags, updates):
        common = f"{self.data} {SIZES} {TRAINING} --save-dir {folder} --max-update {updates}"
        self.run("train", f"{common} {flags}")
        return folder / "checkpoint_last.pt"

    def trained(self, flags, updates):
        """As ``train``, but once for all tests, which must leave the file alone."""
        if (flags, updates) not in self._trained:
            folder = self.folder / f"run{len(self._trained)}"
            self._trained[flags, updates] = self.train(folder, flags, updates)
        return self._trained[flags, updates]

    def translate(self, path, flags="", command="generate"):
        """Each sentence's best hypothesis, and its score."""
        common = f"{self.data} --path {path} --beam 2 --max-len-b 7 --num-workers 0 --cpu"
        return hypotheses(self.run(command, f"{common} {flags}").splitlines())

    def parse(self, flags):
        options = import_module("fairseq.options")
        words = shlex.split(f"{self.data} {SIZES} {flags}")
        return options.parse_args_and_arch(options.get_training_parser(), words)

    def build(self, flags):
        return import_module("fairseq.models").build_model(self.parse(flags), self.task)

    @cached_property
    def task(self):
        to_config = import_module("fairseq.dataclass.utils").convert_namespace_to_omegaconf
        return import_module("fairseq.tasks").setup_task(to_config(self.parse(ORDINARY)).task)

    @cached_property
    def batch(self):
        """Eleven sentences of different lengths."""
        self.task.load_dataset("valid")
        dataset = self.task.dataset("valid")
        batch = dataset.collater([dataset[i] for i in range(len(dataset))])
        assert all((batch["net_input"][k] == 1).any() for k in ("src_tokens", "prev_output_tokens"))
        return batch

    def loss(self, model):
        criterion = import_module("fairseq.criterions.cross_entropy").CrossEntropyCriterion
        return criterion(self.task, sentence_avg=False)(model, self.batch)[0]

    def search(self, *models):
        generator = import_module("fairseq.sequence_generator").SequenceGenerator
        found = generator(models, self.task.tgt_dict, beam_size=3, max_len_b=5).generate(
            models, self.batch
        )
        return {
            (row, rank): (beam["tokens"].tolist(), beam["score"].item())
            for row, beams in enumerate(found)
            for rank, beam in enumerate(beams)
        }


def hypotheses(lines):
    rows = [line[2:].split("\t") for line in lines if line.startswith("H-")]
    return {int(number): (text, float(score)) for number, score, text in rows}


def load(path):
    return torch.load(path, weights_only=False)


def assert_same_translations(actual, expected):
    assert len(expected) >= 11
    assert {k: text for k, (text, _) in actual.items()} == {k: t for k, (t, _) in expected.items()}
    scores = ({k: score for k, (_, score) in side.items()} for side in (actual, expected))
    torch.testing.assert_close(*scores, rtol=0, atol=1e-4)
