"""What ``apply_pipeline`` costs the host. For what it gains, see tests/simgpu/llama.py.

python benchmarks/any_model.py            # a tiny Llama, where the host's work is all
python benchmarks/any_model.py --profile  # also on simulated GPUs; run it from a checkout's root
"""

import argparse
import copy
import cProfile
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import pipe_adapter
from pipe_adapter import apply_pipeline, train_step

STAGES, CHUNKS = 4, 8


def llama(blocks: int) -> Any:
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **sizes))


def call(model: Any, ids: torch.Tensor) -> None:
    model(ids, labels=ids).loss.backward()


def step(model: Any, ids: torch.Tensor) -> None:
    train_step(model, ids, labels=ids)


def overhead(blocks: int, repeats: int) -> None:
    """Against the plain model on the same micro-batches. Stages take turns, so none is hidden."""
    torch.set_num_threads(1)
    plain, ids = llama(blocks), torch.randint(64, (CHUNKS, 8))
    balance = [blocks // STAGES] * STAGES
    model = apply_pipeline(copy.deepcopy(plain), balance, devices=["cpu"] * STAGES, chunks=CHUNKS)
    runs = {
        "plain, one graph": lambda: sum(
            plain(r, labels=r).loss for r in ids.chunk(CHUNKS)
        ).backward(),
        "call": lambda: call(model, ids),
        "plain, accumulating": lambda: [call(plain, rows) for rows in ids.chunk(CHUNKS)],
        "train_step": lambda: step(model, ids),
    }
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(repeats + 1):
        for name, run in runs.items():
            start = time.process_time()
            run()
            times[name].append(time.process_time() - start)
    for name, base in (("call", "plain, one graph"), ("train_step", "plain, accumulating")):
        # A virtual machine's speed drifts, so each time is held against the one just before it.
        pairs = list(zip(times[name], times[base], strict=True))[1:]
        added = [1e3 * (ours - plain) / (blocks * CHUNKS) for ours, plain in pairs]
        low, middle, high = statistics.quantiles(added, n=4)
        ratio = statistics.median(ours / plain for ours, plain in pairs)
        print(
            f"{name:10} {middle:.3f} ms a block and micro-batch (quartiles {low:.3f} and "
            f"{high:.3f}), {ratio:.2f}x plain"
        )


def profile(blocks: int, repeats: int) -> None:
    """The package's own Python in a forward, with stages on the CPU and on simulated GPUs."""
    sys.path.insert(0, ".")
    from tests import simgpu

    simgpu.install()
    package = str(Path(pipe_adapter.__file__).parent)
    for devices in ([f"cpu:{stage}" for stage in range(STAGES)], simgpu.DEVICES):
        model = llama(blocks)
        apply_pipeline(model, [blocks // STAGES] * STAGES, devices=devices, chunks=CHUNKS)
        ids = torch.randint(64, (CHUNKS, 8)).to(model.device)
        model(ids, labels=ids, use_cache=False)
        profiler = cProfile.Profile(time.thread_time)
        # The profiler sees one thread, and under these hooks all micro-batches run in it.
        with torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach):
            for _ in range(repeats):
                profiler.runcall(model, ids, labels=ids, use_cache=False)
        own = [e for e in profiler.getstats() if package in getattr(e.code, "co_filename", "")]
        runs = blocks * CHUNKS * repeats
        print(
            f"{model.device.type}: {sum(e.callcount for e in own) / runs:.0f} calls and "
            f"{1e3 * sum(e.inlinetime for e in own) / runs:.2f} ms of processor time, under the "
            "profiler, for each block and micro-batch"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--profile", action="store_true")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    (profile if options.profile else overhead)(32, options.repeats)
