"""transformers' models on real processes, against the plain model."""

import copy
import importlib.util
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, NotSplitWarning, explain
from tests.blocks.models import (
    CASES,
    GENERATORS,
    VOCABULARY,
    assert_near,
    llama,
    mixtral,
    prompts,
    qwen,
    text_batch,
)
from tests.distributed.models import assert_same_gradients
from tests.distributed.ranks import needs_pipelining, on_ranks, run_on


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


pytestmark = needs("transformers")

BALANCES = {"t5": [2, 3, 1], "llava": [2, 3, 2]}  # One cut in each of their two stacks.


def both(model, balance=None, **options):
    plain = copy.deepcopy(model)
    return DistributedPipe(model, balance, **{"chunks": 2, **options}), plain


def check_step(pipe, plain, batch):
    expected = plain(**batch)["loss"]
    expected.backward()
    assert_near(pipe.train_step(**batch), expected.detach())
    assert_same_gradients(pipe, plain, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("name", [name for name in CASES if name != "Looped"])
@on_ranks(3)
def test_steps_and_calls_are_the_plain_models_at_any_shape(name):
    build, make_batch = CASES[name]
    pipe, plain = both(build(), BALANCES.get(name), chunks=1 if name == "StateOnSelf" else 2)
    batch = make_batch()
    check_step(pipe, plain, batch)
    shorter = {k: (v[:3, :-1] if v.dim() == 2 else v[:3]).clone() for k, v in batch.items()}
    check_step(pipe, plain, shorter)
    output, expected = pipe(**batch), plain(**batch)
    assert type(output) is type(expected)
    assert_near((output["logits"], output["loss"]), (expected["logits"], expected["loss"]))


@on_ranks(3)
def test_hidden_states_and_attentions_come_from_every_stage():
    pipe, plain = both(llama(attn_implementation="eager"))
    batch = prompts("llama")
    for asked in ({}, {"output_hidden_states": True}, {"output_attentions": True}, {}):
        assert_close(dict(pipe(**batch, **asked)), dict(plain(**batch, **asked, use_cache=False)))


@on_ranks(3)
def test_the_balancing_loss_counts_every_stages_routers():
    pipe, plain = both(mixtral(), checkpoint="always")
    with pytest.warns(NotSplitWarning):
        check_step(pipe, plain, text_batch() | {"output_router_logits": True})
    check_step(pipe, plain, text_batch())
    assert explain(pipe).chunks == 2


def check_own_loss(replicas):
    for counted in (False, True):
        pipe, plain = both(llama().train(), data_parallel=replicas)
        batch = text_batch(rows=6)
        batch["labels"][:2, 3:] = -100
        count = {"num_items_in_batch": torch.tensor(50)} if counted else {}
        plain(**batch, **count).loss.backward()
        own = {key: value.chunk(replicas)[pipe.replica] for key, value in batch.items()}
        assert_near(pipe.train_step(**own, **count), plain(**own, **count).loss.detach())
        assert_same_gradients(pipe, plain, atol=2e-5, rtol=1e-4)
        assert explain(pipe).chunks == 2


@needs_pipelining
@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_models_own_loss_with_and_without_a_count(replicas):
    run_on(2 * replicas, check_own_loss, replicas=replicas)


@needs("peft")
@needs("bitsandbytes")
@on_ranks(2)
def test_lora_on_an_8_bit_model(tmp_path):
    import peft
    import transformers

    folder = tmp_path / str(dist.get_rank())
    with mock.patch.object(dist, "get_rank", lambda *_: 0):  # Only rank 0 would write.
        llama().save_pretrained(folder)

    def build():
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, quantization_config=config, device_map="cpu"
        )
        torch.manual_seed(0)
        settings = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
        return peft.get_peft_model(peft.prepare_model_for_kbit_training(model), settings).train()

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plain, batch = build(), text_batch()
        plain(**batch).loss.backward()
        for chunks in (1, 2):
            (pipe := DistributedPipe(build(), chunks=chunks)).train_step(**batch)
            for name, parameter in pipe.named_parameters():
                if parameter.requires_grad:
                    expected = plain.get_parameter(name).grad
                    assert (parameter.grad - expected).norm() < 0.05 * expected.norm()


@on_ranks(3)
def test_a_cache_in_an_ordinary_call_is_refused():
    pipe, _ = both(llama())
    with pytest.raises(RuntimeError, match="Pass use_cache=False"):
        pipe(**prompts("llama"), use_cache=True)


@needs("peft")
@pytest.mark.parametrize("reentrant", [False, True])
@on_ranks(3)
def test_lora_with_gradient_checkpointing(reentrant):
    import peft

    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=2, init_lora_weights=False)
    pipe, plain = both(peft.get_peft_model(model, settings))
    check_step(pipe, plain, text_batch())
    assert any(parameter.grad is not None for parameter in pipe.parameters())
    batch = prompts("llama") | {"max_new_tokens": 4}
    assert_close(pipe.eval().generate(**batch), plain.eval().generate(**batch))


