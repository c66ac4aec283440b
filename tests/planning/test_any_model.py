"""Plans for models that are no ``nn.Sequential``, against the model's own forward and backward."""

import copy
from collections import UserDict

import pytest
import torch
from torch import nn

from pipe_adapter import apply_pipeline, plan, train_step
from tests.planning.marks import needs_plan
from tests.planning.test_plan import FLOAT, blocks, peaks

pytestmark = needs_plan


class Gated(nn.Linear):
    def forward(self, x, gate):
        return super().forward(x).tanh() * gate


class Model(nn.Module):
    """It has a tie, code between its blocks, a value that all of them use, and LayerDrop."""

    def __init__(self, order=range(4)):
        super().__init__()
        self.embed, self.gate = nn.Embedding(32, 8), nn.Linear(8, 8)
        self.layers = nn.ModuleList(Gated(8, 8) for _ in range(4))
        self.head = nn.Linear(8, 32, bias=False)
        self.head.weight, self.order = self.embed.weight, order

    def forward(self, tokens, labels=None):
        x = self.embed(tokens)
        gate = self.gate(x)
        for index in self.order:
            if torch.rand([]) >= 0:
                x = x + self.layers[index](x, gate=gate).sin()
        scores = self.head(x)
        return scores if labels is None else nn.functional.cross_entropy(scores, labels)


TOKENS = torch.arange(16)


def saved_bytes(model, *inputs):
    storages = {}

    def pack(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(*inputs)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    return sum(storage.nbytes() for key, storage in storages.items() if key not in weights)


def real_flops(model, **batch):
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        output = model(**batch)
        getattr(output, "loss", output).sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("order", [range(4), [0, 1, 1, 2, 3], [2, 0, 3], [1]])
def test_costs_are_those_of_the_whole_model(order, measure):
    model, labels = Model(order), TOKENS.clone()
    planned = plan(model, TOKENS, labels=labels, stages=1, measure=measure)
    assert all(p.grad is None for p in model.parameters())
    assert not any("forward" in vars(module) for module in model.modules())
    (stage,) = planned.stages
    assert stage.parameter_count == sum(p.numel() for p in model.parameters())
    assert stage.memory.activations == saved_bytes(model, TOKENS, labels)
    assert sum(layer.flops for layer in planned.layers) == real_flops(model, tokens=TOKENS)


class Sharing(nn.Linear):
    def forward(self, x, shared):
        x = super().forward(x).tanh()
        shared["all"].append(x.sin())
        shared["last"] = x = x * shared.get("last", 1) * shared["all"][0]
        return x.cos()


@pytest.mark.parametrize("measure", [False, True])
@pytest.mark.parametrize("mapping", [dict, UserDict])
def test_blocks_may_write_to_their_arguments(mapping, measure):
    class Shared(nn.ModuleList):
        def forward(self, x):
            shared = mapping(all=[])
            for layer in self:
                x = layer(x, shared)
            return (x + torch.stack(shared["all"]) @ self[0].weight.detach()).sum()

    model, x = Shared(Sharing(8, 8) for _ in range(4)), torch.ones(16, 8)
    planned = plan(model, x, stages=1, measure=measure)
    assert sum(layer.flops for layer in planned.layers) == real_flops(model, x=x)
    assert planned.stages[0].memory.activations == pytest.approx(saved_bytes(model, x), rel=0.05)


def test_backward_is_counted_outside_the_blocks_if_only_they_train():
    model = Model().requires_grad_(False)
    model.layers.requires_grad_()
    planned = plan(model, TOKENS, labels=TOKENS, stages=1)
    assert sum(layer.flops for layer in planned.layers) == real_flops(model, tokens=TOKENS)


def test_what_later_blocks_use_crosses_every_cut():
    crossing = [layer.crossing for layer in plan(Model(), TOKENS, stages=1).layers]
    assert crossing == [2 * 16 * 8 * FLOAT] * 3 + [16 * 32 * FLOAT]


def test_the_line_and_the_device_map():
    planned = plan(Model(), TOKENS, stages=2, chunks=2, schedule="interleaved", blocks="layers")
    assert str(planned).splitlines()[-1] == (
        "apply_pipeline(model, balance=[1, 1, 1, 1], devices=[0, 1, 0, 1], chunks=2, "
        "checkpoint='never', schedule='interleaved', blocks='layers')"
    )
    layers = {f"layers.{index}": index % 2 for index in range(4)}
    assert planned.device_map == {"embed": 0, "gate": 0, "head": 0} | layers
    assert [each.schedule for each in planned.alternatives] == ["gpipe", "1f1b"]
    assert plan(Model(), TOKENS, stages=1).device_map == {"": 0}


def test_the_line_trains_as_the_plain_model_does():
    model, tokens = Model(), TOKENS.repeat(64)
    options = {"labels": tokens, "stages": 2, "chunks": 4}
    limit = peaks(plan(model, tokens, **options))[0] - 1
    planned = plan(model, tokens, memory_limit=[limit, "1GiB"], **options)
    assert planned.checkpoint
    plain = copy.deepcopy(model)
    eval(str(planned).splitlines()[-1], {"apply_pipeline": apply_pipeline, "model": model})
    train_step(model, tokens, labels=tokens)
    plain(tokens, tokens).backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, plain)))
    with pytest.raises(ValueError, match="Call remove_pipeline"):
        plan(model, tokens, **options)


