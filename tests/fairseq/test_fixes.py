"""Turning the fixes on and off, on a fairseq that fits and on one that does not."""

import pickle
import warnings
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import pipe_adapter
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.fairseq import patch
from pipe_adapter.fairseq.patching import fingerprint
from tests.fairseq.toy import ORDINARY, load, pipeline

MODEL = "fairseq.model_parallel.models.pipeline_parallel_transformer.model"


@contextmanager
def fixes_off():
    pipe_adapter.uninstall()
    try:
        yield
    finally:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*had been imported before")
            pipe_adapter.install()


def test_ordinary_models_compute_exactly_what_they_did(toy, tmp_path):
    flags = f"{ORDINARY} --dropout 0.3"
    fixed = load(toy.train(tmp_path / "fixed", flags, 3))
    with fixes_off():
        assert not hasattr(import_module(MODEL).import_pipe, "__wrapped__")
        stock = load(toy.train(tmp_path / "stock", flags, 3))
    weights = (
        {k: v for k, v in run["model"].items() if "_float" not in k} for run in (fixed, stock)
    )
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert fixed["extra_state"]["val_loss"] == stock["extra_state"]["val_loss"]


def other_forward(self, src_tokens, src_lengths, prev_output_tokens):
    return 2 * self.model((src_tokens, src_lengths, prev_output_tokens))


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("forward", other_forward, "forward_in_any_mode: the code of .*forward has been changed"),
        ("load_state_dict", lambda self, state: None, r"takes \(self, state\), not \(self, state_"),
    ],
)
def test_a_fairseq_with_other_code(fairseq, toy, name, replacement, message):
    with fixes_off(), pytest.MonkeyPatch.context() as edit, ExitStack() as undo:
        edit.setattr(import_module(MODEL).PipelineParallelTransformerModel, name, replacement)
        with pytest.warns(UserWarning, match=message):
            patch(fairseq, undo)
        with pytest.raises(RuntimeError, match=message):
            toy.build(pipeline())
        assert toy.loss(toy.build(ORDINARY)).isfinite()


def test_a_fairseq_that_lacks_something_inessential(fairseq, toy):
    with fixes_off(), pytest.MonkeyPatch.context() as edit, ExitStack() as undo:
        edit.delattr("fairseq.data.iterators.BackgroundConsumer")
        with pytest.warns(UserWarning, match="stop_prefetching_at_exit: .* is missing"):
            patch(fairseq, undo)
        assert toy.loss(toy.build(pipeline())).isfinite()


def test_fingerprints_are_the_same_on_every_python():
    assert fingerprint(other_forward) == "7e5e99c3"


@pytest.mark.skipif(TORCH_VERSION < (2, 6), reason="older torch loads any object")
def test_loading_stays_safe(fairseq, tmp_path):
    torch.save({"model": SimpleNamespace()}, path := tmp_path / "odd.pt")
    before = set(torch.serialization.get_safe_globals())
    with pytest.raises(pickle.UnpicklingError, match="TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"):
        fairseq.checkpoint_utils.load_checkpoint_to_cpu(str(path))
    assert set(torch.serialization.get_safe_globals()) == before
