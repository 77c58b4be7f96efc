"""An adapter that moves each weight by far less than bf16 can hold must still reach the samples."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model

from open_r1.cli import main
from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS, rounded_stochastically
from open_r1.sampling.vllm.weights import policy_weights
from open_r1.sampling.weights import DecodingCopy
from tests.support.checkpoints import load


@pytest.fixture
def adapted(checkpoint):
    """On bf16 weights, with a B of which rounding to the nearest keeps about a tenth."""
    model = load(checkpoint(wide=True), dtype=torch.bfloat16)[0]
    adapted = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules=DEFAULT_LORA_TARGETS))
    for layer in layers_of(adapted).values():
        layer.lora_B.default.weight.data.normal_(std=layer.weight.float().std().item() * 2e-4)
    return adapted


def layers_of(adapted):
    return {name: layer for name, layer in adapted.get_base_model().named_modules() if hasattr(layer, "lora_A")}


def share_kept(pairs):
    """The slope of the changes that arrived on the true ones."""
    arrived, true = (torch.cat([part.flatten().double() for part in side]) for side in zip(*pairs, strict=True))
    return (arrived @ true / true.square().sum()).item()


def share_in_weights(adapted, weights):
    return share_kept(
        (weights[f"{name}.weight"].float() - layer.weight.float(), layer.get_delta_weight("default"))
        for name, layer in layers_of(adapted).items()
    )


@torch.no_grad()
def test_the_decoding_copy_computes_all_of_it(adapted, monkeypatch):
    monkeypatch.setattr("open_r1.sampling.weights.fuse_blocks", lambda *given: None)  # so that the names stay
    model = adapted.get_base_model()
    with_adapter = DecodingCopy(model, False, 0).get_decoder()
    with adapted.disable_adapter():
        without = DecodingCopy(model, False, 0).get_decoder()
    pairs = []
    for name, layer in model.get_decoder().named_modules():
        if hasattr(layer, "lora_A"):
            hidden = torch.randn(1, 512, layer.in_features).bfloat16()
            on, off = (decoder.get_submodule(name)(hidden).float() for decoder in (with_adapter, without))
            pairs.append((on - off, hidden.float() @ layer.get_delta_weight("default").T))
    assert share_kept(pairs) == pytest.approx(1, abs=0.1)


def test_vllm_gets_all_of_it_and_the_same_weights_every_time(adapted):
    nearest = {
        f"{name}.weight": (layer.weight + layer.get_delta_weight("default")).bfloat16()
        for name, layer in layers_of(adapted).items()
    }
    assert share_in_weights(adapted, nearest) < 0.2
    first, second = (dict(policy_weights(adapted, torch.bfloat16, adapted.device)) for _ in range(2))
    assert share_in_weights(adapted, first) == pytest.approx(1, abs=0.1)
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def test_merge_keeps_all_of_it_in_bf16_and_changes_no_other_weight(adapted, tmp_path):
    adapted.save_pretrained(tmp_path / "adapter")
    assert main(["merge", f"--adapter={tmp_path}/adapter", f"--output_dir={tmp_path}/merged", "--dtype=bfloat16"]) == 0
    merged = load(tmp_path / "merged", dtype="auto")[0].state_dict()
    assert {weight.dtype for weight in merged.values()} == {torch.bfloat16}
    assert share_in_weights(adapted, merged) == pytest.approx(1, abs=0.1)
    others = {name: weight for name, weight in adapted.get_base_model().named_parameters() if name in merged}
    assert others and all(torch.equal(merged[name], weight) for name, weight in others.items())


@given(st.floats(-6e4, 6e4, width=32), st.sampled_from([torch.bfloat16, torch.float16]))
def test_a_value_goes_to_one_of_its_two_neighbours_and_is_right_on_average(value, dtype):
    rounded = rounded_stochastically(torch.full((20_000,), value), dtype)
    low, high = rounded.min(), rounded.max()
    step = (low.nextafter(low.new_tensor(torch.inf)).double() - low.double()).item()
    assert rounded.dtype == dtype and high.item() - low.item() in (0, step)
    assert abs(rounded.double().mean().item() - value) <= 0.02 * step * (value != low.item())
