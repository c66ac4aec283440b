"""How the cost of ``migrate`` grows: one pipe's name rebound 1,000 times, against 100 times.

python benchmarks/migrate_scale.py
"""

import time

from pipe_adapter.migrate.documents import split_lines
from pipe_adapter.migrate.program import Outside
from pipe_adapter.migrate.rewrite import rewrite

LAYERS = "nn.Sequential(nn.Linear(4, 4), nn.ReLU())"
PROGRAMS = {
    "fairscale": (
        "from fairscale.nn import Pipe",
        f"model = Pipe({LAYERS}, [1, 1], chunks=2)\ny = model(x)\n",
    ),
    "torch": (
        "from torch.distributed.pipeline.sync import Pipe",
        f"model = {LAYERS}\nmodel = Pipe(model, 2)\ny = model(x).local_value()\n",
    ),
}


def seconds(head: str, body: str, times: int) -> float:
    lines = split_lines(f"from torch import nn\n{head}\n{body * times}")
    start = time.process_time()
    result = rewrite(lines, Outside())
    elapsed = time.process_time() - start
    if result.lines[1] != "from pipe_adapter import Pipe\n":
        raise SystemExit(f"The program was not migrated to the native Pipe: {result.remarks}")
    return elapsed


if __name__ == "__main__":
    for name, program in PROGRAMS.items():
        small = min(seconds(*program, 100) for _ in range(2))
        large = seconds(*program, 1000)
        print(f"{name}: {large / small:.1f} times the cost ({small:.2f} s, {large:.2f} s)")
