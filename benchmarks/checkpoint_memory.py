"""Measure each rank's peak memory as a ``DistributedPipe`` loads and saves a model (Linux).

    python benchmarks/checkpoint_memory.py [--model llama|mixtral] [--gigabytes 1] [--ranks 4]

A figure is the kernel's high-water mark of resident memory, mapped files included, less what the
process held once it had done the same with a tiny model, which imports everything. It is given as
a share of the bound: 1.5 times the rank's own weights, plus the model's largest tensor.
"""

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing
import transformers
from torch import nn

from pipe_adapter import DistributedPipe, load_checkpoint, save_checkpoint


def configure(kind: str, width: int, layers: int) -> transformers.PretrainedConfig:
    sizes = {"hidden_size": width, "num_hidden_layers": layers, "vocab_size": 16 * width}
    sizes |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    if kind == "mixtral":
        return transformers.MixtralConfig(**sizes, intermediate_size=width // 2)
    return transformers.LlamaConfig(**sizes, intermediate_size=4 * width)


def empty_model(config: transformers.PretrainedConfig) -> nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config)


def write_folder(config: transformers.PretrainedConfig, folder: Path) -> None:
    model = empty_model(config).to_empty(device="cpu")
    for parameter in model.parameters():
        nn.init.ones_(parameter)
    model.save_pretrained(folder, max_shard_size="300MB")


def status(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) << 10


def steps(folder: Path, balance: list[int]) -> Iterator[tuple[str, DistributedPipe]]:
    """Do each step, and then name it."""

    def loaded(source: Path) -> DistributedPipe:
        model = empty_model(transformers.AutoConfig.from_pretrained(folder))
        pipe = DistributedPipe(model, balance)
        load_checkpoint(source, pipe)
        return pipe

    pipe = loaded(folder)
    yield "build, and load a folder", pipe
    pipe.save_pretrained(folder / "saved")
    yield "save_pretrained", pipe
    save_checkpoint(folder / "run", pipe)
    yield "save_checkpoint", pipe
    for parameter in pipe.parameters():  # Whoever still refers to the first pipe.
        parameter.data = torch.empty(0)
    yield "", pipe
    yield "build, and load a checkpoint", loaded(folder / "run")


def size(tensors: Iterator[torch.Tensor], combine: Callable[..., int]) -> int:
    return combine(tensor.numel() * tensor.element_size() for tensor in tensors)


def measure(rank: int, root: Path, balance: list[int], largest: int) -> None:
    torch.set_num_threads(1)
    url = (root / "store").as_uri()
    dist.init_process_group("gloo", url, world_size=len(balance), rank=rank)
    for _ in steps(root / "tiny", [1] * len(balance)):
        pass
    floor, worst = status("VmRSS"), 0.0
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    for name, pipe in steps(root / "model", balance):
        own = size(pipe.parameters(), sum)
        found: list = [None] * len(balance)
        dist.all_gather_object(found, (status("VmHWM") - floor, 1.5 * own + largest))
        if name and rank == 0:
            cells = (f"{peak / 1e6:6.0f} MB ({peak / bound:.2f})" for peak, bound in found)
            print(f"{name:30}", *cells, flush=True)
            worst = max(worst, *(peak / bound for peak, bound in found))
        Path("/proc/self/clear_refs").write_text("5")
    if rank == 0:
        print(f"The worst is {worst:.2f} of the bound.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=["llama", "mixtral"], default="llama")
    parser.add_argument("--gigabytes", type=float, default=1)
    parser.add_argument("--ranks", type=int, default=4)
    args = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("This needs Linux.")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", CUDA_VISIBLE_DEVICES="")
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    transformers.logging.disable_progress_bar()

    # A block has about 16 width^2 weights of 4 bytes, and so have the embedding and the head.
    balance = [3] * args.ranks
    width = round((args.gigabytes * 1e9 / (64 * (sum(balance) + 2))) ** 0.5 / 16) * 16
    config = configure(args.model, width, sum(balance))
    total, largest = (size(empty_model(config).parameters(), each) for each in (sum, max))
    print(f"{args.model} of {total / 1e9:.2f} GB; its largest tensor has {largest / 1e6:.0f} MB")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        write_folder(configure(args.model, 16, args.ranks), root / "tiny")
        write_folder(config, root / "model")
        torch.multiprocessing.spawn(measure, (root, balance, largest), args.ranks)


if __name__ == "__main__":
    main()
