"""fairseq's commands and ``pipe-adapter convert``, on checkpoints that fairseq really trained."""

import logging
import shlex

import pytest
import torch

from pipe_adapter.cli.main import main
from pipe_adapter.fairseq import keys
from tests.fairseq.toy import (
    ORDINARY,
    SHARED,
    assert_same_translations,
    load,
    pipeline,
)

BLEU = """--eval-bleu --eval-bleu-args '{"beam": 2, "max_len_b": 7}'"""
EXTRAS = f"{SHARED} --store-ema --ema-decay 0.5 --ema-fp32 {BLEU}"
PIPELINE = f"{pipeline()} {EXTRAS} --num-embedding-chunks 3 --pipeline-checkpoint except_last"
REBALANCED = f"{pipeline('[2,2,4]', 3)} {EXTRAS} --num-embedding-chunks 2"
PLAIN = f"{ORDINARY} {EXTRAS}"
STOP, END = 8, 14  # An epoch has 6 updates.


def convert(old, new, flags=""):
    assert main(["convert", str(old), str(new), *shlex.split(flags)]) == 0
    return new


def learned(weights):
    # Softmax ignores the keys' bias, so Adam moves it by rounding errors alone.
    plain = keys.convert_weights(weights, None)
    return {k: v for k, v in plain.items() if not k.endswith(("_float_tensor", "k_proj.bias"))}


def assert_same_training(actual, expected, tolerance=1e-4):
    actual, expected = load(actual), load(expected)
    pairs = [(actual["model"], expected["model"])]
    if "ema" in expected["extra_state"]:
        # Not "ema", from which fairseq's ordinary model drops the final norms by itself.
        pairs.append([run["extra_state"]["ema_fp32_params"] for run in (actual, expected)])
    for pair in pairs:
        torch.testing.assert_close(*map(learned, pair), rtol=0, atol=tolerance)
    losses = (checkpoint["extra_state"]["val_loss"] for checkpoint in (actual, expected))
    torch.testing.assert_close(*losses, rtol=0, atol=15 * tolerance)  # It has three decimals.


@pytest.fixture(scope="module")
def saved(toy):
    return toy.trained(PIPELINE, STOP)


@pytest.fixture(scope="module")
def plain(toy, saved):
    return convert(saved, toy.folder / "plain.pt", "--to plain")


@pytest.fixture(scope="module")
def translations(toy, plain):
    return toy.translate(plain)


@pytest.fixture
def built(fairseq, monkeypatch):
    """The models that the commands have loaded."""
    models, original = [], fairseq.models.build_model

    def build_model(*args, **kwargs):
        models.append(original(*args, **kwargs))
        return models[-1]

    monkeypatch.setattr(fairseq.models, "build_model", build_model)
    return models


def balance_of(model):
    return model.model.balance if hasattr(model, "model") else None


def bleu_counts(path):
    meters = load(path)["extra_state"]["metrics"]["valid"]
    return {name: state["sum"] for _, name, _, state in meters if name.startswith("_bleu")}


def test_a_resumed_run_is_the_run_that_never_stopped(toy, tmp_path):
    flags = f"{pipeline()} --dropout 0.2 --pipeline-checkpoint always"
    toy.train(tmp_path / "stopped", flags, 4)
    resumed = toy.train(tmp_path / "stopped", flags, 8)
    assert_same_training(resumed, toy.train(tmp_path / "whole", flags, 8), tolerance=0)


@pytest.mark.parametrize("flags", [PLAIN, REBALANCED], ids=["ordinary", "rebalanced"])
def test_resuming_as_another_model(toy, saved, tmp_path, flags):
    resumed = toy.train(tmp_path, f"{flags} --restore-file {saved}", END)
    assert_same_training(resumed, toy.trained(PIPELINE, END))


def test_resuming_from_converted_files(toy, saved, plain, tmp_path):
    again = convert(plain, tmp_path / "again.pt", "--balance 2,2,4 --to torch")
    for name, flags, path in [("plain", PLAIN, plain), ("again", REBALANCED, again)]:
        resumed = toy.train(tmp_path / name, f"{flags} --restore-file {path}", END)
        assert_same_training(resumed, toy.trained(PIPELINE, END))


def test_resuming_an_ordinary_run_as_a_pipeline(toy, tmp_path):
    # Untied, and with a final norm: the output layer's parameters come in another order.
    flags = "--decoder-normalize-before"
    stopped = toy.trained(f"{ORDINARY} {flags}", 4)
    resumed = toy.train(tmp_path / "piped", f"{pipeline()} {flags} --restore-file {stopped}", 8)
    assert_same_training(resumed, toy.trained(f"{ORDINARY} {flags}", 8))


def test_finetuning_and_eval_bleu_cross_over(toy, saved, plain, tmp_path):
    one = toy.train(tmp_path / "one", f"{PLAIN} --finetune-from-model {saved}", 2)
    other = toy.train(tmp_path / "other", f"{REBALANCED} --finetune-from-model {plain}", 2)
    assert_same_training(one, other)
    assert bleu_counts(one)["_bleu_counts"][0] > 0
    torch.testing.assert_close(bleu_counts(one), bleu_counts(other))


def test_a_world_of_one_pipelines_devices(toy, saved, tmp_path):
    assert_same_training(toy.train(tmp_path, f"{PIPELINE} --distributed-world-size 2", STOP), saved)
    with pytest.raises(ValueError, match="Use --distributed-world-size 1"):
        toy.train(tmp_path, f"{PIPELINE} --distributed-world-size 4", STOP)