@pytest.mark.parametrize("shard", [False, True])
@on_ranks(4)
def test_replicas_of_a_tied_model_built_on_the_meta_device(shard):
    plain = qwen()
    with torch.device("meta"):
        model = qwen()
    pipe = DistributedPipe(model, chunks=2, data_parallel=2, shard=shard)
    pipe.load_state_dict(plain.state_dict())
    batch = text_batch(rows=6)
    plain(**batch).loss.backward()
    pipe.train_step(**{key: value.chunk(2)[pipe.replica] for key, value in batch.items()})
    assert_same_gradients(pipe, plain, atol=2e-5, rtol=1e-4)
    batch = prompts("qwen") | {"max_new_tokens": 3}
    assert_close(pipe.generate(**batch), plain.generate(**batch))


@on_ranks(3)
def test_a_loss_of_ones_own():
    pipe, plain = both(llama())
    tokens = prompts("llama")["input_ids"]

    def loss_fn(output, target):
        return F.cross_entropy(output.logits[:, -1], target)

    loss_fn(plain(tokens), tokens[:, 3]).backward()
    pipe.train_step(tokens, target=tokens[:, 3], loss_fn=loss_fn)
    assert_same_gradients(pipe, plain, atol=2e-5, rtol=1e-4)


# generate


def check_generate(pipe, plain, batch, **settings):
    settings |= {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    settings["suppress_tokens"] = [VOCABULARY - 1]  # It stands for an image.
    torch.manual_seed(1)
    expected = plain.generate(**batch, **settings)
    torch.manual_seed(1)
    found = pipe.generate(**batch, **settings)
    assert_close((found.sequences, found.logits), (expected.sequences, expected.logits))
    return found


@pytest.mark.parametrize("name", GENERATORS)
@on_ranks(3)
def test_generate_gives_the_plain_models_tokens(name):
    pipe, plain = both(CASES[name][0]().eval(), BALANCES.get(name))
    for settings in ({}, {"num_beams": 2}, {"do_sample": True}):
        check_generate(pipe, plain, prompts(name), **settings)


@on_ranks(3)
def test_generate_past_a_sliding_window():
    from transformers import MistralConfig, MistralForCausalLM

    settings = llama().config.to_diff_dict() | {"sliding_window": 4, "model_type": "mistral"}
    pipe, plain = both(MistralForCausalLM(MistralConfig(**settings)))
    check_generate(pipe, plain, prompts("llama"), num_beams=2)


@on_ranks(3)
def test_a_rank_keeps_only_its_own_blocks_cache():
    pipe, plain = both(llama(num_hidden_layers=3))
    output = check_generate(pipe, plain, prompts("llama"))
    (cache,) = (value for value in output.values() if hasattr(value, "layers"))
    held = [index for index, layer in enumerate(cache.layers) if not layer.keys.is_meta]
    assert held == [dist.get_rank()]


@on_ranks(3)
def test_generate_with_several_stages_on_a_rank():
    pipe, plain = both(llama(num_hidden_layers=6), [1] * 6, schedule="interleaved")
    check_generate(pipe, plain, prompts("llama"), num_beams=2)


@on_ranks(3)
def test_ranks_with_other_seeds_sample_the_same_tokens():
    pipe, _ = both(llama())
    batch = prompts("llama")
    torch.manual_seed(dist.get_rank())
    found = [None] * 3
    dist.all_gather_object(found, pipe.generate(**batch, do_sample=True, max_new_tokens=6).tolist())
    assert found[0] == found[1] == found[2]


@on_ranks(3)
def test_a_failure_in_generate_reaches_every_rank_and_the_pipe_goes_on():
    model = llama()
    pipe, plain = both(model, [1, 2, 1])
    batch = prompts("llama")

    def fails_on_rank_1(tokens, scores):
        if dist.get_rank() == 1:
            raise ZeroDivisionError("in a processor")
        return scores

    with pytest.raises(ZeroDivisionError, match="in a processor"):
        pipe.generate(**batch, max_new_tokens=3, logits_processor=[fails_on_rank_1])
    hook = model.model.layers[1].mlp.register_forward_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError, match=r"model.layers.1(.|\n)*stage 1"):
        pipe.generate(**batch, max_new_tokens=3)
    hook.remove()
    with pytest.raises(ValueError, match="The ranks disagree"):
        pipe.generate(**batch, max_new_tokens=2 + dist.get_rank(), eos_token_id=None)
    check_generate(pipe, plain, batch)
