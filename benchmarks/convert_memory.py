"""Measure the memory that ``pipe-adapter convert`` allocates for a large checkpoint (Linux).

    python benchmarks/convert_memory.py [--gigabytes 2]

The figure is the peak of the process's anonymous memory, sampled every 2 ms, less that of a process
that only imports torch. Pages of a mapped file are left out, since the kernel can drop them.
"""

import argparse
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn

WIDTH = 4096
LOAD_AND_SAVE = "import sys, torch; torch.save(torch.load(sys.argv[1]), sys.argv[2])"


def write_checkpoint(path: Path, gigabytes: float) -> None:
    """Save a model with torch's Pipe's keys, with its first and last weights tied."""
    count = max(2, round(gigabytes * 1e9 / (4 * WIDTH**2))) + 1
    layers = [nn.utils.skip_init(nn.Linear, WIDTH, WIDTH) for _ in range(count)]
    layers[-1].weight = layers[0].weight
    stages = nn.ModuleList([nn.Sequential(*layers[:1]), nn.Sequential(*layers[1:])])
    state = nn.ModuleDict({"partitions": stages}).state_dict()
    for tensor in state.values():
        tensor.fill_(1)
    torch.save({"model": state, "epoch": 3}, path)


def peak_megabytes(*arguments: str | Path) -> float:
    peak = 0
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as child:
        while child.poll() is None:
            status = Path(f"/proc/{child.pid}/status").read_text()
            if found := re.search(r"RssAnon:\s+(\d+) kB", status):
                peak = max(peak, int(found[1]))
            time.sleep(0.002)
    if child.returncode:
        sys.exit(f"{child.args} failed")
    return peak * 1024 / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    gigabytes = parser.parse_args().gigabytes
    convert = ["-m", "pipe_adapter", "convert", "--force"]
    with tempfile.TemporaryDirectory() as folder:
        old, new, safe = (Path(folder, name) for name in ("old.pt", "new.pt", "new.safetensors"))
        write_checkpoint(old, gigabytes)
        print(f"torch {torch.__version__}, a checkpoint of {old.stat().st_size / 1e9:.2f} GB")
        baseline = peak_megabytes("-c", "import torch")
        for name, arguments in {
            "torch.load, then torch.save": ["-c", LOAD_AND_SAVE, old, new],
            "convert .pt to .pt": [*convert, old, new],
            "convert .pt to .safetensors": [*convert, old, safe],
            "convert .safetensors to .pt": [*convert, safe, new],
        }.items():
            print(f"{name:30}{peak_megabytes(*arguments) - baseline:6.0f} MB", flush=True)


if __name__ == "__main__":
    main()
