"""Run each recipe of docs/libraries.md as it stands, on a tiny model."""

import re
from pathlib import Path

import pytest
import torch

from pipe_adapter import apply_pipeline, explain, train_step
from tests.blocks import models
from tests.libraries.support import WORKERS, with_adapter

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

PAGE = (Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
RECIPES = dict(re.findall(r"^## (.*)\n\n```python\n((?s:.*?))```", PAGE, re.MULTILINE))


def trl():
    from tests.libraries import test_trl

    settings = {"max_steps": 1, "use_cpu": True, "bf16": False, "report_to": []}
    data = {"dataset": test_trl.dataset("text"), "tokenizer": test_trl.tokenizer()}
    return {"model": models.llama(), "settings": settings, **data}


def packed():
    return {"model": models.llama(), "documents": [{"input_ids": [5, 6, n]} for n in range(7, 13)]}


def vision_language():
    return {"vision_language_model": models.llava(), "inputs": models.images_and_text()}


def flux():
    from tests.libraries.test_inputs import flux_transformer

    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKL(
        block_out_channels=(4,), latent_channels=1, norm_num_groups=1, shift_factor=0.1
    )
    texts = dict.fromkeys(["text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    whole = diffusers.FluxPipeline(scheduler, vae, transformer=flux_transformer(), **texts)
    prompt = {"prompt_embeds": torch.randn(4, 5, 8), "pooled_prompt_embeds": torch.randn(4, 8)}
    prompt |= {"height": 8, "width": 8, "output_type": "pt"}
    return {"flux": whole, "model": whole.transformer, "prompt": prompt}


def quantized():
    pytest.importorskip("bitsandbytes")
    models.llama().save_pretrained("saved")
    return {"name": "saved"}


def resumed():
    lightning = pytest.importorskip("lightning")

    class Tuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = models.Stack()

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    loader = torch.utils.data.DataLoader([models.text_batch()] * 2, batch_size=None)
    settings = {"accelerator": "cpu", "barebones": True}
    trainer = lightning.Trainer(max_steps=1, **settings)
    trainer.fit(Tuning(), loader)
    trainer.save_checkpoint("last.ckpt")
    module = Tuning()
    given = {"module": module, "model": module.model, "loader": loader, "checkpoint": "last.ckpt"}
    return given | {"settings": settings | {"max_steps": 2}}


GIVEN = {
    "TRL": trl,
    "Packed batches": packed,
    "peft": lambda: {"peft_model": with_adapter(models.llama())},
    "Vision-language models": vision_language,
    "diffusers": flux,
    "bitsandbytes": quantized,
    "Lightning": resumed,
    "torch.compile": lambda: {"model": models.llama(), "options": {"backend": "aot_eager"}},
}


def test_every_recipe_is_run():
    assert RECIPES.keys() == GIVEN.keys() and len(RECIPES) == PAGE.count("```python")


@pytest.mark.parametrize("title", GIVEN)
def test_recipe(title, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    names = {"apply_pipeline": apply_pipeline, "train_step": train_step, "devices": WORKERS}
    names |= {"prompts": torch.randint(4, models.VOCABULARY, (4, 6)), **GIVEN[title]()}
    # A tiny model gains nothing from micro-batches, so their number is fixed.
    exec(RECIPES[title].replace("devices=devices", "devices=devices, chunks=2"), names)
    model = next(value for name, value in names.items() if name.endswith("model"))
    assert explain(model).chunks == 2, str(explain(model))
