"""The pipeline transformer against the ordinary one with the same weights."""

import copy
import os
from argparse import Namespace
from importlib import import_module

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from pipe_adapter import Pipe
from pipe_adapter.fairseq import keys
from tests.fairseq.toy import ORDINARY, SHARED, assert_same_translations, pipeline

BALANCES = ["[8]", "[3,5]", "[4,4]", "[1,4,2,1]", "[1,1,1,1,1,1,1,1]"]
VARIANTS = {
    "untied": ("", ""),
    "shared": (SHARED, ""),
    "shared in 12 chunks": (SHARED, "--num-embedding-chunks 12"),
    "decoder shared in 2": ("--share-decoder-input-output-embed", "--num-embedding-chunks 2"),
    "learned positions": ("--encoder-learned-pos --decoder-learned-pos --activation-fn gelu", ""),
    "narrow encoder": ("--encoder-embed-dim 16 --no-token-positional-embeddings", ""),
}


def pair(toy, flags, variant="untied"):
    both, own = VARIANTS[variant]
    ordinary, piped = toy.build(f"{ORDINARY} {both}"), toy.build(f"{flags} {both} {own}")
    for parameter in ordinary.parameters():  # Norms and biases start out all alike.
        parameter.detach().add_(torch.randn_like(parameter) / 10)
    piped.load_state_dict(ordinary.state_dict())
    return ordinary, piped


def gradients(model):
    held = model.state_dict(keep_vars=True)
    return {key: value.grad.cpu() for key, value in held.items() if value.grad is not None}


def assert_same_step(toy, ordinary, piped):
    expected, actual = toy.loss(ordinary), toy.loss(piped)
    torch.testing.assert_close(actual.cpu(), expected)
    expected.backward()
    actual.backward()
    converted = keys.convert_weights(gradients(piped), None)
    for key in keys.VERSIONS:
        del converted[key]
    torch.testing.assert_close(dict(converted), gradients(ordinary), rtol=1e-4, atol=1e-4)


def inference_flags(**flags):
    return Namespace(
        generation=Namespace(), distributed_training=Namespace(**{"pipeline_chunks": 0, **flags})
    )


@pytest.mark.parametrize("balance", BALANCES)
@pytest.mark.parametrize(
    ("chunks", "mode"), [(0, "never"), (3, "except_last"), (4, "always"), (20, "never")]
)
def test_loss_and_gradients(toy, balance, chunks, mode):
    assert_same_step(toy, *pair(toy, f"{pipeline(balance, chunks)} --pipeline-checkpoint {mode}"))


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("devices", ["[0,1,2]", "[0,1,0]"])
def test_loss_and_gradients_of_each_variant(toy, variant, devices):
    flags = f"{pipeline('[2,3,3]', 3)} --pipeline-devices {devices} --pipeline-checkpoint always"
    assert_same_step(toy, *pair(toy, flags, variant))


def test_a_longer_batch_after_a_shorter_one(toy):
    # The decoder's layers grow their cached mask in place.
    ordinary, piped = pair(toy, f"{pipeline()} --pipeline-checkpoint except_last")
    piped(**{k: v[..., :2] if v.dim() > 1 else v for k, v in toy.batch["net_input"].items()})
    assert_same_step(toy, ordinary, piped)


def test_eval_mode_switches_dropout_off(toy):
    ordinary, piped = pair(toy, f"{pipeline()} --dropout 0.5")
    assert not torch.allclose(toy.loss(piped), toy.loss(ordinary))
    torch.testing.assert_close(toy.loss(piped.eval()), toy.loss(ordinary.eval()))


@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_go_back_into_the_ordinary_model(toy, variant):
    ordinary, piped = pair(toy, pipeline(), variant)
    again = toy.build(f"{ORDINARY} {VARIANTS[variant][0]}")
    again.load_state_dict(piped.state_dict())
    assert toy.loss(again) == toy.loss(ordinary)


