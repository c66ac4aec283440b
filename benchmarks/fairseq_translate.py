"""Translation speed of fairseq's pipeline transformer, as a ratio to the ordinary one's.

    python benchmarks/fairseq_translate.py [--devices 0,1] [--chunks 1,4] [--layers 6,6]

Both have the same random weights and must give the same translations, each of ``--tokens`` tokens.
They take turns in one process, and the figure is the median of each round's ratio. On a
machine that does other work, use one thread and ``--clock processor``.
"""

import argparse
import os
import statistics
import time
from typing import Any

import torch

import pipe_adapter
from pipe_adapter._utils import accelerator

ARCH = "transformer_iwslt_de_en"  # 512 wide.
CLOCKS = {"wall": time.perf_counter, "processor": time.process_time}


def build(task: Any, arch: str, *flags: str) -> Any:
    from fairseq import models, options

    words = ["unused", "--arch", arch, "--share-all-embeddings", *flags]
    args = options.parse_args_and_arch(options.get_training_parser(), words)
    return models.build_model(args, task).eval()


def translate(model: Any, task: Any, source: torch.Tensor, args: Any) -> tuple[float, list[Any]]:
    from fairseq.sequence_generator import SequenceGenerator

    generator = SequenceGenerator(
        [model], task.target_dictionary, args.beam, max_len_b=args.tokens, min_len=args.tokens
    )
    lengths = torch.full_like(source[:, 0], source.size(1))
    clock = CLOCKS[args.clock]
    start = clock()
    found = generator.generate([], {"net_input": {"src_tokens": source, "src_lengths": lengths}})
    best = [beams[0]["tokens"].tolist() for beams in found]
    return clock() - start, best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--devices", default="0,1", help="GPUs, or CPU workers if there is none")
    parser.add_argument("--layers", default="6,6", help="of the encoder and of the decoder")
    parser.add_argument("--balance", help="by default two stages, which halve the decoder")
    parser.add_argument("--clock", default="wall", choices=CLOCKS)
    parser.add_argument("--chunks", default="1,4")
    for name, default in {
        "tokens": 100,
        "sentences": 8,
        "beam": 5,
        "words": 8000,
        "rounds": 3,
    }.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    encoder, decoder = map(int, args.layers.split(","))
    balance = args.balance or f"{encoder + 2 + decoder // 2},{decoder - decoder // 2 + 2}"

    if not accelerator.default_count():
        os.environ["PIPE_ADAPTER_CPU"] = "1"
    pipe_adapter.install()
    from fairseq.data import Dictionary

    words = Dictionary()
    for number in range(args.words):
        words.add_symbol(f"w{number}")
    task = argparse.Namespace(source_dictionary=words, target_dictionary=words)
    torch.manual_seed(0)
    layers = (f"--encoder-layers={encoder}", f"--decoder-layers={decoder}")
    placement = (f"--pipeline-balance=[{balance}]", f"--pipeline-devices=[{args.devices}]")
    ordinary = build(task, ARCH, *layers)
    piped = build(task, f"{ARCH}_pipeline_parallel", *layers, *placement)
    piped.load_state_dict(ordinary.state_dict())
    home = next(piped.parameters()).device
    ordinary.to(home)
    for model in (ordinary, piped):
        model.make_generation_fast_()
    source = torch.randint(words.nspecial, len(words), (args.sentences, 30), device=home)

    for chunks in map(int, args.chunks.split(",")):
        piped.encoder.model.chunks = piped.decoder.model.chunks = chunks
        ratios = []
        for model in (ordinary, piped):  # A first call imports modules and starts workers.
            translate(model, task, source, args)
        for _ in range(args.rounds):
            base, expected = translate(ordinary, task, source, args)
            seconds, actual = translate(piped, task, source, args)
            if actual != expected:
                raise SystemExit(f"With {chunks} chunk(s), the translations differ.")
            ratios.append(base / seconds)
        print(
            f"{chunks} chunk(s): {statistics.median(ratios):.2f}x the ordinary model's speed "
            f"({min(ratios):.2f} to {max(ratios):.2f}); last round {seconds:.1f} s"
        )


if __name__ == "__main__":
    main()
