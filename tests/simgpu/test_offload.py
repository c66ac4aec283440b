"""``offload=True`` against the plain model: numbers, races, copies and memory."""

import copy
import gc
import pickle
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from pipe_adapter import (
    NotSplitWarning,
    apply_pipeline,
    explain,
    load_checkpoint,
    remove_pipeline,
    save_checkpoint,
    train_step,
    verify,
)
from pipe_adapter._utils import torch_compat
from pipe_adapter.blocks.offload.streamer import Streamer
from tests import simgpu
from tests.blocks import models
from tests.blocks.offloading import assert_at_rest, frozen_block_weights, mostly_frozen, offloaded
from tests.libraries.support import assert_same_weights, with_adapter
from tests.runtime.test_interrupts import Interrupter

DEVICES = list(map(torch.device, simgpu.DEVICES))
FIRST = DEVICES[0]
pytestmark = pytest.mark.filterwarnings("error::pipe_adapter.NotSplitWarning")
on_one_and_three = pytest.mark.parametrize("devices", [DEVICES[:1], DEVICES[:3]], ids=len)


@pytest.fixture(autouse=True)
def no_races():
    with simgpu.measure() as report:
        yield
    assert report.races == []


@pytest.fixture
def copies(monkeypatch):
    """Counts how often each block is copied to its GPU."""
    counts, start = Counter(), Streamer._start

    def counting(streamer, block):
        counts[block] += 1
        start(streamer, block)

    monkeypatch.setattr(Streamer, "_start", counting)
    return counts


def lora_llama():
    return with_adapter(models.llama(num_hidden_layers=8), target_modules=["v_proj", "up_proj"])


def assert_trains_alike(model, plain):
    models.assert_trains_alike(model, plain, models.text_batch(), FIRST)


@pytest.mark.parametrize("name", sorted(models.CASES.keys() - {"StateOnSelf"}))
def test_calls_and_steps(name):
    make_model, make_batch = models.CASES[name]
    model, plain = offloaded(mostly_frozen(make_model()), DEVICES[:3])
    models.assert_trains_alike(model, plain, make_batch(), FIRST)
    assert explain(model).split == [""]


@on_one_and_three
@pytest.mark.parametrize("recompute", ["never", "always", "transformers", "reentrant"])
def test_lora_copies_each_block_once_in_each_direction(devices, recompute, copies):
    is_ours = recompute in ("never", "always")
    model = lora_llama()
    if not is_ours:
        model.gradient_checkpointing_enable({"use_reentrant": recompute == "reentrant"})
    model, plain = offloaded(model.train(), devices, checkpoint=recompute if is_ours else "never")
    assert_trains_alike(model, plain)
    batch = models.to(FIRST, models.text_batch())
    for run in (lambda: model(**batch).loss.backward(), lambda: train_step(model, **batch)):
        copies.clear()
        run()
        assert len(copies) == 8 and max(copies.values()) <= 2
        assert_at_rest(model)
    assert "The frozen weights of 8 are in host memory" in str(explain(model))


@on_one_and_three
@pytest.mark.parametrize("name", ["llama", "t5", "llava"])
def test_generate(name, devices):
    model, plain = offloaded(models.CASES[name][0]().eval().requires_grad_(False), devices)
    batch, options = models.prompts(name), {"max_new_tokens": 4, "num_beams": 2}
    options["suppress_tokens"] = [models.VOCABULARY - 1]
    with torch.inference_mode(name == "llama"):
        tokens = model.generate(**models.to(FIRST, batch), **options)
    assert tokens.tolist() == plain.generate(**batch, **options).tolist()
    assert_at_rest(model)


def test_blocks_are_dealt_in_rounds_and_the_head_is_on_the_first_gpu():
    model, _ = offloaded(mostly_frozen(models.llama()), DEVICES[:2])
    norms = [layer.input_layernorm.weight.device for layer in model.model.layers]
    assert (norms, model.lm_head.weight.device) == (DEVICES[:2] * 2, FIRST)
    assert_at_rest(model)


