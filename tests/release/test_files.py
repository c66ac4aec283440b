"""What the releases wrote opens whole, and gives the plain model's numbers."""

import copy
import functools
import json
import pickle
import shutil
from pkgutil import resolve_name

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import (
    Pipe,
    Plan,
    apply_pipeline,
    compat,
    explain,
    full_optimizer_state_dict,
    full_state_dict,
    load_checkpoint,
    remove_pipeline,
    save_checkpoint,
    trace,
    train_step,
)
from tests.release import FILES, FIRST, RELEASES, SECOND, models, needs_torch, stored, surface

pytestmark = pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")

X, TARGET = models.wave(8, 4), models.wave(8, 4, phase=2)

# One file holds many cases, and each test uses a different one.
stored_cases = functools.cache(stored)


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


def assert_trains_like(model, plain, chunks=1):
    """``model`` and copies of it match ``plain``, which sees the batch in ``chunks`` parts."""
    expected = torch.cat([plain(piece) for piece in X.chunk(chunks)])
    loss = nn.MSELoss()(expected, TARGET)
    loss.backward()
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        each.zero_grad()
        with trace(each) as recorded:
            output = models.output_of(each, X)
        nn.MSELoss()(output, TARGET).backward()
        assert recorded.spans
        assert_close(output, expected)
        assert_close(gradients(each), gradients(plain))
        each.zero_grad()
        assert_close(train_step(each, X, target=TARGET, loss_fn=nn.MSELoss()), loss)
        assert_close(gradients(each), gradients(plain))


@pytest.mark.parametrize("state", ["new", "used"])
@pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in RELEASES for name in models.PIPES[release]]
)
def test_pickled_pipe(release, name, state, tmp_path):
    saved = stored_cases(release, "pipes.pt")[name][state]
    build, wrap = models.PIPES[release][name]
    pipe, plain, fresh = saved["pipe"], build(), wrap(build())
    assert type(pipe) is type(fresh)
    assert vars(fresh).keys() - vars(nn.Module()).keys() <= set(dir(pipe))
    assert (pipe.schedule, pipe.rng) == (fresh.schedule, fresh.rng)
    assert pipe.exact is (type(pipe) is Pipe)
    assert {key: getattr(pipe, key) for key in saved["settings"]} == saved["settings"]
    assert list(pipe.state_dict()) == saved["keys"]
    assert_close(full_state_dict(pipe), saved["weights"], rtol=0, atol=0)
    assert len(pipe) == len(list(pipe)) == len(plain)
    assert len(pipe.partitions) == len(pipe.balance)
    assert type(pipe).__name__ in repr(pipe)

    plain.load_state_dict(saved["weights"])
    # A dialect's batch norm, like a deferred one, normalises each micro-batch by itself.
    assert_trains_like(pipe, plain, 1 if pipe.exact and not pipe.deferred_batch_norm else 2)

    save_checkpoint(tmp_path, pipe, saved.get("optimizer"))
    load_checkpoint(tmp_path, plain)
    assert_close(models.output_of(pipe.eval(), X), plain.eval()(X))


@pytest.mark.parametrize("state", ["new", "used"])
@pytest.mark.parametrize("name", models.APPLIED)
def test_pickled_model(name, state, tmp_path):
    saved = stored_cases(SECOND, "models.pt")[name][state]
    model, plain = saved["model"], models.APPLIED[name][0]()
    assert list(model.state_dict()) == list(plain.state_dict())
    assert_close(model.state_dict(), saved["weights"], rtol=0, atol=0)
    assert model.head.weight is model.embed.weight

    plain.load_state_dict(saved["weights"])
    assert_trains_like(model, plain)
    assert bool(explain(model).split) is (name != "batch-norm")

    save_checkpoint(tmp_path, model)
    load_checkpoint(tmp_path, plain)
    assert_close(model.eval()(X), plain.eval()(X))
    assert_close(model.blocks[1](X), plain.blocks[1](X))
    assert_close(model.head(X), plain.head(X))

    remove_pipeline(model)
    assert b"pipe_adapter" not in pickle.dumps(model)
    assert_close(model(X), plain(X))
    assert_close(apply_pipeline(model, [2], devices=["cpu"], chunks=4)(X), plain(X))


