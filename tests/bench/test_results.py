import json
from dataclasses import replace

import pytest

from pipe_adapter.bench.documents import BadInput
from pipe_adapter.bench.plot import draw, save_plot
from pipe_adapter.bench.report import format_comparison, format_outcome
from pipe_adapter.bench.results import read_results, write_results
from tests.bench.conftest import outcome_of, results_of

SECONDS = {
    "plain": [0.002, 0.002, 0.002],
    "pipe:never": [0.004, 0.003, 0.009],
    "fairscale:except_last": [0.010, 0.009, 0.011],
}


def line_of(rival, text):
    return next(" ".join(line.split()) for line in text.splitlines() if rival in line.split()[:1])


def test_the_table_gives_each_figure_against_fairscale():
    table = format_outcome(outcome_of(SECONDS))
    assert line_of("pipe:never", table) == (
        "pipe:never 1 4.00 ms 3.00 ms 75% 8,000.0 250.0 us 2.50x 3.00x 1.0 (100%) 4.0 (40%) 0.0"
    )
    assert "against fairscale:except_last" in table


def test_the_baseline_is_the_plain_model_if_the_one_asked_for_did_not_run():
    seconds = {"pipe:never": [1.0], "plain": [2.0]}
    assert outcome_of(seconds, baseline="torch").baseline().rival == "plain"
    assert outcome_of(seconds, baseline="pipe", checkpoint="never").baseline().rival == "pipe:never"


@pytest.mark.parametrize(
    ("settings", "ideal"),
    [
        ({"balance": [1, 1, 1, 1]}, (16 + 4 - 1) * 0.06),
        ({"balance": [1, 1, 1, 1], "backward": False}, (16 + 4 - 1) * 0.02),
        ({"balance": [1, 3]}, (1 + 16 * 3) * 0.06),
        ({"balance": [2, 2], "batch": 18}, (9 + 2 - 1) * 0.12),
    ],
)
def test_the_share_of_the_ideal_pipeline(settings, ideal):
    seconds = {"plain": [1.0], "pipe:never": [2 * ideal]}
    outcome = outcome_of(seconds, model="waiting", chunks=16, devices=["cpu"] * 4, **settings)
    shares = [outcome.figures(row)["share_of_ideal"] for row in outcome.rows]
    assert shares == [None, pytest.approx(0.5)]


def test_each_schedule_has_its_own_ideal():
    seconds = {"train-step:never": [1.0], "train-step:never:schedule=zero_bubble_v": [1.0]}
    outcome = outcome_of(seconds, model="waiting-split", stages=4, chunks=8, devices=["cpu"] * 4)
    # 1F1B idles for 3 whole steps of a stage, and the V only for 3 forwards of a half stage.
    assert [outcome.ideal_seconds(row) for row in outcome.rows] == pytest.approx([0.66, 0.51])


def test_results_survive_the_file(tmp_path):
    results = results_of(outcome_of(SECONDS), outcome_of({"ours": [1e-6]}, model="mask"))
    write_results(results, tmp_path / "results.json")
    assert read_results(tmp_path / "results.json") == results


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda d: d.pop("format"), "holds no benchmark results"),
        (lambda d: d.update(version=2), "has version 2"),
        (lambda d: d.update(cases=[]), "no cases"),
        (lambda d: d.update(cases=[3]), "is damaged"),
        (lambda d: d["cases"][0]["settings"].pop("batch"), "'batch' is missing"),
        (lambda d: d["cases"][0]["rows"][0].update(seconds=[]), "seconds must be one value"),
        (lambda d: d["cases"][0]["rows"][0].update(seconds=[0]), "seconds holds a 0"),
    ],
)
def test_damaged_results_are_explained(tmp_path, damage, message):
    path = tmp_path / "results.json"
    write_results(results_of(outcome_of(SECONDS)), path)
    document = json.loads(path.read_text())
    damage(document)
    path.write_text(json.dumps(document))
    with pytest.raises(BadInput, match=message):
        read_results(path)


def test_a_comparison_shows_what_changed():
    old = results_of(outcome_of(SECONDS | {"torch:never": [1.0]}), outcome_of(SECONDS, chunks=2))
    now = SECONDS | {"pipe:never": [0.002, 0.002, 0.002], "plain": [0.003, 0.003, 0.003]}
    new = results_of(outcome_of(now, rounds=3), outcome_of(SECONDS, chunks=8), torch="2.14.1")
    text = format_comparison(old, new)
    assert "torch: 2.13.0 -> 2.14.1" in text
    assert line_of("pipe:never", text) == (
        "pipe:never faster 4.00 ms -> 2.00 ms -50% 2.50x -> 5.00x 1.0 -> 1.0 4.0 -> 2.0"
    )
    assert "slower" in line_of("plain", text)
    assert "within spread" in line_of("fairscale:except_last", text)
    assert "only in the old run" in line_of("torch:never", text)
    assert "chunks 8\n  Only in this run" in text
    assert "chunks 2\n  Only in the old run" in text


def test_cases_that_differ_only_in_their_rivals_are_compared_with_their_like():
    always, never = (
        outcome_of({"plain": [0.001], f"pipe:{mode}": [0.002]}, checkpoint=mode)
        for mode in ("always", "never")
    )
    text = format_comparison(results_of(always, never), results_of(never))
    assert "2.00 ms -> 2.00 ms" in line_of("pipe:never", text)


def test_the_plot_draws_speed_and_memory_against_chunks(tmp_path):
    pytest.importorskip("matplotlib")
    results = results_of(
        outcome_of({"pipe:never": [0.004]}, chunks=8),
        outcome_of({"pipe:never": [0.002]}, chunks=2),
        outcome_of({"pipe:never": [0.001]}, batch=8),
        replace(outcome_of({}, batch=4), failed={"plain-chunks": "no memory"}),
    )
    speed, memory, other_speed, *_ = draw(results).axes
    assert speed.lines[0].get_xydata().tolist() == [[2, 16000], [8, 8000]]
    assert memory.lines[0].get_xydata().tolist() == [[2, 2], [8, 4]]
    assert other_speed.lines[0].get_xydata().tolist() == [[4, 8000]]
    save_plot(results, tmp_path / "plot.svg")
    assert "a $cpu^$" in (tmp_path / "plot.svg").read_text(encoding="utf-8")