def test_a_balance_and_a_placement_are_followed():
    options = {"balance": [3, 1], "placement": {"lm_head": -1}}
    model, plain = offloaded(mostly_frozen(models.llama()), DEVICES[:2], **options)
    norms = [layer.input_layernorm.weight.device.index for layer in model.model.layers]
    assert (norms, model.lm_head.weight.device) == ([0, 0, 0, 1], DEVICES[1])
    assert_trains_alike(model, plain)


@settings(max_examples=8, deadline=None, derandomize=True)
@given(st.data(), st.integers(2, 7), st.integers(1, 4), st.integers(1, 5))
def test_any_depth_and_any_frozen_weights(data, blocks, gpus, chunks):
    model = models.Stack(blocks=blocks)
    for weight in list(model.blocks.parameters())[1:]:
        weight.requires_grad_(data.draw(st.booleans()))
    model.blocks[0].linear.weight.requires_grad_(False)
    recompute = data.draw(st.sampled_from(["never", "always", "except_last"]))
    model, plain = offloaded(model, DEVICES[:gpus], chunks=chunks, checkpoint=recompute)
    assert_trains_alike(model, plain)
    assert_at_rest(model)


# Memory.


class _KeepsOnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.kept = None, weight.t()
        return x @ weight.t()

    @staticmethod
    def backward(ctx, gradient):
        return gradient @ ctx.kept[1].t(), None


WIDTH = 256
BLOCK_BYTES = 4 * WIDTH * WIDTH
PRODUCTS = {
    "plain": functional.linear,
    "a custom function": _KeepsOnContext.apply,
    "halves": lambda x, weight: torch.cat([x @ half.T for half in weight.chunk(2)], -1),
    "an inner checkpoint": lambda x, w: checkpoint(lambda x: x @ w.T, x, use_reentrant=False),
}


class Wide(nn.Module):
    """Its weights are far larger than its activations."""

    def __init__(self, product):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH, requires_grad=False)
        self.product = PRODUCTS[product]

    def forward(self, x):
        return x + self.product(x, self.weight).tanh()


def wide_stack(blocks, product="plain"):
    return nn.Sequential(*(Wide(product) for _ in range(blocks)))


def peak_growth(run):
    gc.collect()
    before = list(map(torch.sim.memory_allocated, DEVICES))
    for device in DEVICES:
        torch.sim.reset_peak_memory_stats(device)
    run()
    return max(torch.sim.max_memory_allocated(d) - b for d, b in zip(DEVICES, before, strict=True))


@on_one_and_three
@pytest.mark.parametrize("product", [*PRODUCTS, "autocast"])
def test_a_gpu_holds_at_most_three_blocks(product, devices):
    autocast = product == "autocast"
    model, plain = offloaded(wide_stack(15, "plain" if autocast else product), devices, chunks=2)
    x = torch.randn(4, WIDTH, device=FIRST, requires_grad=True)
    with torch.autocast("sim", torch.bfloat16, enabled=autocast):
        (expected,) = torch.autograd.grad(plain.to(FIRST)(x).square().mean(), x)
    del plain

    def loss_fn(output, _=None):
        return output.square().mean()

    for run in (
        lambda: loss_fn(model(x)).backward(),
        lambda: train_step(model, x, loss_fn=loss_fn),
    ):
        for _ in range(2):  # The check's runs count too.
            x.grad = None
            with torch.autocast("sim", torch.bfloat16, enabled=autocast):
                assert peak_growth(run) < (3 + autocast / 2) * BLOCK_BYTES
            torch.testing.assert_close(x.grad, expected, rtol=1e-2 if autocast else 1e-4, atol=1e-5)


def test_a_forward_holds_no_activations_of_earlier_blocks():
    def growth(blocks):
        model, _ = offloaded(wide_stack(blocks), DEVICES[:2], exact=False)
        x = torch.randn(1024, WIDTH, device=FIRST)
        return peak_growth(lambda: model(x))

    assert growth(24) < 1.2 * growth(6)