def test_shallow_copy_of_pickled_model_runs_itself():
    model = stored(SECOND, "models.pt")["defaults"]["new"]["model"]
    copies = copy.copy(model), copy.copy(models.residual())
    for each in copies:
        vars(each)["head"] = nn.Identity()
    assert_close(copies[0](X), copies[1](X))


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_classes_and_functions(release):
    saved = stored(release, "references.pt")
    if release == FIRST:
        # It has left a module that still exists, and no pipe, model or plan holds this function.
        del saved["pipe_adapter:plan"]
    for name, data in saved.items():
        assert pickle.loads(data) is resolve_name(name)


@pytest.mark.parametrize("release", RELEASES)
def test_pickled_spans(release):
    spans = stored(release, "spans.pt")
    tasks = [(span.kind, span.stage, span.microbatch) for span in spans]
    assert tasks == [("forward", 0, 0), ("forward", 1, 0)]
    assert all(span.start < span.end for span in spans)


@pytest.mark.parametrize("release", RELEASES)
def test_other_pickled_objects(release):
    saved = stored(release, "others.pt")
    for name in models.other_objects():
        plain = models.skipping() if name == "skipping" else models.mlp()
        assert_close(saved[name](X), plain(X))
    assert Pipe(saved["converted"]).devices == [torch.device(d) for d in models.TWO_WORKERS]
    pipe = Pipe(saved["skipping"], [3, 4], devices=models.TWO_WORKERS, chunks=2)
    assert_close(pipe(X), models.skipping()(X))
    assert_close(compat.TorchPipe(saved["partitioned"], 2)(X).local_value(), models.mlp()(X))

    shapes = []
    pipe = Pipe(nn.Sequential(nn.Identity()), [1], devices=["cpu"], chunks=2, exact=False)
    pipe[0].register_forward_hook(
        lambda _, inputs, output: shapes.append([t.shape for t in output])
    )
    pipe((saved["Chunk"], saved["NoChunk"]))
    assert shapes == [[(8, 2), (8, 4)]] * 2
    if release != FIRST:
        pipe((saved["PreChunked"],))
        assert shapes[2:] == [[(3, 4)], [(5, 4)]]


@pytest.mark.parametrize(
    "name", ["checkpoint", pytest.param("ranks-checkpoint", marks=needs_torch(2, 10))]
)
@pytest.mark.parametrize("balance", [None, [1, 1, 2]])
@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.filterwarnings("ignore:The 2 ranks that saved this checkpoint gave different values")
def test_checkpoint(release, name, balance, tmp_path):
    plain = models.normed()
    plain_optimizer = models.adam(plain)
    models.train(plain, plain_optimizer)

    model = models.normed()
    model = Pipe(model, balance, devices=["cpu"] * 3) if balance else model
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    folder = shutil.copytree(FILES / release / name, tmp_path / "run")
    version = stored(release, f"{name}/checkpoint.json")["version"]
    assert version == {FIRST: 1, SECOND: 2}[release]
    extra = load_checkpoint(folder, model, optimizer)
    assert repr(extra) == repr(models.extra() if version == 2 else None)
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert_close(full_state_dict(model), plain.state_dict())
    assert_close(
        full_optimizer_state_dict(model, optimizer)["state"],
        full_optimizer_state_dict(plain, plain_optimizer)["state"],
    )
    save_checkpoint(folder, model, optimizer)  # A resumed run saves over it.
    load_checkpoint(folder, plain, plain_optimizer)


def test_checkpoint_of_trainable_parameters():
    plain = models.frozen()
    models.train(plain, models.adam(plain))
    pipe = Pipe(models.frozen(), [1, 3], devices=["cpu"] * 2)
    for model in (plain, pipe):
        nn.init.ones_(model[2].weight)  # It is frozen, so the checkpoint leaves it alone.
    load_checkpoint(FILES / SECOND / "trainable-checkpoint", pipe, models.adam(pipe))
    assert_close(full_state_dict(pipe), plain.state_dict())


