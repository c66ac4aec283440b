"""Time a step of a Llama on ``DistributedPipe`` against the same model cut by hand.

    torchrun --standalone --nproc-per-node 2 benchmarks/replay_speed.py

Both run 1F1B on torch's pipelining, without recomputation. They take turns in the same processes,
and the figure is the ratio of their median times. It first checks that their gradients agree.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.loss.loss_utils import ForCausalLMLoss

from pipe_adapter import DistributedPipe


class HandStage(nn.Module):
    """The least that Llama needs: a causal mask only, and one tensor at each cut."""

    def __init__(self, llama: LlamaForCausalLM, stage: int, stages: int) -> None:
        super().__init__()
        inner, each = llama.model, len(llama.model.layers) // stages
        self.embed = inner.embed_tokens if stage == 0 else nn.Identity()
        self.layers = inner.layers[stage * each : (stage + 1) * each]
        last = stage == stages - 1
        self.head = nn.Sequential(inner.norm, llama.lm_head) if last else nn.Identity()
        self.rotary = inner.rotary_emb

    def forward(self, value: Tensor) -> Tensor:
        hidden = self.embed(value)
        angles = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for layer in self.layers:
            hidden = layer(hidden, position_embeddings=angles)
        return self.head(hidden)


def by_hand(llama: LlamaForCausalLM, tokens: Tensor, chunks: int) -> Callable[[], None]:
    rank, stages, config = dist.get_rank(), dist.get_world_size(), llama.config
    module = HandStage(llama, rank, stages).to(tokens.device)
    rows = tokens.chunk(chunks)[0]

    def activation(width: int) -> Tensor:
        return torch.zeros(*rows.shape, width, device=tokens.device, requires_grad=True)

    given = activation(config.hidden_size) if rank else rows
    made = activation(config.vocab_size if rank == stages - 1 else config.hidden_size)
    stage = PipelineStage(module, rank, stages, tokens.device, (given,), (made,))
    schedule = Schedule1F1B(stage, chunks, lambda y, t: ForCausalLMLoss(y, t, config.vocab_size))
    inputs = () if rank else (tokens,)
    return lambda: schedule.step(*inputs, target=tokens, return_outputs=False)


def seconds(step: Callable[[], object], device: torch.device) -> float:
    dist.barrier()
    start = time.perf_counter()
    step()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    dist.barrier()
    return time.perf_counter() - start


def main(layers: int, width: int, rows: int, length: int, chunks: int, rounds: int) -> None:
    torch.manual_seed(0)
    dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
    stages = dist.get_world_size()
    if layers % stages or rows % chunks or chunks < stages:
        raise SystemExit("The cut by hand needs equal stages, and as many equal chunks or more.")
    config = LlamaConfig(
        vocab_size=4096,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(1, width // 64),
    )
    llama = LlamaForCausalLM(config)
    balance = [layers // stages] * stages
    pipe = DistributedPipe(copy.deepcopy(llama), balance, chunks=chunks, checkpoint="never")
    tokens = torch.randint(config.vocab_size, (rows, length)).to(pipe.device)
    steps = {
        "DistributedPipe": lambda: pipe.train_step(input_ids=tokens, labels=tokens),
        "cut by hand": by_hand(llama, tokens, chunks),
    }
    for step in steps.values():
        step()
    for name, parameter in pipe.named_parameters():
        torch.testing.assert_close(parameter.grad, llama.get_parameter(name).grad)

    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in sorted(steps, reverse=turn % 2 == 1):
            pipe.zero_grad()
            llama.zero_grad()
            times[name].append(seconds(steps[name], pipe.device))
    if dist.get_rank() == 0:
        print(f"torch {torch.__version__}, {stages} ranks on {pipe.device.type}, {rounds} rounds")
        for name, found in times.items():
            low, middle, high = (1000 * value for value in statistics.quantiles(found, n=4))
            print(f"{name:16}{middle:8.1f} ms (quartiles {low:.1f} and {high:.1f})")
        ours, theirs = map(statistics.median, times.values())
        print(f"{'ratio':16}{ours / theirs:8.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    defaults = {"layers": 8, "width": 256, "rows": 16, "length": 128, "chunks": 4, "rounds": 40}
    for option, default in defaults.items():
        parser.add_argument(f"--{option}", type=int, default=default, help=f"default {default}")
    main(**vars(parser.parse_args()))