@pytest.mark.parametrize("variant", VARIANTS)
def test_converted_keys_are_in_the_order_of_each_model(toy, variant):
    # Optimizer state goes by position.
    ordinary, piped = (model.state_dict() for model in pair(toy, pipeline(), variant))
    assert list(keys.key_map(ordinary, keys.PipelineKeys.of(piped))) == list(piped)
    wanted = [key for key in ordinary if key not in keys.VERSIONS and not keys.is_fused_copy(key)]
    assert list(keys.key_map(piped, None)) == wanted


def test_weights_saved_through_torchs_pipe(toy, monkeypatch):
    ordinary, piped = pair(toy, pipeline("[4,4]"), "shared in 12 chunks")
    with monkeypatch.context() as patch:
        module = import_module(type(piped).__module__)
        patch.setattr(module, "import_pipe", module.import_pipe.__wrapped__)
        patch.setattr(module, "RPC_INIT", True)
        patch.setattr(type(piped), "__init__", type(piped).__init__.__wrapped__)
        old = toy.build(f"{pipeline('[1,4,3]')} {' '.join(VARIANTS['shared in 12 chunks'])}")
    saved = old.state_dict()
    assert "model.partitions.2.0.fc1.weight" in saved
    ordinary.load_state_dict(saved)
    piped.load_state_dict(saved)
    expected = old.get_normalized_probs(old.model(tuple(inputs(toy))).local_value(), True)
    kept = toy.batch["target"] != 1
    for model in (ordinary, piped):
        actual = model.get_normalized_probs(model(*inputs(toy)), True)
        torch.testing.assert_close(actual[kept], expected[kept], rtol=1e-4, atol=1e-4)


def inputs(toy):
    return (toy.batch["net_input"][k] for k in ("src_tokens", "src_lengths", "prev_output_tokens"))


@pytest.mark.parametrize("shared", ["", SHARED])
def test_weights_of_early_releases(toy, shared):
    ordinary, piped = (toy.build(f"{flags} {shared}") for flags in (ORDINARY, pipeline()))
    old = ordinary.state_dict()
    output = old.pop("decoder.output_projection.weight")
    old |= {} if shared else {"decoder.embed_out": output}
    for kind in ("weight", "bias"):
        parts = [old.pop(f"encoder.layers.1.self_attn.{x}_proj.{kind}") for x in "qkv"]
        old[f"encoder.layers.1.self_attn.in_proj_{kind}"] = torch.cat(parts)
    old["encoder.embed_positions.weights"] = old.pop("encoder.embed_positions._float_tensor")
    piped.load_state_dict(old)
    torch.testing.assert_close(toy.loss(piped), toy.loss(ordinary))


@pytest.mark.parametrize(
    ("flags", "key"),
    [("--encoder-layers 3", "encoder.layers.2"), ("--encoder-normalize-before", "layer_norm")],
)
def test_weights_with_no_place_are_reported(toy, flags, key):
    with pytest.raises(RuntimeError, match=f"Unexpected key.*{key}"):
        toy.build(pipeline()).load_state_dict(toy.build(f"{ORDINARY} {flags}").state_dict())


@pytest.mark.parametrize(
    ("balance", "chunks", "variant"),
    [
        ("[8]", 0, "untied"),
        ("[3,5]", 2, "untied"),
        ("[4,4]", 3, "shared"),
        ("[1,4,2,1]", 4, "shared in 12 chunks"),
        ("[6,2]", 50, "narrow encoder"),
    ],
)
def test_beam_search(toy, balance, chunks, variant):
    ordinary, piped = pair(toy, pipeline(balance, chunks), variant)
    expected, names = toy.search(ordinary), list(piped.state_dict())
    assert_same_translations(toy.search(piped), expected)  # As --eval-bleu does.
    piped.prepare_for_inference_(inference_flags(pipeline_chunks=chunks))
    assert_same_translations(toy.search(piped), expected)
    assert_same_translations(toy.search(piped, ordinary), expected)
    assert list(piped.state_dict()) == names
    assert piped.decoder.model.chunks == max(chunks, 1)