def test_nothing_stays_on_the_gpus_between_forward_and_backward():
    model, _ = offloaded(wide_stack(4), DEVICES[:1])
    x = torch.randn(4, WIDTH, device=FIRST, requires_grad=True)
    before = torch.sim.memory_allocated(FIRST)
    loss = model(x).sum()
    for _ in range(2):
        assert torch.sim.memory_allocated(FIRST) - before < BLOCK_BYTES / 2
        loss.backward(retain_graph=True)


def test_host_memory_has_one_copy():
    model = wide_stack(3)
    pageable = [StorageWeakRef(w.untyped_storage()) for w in model.parameters()]
    apply_pipeline(model, devices=DEVICES[:1], offload=True)
    assert all(storage.expired() for storage in pageable)
    addresses = [weight.data_ptr() for weight in model.parameters()]
    model(torch.randn(4, WIDTH, device=FIRST))
    assert [weight.data_ptr() for weight in model.parameters()] == addresses


# Weights that change, or that are used outside their block.


def test_the_weights_may_change_as_soon_as_a_call_returns():
    model, plain = offloaded(wide_stack(4), DEVICES[:2])
    x = torch.randn(4, WIDTH)
    for _ in range(2):
        output, expected = model(x.to(FIRST)), plain(x)
        for weight in (*model.parameters(), *plain.parameters()):
            weight.mul_(2)
        models.assert_near(output, expected)


def test_a_change_before_backward_is_an_error():
    model, _ = offloaded(wide_stack(4), DEVICES[:2])
    output = model(torch.randn(4, WIDTH, device=FIRST, requires_grad=True))
    model[1].weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.sum().backward()
    remove_pipeline(model)
    assert all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters())


