"""Time ``plan`` on a 64-billion-parameter transformer, and on one with ten times the layers.

    python benchmarks/plan_scale.py [--layers 80 800]

Each runs in a process of its own. The limit grows with the layers, and forces recomputation.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

STAGES = 16


def measure(layers: int, gib: float) -> dict[str, float]:
    import torch

    from pipe_adapter import plan
    from pipe_adapter.bench.models import transformer

    with torch.device("meta"):
        model = transformer(layers, 8192, 64, 32768, dropout=0.0, vocab=32000, length=4096)
        model.bfloat16()
        tokens = torch.empty(128, 4096, dtype=torch.long)
    start, cpu = time.perf_counter(), time.process_time()
    planned = plan(model, tokens, stages=STAGES, memory_limit=gib * 2**30)
    return {
        "plan_seconds": time.perf_counter() - start,
        "plan_cpu_seconds": time.process_time() - cpu,
        "process_cpu_seconds": time.process_time(),
        "billion_parameters": sum(p.numel() for p in model.parameters()) / 1e9,
        "recomputed_layers": len(planned.checkpoint),
        "process_megabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--layers", type=int, nargs="+", default=[80, 800])
    parser.add_argument("--gib", type=float, default=64, help="each stage's limit for 80 layers")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    for layers in args.layers:
        if args.here:
            print(json.dumps(measure(layers, args.gib * layers / 80)))
            continue
        command = [sys.executable, __file__, "--here", f"--layers={layers}", f"--gib={args.gib}"]
        start = time.perf_counter()
        figures = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        figures["process_seconds"] = time.perf_counter() - start
        print(
            f"{layers} layers:", ", ".join(f"{k} {v:.1f}" for k, v in figures.items()), flush=True
        )


if __name__ == "__main__":
    main()
