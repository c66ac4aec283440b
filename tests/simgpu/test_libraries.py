"""Other libraries on four simulated GPUs, where a tensor on the wrong device is an error."""

import copy
import importlib
import time

import pytest
import torch
from torch import nn
from torch._functorch.aot_autograd import make_boxed_func
from torch.nn.utils import rnn

from pipe_adapter import Pipe, train_step
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from tests import simgpu
from tests.blocks import models, offloading
from tests.libraries import support, test_compile
from tests.planning import quantized

DEVICES = list(map(torch.device, simgpu.DEVICES))
FIRST = DEVICES[0]


def checks_for(name):
    """They skip on import if their library is missing, which must not skip all of these."""
    return importlib.import_module(f"tests.libraries.test_{name}")


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("recipe", ["SFT", "padding-free SFT", "DPO", "GRPO"])
def test_trl(recipe, when, tmp_path):
    checks_for("trl").assert_trains_alike(recipe, tmp_path, when, DEVICES)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("kind", ["PromptTuning", "PrefixTuning"])
def test_prompt_learning(kind, when):
    with simgpu.measure() as report:
        checks_for("peft").assert_learns_prompts(kind, when, DEVICES, FIRST)
    assert not report.races


def test_an_adapter_for_each_row_in_beam_search():
    peft = checks_for("peft")
    pair = peft.two_adapters("llama", DEVICES)
    peft.assert_generates_alike(*pair, FIRST, adapter_names=peft.NAMES, num_beams=2)


@pytest.mark.parametrize("device", [FIRST, "cpu"])
def test_a_packed_row(device):
    model, plain = support.with_plain_copy(models.llama(), DEVICES)
    with simgpu.measure() as report:
        batch = support.packed_batch(return_flash_attn_kwargs=True)
        models.assert_trains_alike(model, plain, batch, device)
    support.assert_split(model)
    assert not report.races


@pytest.mark.parametrize("name", ["two images a row", "flat patches", "flat features"])
def test_vision_language_models(name):
    checks_for("inputs").assert_decoder_is_split(name, DEVICES, FIRST)


def test_flux():
    support.assert_split(checks_for("inputs").flux_after_a_call(6, DEVICES[:2], FIRST))


@pytest.mark.parametrize("how", [test_compile.in_place, test_compile.its_forward])
def test_compiled_blocks(how):
    test_compile.assert_every_call_is_compiled(models.Stack(), how, "after", DEVICES, FIRST)


def test_compiled_backwards_overlap():
    """Each GPU's thread is in its compiled node while the other enters its own."""
    from torch._dynamo.backends.common import aot_autograd

    def slow(graph, _):
        return make_boxed_func(lambda *args: time.sleep(0.02) or graph(*args))

    model, plain = support.with_plain_copy(models.Stack(), DEVICES[:2])
    torch.compiler.reset()
    backend = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(graph), bw_compiler=slow)
    for block in model.blocks:
        block.compile(backend=backend)
    models.assert_trains_alike(model, plain, models.text_batch(), FIRST)


def test_the_models_own_checkpointing_with_dropout():
    model = support.pipelined(models.gpt2(dropout=0.1), DEVICES, rng="layer")
    batch, gradients = models.to(FIRST, models.text_batch()), []
    for enable in (model.gradient_checkpointing_disable, model.gradient_checkpointing_enable):
        enable()
        torch.manual_seed(0)
        model(**batch).loss.backward()
        gradients.append(models.take_gradients(model))
    models.assert_near(*gradients)