@pytest.mark.parametrize("variant", ["shared", "learned positions"])
@torch.no_grad()
def test_each_step_decodes_one_token_and_follows_the_beams(toy, variant):
    _, piped = pair(toy, pipeline("[5,1,2]"), variant)
    encoded = piped.eval().encoder(toy.batch["net_input"]["src_tokens"].repeat_interleave(2, 0))
    lengths = set()
    piped.model[6].fc1.register_forward_hook(lambda _, args, __: lengths.add(len(args[0])))
    tokens, state = torch.full((22, 1), 2), {}
    for sentences, chunks in [(11, 3), (11, 1), (8, 4), (8, 2), (8, 1), (8, 5), (1, 5), (1, 1)]:
        piped.decoder.model.chunks = chunks
        expected = piped.decoder(tokens, encoded)[0][:, -1:]
        lengths.clear()
        torch.testing.assert_close(piped.decoder(tokens, encoded, state)[0], expected)
        assert lengths == {1}
        kept = torch.randperm(len(tokens) // 2)[:sentences].sort().values.repeat_interleave(2)
        order = 2 * kept + torch.randint(2, kept.shape)
        piped.decoder.reorder_incremental_state_scripting(state, order)
        encoded = piped.encoder.reorder_encoder_out(encoded, order)
        tokens = torch.cat([tokens[order], torch.randint(4, 12, (len(order), 1))], dim=1)


@pytest.mark.parametrize(("chunks", "least_rows"), [(1, 1), (4, 128)])
def test_a_step_that_is_not_split_calls_no_pipe(toy, monkeypatch, chunks, least_rows):
    """A pipe's own work would be a quarter of the step."""
    monkeypatch.setattr("pipe_adapter.fairseq.halves._LEAST_ROWS", least_rows)
    ordinary, piped = pair(toy, pipeline("[5,1,2]", chunks), "shared")
    expected, called = toy.search(ordinary), []
    with register_module_forward_pre_hook(lambda module, _: called.append(module)):
        assert_same_translations(toy.search(piped), expected)
    assert [module for module in called if isinstance(module, Pipe)] == [piped.encoder.model]


def test_clipping_with_the_norm_on_another_device(fairseq, lazy):
    def clipped(clip, devices):
        weights = [torch.ones(2, device=device, requires_grad=True) for device in devices]
        for weight, gradient in zip(weights, ([3.0, 0.0], [0.0, 4.0]), strict=True):
            weight.grad = torch.tensor(gradient, device=weight.device)
        # fairseq leaves the norm on the current GPU.
        norm = clip(iter(weights), 1, lambda norm: norm.to(devices[-1]))
        return norm.cpu(), [weight.grad.cpu() for weight in weights]

    clip = fairseq.utils.clip_grad_norm_
    with pytest.raises(RuntimeError):
        clipped(clip.__wrapped__, ["cpu", lazy])
    torch.testing.assert_close(clipped(clip, ["cpu", lazy]), clipped(clip.__wrapped__, ["cpu"] * 2))


@pytest.mark.parametrize(
    ("flags", "balance", "devices"),
    [
        ({}, [3, 5], [0, 1]),
        ({"pipeline_decoder_balance": "[1,3]"}, [3, 1, 1, 3], [0, 1, 0, 1]),
        ({"pipeline_decoder_devices": "[2,3]"}, [3, 1, 2, 2], [0, 1, 2, 3]),
        ({"pipeline_encoder_balance": "4", "pipeline_encoder_devices": "2"}, [4, 4], [2, 1]),
    ],
)
def test_encoder_and_decoder_flags_may_be_left_out(toy, flags, balance, devices):
    ordinary, piped = pair(toy, pipeline("[3,5]"), "shared")
    piped.prepare_for_inference_(inference_flags(pipeline_chunks=2, **flags))
    assert (piped.model.balance, [d.index for d in piped.model.devices]) == (balance, devices)
    assert_same_translations(toy.search(piped), toy.search(ordinary))


@pytest.mark.parametrize("option", ["print_alignment", "retain_dropout"])
def test_generation_options_that_the_layers_lack(toy, option):
    flags = inference_flags()
    setattr(flags.generation, option, True)
    with pytest.raises(ValueError, match=f"no --{option.replace('_', '-')}"):
        toy.build(pipeline()).prepare_for_inference_(flags)


@pytest.mark.parametrize("chunks", [1, 2])
def test_stages_on_really_different_devices(toy, lazy, chunks):
    flags = f"{SHARED} --decoder-learned-pos"  # The lazy backend cannot take a row of sinusoids.
    ordinary, piped = toy.build(f"{ORDINARY} {flags}"), toy.build(f"{pipeline()} {flags}")
    args = toy.parse(f"{pipeline()} {flags}")
    halves = type(piped).build_model_base(args, toy.task)
    model = type(piped)(*halves, [4, 1, 2, 1], ["cpu", lazy, "cpu", "cpu"], chunks, "never")
    model.load_state_dict(ordinary.state_dict())
    model.cuda().to("cpu").to(device="cpu", dtype=torch.float32)
    assert {p.device.type for p in model.parameters()} == {"cpu", "lazy"}
    assert {p.device.type for p in model.model[0].parameters()} == {"cpu"}
    with torch.no_grad():
        torch.testing.assert_close(toy.loss(model).cpu(), toy.loss(ordinary))
    assert_same_translations(toy.search(model), toy.search(ordinary))


def test_a_cast_and_a_copy_reach_the_encoder_and_decoder(toy):
    ordinary, piped = pair(toy, pipeline(), "shared")
    twin = copy.deepcopy(piped).to(torch.float64)
    for parameter in piped.parameters():
        parameter.detach().zero_()
    assert {p.dtype for p in twin.decoder.parameters()} == {torch.float64}
    assert_same_translations(toy.search(twin), toy.search(ordinary))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (pipeline("[2,2,2]"), r"(?s)covers 6 layers. The model has 8 .*-balance \[3,3,2\]\."),
        (pipeline("[8,0]"), r"(?s)a stage with no layer.*--pipeline-balance \[4,4\]"),
        (pipeline().split(" --pipeline-balance")[0], r"(?s)is needed.*-balance \[4,4\]"),
        (f"{pipeline()} --pipeline-devices [0]", r"(?s)2 stages.*--pipeline-devices \[0,1\]"),
    ],
)
def test_a_placement_that_does_not_fit(toy, flags, message):
    with pytest.raises(ValueError, match=message):
        toy.build(flags)


def test_a_wrong_encoder_balance(toy):
    with pytest.raises(ValueError, match=r"(?s)encoder has 4 .*-encoder-balance \[2,2\]"):
        toy.build(pipeline()).prepare_for_inference_(
            inference_flags(pipeline_encoder_balance="[3,3]")
        )


@pytest.mark.parametrize("text", ["[3.5,4.5]", "[3,5", "[]", "[-1,9]", "exit(7)"])
def test_a_list_that_is_not_whole_numbers(toy, text, capsys):
    with pytest.raises(SystemExit, match="2"):
        toy.parse(pipeline(text))
    assert "--pipeline-balance takes a whole number" in capsys.readouterr().err


def test_a_missing_gpu(toy):
    del os.environ["PIPE_ADAPTER_CPU"]
    with pytest.raises(ValueError, match=r"(?s)GPU 98.*--pipeline-devices.*--cpu"):
        toy.build(f"{pipeline()} --pipeline-devices [98,99]")
