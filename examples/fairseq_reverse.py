"""Teach fairseq's pipeline transformer to reverse sentences, from fairseq's own command line.

    python examples/fairseq_reverse.py [FOLDER]

It makes the data, trains on two stages, translates, converts the checkpoint for the ordinary
transformer, and translates again with that. It needs fairseq, and uses the CPU unless there are
two GPUs. The files stay in FOLDER if you name one.
"""

import argparse
import random
import re
import shlex
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import torch

PREPROCESS = """fairseq-preprocess -s src -t tgt --joined-dictionary --destdir bin
    --trainpref train --validpref valid --testpref test"""

TRAIN = """fairseq-train bin --arch transformer_iwslt_de_en_pipeline_parallel
    --pipeline-model-parallel --pipeline-balance [4,4] --pipeline-devices [0,1] --pipeline-chunks 2
    --encoder-layers 2 --decoder-layers 2 --encoder-embed-dim 64 --decoder-embed-dim 64
    --encoder-ffn-embed-dim 128 --decoder-ffn-embed-dim 128 --dropout 0
    --optimizer adam --lr 2e-3 --lr-scheduler inverse_sqrt --warmup-updates 50 --clip-norm 1
    --batch-size 32 --max-epoch 4 --no-epoch-checkpoints --distributed-world-size 1"""

TRANSLATE = "fairseq-generate bin --beam 2 --max-len-b 12 --path"


def write_data(folder):
    draw = random.Random(0)
    for split, size in {"train": 4000, "valid": 100, "test": 100}.items():
        lines = [[f"w{draw.randrange(20)}" for _ in range(draw.randint(4, 8))] for _ in range(size)]
        (folder / f"{split}.src").write_text("".join(" ".join(w) + "\n" for w in lines))
        (folder / f"{split}.tgt").write_text("".join(" ".join(w[::-1]) + "\n" for w in lines))


def pipe_adapter(command, folder):
    words = shlex.split(command)
    print("$ pipe-adapter", *words, flush=True)
    done = subprocess.run(
        [sys.executable, "-m", "pipe_adapter", *words], cwd=folder, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return done.stdout


def report(output):
    bleu = re.search(r"BLEU4 = ([\d.]+)", output)[1]
    source, translation = (re.search(rf"^{kind}-0\t.*?(w.*)", output, re.M)[1] for kind in "SH")
    print(f"  {source} -> {translation}\n  BLEU {bleu}")


def main(folder):
    run = "run" if torch.cuda.device_count() > 1 else "run --cpu"
    last = "checkpoints/checkpoint_last.pt"
    write_data(folder)
    pipe_adapter(f"{run} {PREPROCESS}", folder)
    log = pipe_adapter(f"{run} {TRAIN}", folder)
    for epoch, loss in re.findall(r"epoch (\d+) \| valid on .*? loss ([\d.]+)", log):
        print(f"  epoch {int(epoch)}: validation loss {loss}")
    pipeline = "--pipeline-model-parallel --pipeline-chunks 2"
    report(pipe_adapter(f"{run} {TRANSLATE} {last} {pipeline}", folder))
    pipe_adapter(f"convert {last} ordinary.pt --to plain --force", folder)
    report(pipe_adapter(f"{run} {TRANSLATE} ordinary.pt", folder))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, help="a new folder to keep the files in")
    folder = parser.parse_args().folder
    if find_spec("fairseq") is None:
        parser.error("this example needs fairseq. See docs/fairseq.md for how to install it.")
    if folder is None:
        with tempfile.TemporaryDirectory() as scratch:
            main(Path(scratch))
    elif folder.exists():
        parser.error(f"{folder} exists. Name a new folder.")
    else:
        folder.mkdir(parents=True)
        main(folder)