@pytest.mark.parametrize("name", ["4bit", "4bit-double"])
def test_offloaded_4_bit_weights(name, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 6}
    quantized.save_model(tmp_path, **sizes)

    def load():
        model = quantized.load_quantized(tmp_path, name, bnb_4bit_compute_dtype=torch.float32)
        return support.with_adapter(model, target_modules=["v_proj"]).float()

    plain, model = load(), load()
    support.pipelined(model, DEVICES[:2], offload=True)
    batch = models.text_batch()
    # On a device that it has no kernels for, bitsandbytes would compile some.
    with simgpu.measure() as report, torch.compiler.set_stance("force_eager"):
        models.assert_trains_alike(model, plain, batch, FIRST)
        loss = model(**models.to(FIRST, batch)).loss
    assert not report.races
    support.assert_split(model)
    offloading.assert_at_rest(model)
    support.assert_same_weights(model, plain)
    packed = [weight for weight in model.parameters() if hasattr(weight, "quant_state")]
    assert packed and all(weight.quant_state.absmax.is_pinned() for weight in packed)
    # bitsandbytes keeps each weight on its node, where no saved-tensor hook sees it.
    nodes = [node for node in nodes_behind([loss]) if "MatMul4Bit" in node.name()]
    assert nodes and not any(tree.tensors(node.tensors, objects=False) for node in nodes)


def test_offloading_refuses_8_bit_weights(tmp_path):
    model = quantized.load_quantized(quantized.save_model(tmp_path), "8bit")
    with pytest.raises(ValueError, match=r"Int8Params.*\n.*in 4 bits"):
        support.pipelined(model.requires_grad_(False), DEVICES, offload=True)


class _Packing(models.Residual):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        packed = packed._replace(data=super().forward(packed.data))
        return rnn.pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))[0]


class Packing(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(_Packing() for _ in range(4))

    def forward(self, x, lengths):
        for block in self.blocks:
            x = block(x, lengths)
        return x


def test_lengths_stay_on_the_cpu():
    model, plain = support.with_plain_copy(Packing(), DEVICES)
    x, lengths = torch.randn(8, 5, models.WIDTH), torch.tensor([5, 2, 4, 1, 3, 5, 2, 4])
    expected = plain(x, lengths)
    models.assert_near(model(x.to(FIRST), lengths), expected)
    support.assert_split(model)
    loss_fn = nn.functional.mse_loss
    loss_fn(expected, x).backward()
    train_step(model, x.to(FIRST), lengths, target=x, loss_fn=loss_fn)
    models.assert_near(models.take_gradients(model), models.take_gradients(plain))


@pytest.mark.filterwarnings("ignore:A module that holds a pipeline was moved")
@pytest.mark.parametrize("front_end", ["apply_pipeline", "Pipe"])
def test_lightning_resumes_with_each_stages_state_on_its_gpu(front_end, tmp_path):
    lightning = pytest.importorskip("lightning")
    layers = nn.Sequential(*(models.Residual() for _ in range(4)))
    loader = torch.utils.data.DataLoader(torch.randn(1, models.WIDTH).repeat(32, 1), batch_size=8)

    class AnyDevice(lightning.pytorch.accelerators.CPUAccelerator):
        def setup_device(self, device):
            pass

    class Tuning(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            own = copy.deepcopy(layers)
            is_pipe = front_end == "Pipe"
            self.model = (
                Pipe(own, [1] * 4, devices=DEVICES, chunks=4)
                if is_pipe
                else support.pipelined(own, DEVICES)
            )

        def on_train_start(self):
            for parameter, state in self.trainer.optimizers[0].state.items():
                assert state["exp_avg"].device == parameter.device

        def training_step(self, x):
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.1)

    def fit(steps, **options):
        strategy = lightning.pytorch.strategies.SingleDeviceStrategy(FIRST, AnyDevice())
        trainer = lightning.Trainer(strategy=strategy, max_steps=steps, barebones=True)
        trainer.fit(Tuning(), loader, **options)
        return trainer

    fit(1).save_checkpoint(tmp_path / "last.ckpt")
    trainers = fit(3, ckpt_path=tmp_path / "last.ckpt"), fit(3)
    models.assert_near(*(trainer.model.state_dict() for trainer in trainers))
