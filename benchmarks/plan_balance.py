"""Time a training step of distilgpt2 for every two-stage split, beside the planned and even ones.

    python benchmarks/plan_balance.py

The stages are two CPU workers. Each round times every split once, so that a slow moment of the
machine falls on all of them, and a split's figure is its best round.
"""

import argparse
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from pipe_adapter import apply_pipeline, plan, remove_pipeline, train_step
from pipe_adapter.split.balance import even_balance


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--length", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").train()
    tokens = torch.randint(50257, (args.rows, args.length))
    planned = plan(model, tokens, labels=tokens, stages=2)
    print(planned, flush=True)

    layers = len(planned.layers)
    options = {"chunks": planned.chunks, "checkpoint": planned.checkpoint}
    best = dict.fromkeys(range(1, layers), float("inf"))
    for number in range(args.rounds):
        for first in best:
            apply_pipeline(model, [first, layers - first], devices=["cpu:0", "cpu:1"], **options)
            model.zero_grad()
            start = time.perf_counter()
            train_step(model, tokens, labels=tokens)
            seconds = time.perf_counter() - start
            remove_pipeline(model)
            best[first] = min(best[first], seconds)
            print(f"round {number}: {[first, layers - first]} {seconds:.2f} s", file=sys.stderr)

    for first, seconds in best.items():
        balance = [first, layers - first]
        notes = ["planned"] * (balance == planned.balance)
        notes += ["even"] * (sorted(balance) == sorted(even_balance(layers, 2)))
        print(f"{balance}  {seconds:.2f} s  {seconds / min(best.values()):.2f} x best", *notes)


if __name__ == "__main__":
    main()
