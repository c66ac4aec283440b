import json
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipe_adapter.bench.documents import BadInput
from pipe_adapter.bench.labels import find_rival, labels
from pipe_adapter.bench.options import OPTIONS
from pipe_adapter.bench.rivals import MASK_RIVALS, MODEL_RIVALS
from pipe_adapter.bench.settings import make_cases, read_settings
from pipe_adapter.bench.workloads import WORKLOADS
from tests.bench.conftest import case_of
from tests.support import needs_torch

ROOT = Path(__file__).parents[2]


def test_flags_override_cases_and_cases_override_the_rest(tmp_path):
    path = tmp_path / "settings.json"
    shared = {"model": "mlp", "sizes": {"layers": 6, "width": 3}, "stages": 3, "rounds": 2}
    cases = [{"chunks": [1, 2]}, {"sizes": {"layers": 5}, "balance": [1, 4], "rounds": 9}]
    path.write_text(json.dumps(shared | {"cases": cases}))
    found = make_cases(read_settings(path)[1], {"rounds": "4", "sizes": {"width": "7"}})
    assert [(c.sizes, c.balance, c.chunks, c.rounds) for c in found] == [
        ({"layers": 6, "width": 7}, [2, 2, 2], 1, 4),
        ({"layers": 6, "width": 7}, [2, 2, 2], 2, 4),
        ({"layers": 5, "width": 7}, [1, 4], 4, 4),
    ]


def test_a_rival_may_have_its_own_checkpoint_mode_and_the_plain_model_is_added():
    case = case_of(model="mlp", rivals="train-step:never,fairscale,fairscale:except_last")
    assert labels(case) == ["plain", "train-step:never", "fairscale:except_last"]


def test_a_schedule_and_rng_go_to_the_rivals_that_have_them():
    rivals = "pipe,fairscale,train-step,train-step:rng=stage:never:schedule=1f1b"
    case = case_of(model="mlp", rivals=rivals, schedule="gpipe", rng="layer")
    assert labels(case)[1:] == [
        "pipe:except_last:rng=layer",
        "fairscale:except_last",
        "train-step:except_last:schedule=gpipe:rng=layer",
        "train-step:never:schedule=1f1b:rng=stage",
    ]
    assert [find_rival(case, label)[1].rng for label in labels(case)[3:]] == ["layer", "stage"]


@pytest.mark.parametrize(
    ("schedule", "stages"),
    [
        ("zero_bubble", ([3, 2], [0, 1])),
        ("interleaved", ([2, 1, 1, 1], [0, 1, 0, 1])),
        ("zero_bubble_v", ([2, 1, 1, 1], [0, 1, 1, 0])),
    ],
)
def test_a_schedule_that_needs_two_stages_on_a_device_halves_them(schedule, stages):
    assert case_of(model="mlp", sizes={"layers": 5}, schedule=schedule).stages() == stages


@needs_torch(2, 0)
def test_listing_a_wide_model_allocates_nothing(bench):
    assert bench("--model", "mlp", "--size", "width=10000000", "--list")[0] == 0


