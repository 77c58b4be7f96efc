"""The weights that vLLM is sent, against peft's own merge."""

import copy

import peft
import pytest
import torch

from open_r1.modeling.adapters import quantization
from open_r1.patches import keep_quantized_layout
from open_r1.sampling.vllm.weights import check_weights, policy_weights, saved_buffers
from open_r1.utils.errors import UsageError
from tests.support.checkpoints import load
from tests.support.gathering import ADAPTERS, adapted
from tests.support.launching import case, torchrun


def sent(model):
    return dict(policy_weights(model, torch.float32, "cpu"))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_the_active_adapter_is_merged_into_a_copy(checkpoint, kind):
    model = adapted(load(checkpoint("qwen3_vl_moe"))[0], kind)
    check_weights(model)
    expected, before = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    if kind != "none":
        expected = expected.merge_and_unload()
    torch.testing.assert_close(sent(model), dict(expected.named_parameters()))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("backend", [case("zero3"), case("fsdp2")])
def test_shards_give_the_weights_of_one_process(checkpoint, backend):
    torchrun("tests/support/gathering.py", backend, checkpoint("qwen3_vl_moe"))


def test_four_bit_weights_go_as_the_layers_compute_with_them(checkpoint):
    pytest.importorskip("bitsandbytes")
    model = adapted(load(checkpoint(wide=True), quantization_config=quantization(4, "float32"))[0], "lora")
    keep_quantized_layout(model)
    name = "model.language_model.layers.0.self_attn.q_proj"
    layer, weights = model.get_base_model().get_submodule(name), sent(model)
    hidden = torch.randn(3, layer.in_features)
    torch.testing.assert_close(layer(hidden), hidden @ weights[f"{name}.weight"].T + weights[f"{name}.bias"])


def test_parameters_and_buffers_together_are_the_checkpoint(checkpoint):
    model = load(checkpoint("gemma4"))[0]
    names = model.state_dict().keys() - {"lm_head.weight"}
    buffers = dict(saved_buffers(model := adapted(model, "lora")))
    assert buffers and (sent(model) | buffers).keys() - {"lm_head.weight"} == names


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.IA3Config(target_modules=["q_proj"], feedforward_modules=[]), "only LoRA and DoRA"),
        (peft.LoraConfig(target_modules=["q_proj"], lora_bias=True), "lora_bias"),
        (peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]), "would train them apart"),
    ],
)
def test_what_a_plain_model_cannot_hold_is_refused(checkpoint, config, message):
    model = load(checkpoint())[0]
    model.lm_head.weight = model.get_input_embeddings().weight
    with pytest.raises(UsageError, match=message):
        check_weights(peft.get_peft_model(model, config))
