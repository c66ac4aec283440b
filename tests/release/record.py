"""Write a release's folder in ``files/``, with that release's code and no later one.

    git worktree add ../release b399125
    python tests/release/record.py ../release b399125

Each run adds what its torch can write and the folder lacks. The files there come from torch 1.13
and then torch 2.13.
"""

import dataclasses
import json
import os
import pickle
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from pkgutil import resolve_name

# `tests` must come from this checkout, and `pipe_adapter` from the release.
CHECKOUT, RELEASE = Path(sys.argv[1]).resolve(), sys.argv[2]
sys.path.insert(0, str(Path(__file__).parents[2]))
import_module("tests")
sys.path.insert(0, str(CHECKOUT))
os.environ["PYTHONPATH"] = str(CHECKOUT)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

import pipe_adapter  # noqa: E402
from pipe_adapter.compat.names import NAMES  # noqa: E402
from tests.release import FILES, FIRST, SECOND, TORCH, models, surface  # noqa: E402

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


def exported():
    return [f"{m}:{name}" for m in surface.MODULES for name in import_module(m).__all__]


def names(path):
    write_json(
        path,
        {
            name: None if name.partition(":")[2] in surface.UNSIGNED else surface.parameters(name)
            for name in exported() + surface.METHODS
        },
    )


def old_imports(path):
    write_json(path, {module: list(served) for module, served in NAMES.items() if served})


def flags(path):
    found = {name: surface.flags(name) for name in surface.COMMANDS}
    write_json(path, {f"{name} {flag}": v for name in found for flag, v in found[name].items()})


def references(path):
    """A program's own objects may hold any public class or function, as a ``partial`` does."""
    public = {name: resolve_name(name) for name in exported()}
    torch.save({name: pickle.dumps(v) for name, v in public.items() if callable(v)}, path)


def spans(path):
    pipe = pipe_adapter.Pipe(models.mlp(), [2, 2], devices=models.TWO_WORKERS)
    with pipe.trace() as trace, torch.no_grad():
        pipe(models.wave(8, 4))
    torch.save(trace.spans, path)


def pipes(path):
    stored = {}
    for name, (build, wrap) in models.PIPES[RELEASE].items():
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


def applied_models(path):
    stored = {}
    for name in models.APPLIED:
        used = models.applied(name)
        optimizer = models.adam(used)
        x = models.wave(8, 4)
        with pipe_adapter.trace(used):
            used(x).sum().backward()
            pipe_adapter.train_step(used, x, target=x, loss_fn=torch.nn.MSELoss())
        optimizer.step()
        stored[name] = {
            state: {"model": model, "weights": model.state_dict()}
            for state, model in (("new", models.applied(name)), ("used", used))
        }
    torch.save(stored, path)


def others(path):
    x = models.wave(8, 4)
    markers = {"NoChunk": pipe_adapter.NoChunk(x), "Chunk": pipe_adapter.Chunk(x, 1)}
    if RELEASE != FIRST:
        markers["PreChunked"] = pipe_adapter.PreChunked(x.split([3, 5]))
    torch.save(models.other_objects() | markers, path)


def train_and_save(path, pipe, **options):
    optimizer = models.adam(pipe)
    models.train(pipe, optimizer)
    if RELEASE != FIRST:
        options["extra"] = models.extra(dist.get_rank() if dist.is_initialized() else 0)
    pipe_adapter.save_checkpoint(path, pipe, optimizer, **options)


def checkpoint(path):
    train_and_save(path, pipe_adapter.Pipe(models.normed(), [2, 2], devices=models.TWO_WORKERS))


def trainable_checkpoint(path):
    pipe = pipe_adapter.Pipe(models.frozen(), [2, 2], devices=models.TWO_WORKERS)
    train_and_save(path, pipe, trainable_only=True)


def ranks_checkpoint(path):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(save_on_rank, (Path(folder, "store"), path), nprocs=2)


def save_on_rank(rank, store, path):
    dist.init_process_group("gloo", store.as_uri(), world_size=2, rank=rank)
    train_and_save(path, pipe_adapter.DistributedPipe(models.normed(), [2, 2], chunks=1))
    dist.barrier()


def converted(path):
    with tempfile.TemporaryDirectory() as folder:
        old = Path(folder, "old.pt")
        torch.save(pipe_adapter.compat.GPipe(models.tied(), [2, 2]).state_dict(), old)
        surface.command("convert", old, path)


def plan(path):
    sample = torch.empty(64, 4)
    made = pipe_adapter.plan(models.named(), sample, stages=2, chunks=2, memory_limit="1MiB")
    torch.save({"plan": made, "fields": dataclasses.asdict(made)}, path)


def model_plan(path):
    model, sample = models.residual(), torch.empty(64, 4)
    made = pipe_adapter.plan(model, sample, stages=2, chunks=2, memory_limit="1MiB")
    fields = dataclasses.asdict(made) | {"device_map": made.device_map}
    torch.save({"plan": made, "fields": fields}, path)


def plan_json(path):
    path.write_text(surface.command(*surface.PLAN))


def bench(path):
    path.mkdir()
    write_json(path / "settings.json", SETTINGS)
    mask = ["--model", "mask", "--size", "size=4", "--rivals", "ours,torch", "--threads", "1"]
    for output, words in (("results.json", ["settings.json"]), ("mask-results.json", mask)):
        command = [sys.executable, "-m", "pipe_adapter", "bench", *words, "--output", output]
        subprocess.run(command, cwd=path, check=True)


#: Each file, the torch that it needs, what writes it, and the one release that has it, if only one.
WANTED = [
    ("names.json", (1, 13), names, None),
    ("old-imports.json", (1, 13), old_imports, None),
    ("references.pt", (1, 13), references, None),
    ("spans.pt", (1, 13), spans, None),
    ("pipes.pt", (1, 13), pipes, None),
    ("models.pt", (1, 13), applied_models, SECOND),
    ("others.pt", (1, 13), others, None),
    ("checkpoint", (1, 13), checkpoint, None),
    ("trainable-checkpoint", (1, 13), trainable_checkpoint, SECOND),
    ("flags.json", (2, 13), flags, None),
    ("plan.pt", (2, 13), plan, None),
    ("model-plan.pt", (2, 13), model_plan, SECOND),
    ("ranks-checkpoint", (2, 10), ranks_checkpoint, None),
    # These formats have had only one version.
    ("converted.safetensors", (2, 13), converted, FIRST),
    ("plan.json", (2, 13), plan_json, FIRST),
    ("bench", (2, 13), bench, FIRST),
]


def main():
    assert Path(pipe_adapter.__file__).is_relative_to(CHECKOUT)
    folder = FILES / RELEASE
    folder.mkdir(exist_ok=True)
    for name, needed, write, only in WANTED:
        if needed <= TORCH and only in (None, RELEASE) and not (folder / name).exists():
            write(folder / name)
            print("Wrote", name)
    for lock in folder.glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    main()
