"""``PipelineTrainer`` in one process, against ``Trainer``."""

import subprocess
import sys

import pytest
import torch

import pipe_adapter
from pipe_adapter import apply_pipeline, explain
from tests.huggingface.training import (
    BEST,
    RUNS,
    SAVING,
    SIZES,
    Run,
    empty_model,
    llama,
    own_optimizer,
    run_named,
    transformers,
)

TWO = {"balance": [2, 2], "chunks": 2}


@pytest.mark.parametrize("name", RUNS)
def test_it_has_trainers_logs_weights_and_predictions(name, tmp_path):
    run_named(name).assert_same(run_named(name).result(tmp_path, TWO), run_named(name).expected())


@pytest.mark.parametrize("bf16", [False, True])
def test_a_backward_starts_before_the_last_forward(bf16, tmp_path):
    trainer = Run(args={"bf16": bf16, "max_steps": 1}).trainer(tmp_path, TWO | {"chunks": 4})
    trainer.train()
    inputs = next(iter(trainer.get_train_dataloader()))
    with pipe_adapter.trace(trainer.pipe) as trace:
        trainer.training_step(trainer.model, inputs, 20)
    starts = {
        kind: [span.start for span in trace.spans if span.kind == kind]
        for kind in ("forward", "backward")
    }
    assert min(starts["backward"]) < max(starts["forward"])
    assert explain(trainer.pipe).chunks == 4


def test_a_subclass_may_compute_the_loss(tmp_path):
    class Squaring(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs)
            return (output.loss**2, output) if return_outputs else output.loss**2

    class Pipelined(pipe_adapter.PipelineTrainer, Squaring):
        pass

    found = Run().result(tmp_path, TWO, cls=Pipelined)
    Run().assert_same(found, Run().result(tmp_path, cls=Squaring))


@pytest.mark.parametrize("name", ["metrics", "lora"])
def test_it_resumes(name, tmp_path):
    run = RUNS[name].with_args(**SAVING)
    whole = run.result(tmp_path, TWO)
    resumed = run.result(tmp_path / "again", {"balance": [1, 3]}, resume=tmp_path / "checkpoint-4")
    run.assert_same(resumed, whole, resumed=True)


@pytest.mark.parametrize("run", [Run(), Run(optimizer=own_optimizer)])
def test_a_model_on_the_meta_device_is_filled_from_its_folder(run, tmp_path):
    torch.manual_seed(0)
    llama().save_pretrained(tmp_path)
    run.assert_same(run.result(tmp_path / "run", TWO, model=empty_model(tmp_path)), run.expected())


def test_the_best_model_is_loaded_where_its_file_has_other_keys(tmp_path):
    """transformers renames and splits Mixtral's experts when it saves them."""
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, intermediate_size=16)
    run = Run(lambda: transformers.MixtralForCausalLM(config), SAVING | BEST)
    run = run.with_args(eval_strategy="steps", eval_steps=2, greater_is_better=True)
    trainer = run.trainer(tmp_path, TWO)
    trainer.train()
    assert trainer.state.best_global_step < trainer.state.global_step
    best = transformers.MixtralForCausalLM.from_pretrained(trainer.state.best_model_checkpoint)
    torch.testing.assert_close(trainer.model.state_dict(), best.state_dict(), rtol=0, atol=0)


def test_a_gradient_scaler_scales_the_step(tmp_path):
    losses = []
    for pipeline in (None, TWO):
        trainer = Run(args={"max_grad_norm": 0}).trainer(tmp_path, pipeline)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu")  # fp16=True needs a GPU for one.
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)


def test_a_meta_model_needs_a_folder(tmp_path):
    with torch.device("meta"):
        model = llama()
    with pytest.raises(ValueError, match="no folder with weights"):
        Run().trainer(tmp_path, TWO, model=model)


def test_a_model_may_go_to_a_second_trainer(tmp_path):
    run = Run()
    torch.manual_seed(0)
    plain = llama()
    torch.manual_seed(0)
    model = apply_pipeline(llama(), [1, 3], devices=["cpu", "cpu"])
    for pipeline in (None, TWO):
        found = run.result(tmp_path, pipeline, model=model, cls=pipe_adapter.PipelineTrainer)
        run.assert_same(found, run.result(tmp_path, model=plain))


@pytest.mark.parametrize(
    ("args", "pipeline", "message"),
    [
        ({"torch_compile": True}, TWO, "cannot honour torch_compile=True"),
        ({"optim": "lomo"}, TWO, "cannot honour optim='lomo'"),
        ({"optim": "galore_adamw_layerwise"}, TWO, "cannot honour optim="),
        ({"use_liger_kernel": True}, TWO, "cannot honour use_liger_kernel"),
        ({}, {"data_parallel": 2}, "only one process"),
        ({}, {"chunk": 2}, "'chunk', which apply_pipeline does not take"),
        ({}, {"balance": [2, 3]}, r"balance \[2, 3\]"),
    ],
)
def test_what_it_cannot_honour_is_an_error_at_construction(args, pipeline, message, tmp_path):
    model = llama()
    with pytest.raises((TypeError, ValueError), match=message):
        Run(args=args).trainer(tmp_path, pipeline, model=model)
    with pytest.raises(TypeError, match="needs a pipelined model"):
        explain(model)


def test_it_needs_a_model():
    with pytest.raises(TypeError, match="cannot use model_init"):
        pipe_adapter.PipelineTrainer(model_init=llama)


@pytest.mark.slow
def test_only_its_name_imports_transformers():
    code = "import sys; from pipe_adapter import *; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