WRITES = {
    "in place": lambda mean, x: mean.lerp_(x, 0.5),
    "through data": lambda mean, x: mean.data.lerp_(x, 0.5),
    "new data": lambda mean, x: setattr(mean, "data", mean.data.lerp(x, 0.5)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_forward_that_writes_to_a_frozen_weight(write):
    class Averaging(models.Residual):
        def __init__(self):
            super().__init__()
            self.mean = nn.Parameter(torch.zeros(1, models.WIDTH))

        def forward(self, x):
            WRITES[write](self.mean, x.detach().mean((0, 1)))
            return super().forward(x - self.mean)

    model, plain = offloaded(mostly_frozen(models.Stack(Averaging)), DEVICES[:2])
    batch = models.text_batch()
    with pytest.warns(NotSplitWarning), torch.no_grad():
        for _ in range(3):
            models.assert_near(model(**models.to(FIRST, batch)), plain(**batch))
    assert_same_weights(model, plain)


class Borrowing(models.Stack):
    def body(self, x):
        for block in self.blocks:
            x = x.to(block.linear.weight.device)
            x = block(x) @ self.blocks[2].linear.weight.t() + self.blocks[1].linear(x)
        return x


@on_one_and_three
def test_code_between_blocks_uses_their_weights(devices):
    assert_trains_alike(*offloaded(mostly_frozen(Borrowing()), devices))


def test_code_between_blocks_writes_to_their_weights():
    class Decaying(models.Stack):
        def body(self, x):
            for block in self.blocks:
                x = block(x)
                for each in self.blocks[1:]:
                    each.linear.weight.data.mul_(0.9)
            return x

    model, plain = offloaded(mostly_frozen(Decaying()), DEVICES[:2])
    batch = models.text_batch()
    with pytest.warns(NotSplitWarning), torch.no_grad():
        models.assert_near(model(**models.to(FIRST, batch)), plain(**batch))
    assert_same_weights(model, plain)


def test_a_model_that_was_made_in_inference_mode():
    with torch.inference_mode():
        model, plain = offloaded(wide_stack(3), DEVICES[:2])
        x = torch.randn(4, WIDTH)
        models.assert_near(model(x.to(FIRST)), plain(x))
    assert_at_rest(model)


def test_a_block_is_called_directly():
    model, plain = offloaded(wide_stack(3), DEVICES[:1])
    x = torch.randn(4, WIDTH)
    models.assert_near(model[1](x.to(FIRST)), plain[1](x))
    assert_at_rest(model)


def test_adapters_and_unfrozen_weights_come_to_their_gpus():
    model, plain = offloaded(models.llama().requires_grad_(False), DEVICES[:2])
    model, plain = with_adapter(model), with_adapter(plain)
    held_by_an_optimizer = set(model.parameters())
    assert_trains_alike(model, plain)
    assert set(model.parameters()) == held_by_an_optimizer
    for each in (model, plain):
        each.get_base_model().model.layers[1].mlp.requires_grad_()
    assert_trains_alike(model, plain)
    assert_at_rest(model)
    remove_pipeline(model)
    merged = model.merge_and_unload()
    batch = models.text_batch()
    models.assert_near(merged(**batch).logits, plain(**batch).logits)


def test_copies_and_casts_of_the_model():
    model, plain = offloaded(mostly_frozen(models.Stack()), DEVICES[:2])
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_trains_alike(other, plain)
        assert_at_rest(other)
    assert_trains_alike(model.double(), plain.double())
    assert_at_rest(model)


def test_an_error_in_a_block_leaves_the_weights_at_rest():
    model, plain = offloaded(mostly_frozen(models.Stack()), DEVICES[:2], exact=False)
    hook = model.blocks[2].linear.register_forward_hook(lambda *_: 1 / 0)
    with hook, pytest.raises(ZeroDivisionError):
        train_step(model, **models.to(FIRST, models.text_batch()))
    assert_at_rest(model)
    assert_trains_alike(model, plain)


@on_one_and_three
@pytest.mark.parametrize("recompute", ["always", "transformers"])
def test_recomputation_repeats_dropout(recompute, devices):
    def gradients(recompute):
        torch.manual_seed(0)
        model = with_adapter(models.gpt2(dropout=0.2), fan_in_fan_out=True).train()
        if recompute == "transformers":
            model.gradient_checkpointing_enable()
        model, _ = offloaded(model, devices, checkpoint="always" if recompute == "always" else [])
        torch.manual_seed(0)
        train_step(model, **models.to(FIRST, models.text_batch()), use_cache=False)
        return models.take_gradients(model)

    models.assert_near(gradients(recompute), gradients("never"))


def test_a_model_that_mixes_rows_keeps_its_blocks_split():
    class Centred(models.Stack):
        def __init__(self):
            super().__init__()
            self.blocks = nn.Sequential(*self.blocks)

        def body(self, x):
            return self.blocks(x - x.mean(0))

    model, plain = offloaded(mostly_frozen(Centred()), DEVICES[:2])
    with pytest.warns(NotSplitWarning):
        assert_trains_alike(model, plain)
    assert explain(model).split == ["blocks"]
    assert_at_rest(model)


def test_the_callers_own_streams_and_two_graphs_at_once():
    model, plain = offloaded(mostly_frozen(models.Stack()), DEVICES[:2])
    batches = [models.text_batch(), models.text_batch(rows=4)]
    sum(plain(**batch)["loss"] for batch in batches).backward()
    torch.sim.synchronize(FIRST), torch.sim.synchronize(DEVICES[1])
    with torch.sim.stream(torch.sim.Stream(DEVICES[1])), torch.sim.stream(torch.sim.Stream(FIRST)):
        sum(model(**models.to(FIRST, batch))["loss"] for batch in batches).backward()
        models.assert_near(models.take_gradients(model), models.take_gradients(plain))


def test_threads_share_a_model():
    model, plain = offloaded(wide_stack(5), DEVICES[:2], chunks=2)
    inputs = torch.randn(12, 4, WIDTH)

    def gradient(model, x):
        return torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)

    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(lambda x: gradient(model, x.to(FIRST)), inputs))
    models.assert_near(found, [gradient(plain, x.clone()) for x in inputs])
    assert_at_rest(model)


