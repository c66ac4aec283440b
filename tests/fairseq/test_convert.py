"""Converting checkpoints, which needs no fairseq. test_model.py checks the keys against it."""

from argparse import Namespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.cli.main import main
from pipe_adapter.fairseq import command, keys
from pipe_adapter.fairseq.checkpoint import OPTIMIZER, optimizer_for

TRUST = ["--trust"] if TORCH_VERSION < (2, 6) else []


def checkpoint(encoder=2, decoder=2, norms=False, **options):
    """An ordinary transformer's. Each parameter's saved momentum is its own value, negated."""
    names = ["encoder.embed_tokens.weight", "encoder.embed_positions._float_tensor"]
    names += [f"encoder.layers.{i}.self_attn.k_proj.weight" for i in range(encoder)]
    names += ["encoder.layer_norm.weight"] * norms + ["decoder.embed_tokens.weight"]
    for i in range(decoder):
        names += [f"decoder.layers.{i}.{x}_attn.k_proj.weight" for x in ("self", "encoder")]
    names += ["decoder.layer_norm.weight"] * norms + ["decoder.output_projection.weight"]
    weights = {name: torch.randn(2, 24) for name in names}
    if options.get("share_all_embeddings"):
        weights[keys.TARGET_TABLE] = weights[keys.OUTPUT_TABLE] = weights[keys.SOURCE_TABLE]
    values = parameters(weights)
    return {
        "cfg": {
            "model": Namespace(**{"_name": "transformer", "arch": "transformer", **options}),
            "task": {"_name": "translation"},
            "distributed_training": {"pipeline_model_parallel": False, "pipeline_balance": None},
        },
        "model": weights | {key: torch.tensor([3.0]) for key in keys.VERSIONS},
        "optimizer_history": [{"num_updates": 7}],
        OPTIMIZER: {
            "state": {i: {"step": torch.tensor(7.0), "m": -v} for i, v in enumerate(values)},
            "param_groups": [{"lr": 0.5, "params": list(range(len(values)))}],
        },
    }


def parameters(weights):
    held = (v for k, v in weights.items() if not k.endswith(("_float_tensor", "version")))
    return list({id(value): value for value in held}.values())


def assert_optimizer_in_step(saved):
    state = saved[OPTIMIZER]["state"]
    expected = parameters(saved["model"])
    assert saved[OPTIMIZER]["param_groups"] == [{"lr": 0.5, "params": list(range(len(expected)))}]
    torch.testing.assert_close([-own["m"] for own in state.values()], expected, rtol=0, atol=0)
    assert len({id(own["step"]) for own in state.values()}) == len(expected)


@pytest.fixture(autouse=True)
def _no_fused_copies(monkeypatch):
    monkeypatch.setattr(command, "_installed_fairseq", lambda: "0.12.3")


@st.composite
def balances(draw, layers):
    ends = [*sorted(draw(st.sets(st.integers(1, layers - 1)))), layers]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]


@settings(max_examples=40)
@given(
    st.data(), st.integers(0, 11), st.integers(0, 11), st.booleans(), st.sampled_from([0, 1, 12])
)
def test_any_chain_of_conversions_loses_nothing(data, encoder, decoder, norms, chunks):
    options = {"share_all_embeddings": True, "num_embedding_chunks": chunks} if chunks else {}
    current = original = checkpoint(encoder, decoder, norms, **options)
    for layout in data.draw(
        st.lists(st.sampled_from(["fairscale", "torch"]), min_size=1, max_size=3)
    ):
        current, _ = command.convert(current, layout, data.draw(balances(encoder + decoder + 4)))
        assert_optimizer_in_step(current)
    current, _ = command.convert(current, "plain", None)
    assert_optimizer_in_step(current)
    torch.testing.assert_close(dict(current["model"]), original["model"], rtol=0, atol=0)


