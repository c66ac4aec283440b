"""Inputs that a library builds, and that do not have the batch's rows on dimension 0."""

import pytest
import torch

from pipe_adapter import NotSplitWarning, explain
from tests.blocks import models
from tests.libraries.support import WORKERS, assert_split, with_plain_copy

transformers = pytest.importorskip("transformers")
from tests.libraries import shrunken  # noqa: E402

pytestmark = pytest.mark.slow


def llava(images):
    """Row ``i`` has ``images[i]`` images, of four tokens each."""
    model = models.llava()
    ids = torch.randint(4, models.VOCABULARY - 1, (len(images), 14))
    ids[torch.arange(14) < 4 * torch.tensor(images)[:, None]] = model.config.image_token_id
    pixels = torch.randn(sum(images), 3, 8, 8)
    return model, {"input_ids": ids, "labels": ids, "pixel_values": pixels}


def qwen_vl():
    return shrunken.build("image_text", "qwen2_5_vl")


def qwen3_vl(images=(1, 1, 1, 1, 1)):
    """Its decoder gets the features of all rows' images in one tensor."""
    model = shrunken.build("image_text", "qwen3_vl")[0]
    vision, ids = model.config.vision_config, torch.randint(4, 99, (len(images), 16))
    for row, count in enumerate(images):
        for start in range(1, 5 * count, 5):
            ids[row, start : start + 4] = shrunken.IMAGE_TOKEN
    size = 3 * vision.temporal_patch_size * vision.patch_size**2
    return model, {
        "input_ids": ids,
        "labels": ids,
        "mm_token_type_ids": (ids == shrunken.IMAGE_TOKEN).long(),
        "pixel_values": torch.randn(16 * sum(images), size),
        "image_grid_thw": torch.tensor([[1, 4, 4]] * sum(images)),
    }


VISION_LANGUAGE = {
    "two images a row": lambda: llava([2] * 6),
    "as many images as rows": lambda: llava([2, 0, 1, 3, 0, 0]),
    "flat patches": qwen_vl,
    "flat features": qwen3_vl,
    "flat features, some rows with none": lambda: qwen3_vl((2, 0, 0, 3, 1, 0)),
}


def assert_decoder_is_split(name, devices=WORKERS, device="cpu"):
    model, batch = VISION_LANGUAGE[name]()
    model, plain = with_plain_copy(model, devices)
    models.assert_trains_alike(model, plain, batch, device)
    assert_split(model, "model.language_model")
    del batch["labels"]
    found = model.eval().generate(**models.to(device, batch), max_new_tokens=3)
    assert torch.equal(found.cpu(), plain.eval().generate(**batch, max_new_tokens=3))


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@pytest.mark.parametrize("name", VISION_LANGUAGE)
def test_vision_language_models(name):
    assert_decoder_is_split(name)


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
def test_images_that_move_to_other_rows_in_a_later_batch():
    model, batch = llava([1] * 6)
    model, plain = with_plain_copy(model, chunks=3)
    models.assert_trains_alike(model, plain, batch)
    models.assert_trains_alike(model, plain, llava([2, 1, 0, 0, 3, 0])[1])
    assert_split(model, "model.language_model")


@pytest.mark.parametrize("rows", [3, 4, 5])
def test_positions_with_the_batch_on_dimension_1(rows):
    model, plain = with_plain_copy(qwen_vl()[0], chunks=2)
    batch = models.text_batch(rows=rows)
    batch["position_ids"] = torch.randint(20, (3, *batch["input_ids"].shape))
    models.assert_trains_alike(model, plain, batch)
    assert explain(model).chunks == 2 or rows == 3  # Three rows look like the three planes.


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
def test_a_detectors_list_of_labels():
    """Each image has its own number of boxes, and the loss is a mean over all of them."""
    pytest.importorskip("scipy")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.YolosConfig(
        image_size=[16, 16], patch_size=8, num_hidden_layers=4, num_detection_tokens=5, **sizes
    )
    model, plain = with_plain_copy(transformers.YolosForObjectDetection(config))
    for counts in ([2] * 6, [1, 3, 2, 1, 4, 2]):
        labels = [
            {"class_labels": torch.randint(2, (count,)), "boxes": torch.rand(count, 4) / 2 + 0.1}
            for count in counts
        ]
        batch = {"pixel_values": torch.randn(6, 3, 16, 16), "labels": labels}
        models.assert_trains_alike(model, plain, batch)
        assert_split(model, "vit")


def flux_transformer():
    diffusers = pytest.importorskip("diffusers")
    widths = {"joint_attention_dim": 8, "pooled_projection_dim": 8, "attention_head_dim": 8}
    counts = {"num_layers": 2, "num_single_layers": 2, "num_attention_heads": 2}
    return diffusers.FluxTransformer2DModel(
        in_channels=4, axes_dims_rope=(2, 2, 4), **widths, **counts
    )


def flux_after_a_call(tokens, devices=WORKERS, device="cpu"):
    model, plain = with_plain_copy(flux_transformer(), devices)
    batch = {
        "hidden_states": torch.randn(4, 9, 4),
        "encoder_hidden_states": torch.randn(4, tokens, 8),
        "pooled_projections": torch.randn(4, 8),
        "timestep": torch.rand(4),
        "img_ids": torch.randint(3, (9, 3)).float(),
        "txt_ids": torch.zeros(tokens, 3),
    }
    models.assert_near(model(**models.to(device, batch)).sample, plain(**batch).sample)
    return model


def test_fluxs_position_ids():
    assert_split(flux_after_a_call(tokens=6))


def test_as_many_position_ids_as_rows():
    with pytest.warns(NotSplitWarning):
        flux_after_a_call(tokens=4)


def test_generate_batch():
    def tokens(model):
        results = model.eval().generate_batch(
            [[5, 6, 7], [8, 9], [10, 11, 12, 13]],
            generation_config=transformers.GenerationConfig(max_new_tokens=3, eos_token_id=-1),
            continuous_batching_config=transformers.ContinuousBatchingConfig(
                num_blocks=8, max_batch_tokens=32
            ),
            progress_bar=False,
        )
        return [result.generated_tokens for result in results.values()]

    found, expected = map(tokens, with_plain_copy(models.llama()))
    assert found == expected and list(map(len, found)) == [3, 3, 3]