def test_compiled_blocks():
    model, plain = offloaded(mostly_frozen(models.Stack()), DEVICES[:2])
    for block in model.blocks:
        block.compile(backend="aot_eager")
    assert_trains_alike(model, plain)
    assert_at_rest(model)


def test_verify_and_a_second_derivative():
    model, plain = offloaded(wide_stack(3), DEVICES[:2])
    x = torch.randn(4, WIDTH, device=FIRST, requires_grad=True)
    verify(model, x)

    def second_derivative(model):
        (first,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    models.assert_near(second_derivative(model), second_derivative(plain.to(FIRST)))


# Loading, saving and trainers.


def accelerate_map(tied):
    device_map = {f"model.layers.{index}": "cpu" for index in (2, 3)} | {"model.norm": "cpu"}
    device_map |= dict.fromkeys(["model.embed_tokens", "model.rotary_emb"], "sim:0")
    device_map |= {"model.layers.0": "sim:0", "model.layers.1": "sim:1"}
    return device_map | {"lm_head": "sim:0" if tied else "cpu"}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("how", ["dispatch_model", "from_pretrained", "an empty model"])
def test_accelerates_offloading_is_taken_over(how, tied, tmp_path, monkeypatch):
    accelerate = pytest.importorskip("accelerate")
    plain, device_map = models.llama(tie_word_embeddings=tied), accelerate_map(tied)
    plain.save_pretrained(tmp_path)
    if how == "dispatch_model":
        model = accelerate.dispatch_model(copy.deepcopy(plain), device_map)
    elif how == "from_pretrained":
        monkeypatch.setattr(type(plain), "set_use_kernels", lambda *_, **__: None)  # None for sim.
        model = type(plain).from_pretrained(tmp_path, device_map=device_map)
    else:
        with accelerate.init_empty_weights():
            model = type(plain)(plain.config)
        model.tie_weights()
        torch.save(plain.state_dict(), file := str(tmp_path / "weights.bin"))
        model = accelerate.load_checkpoint_and_dispatch(model, file, device_map)
    batch = models.text_batch()
    models.assert_near(model(**models.to(FIRST, batch)).logits, plain(**batch).logits)

    apply_pipeline(mostly_frozen(model), chunks=2)
    layers = model.model.layers
    assert [layer.mlp.up_proj.weight.device.index for layer in layers] == [0, 1, None, None]
    assert [layer.input_layernorm.weight.device.index for layer in layers] == [0, 1, 0, 1]
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == tied
    assert_trains_alike(model, mostly_frozen(plain))
    assert_same_weights(model, plain)

    remove_pipeline(model)
    assert model.hf_device_map == device_map and layers[3].mlp.up_proj.weight.is_meta
    models.assert_near(model(**models.to(FIRST, batch)).logits, plain(**batch).logits)


@pytest.mark.parametrize("how", ["dispatch_model", "cpu_offload"])
def test_lora_on_a_model_that_accelerate_offloads(how):
    accelerate = pytest.importorskip("accelerate")
    plain = models.llama(tie_word_embeddings=True)
    where = FIRST if how == "cpu_offload" else accelerate_map(tied=True)
    model = getattr(accelerate, how)(copy.deepcopy(plain), where)
    model, plain = (with_adapter(each, "Lora") for each in (model, plain))
    model.peft_config["default"].init_lora_weights = True
    apply_pipeline(model, chunks=2)
    plain.load_state_dict(model.state_dict())
    assert_trains_alike(model, plain)
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_accelerate_keeps_no_copy_of_what_it_offloaded():
    accelerate = pytest.importorskip("accelerate")
    model = models.llama().requires_grad_(False)
    pageable = [StorageWeakRef(w.untyped_storage()) for w in model.model.layers[3].parameters()]
    apply_pipeline(accelerate.dispatch_model(model, accelerate_map(tied=False)))
    assert all(storage.expired() for storage in pageable)


def test_a_device_map_that_offloads_only_the_head():
    accelerate = pytest.importorskip("accelerate")
    plain = models.llama()
    device_map = accelerate_map(tied=False) | {f"model.layers.{i}": "sim:1" for i in (2, 3)}
    model = apply_pipeline(accelerate.dispatch_model(copy.deepcopy(plain), device_map), chunks=4)
    assert_trains_alike(model, plain)
    assert list(explain(model).balance) == [1, 3, 0]


def test_offloading_to_the_disk_is_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.disk_offload(models.llama().requires_grad_(False), tmp_path, FIRST)
    with pytest.raises(ValueError, match="to the disk"):
        apply_pipeline(model, offload=True)


def test_an_empty_model_is_filled_straight_into_pinned_memory(tmp_path):
    plain = mostly_frozen(models.llama())
    plain.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = mostly_frozen(type(plain)(plain.config))
    apply_pipeline(model, devices=DEVICES[:2], offload=True)
    load_checkpoint(tmp_path, model)
    assert_at_rest(model)
    assert_trains_alike(model, plain)


def test_saving_and_removing(tmp_path):
    model, plain = offloaded(mostly_frozen(models.llama()), DEVICES[:2])
    assert_trains_alike(model, plain)
    model.save_pretrained(tmp_path / "folder")
    assert_same_weights(type(plain).from_pretrained(tmp_path / "folder"), plain)
    save_checkpoint(tmp_path / "checkpoint", model)
    for weight in frozen_block_weights(model):
        weight.zero_()
    load_checkpoint(tmp_path / "checkpoint", model)
    assert_at_rest(model)
    remove_pipeline(model)
    assert all(weight.is_cpu for weight in model.parameters())
    assert_same_weights(model, plain)


@pytest.mark.parametrize("ours", [False, True], ids=["Trainer", "PipelineTrainer"])
def test_trainers(ours, tmp_path):
    transformers = pytest.importorskip("transformers")
    from pipe_adapter import PipelineTrainer

    batch = models.text_batch(rows=8)
    rows = [{name: values[row] for name, values in batch.items()} for row in range(8)]

    def train(model, trainer=transformers.Trainer, **options):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, optim="sgd", learning_rate=0.1, use_cpu=True, report_to=[]
        )
        trainer(model, arguments, train_dataset=rows, **options).train()
        return model

    model, options = lora_llama(), {"devices": DEVICES[:2], "chunks": 2, "offload": True}
    plain = train(copy.deepcopy(model))
    if ours:
        train(model, PipelineTrainer, pipeline=options)
    else:
        train(apply_pipeline(model, **options))
    assert_same_weights(model, plain)
    assert_at_rest(model)