def test_flattened_fp16_state():
    saved = checkpoint(norms=True, fp16=True)
    flat = torch.cat([own["m"].flatten() for own in saved[OPTIMIZER]["state"].values()])
    saved[OPTIMIZER]["state"] = {0: {"step": torch.tensor(7.0), "m": flat}}
    saved[OPTIMIZER]["param_groups"][0]["params"] = [0]
    converted, report = command.convert(saved, "plain", [4, 4])
    assert_optimizer_in_step(converted)
    assert "--fp16-no-flatten-grads" in report[-1]


def test_the_unused_parameters_of_fairseq_0_12_2():
    saved = checkpoint(encoder=1)
    piped, _ = command.convert(saved, "plain", [4, 3])
    state = optimizer_for(piped, None, fused_copies=True)
    assert sorted(set(state["param_groups"][0]["params"]) - set(state["state"])) == [*range(1, 9)]

    items = list(saved["model"].items())
    copies = [(f"encoder.layers.0.{name}", torch.zeros(1)) for name in keys.FUSED_COPIES]
    for weights in (items, items[:2] + copies + items[2:]):  # As convert and as 0.12.2 write them.
        old = checkpoint(encoder=1) | {"model": dict(weights), OPTIMIZER: state}
        again, _ = command.convert(old, "plain", [4, 3])
        assert list(again["model"]) == list(piped["model"])
        assert_optimizer_in_step(again)


def test_a_pipeline_model_of_the_users_own_keeps_its_architecture():
    piped, _ = command.convert(checkpoint(), "plain", [4, 4])
    piped["cfg"]["model"]._name = "mine"
    assert command.convert(piped, "plain", [2, 6])[0]["cfg"]["model"]._name == "mine"
    with pytest.raises(ValueError, match="--arch mine"):
        command.convert(piped, "plain", None)


def test_the_command(tmp_path, capsys):
    old, new = tmp_path / "old.pt", tmp_path / "new.pt"
    torch.save(checkpoint(), old)
    assert main(["convert", str(old), str(new), "--balance", "3,5", *TRUST]) == 0
    assert capsys.readouterr().out.splitlines() == [
        "Converted a fairseq checkpoint from --arch transformer to --arch "
        "transformer_iwslt_de_en_pipeline_parallel --pipeline-balance [3,5] "
        "--pipeline-devices [0,1].",
        "Converted the optimizer state.",
        f"Wrote {new}.",
    ]
    saved = torch.load(new, weights_only=False)
    assert saved["cfg"]["task"] == {"_name": "translation"}
    assert saved["cfg"]["distributed_training"] == {
        "pipeline_model_parallel": True,
        "pipeline_balance": "[3,5]",
    }
    assert "model.partitions.1.7.embed_tokens" in saved["model"]


@pytest.mark.parametrize(
    ("options", "flags", "message"),
    [
        ({}, [], "holds no pipeline"),
        ({}, ["--to", "fairscale"], "--balance is needed"),
        ({}, ["--balance", "3,3"], "add up to 8, for example --balance [4,4]"),
        ({"_name": "bart_large"}, ["--balance", "4,4"], "--arch bart_large"),
        ({"layernorm_embedding": True}, ["--balance", "4,4"], "--layernorm-embedding"),
    ],
)
def test_refusals(tmp_path, capsys, options, flags, message):
    torch.save(checkpoint(**options), old := tmp_path / "old.pt")
    assert main(["convert", str(old), str(tmp_path / "new.pt"), *flags, *TRUST]) == 2
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [old]


class Unknown:
    pass


def test_other_objects_still_need_trust(tmp_path, capsys):
    torch.save(checkpoint() | {"task_state": Unknown()}, old := tmp_path / "old.pt")
    assert main(["convert", str(old), str(tmp_path / "new.pt"), "--balance", "4,4"]) == 2
    assert "--trust" in capsys.readouterr().err


def test_part_of_a_pipeline():
    weights = command.convert(checkpoint(), "plain", [4, 4])[0]["model"]
    del weights["model.partitions.1.4.embed_tokens.0.weight"]
    with pytest.raises(ValueError, match="not the keys of a whole pipeline"):
        keys.convert_weights(weights, None)