def test_converted_safetensors(tmp_path):
    pytest.importorskip("safetensors", "0.8")
    old, new = FILES / FIRST / "converted.safetensors", tmp_path / "new.pt"
    surface.command("convert", old, new, "--to=torch", "--balance=2,2")
    state = torch.load(new, weights_only=False)
    assert state["partitions.0.0.weight"].data_ptr() == state["partitions.1.1.weight"].data_ptr()
    pipe = Pipe(models.tied(), [1, 3], devices=["cpu"] * 2)
    for parameter in pipe.parameters():
        nn.init.zeros_(parameter)
    pipe.load_state_dict(state)
    assert_close(full_state_dict(pipe), models.tied().state_dict())


def assert_has(value, fields):
    """``value`` has these attributes, at every depth."""
    if isinstance(fields, dict) and not isinstance(value, dict):
        for key, inner in fields.items():
            assert_has(getattr(value, key), inner)
    elif isinstance(fields, list | tuple):
        for item, inner in zip(value, fields, strict=True):
            assert_has(item, inner)
    else:
        assert value == fields


def assert_same_keys(new, old):
    """``new`` has every key of ``old``, at every depth, with the same kind of value."""
    if isinstance(old, dict):
        for key, inner in old.items():
            assert_same_keys(new[key], inner)
    elif isinstance(old, list):
        assert isinstance(new, list)
        for item, inner in zip(new, old, strict=False):
            assert_same_keys(item, inner)
    elif old is not None:
        assert isinstance(new, str) == isinstance(old, str) and new is not None


@pytest.mark.parametrize(
    ("release", "name"), [(FIRST, "plan.pt"), (SECOND, "plan.pt"), (SECOND, "model-plan.pt")]
)
def test_pickled_plan(release, name):
    saved = stored(release, name)
    plan = saved["plan"]
    assert isinstance(plan, Plan)
    assert_has(plan, saved["fields"])
    assert plan.step > 0 and 0 <= plan.idle < 1
    assert all(stage.fits and stage.memory.peak > 0 for stage in plan.stages)
    assert f"balance={plan.balance}" in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan
    options = {"chunks": plan.chunks, "checkpoint": plan.checkpoint}
    wrap, build = (Pipe, models.named) if name == "plan.pt" else (apply_pipeline, models.residual)
    assert_close(wrap(build(), plan.balance, devices=models.TWO_WORKERS, **options)(X), build()(X))


@needs_torch(2, 3)
def test_plan_json():
    old, new = stored(FIRST, "plan.json"), json.loads(surface.command(*surface.PLAN))
    assert_same_keys(new, old)
    assert (new["version"], new["time_unit"]) == (old["version"], old["time_unit"])
    for key in ("balance", "chunks", "checkpoint", "batch_dim", "schedule"):
        assert new["yours"][key] == old["yours"][key]
    for key in ("name", "type", "parameters", "gradients", "optimizer"):
        assert [layer[key] for layer in new["layers"]] == [layer[key] for layer in old["layers"]]


@pytest.mark.parametrize(
    ("words", "results"),
    [
        (["settings.json"], "results.json"),
        (["--compare", "results.json"], "results.json"),
        (["--compare", "mask-results.json"], "mask-results.json"),
    ],
)
def test_benchmark_files_name_the_same_cases(words, results, monkeypatch):
    monkeypatch.chdir(FILES / FIRST / "bench")
    lines = surface.command("bench", *words, "--list").splitlines()
    for line, case in zip(lines, stored(FIRST, f"bench/{results}")["cases"], strict=True):
        assert case["settings"]["model"] in line
        assert all(row["rival"] in line for row in case["rows"])


@pytest.mark.slow
def test_benchmark_results_compare_with_new_ones(tmp_path):
    old, output = stored(FIRST, "bench/results.json"), tmp_path / "new.json"
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps(old["cases"][0]["settings"]))
    compare = ["--compare", FILES / FIRST / "bench/results.json"]
    surface.command("bench", settings, *compare, "--output", output)
    new = json.loads(output.read_text())
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert_same_keys(new["cases"], old["cases"])
    assert old["cases"][0]["settings"].items() <= new["cases"][0]["settings"].items()