def test_refusals_leave_the_model_as_it_was():
    class Packed(nn.Parameter):
        pass

    model = wide_stack(2)
    with pytest.raises(ValueError, match="devices has cpu"):
        apply_pipeline(model, devices=[FIRST, "cpu"], offload=True)
    model[1].weight = Packed(model[1].weight.data, False)
    with pytest.raises(ValueError, match=r"cannot stream 1\.weight, a Packed"):
        apply_pipeline(model, devices=[FIRST], offload=True)
    assert not model[0].weight.is_pinned()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_the_model_works_again_wherever_an_interrupt_lands():
    model, plain = offloaded(wide_stack(3), DEVICES[:1], chunks=1)
    x, interrupter = torch.randn(2, WIDTH, requires_grad=True), Interrupter("blocks/offload")
    expected, is_interrupted = plain(x), True
    while is_interrupted:
        sys.settrace(interrupter)
        try:
            model(x.to(FIRST))
            is_interrupted = False
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        assert all(type(weight) is nn.Parameter and weight.is_cpu for weight in model.parameters())
        models.assert_near(model(x.to(FIRST)), expected)
    assert len(interrupter.done) > 50 and not torch_compat.observer()
    assert torch.sim.current_stream(FIRST) == torch.sim.default_stream(FIRST)