def test_fp16_updates_every_stage(toy, tmp_path):
    flags = f"{pipeline()} --fp16 --fp16-init-scale 1 --disable-validation"
    before = load(toy.train(tmp_path, flags, 2))
    after = load(path := toy.train(tmp_path, flags, 3))["model"]
    matrices = [key for key, value in after.items() if value.dim() == 2]
    assert matrices
    assert not any(torch.equal(after[key], before["model"][key]) for key in matrices)
    with pytest.raises(ValueError, match="--fp16-no-flatten-grads"):
        toy.train(tmp_path / "plain", f"{ORDINARY} --fp16 --restore-file {path}", 4)


def test_optimizer_state_that_cannot_be_cut(toy, tmp_path, capsys):
    flags = f"{SHARED} --optimizer adafactor --disable-validation"
    saved = toy.train(tmp_path, f"{pipeline()} {flags} --num-embedding-chunks 2", 1)
    restore = f"{flags} --restore-file {saved}"
    toy.train(tmp_path / "a", f"{pipeline('[4,4]')} {restore} --num-embedding-chunks 2", 2)
    with pytest.raises(ValueError, match=r"(?s)exp_avg_sq_row.*--reset-optimizer"):
        toy.train(tmp_path / "b", f"{ORDINARY} {restore}", 2)
    assert "last_optimizer_state" not in load(convert(saved, tmp_path / "plain.pt"))
    assert "Left out the optimizer state" in capsys.readouterr().out


HALVES = (
    "--pipeline-encoder-balance [2,2] --pipeline-encoder-devices [0,1] "
    "--pipeline-decoder-balance [1,3] --pipeline-decoder-devices [2,0]"
)


@pytest.mark.parametrize(
    ("source", "flags", "balance"),
    [
        ("saved", "", [3, 5]),
        ("saved", "--pipeline-model-parallel --pipeline-chunks 4", [3, 5]),
        ("saved", f"--pipeline-model-parallel --pipeline-chunks 3 {HALVES}", [2, 2, 1, 3]),
        ("saved", "--pipeline-model-parallel --pipeline-balance [1,6,1]", [1, 6, 1]),
        ("saved", """--model-overrides '{"arch": "transformer"}'""", None),
        ("saved", """--model-overrides '{"_name": "transformer_iwslt_de_en"}'""", None),
        ("plain", "--pipeline-model-parallel --pipeline-balance [6,2]", [6, 2]),
        ("plain", f"--pipeline-model-parallel {HALVES}", [2, 2, 1, 3]),
    ],
)
def test_generate(toy, translations, request, built, source, flags, balance):
    actual = toy.translate(request.getfixturevalue(source), flags)
    assert balance_of(built[-1]) == balance
    assert_same_translations(actual, translations)


@pytest.mark.parametrize("flags", ["--balance 1,1,6", "--balance 1,1,6 --to torch"])
@pytest.mark.parametrize("source", ["saved", "plain"])
def test_generate_after_convert(toy, translations, request, built, tmp_path, source, flags):
    path = convert(request.getfixturevalue(source), tmp_path / "new.pt", flags)
    assert_same_translations(toy.translate(path), translations)
    assert balance_of(built[-1]) == [1, 1, 6]
    if "torch" not in flags:
        assert list(load(path)["model"]) == list(built[-1].state_dict())


def test_interactive(toy, saved, translations):
    flags = f"--input {toy.folder / 'test.src'} --buffer-size 6 --batch-size 6"
    flags += " --pipeline-model-parallel --pipeline-chunks 4"
    assert_same_translations(toy.translate(saved, flags, "interactive"), translations)


def test_scoring_references(toy, saved, plain):
    flags = "--score-reference --pipeline-chunks 2"
    assert_same_translations(toy.translate(saved, flags), toy.translate(plain, flags))


@pytest.mark.parametrize(
    ("source", "flags", "balance"),
    [
        ("saved", "", [3, 5]),
        ("saved", """--model-overrides '{"_name": "transformer"}'""", None),
        ("plain", "--pipeline-model-parallel --pipeline-balance [5,3]", [5, 3]),
    ],
)
def test_validate(toy, saved, request, built, caplog, monkeypatch, source, flags, balance):
    monkeypatch.setattr("fairseq_cli.validate.reset_logging", lambda: None)
    path = request.getfixturevalue(source)
    caplog.clear()
    with caplog.at_level(logging.INFO):
        toy.run("validate", f"{toy.data} --task translation --path {path} --batch-size 16 {flags}")
    assert balance_of(built[-1]) == balance
    assert f"| loss {load(saved)['extra_state']['val_loss']:g} |" in caplog.text


def test_a_checkpoint_with_args_in_place_of_cfg(toy, saved, translations, tmp_path):
    checkpoint = load(saved)
    checkpoint["args"] = checkpoint.pop("cfg")["model"]
    del checkpoint["args"]._name
    torch.save(checkpoint, old := tmp_path / "old.pt")
    as_ordinary = """--model-overrides '{"arch": "transformer"}'"""
    for path, flags in [(old, ""), (old, as_ordinary), (convert(old, tmp_path / "new.pt"), "")]:
        assert_same_translations(toy.translate(path, flags), translations)


def test_a_model_that_a_pipeline_would_not_compute(toy, tmp_path, capsys):
    path = toy.train(tmp_path, f"{ORDINARY} --no-scale-embedding --disable-validation", 1)
    with pytest.raises(ValueError, match="--no-scale-embedding"):
        toy.translate(path, "--pipeline-model-parallel --pipeline-balance [4,4]")
    with pytest.raises(ValueError, match="--no-scale-embedding"):
        toy.train(tmp_path / "piped", f"{pipeline()} --finetune-from-model {path}", 1)
    assert main(["convert", str(path), str(tmp_path / "new.pt"), "--balance", "4,4"]) == 2
    assert "--no-scale-embedding" in capsys.readouterr().err
