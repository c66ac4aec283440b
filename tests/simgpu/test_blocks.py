"""``apply_pipeline`` on four simulated GPUs: the plain model's numbers, no race, and overlap."""

import copy
import pickle

import pytest
import torch

from pipe_adapter import apply_pipeline, find_blocks, remove_pipeline, train_step
from pipe_adapter.blocks.pipeline import pipeline_of
from tests import simgpu
from tests.blocks import models, test_api, test_tools

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
DEVICES = list(map(torch.device, simgpu.DEVICES))
FIRST = DEVICES[0]


@pytest.mark.parametrize("checkpoint", ["never", "always"])
@pytest.mark.parametrize("name", models.CASES)
def test_training(name, checkpoint):
    with simgpu.measure() as report:
        models.assert_case_trains_alike(name, DEVICES, FIRST, checkpoint=checkpoint)
    assert not report.races


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("name", models.GENERATORS)
def test_generation(name, beams):
    with simgpu.measure() as report:
        models.assert_generates_alike(name, DEVICES, FIRST, num_beams=beams)
    assert not report.races


def costing(model, chunks):
    """Each stage takes 1 for a row's forward and 2 for its backward."""

    def spend(module, args, output):
        return simgpu.Cost(len(output), 2 * len(output))(output)

    for name in find_blocks(model):
        model.get_submodule(name).register_forward_hook(spend)
    return apply_pipeline(model, [1] * 4, devices=DEVICES, chunks=chunks)


STEPS = {
    "call": lambda model, batch: model(**batch).loss.backward(),
    "train_step": lambda model, batch: train_step(model, **batch),
    "generate": lambda model, batch: model.generate(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        max_new_tokens=8,
        min_new_tokens=8,
    ),
}


def time_of(step, model):
    batch = models.to(FIRST, models.text_batch(left=True, rows=8))
    step(model, batch)
    with simgpu.measure(copy_time=0.02) as report:
        step(model, batch)
    return report.makespan


@pytest.mark.parametrize("make_model", [models.llama, models.qwen])
@pytest.mark.parametrize("step", STEPS)
def test_all_devices_work_at_once(step, make_model):
    """In virtual time. The ideal is 2.91 for a step, and 3.66 for eight tokens."""
    serial, pipelined = (time_of(STEPS[step], costing(make_model(), chunks)) for chunks in (1, 8))
    assert serial / pipelined >= (3.5 if step == "generate" else 2.75)


def devices_of(model):
    return {name: parameter.device for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("embedding", [0, 1], ids=["with blocks", "alone"])
def test_a_device_map_is_taken_over_and_given_back(embedding):
    accelerate = pytest.importorskip("accelerate")
    plain, last = models.llama(), str(DEVICES[3])
    device_map = {"model.embed_tokens": str(FIRST), "model.rotary_emb": last}
    device_map |= {f"model.layers.{i}": str(DEVICES[d]) for i, d in enumerate([embedding, 2, 2, 3])}
    device_map |= {"model.norm": last, "lm_head": last}
    model = accelerate.dispatch_model(copy.deepcopy(plain), device_map)
    before, batch = devices_of(model), models.text_batch()

    apply_pipeline(model, chunks=4)
    assert (pipeline_of(model).balance, devices_of(model)) == ([1, 2, 1], before)
    assert not any(hasattr(module, "_hf_hook") for module in model.modules())
    with simgpu.measure() as report:
        models.assert_trains_alike(pickle.loads(pickle.dumps(model)), plain, batch, FIRST)
    assert not report.races

    remove_pipeline(model)
    assert (model.hf_device_map, devices_of(model)) == (device_map, before)
    models.assert_near(model(**models.to(FIRST, batch)).loss, plain(**batch).loss)


def test_a_move_leaves_the_stages_and_removal_does_not():
    model, plain = models.pipelined(models.qwen(), DEVICES)
    before = devices_of(model)
    assert set(before.values()) == set(model.hf_device_map.values()) == set(DEVICES)
    with pytest.warns(UserWarning, match="stages stay"):
        torch.nn.ModuleList([model]).to(FIRST, torch.float64)
    assert (devices_of(model), model.dtype) == (before, torch.float64)
    for device in (torch.device("cpu"), FIRST, DEVICES[2]):
        output = model(**models.to(device, models.text_batch()))
        assert output.loss.device == output.logits.device == device
    remove_pipeline(model)
    assert devices_of(model) == devices_of(plain)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_parts_can_be_called():
    model, plain = models.pipelined(models.qwen(), DEVICES)
    ids = models.text_batch()["input_ids"]
    models.assert_near(model.lm_head(model.model(ids.to(FIRST))[0]), plain(ids).logits)


@pytest.mark.parametrize("first", ["lora", "pipeline"])
def test_lora(first):
    models.assert_trains_alike(*test_tools.lora_pair(first, DEVICES), models.text_batch(), FIRST)


def test_random_numbers_by_layer_ignore_the_split():
    expected = test_api.dropout_steps(test_api.as_call, DEVICES[:2], rng="layer")
    found = test_api.dropout_steps(test_api.as_step, DEVICES, rng="layer", checkpoint="always")
    models.assert_near(found, expected)


class LayerDrop(models.Stack):
    def body(self, x):
        for block in self.blocks:
            x = block(x) if torch.rand(()) < 0.7 else x
        return x


def test_layerdrop_repeats():
    model, _ = models.pipelined(LayerDrop(), DEVICES)
    batch, losses = models.text_batch(), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        losses.append(train_step(model, **batch).item())
    assert losses[0] == losses[1] != losses[2] != train_step(model, **batch).item()


def test_a_checkpoint_around_a_block_with_dropout_is_refused():
    model, _ = models.pipelined(test_api.Checkpointed(lambda: models.Residual(0.5)), DEVICES)
    with pytest.raises(RuntimeError, match="checkpoint='always'"):
        train_step(model, **models.text_batch())


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_dropout(reentrant):
    test_tools.assert_checkpointing_agrees(reentrant, DEVICES)


@pytest.mark.slow
def test_trainer(tmp_path):
    test_tools.assert_trainer_agrees(tmp_path, DEVICES)
