"""The processor time of a ``PipelineTrainer`` step.

    python benchmarks/trainer.py                                    # against Trainer
    torchrun --standalone --nproc-per-node 2 benchmarks/trainer.py  # against a hand-written loop

Both train a GPT-2 with random weights on the CPU, in rounds that take turns. A step's time covers
loading, clipping and the optimizer, and is added up over all threads and ranks.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader

from pipe_adapter import DistributedPipe, PipelineTrainer

BATCH, LENGTH, VOCABULARY = 8, 128, 2048
PIPELINE = {"balance": [2, 2], "chunks": 4, "checkpoint": "never"}


class Clock(transformers.TrainerCallback):
    """Reads the processor time at the end of each step."""

    def __init__(self) -> None:
        self.readings: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.readings.append(time.process_time())

    def seconds_per_step(self, run: Callable[[], Any]) -> float:
        """The first step of a run is left out, as it includes setting up."""
        self.readings.clear()
        run()
        first, *_, last = self.readings
        seconds = torch.tensor((last - first) / (len(self.readings) - 1))
        if dist.is_initialized():
            dist.all_reduce(seconds)
        return seconds.item()


def hand_written_loop(model: torch.nn.Module, rows: Any, clock: Clock) -> Callable[[], None]:
    pipe = DistributedPipe(model, devices=["cpu", "cpu"], **PIPELINE)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=5e-5, weight_decay=0, fused=True)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)

    def run() -> None:
        for batch in DataLoader(rows, BATCH):
            pipe.train_step(**batch)
            pipe.clip_grad_norm_(1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            clock.on_step_end()

    return run


def main(folder: str, width: int, steps: int, rounds: int) -> None:
    sizes = {"vocab_size": VOCABULARY, "n_embd": width, "n_layer": 4, "n_head": 4}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)
    build = partial(transformers.GPT2LMHeadModel, config)
    torch.manual_seed(0)  # So that all ranks have the same rows.
    tokens = torch.randint(VOCABULARY, (BATCH * (steps + 1), LENGTH))
    rows = [{"input_ids": row, "labels": row} for row in tokens]
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=BATCH,
        num_train_epochs=1,
        optim="adamw_torch_fused",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    clock = Clock()

    def training(cls: type, **options: Any) -> Callable[[], Any]:
        trainer = cls(build(), args, train_dataset=rows, callbacks=[clock], **options)
        trainer.remove_callback(transformers.PrinterCallback)
        return trainer.train

    runs = {"PipelineTrainer": training(PipelineTrainer, pipeline=PIPELINE)}
    if dist.is_initialized():
        runs["hand-written loop"] = hand_written_loop(build(), rows, clock)
    else:
        runs["Trainer"] = training(transformers.Trainer)
    times: dict[str, list[float]] = {name: [] for name in runs}
    for number in range(rounds):
        for name in reversed(runs) if number % 2 else runs:
            times[name].append(clock.seconds_per_step(runs[name]))
    if args.process_index == 0:
        for name, seconds in times.items():
            print(f"{name}: {1000 * statistics.median(seconds):.0f} ms a step")
        ratios = [ours / baseline for ours, baseline in zip(*times.values(), strict=True)]
        print(f"ratio: {statistics.median(ratios):.3f} ({min(ratios):.3f} to {max(ratios):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--steps", type=int, default=3, help="in each round")
    parser.add_argument("--rounds", type=int, default=6)
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary, **vars(parser.parse_args()))