def test_a_model_whose_library_is_missing_says_what_to_install(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, printed = bench("--model", "llama")
    assert (status, printed.splitlines()[-1]) == (2, "Run: pip install transformers")


@pytest.mark.parametrize(
    ("gpus", "devices"),
    [(0, "cpu:0 cpu:1 cpu:2"), (2, "cuda:0 cuda:0 cuda:1"), (8, "cuda:0 cuda:1 cuda:2")],
)
def test_the_stages_go_on_the_gpus_if_there_are_any(monkeypatch, gpus, devices):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    (case,) = make_cases([{}], {"model": "mlp", "stages": 3})
    assert case.devices == devices.split()


@given(st.integers(1, 40), st.integers(0, 40))
@settings(max_examples=30)
def test_the_number_of_microbatches_is_torchs(chunks, spare):
    case = case_of(model="mlp", batch=chunks + spare, chunks=chunks)
    assert case.microbatches == len(torch.empty(case.batch).chunk(chunks))


@pytest.mark.parametrize(
    ("given_settings", "message"),
    [
        ({"chunk": 4}, "unknown key 'chunk'. Did you mean 'chunks'?"),
        ({"cases": [{"round": 1}]}, "unknown key 'round'"),
        ({"cases": []}, "cases must be a list of objects"),
        ({"version": 2}, "has version 2"),
        ({"format": "pipe-adapter bench results"}, "holds results, not settings"),
        ({"model": "resnet50"}, "unknown model 'resnet50'. Did you mean 'resnet'?"),
        ({"sizes": {"depth": 2}}, "unknown mlp size 'depth'"),
        ({"sizes": {"width": 1.5}}, "the size width must be a whole number"),
        ({"model": "encoder", "sizes": {"width": 10}}, "cannot build encoder"),
        ({"rounds": 0}, "rounds must be a whole number, 1 or more, but it is 0"),
        ({"batch": True}, "batch must be a whole number"),
        ({"seconds": float("nan")}, "seconds must be a number"),
        ({"memory": "no"}, "memory must be true or false"),
        ({"chunks": 33}, "chunks is 33, but batch is only 32"),
        ({"stages": 5}, "stages is 5, but there are 4 layers"),
        ({"stages": 3, "balance": [2, 2]}, "stages is 3, but balance is [2, 2]"),
        ({"balance": [2, 3]}, "covers 5 layers, but this mlp has 4"),
        ({"devices": ["cpu"]}, "2 stages need 2 devices"),
        ({"devices": "meta,meta"}, "only the CPU and GPUs can be timed"),
        ({"rivals": ["fairscal"]}, "Did you mean 'fairscale'?"),
        ({"rivals": ["pipe:sometimes"]}, "unknown checkpoint mode for pipe 'sometimes'"),
        ({"rivals": ["plain:never"]}, "plain has no checkpoint mode"),
        ({"rivals": ["pipe:schedule=gpipe"]}, "pipe has no schedule"),
        ({"rivals": ["train-step:schedule=v"]}, "unknown schedule for train-step 'v'"),
        ({"rivals": ["train-step:chunks=2"]}, "unknown setting for train-step 'chunks'"),
        ({"rivals": ["accelerate"]}, "unknown mlp rival 'accelerate'"),
        ({"sizes": {"layers": 10**9}}, "the size layers must be at most 10,000"),
        ({"model": "unet", "sizes": {"depth": 10**9}}, "the size depth must be at most 10,000"),
        ({"model": "resnet", "sizes": {"blocks": [6000, 6000]}}, "blocks must be at most 10,000"),
        ({"rivals": ["pipe"], "baseline": "pipe:never"}, "unknown baseline 'pipe:never'"),
        ({"baseline": "fairscal"}, "unknown baseline 'fairscal'"),
        ({"model": "mask", "chunks": 2}, "chunks means nothing for the mask"),
    ],
)
def test_a_bad_setting_is_named(bench, given_settings, message):
    status, printed = bench(settings={"model": "mlp"} | given_settings)
    assert status == 2
    assert message in printed


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=3,
)


@given(st.sampled_from(sorted(OPTIONS)), JSON)
@settings(max_examples=150)
def test_any_value_is_refused_by_name_or_gives_cases_that_can_be_stored(key, value):
    try:
        cases = make_cases([{"model": "mlp"}], {key: value})
    except BadInput as error:
        assert key[:4] in str(error) or "batch" in str(error)
    else:
        stored = json.loads(json.dumps([case.settings() for case in cases]))
        assert make_cases(stored, {}) == cases


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(tmp_path, encoding):
    path = tmp_path / "settings.json"
    path.write_bytes('{\r\n"description": "Größe",\r\n"batch": 8}\r\n'.encode(encoding))
    assert read_settings(path) == ("Größe", [{"batch": 8, "sizes": {}}])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is not valid JSON"),
        (b'{"batch": 8\n"chunks": 2}', "line 2"),
        (b'{"batch": 8, "batch": 4}', "the key 'batch' is there twice"),
        (b'// mine\n{"batch": 8}', "at '// mine'.\nJSON has .* no comments"),
        (b"[]", "one JSON object"),
        ('{"description": "Größe"}'.encode("cp1252"), "Save it as UTF-8"),
    ],
)
def test_a_broken_file_is_explained(tmp_path, content, message):
    path = tmp_path / "settings.json"
    path.write_bytes(content)
    with pytest.raises(BadInput, match=message):
        read_settings(path)


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.json")), ids=lambda path: path.stem)
def test_each_shipped_settings_file_is_valid_and_documented(path):
    description, each = read_settings(path)
    assert description
    if each[0].get("model") == "llama":
        pytest.importorskip("transformers")
    assert make_cases(each, {})
    assert path.name in (ROOT / "docs/bench.md").read_text(encoding="utf-8")


def test_every_setting_model_and_rival_is_documented():
    page = (ROOT / "docs/bench.md").read_text(encoding="utf-8")
    names = [*OPTIONS, *WORKLOADS, *MODEL_RIVALS, *MASK_RIVALS]
    assert [name for name in names if f"`{name}`" not in page] == []
