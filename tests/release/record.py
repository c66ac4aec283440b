"""Write ``files/`` with the release, commit b69c9f8. No later commit may write these files.

    git worktree add ../release b69c9f8
    python tests/release/record.py ../release

Each run adds what its torch can write and ``files/`` lacks. The files there come from torch
1.13 and then torch 2.13; on another build of torch, a run adds that build's seeded results.
"""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

# `tests` must come from this checkout, and `pipe_adapter` from the release.
RELEASE = Path(sys.argv[1]).resolve()
sys.path.insert(0, str(Path(__file__).parents[2]))
import_module("tests")
sys.path.insert(0, str(RELEASE))
os.environ["PYTHONPATH"] = str(RELEASE)

import torch  # noqa: E402

import pipe_adapter  # noqa: E402
from pipe_adapter.compat.names import NAMES  # noqa: E402
from tests.release import FILES, TORCH, models, seeded, surface  # noqa: E402

SETTINGS = {
    "version": 1,
    "description": "Every key of a settings file.",
    "model": "mlp",
    "sizes": {"layers": 4, "width": 8},
    "batch": 8,
    "devices": ["cpu:0", "cpu:1"],
    "chunks": [2],
    "checkpoint": "always",
    "backward": True,
    "rivals": ["plain", "train-step:never"],
    "baseline": "plain",
    "threads": [1],
    "warmup": 1,
    "rounds": 2,
    "seconds": 0.001,
    "memory": False,
    "tolerance": 0.001,
    "cases": [{"stages": 2}, {"balance": [1, 3], "rivals": ["pipe"]}],
}


def write_json(path, entries):
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def names(path):
    exported = [f"{m}:{name}" for m in surface.MODULES for name in import_module(m).__all__]
    write_json(
        path,
        {
            name: None if name.partition(":")[2] in surface.UNSIGNED else surface.parameters(name)
            for name in exported + surface.METHODS
        },
    )


def old_imports(path):
    write_json(path, {module: list(served) for module, served in NAMES.items() if served})


def flags(path):
    found = {name: surface.flags(name) for name in surface.COMMANDS}
    write_json(path, {f"{name} {flag}": v for name in found for flag, v in found[name].items()})


def seeded_results(path):
    write_json(path, {case: seeded.run(case) for case in seeded.CASES})


def seeded_ranks(path):
    with tempfile.TemporaryDirectory() as folder:
        write_json(path, seeded.on_two_ranks(Path(folder)))


def pipes(path):
    stored = {}
    for name, (build, wrap) in models.PIPES.items():
        used = wrap(build())
        optimizer = models.adam(used)
        with used.trace():
            models.output_of(used, models.wave(8, 4)).sum().backward()
        models.train(used, optimizer)
        stored[name] = {
            state: {
                "pipe": pipe,
                "keys": list(pipe.state_dict()),
                "weights": pipe_adapter.full_state_dict(pipe),
                "settings": {key: getattr(pipe, key) for key in models.SETTINGS},
            }
            for state, pipe in (("new", wrap(build())), ("used", used))
        }
        stored[name]["used"]["optimizer"] = optimizer
    torch.save(stored, path)


def others(path):
    x = models.wave(8, 4)
    markers = {"NoChunk": pipe_adapter.NoChunk(x), "Chunk": pipe_adapter.Chunk(x, 1)}
    torch.save(models.other_objects() | markers, path)


def checkpoint(path):
    pipe = pipe_adapter.Pipe(models.normed(), [2, 2], devices=models.TWO_WORKERS)
    optimizer = models.adam(pipe)
    models.train(pipe, optimizer)
    pipe_adapter.save_checkpoint(path, pipe, optimizer)
    (path / ".lock").unlink()


def ranks_checkpoint(path):
    with tempfile.TemporaryDirectory() as folder:
        seeded.on_two_ranks(Path(folder))
        shutil.copytree(Path(folder, "checkpoint"), path, ignore=shutil.ignore_patterns(".lock"))


def converted(path):
    with tempfile.TemporaryDirectory() as folder:
        old = Path(folder, "old.pt")
        torch.save(pipe_adapter.compat.GPipe(models.tied(), [2, 2]).state_dict(), old)
        surface.command("convert", old, path)


def plan(path):
    sample = torch.empty(64, 4)
    made = pipe_adapter.plan(models.named(), sample, stages=2, chunks=2, memory_limit="1MiB")
    torch.save({"plan": made, "fields": dataclasses.asdict(made)}, path)


def plan_json(path):
    path.write_text(surface.command(*surface.PLAN))


def bench(path):
    path.mkdir()
    write_json(path / "settings.json", SETTINGS)
    mask = ["--model", "mask", "--size", "size=4", "--rivals", "ours,torch", "--threads", "1"]
    for output, words in (("results.json", ["settings.json"]), ("mask-results.json", mask)):
        command = [sys.executable, "-m", "pipe_adapter", "bench", *words, "--output", output]
        subprocess.run(command, cwd=path, check=True)


def main():
    assert Path(pipe_adapter.__file__).is_relative_to(RELEASE)
    build = seeded.fingerprint()
    wanted = [
        ((1, 13), "names.json", names),
        ((1, 13), "old-imports.json", old_imports),
        ((1, 13), f"seeded-{build}.json", seeded_results),
        ((1, 13), "pipes.pt", pipes),
        ((1, 13), "others.pt", others),
        ((1, 13), "checkpoint", checkpoint),
        ((2, 13), "flags.json", flags),
        ((2, 10), f"seeded-ranks-{build}.json", seeded_ranks),
        ((2, 10), "ranks-checkpoint", ranks_checkpoint),
        ((2, 13), "converted.safetensors", converted),
        ((2, 13), "plan.pt", plan),
        ((2, 13), "plan.json", plan_json),
        ((2, 13), "bench", bench),
    ]
    FILES.mkdir(exist_ok=True)
    for needed, name, write in wanted:
        if needed <= TORCH and not (FILES / name).exists():
            write(FILES / name)
            print("Wrote", name)


if __name__ == "__main__":
    main()
