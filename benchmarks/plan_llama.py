"""Time ``pipe-adapter plan`` on the configurations of two Llama-sized models.

    python benchmarks/plan_llama.py [--show]

Each plan is a command of its own, so its time and memory include importing torch and transformers.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

COMMON = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
NAMES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SIZES = {"8B": (32, 4096, 14336, 32), "70B": (80, 8192, 28672, 64)}
CASES = [
    ("8B", "--input 32x4096 --memory 40GiB"),
    ("8B", "--input 8x8192 --memory 16GiB --schedule inference"),
    ("70B", "--input 128x4096 --memory 80GiB"),
    ("70B", "--input 128x4096 --memory 80GiB --stages 16"),
    ("70B", "--input 8x8192 --memory 80GiB --schedule inference"),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--show", action="store_true", help="print each plan too")
    args = parser.parse_args()
    for model, flags in CASES:
        with tempfile.TemporaryDirectory() as folder:
            config = COMMON | dict(zip(NAMES, SIZES[model], strict=True))
            Path(folder, "config.json").write_text(json.dumps(config))
            command = [sys.executable, "-m", "pipe_adapter", "plan", folder, *flags.split()]
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
                output = process.stdout.read()
                _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - start
        if status:
            sys.exit(f"{model} {flags} failed.")
        print(
            f"{model:3} {flags:52} {output.split(',')[0]:12} {seconds:5.1f} s, processor "
            f"{usage.ru_utime + usage.ru_stime:5.1f} s, {usage.ru_maxrss * 1024 / 1e6:4.0f} MB",
            flush=True,
        )
        if args.show:
            print(output)


if __name__ == "__main__":
    main()
