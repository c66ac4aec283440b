"""What ``apply_pipeline`` costs the host, and what it gains on simulated GPUs.

python benchmarks/any_model.py              # a tiny Llama, where the host's work is all
python benchmarks/any_model.py --simulated  # from a checkout's root
"""

import argparse
import copy
import statistics
import sys
import time
from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from pipe_adapter import apply_pipeline, train_step

STAGES, CHUNKS, TOKENS = 4, 8, 8


def llama(blocks: int) -> Any:
    sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=blocks, **sizes))


def call(model: Any, ids: torch.Tensor) -> None:
    model(ids, labels=ids).loss.backward()


def step(model: Any, ids: torch.Tensor) -> None:
    train_step(model, ids, labels=ids)


def generate(model: Any, ids: torch.Tensor) -> None:
    mask = torch.ones_like(ids)
    model.generate(ids, attention_mask=mask, min_new_tokens=TOKENS, max_new_tokens=TOKENS)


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


def simulated() -> None:
    """A block costs 1 a row in forward and 2 in backward, and a copy 0.02."""
    sys.path.insert(0, ".")
    from tests import simgpu

    simgpu.install()
    for run in (call, step, generate):
        spans = []
        for chunks in (1, CHUNKS):
            model = llama(STAGES)
            for block in model.model.layers:
                block.register_forward_hook(lambda _, __, x: simgpu.Cost(len(x), 2 * len(x))(x))
            apply_pipeline(model, [1] * STAGES, devices=simgpu.DEVICES, chunks=chunks)
            ids = torch.randint(64, (CHUNKS, 8)).to(model.device)
            run(model, ids)
            with simgpu.measure(copy_time=0.02) as report:
                run(model, ids)
            spans.append(report.makespan)
        print(f"{run.__name__:10} {spans[0] / spans[1]:.2f}x as fast as one GPU at a time")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--simulated", action="store_true")
    parser.add_argument("--repeats", type=int, default=30)
    options = parser.parse_args()
    simulated() if options.simulated else overhead(32, options.repeats)