def test_a_sequential_costs_the_same_by_its_blocks():
    model, x = blocks(4), torch.ones(64, 16)
    layers, by_blocks = (plan(model, x, stages=2, blocks=b) for b in (None, list("0123")))
    assert (by_blocks.balance, by_blocks.step) == (layers.balance, pytest.approx(layers.step, 1e-4))
    assert peaks(by_blocks) == pytest.approx(peaks(layers), abs=16)


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match=r"needs an nn\.Sequential.*\n.*'interleaved'"):
        plan(Model(), TOKENS, stages=2, schedule="zero_bubble")
    model = Model()
    model.layers[2] = Gated(9, 8)
    with pytest.raises(RuntimeError, match=r"Block 'layers.2' \(Gated\) cannot run"):
        plan(model, TOKENS, stages=2)
    assert not any("forward" in vars(module) for module in model.modules())


class TestTransformers:
    @pytest.fixture(autouse=True)
    def _library(self):
        self.library = pytest.importorskip("transformers")

    def build(self, kind="llama", **changes):
        sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
        counts = {"num_hidden_layers": 4, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = self.library.AutoConfig.for_model(kind, **sizes | counts | changes)
        return self.library.AutoModelForCausalLM.from_config(config)

    def test_an_encoder_and_a_decoder(self):
        config = self.library.T5Config(vocab_size=64, d_model=16, d_kv=4, d_ff=32, num_layers=2)
        model, tokens = self.library.T5ForConditionalGeneration(config), TOKENS.view(2, 8)
        batch = {"input_ids": tokens, "decoder_input_ids": tokens, "labels": tokens}
        planned = plan(model, **batch, stages=2, chunks=1)
        assert sum(layer.flops for layer in planned.layers) == real_flops(model.train(), **batch)

    @pytest.mark.parametrize("shared", [0, 2])
    def test_gemma_4_shares_keys_and_values_between_blocks(self, shared):
        pytest.importorskip("transformers.models.gemma4")
        model = self.build(
            "gemma4_text",
            head_dim=8,
            global_head_dim=8,
            vocab_size_per_layer_input=64,
            hidden_size_per_layer_input=4,
            layer_types=["sliding_attention", "full_attention"] * 2,
            num_kv_shared_layers=shared,
            attn_implementation="eager",
        )
        batch = {"input_ids": TOKENS.view(2, 8), "labels": TOKENS.view(2, 8)}
        planned = plan(model, **batch, stages=2, chunks=1)
        assert sum(layer.flops for layer in planned.layers) == real_flops(model.train(), **batch)

    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_only_the_active_experts_work(self, dtype):
        options = {"num_local_experts": 8, "num_experts_per_tok": 2}
        sparse = self.build("mixtral", **options).to(dtype)
        dense = self.build("mistral", intermediate_size=2 * 64).to(dtype)
        mixed, plain = (plan(m, TOKENS.view(2, 8), stages=1).layers[1] for m in (sparse, dense))
        router = 3 * (2 * 16 * 32 * 8)
        assert mixed.flops == plain.flops + router
        assert mixed.parameters > 3 * plain.parameters

    @pytest.mark.parametrize("measure", [False, True])
    def test_inference_counts_the_cache(self, measure):
        model, tokens = self.build(), TOKENS.view(2, 8)
        planned = plan(model, tokens, stages=1, chunks=2, schedule="inference", measure=measure)
        cache = model(tokens).past_key_values
        real = sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)
        assert (planned.stages[0].memory.activations, planned.stages[0].memory.gradients) == (
            real,
            0,
        )
        with pytest.raises(ValueError, match="would write to the cache"):
            plan(model, tokens, past_key_values=cache, stages=1)

    def test_its_own_checkpointing_is_left_out_and_left_on(self):
        model = self.build().train()
        checkpointing = copy.deepcopy(model)
        checkpointing.gradient_checkpointing_enable()
        a, b = (plan(m, TOKENS.view(2, 8), stages=2) for m in (model, checkpointing))
        assert a.stages == b.stages
        assert checkpointing.model.layers[0].gradient_checkpointing

    @pytest.mark.parametrize("tied", [False, True])
    def test_from_pretrained_takes_the_device_map(self, tied, tmp_path):
        pytest.importorskip("accelerate")
        model, tokens = self.build(tie_word_embeddings=tied), TOKENS.view(2, 8)
        model.save_pretrained(tmp_path / "model")
        device_map = plan(model, tokens, stages=2, schedule="inference").device_map
        assert (device_map["model.layers.0"], device_map["lm_head"]) == (0, 0 if tied else 1)
        places = {name: ("cpu", "disk")[device] for name, device in device_map.items()}
        loaded = type(model).from_pretrained(
            tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
        )
        torch.testing.assert_close(loaded(tokens).logits, model(tokens).logits)
