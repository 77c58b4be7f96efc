"""LoRA, quantized weights, pure bf16, 8-bit optimizers and the offloaded reference; and the step's own metrics."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode

from open_r1.cli import main
from open_r1.modeling.prompt import Group
from open_r1.runs.flops import FlopCounter
from open_r1.sharing.config import sharing_config
from open_r1.sharing.head import HeadSettings
from open_r1.sharing.layers.attention import Attention
from open_r1.sharing.scoring import prepare_model, score
from open_r1.trainer import Qwen2VLGRPOTrainer
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.encoding import encoder_for
from tests.support.launching import SMALL_RUN
from tests.support.training import make_trainer, metrics, rollouts, train


@pytest.fixture
def grpo(checkpoint, tmp_path):
    given = [f"--model_name_or_path={checkpoint()}", f"--output_dir={tmp_path / 'run'}", *SMALL_RUN]
    given += [f"--dataset_name={data.write_r1v_file(tmp_path / 'data', data.MIXED_SIZES)}", "--learning_rate=0.01"]
    return lambda *flags: main(["grpo", *given, "--per_device_train_batch_size=2", "--max_steps=2", *map(str, flags)])


@pytest.mark.parametrize(
    ("family", "flags"),
    [*((family, []) for family in SHARED_FAMILIES), ("qwen2_vl", ["--lora_modules_to_save=lm_head"])],
    ids=str,
)
def test_an_adapter_covers_the_language_model_and_merges(checkpoint, grpo, tmp_path, family, flags):
    assert grpo("--model_name_or_path", checkpoint(family), "--use_peft", "--max_pixels=5000", *flags) == 0
    adapter = load_file(tmp_path / "run" / "adapter_model.safetensors")
    adapted_layers = {"qwen3_5": 2 * 6 + 7, "gemma4": 2 * 7 + 2 * 5, "glm4v": 2 * 6}.get(family, 2 * 7)
    assert sum("lora_B" in name and bool(weight.any()) for name, weight in adapter.items()) == adapted_layers
    assert not any("vis" in name or "connector" in name for name in adapter)

    merge = ["merge", "--model_name_or_path", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]
    assert (main(merge), main(merge)) == (0, 2)  # the second would overwrite
    merged, processor = load(tmp_path / "merged")
    asked = (processor, data.rows()[0], [1, 2, 3])
    adapted = peft.PeftModel.from_pretrained(load(checkpoint(family))[0], tmp_path / "run")
    torch.testing.assert_close(plain.log_probs(merged, *asked), plain.log_probs(adapted, *asked), rtol=1e-4, atol=1e-4)
    assert json.loads((tmp_path / "merged" / "prompt_settings.json").read_text())["max_pixels"] == 5000


def test_checkpointing_changes_no_adapter_gradient_and_the_base_stays_fixed(checkpoint, tmp_path):
    def gradients(checkpointing):
        options = {"peft_config": peft.LoraConfig(target_modules=["q_proj", "down_proj"])}
        flags = {"gradient_checkpointing": checkpointing, "max_steps": 2, "learning_rate": 0.01}
        trainer = make_trainer(checkpoint(), tmp_path, trainer_options=options, **flags)
        second_step = train(trainer)[1]
        assert trainer.ref_model is None and metrics(tmp_path)[1]["kl"] > 0 == metrics(tmp_path)[0]["kl"]
        torch.testing.assert_close(
            trainer.model.unload().state_dict(), load(checkpoint())[0].state_dict(), rtol=0, atol=0
        )
        return second_step

    with_it = gradients(True)
    plain.assert_same_gradients(with_it, gradients(False))
    assert all("lora" in name and gradient.any() for name, gradient in with_it.items())


@pytest.mark.parametrize("flags", ["--load_in_4bit", "--load_in_4bit --bf16", "--load_in_8bit"])
def test_lora_trains_on_quantized_weights(grpo, tmp_path, monkeypatch, flags):
    bitsandbytes, trainers, run = pytest.importorskip("bitsandbytes"), [], Qwen2VLGRPOTrainer.train
    monkeypatch.setattr(
        Qwen2VLGRPOTrainer, "train", lambda self, **options: (trainers.append(self), run(self, **options))
    )
    assert grpo("--use_peft", *flags.split()) == 0
    kind = bitsandbytes.nn.Linear4bit if "4bit" in flags else bitsandbytes.nn.Linear8bitLt
    quantized = [name for name, module in trainers[0].model.named_modules() if isinstance(module, kind)]
    assert len(quantized) == 2 * 7 and all("language_model" in name for name in quantized)
    adapter = load_file(tmp_path / "run" / "adapter_model.safetensors")
    assert all(weight.dtype == torch.float32 and weight.any() for weight in adapter.values())
    assert main(["merge", "--model_name_or_path", str(tmp_path / "run"), "--output_dir", str(tmp_path / "merged")]) == 0


def test_an_8_bit_optimizer_keeps_its_state_in_bytes(grpo, tmp_path):
    pytest.importorskip("bitsandbytes")
    assert grpo("--optim=adamw_bnb_8bit") == 0
    state = torch.load(tmp_path / "run" / "checkpoint-2" / "optimizer.pt")["state"]
    assert "uint8" in str(state) and metrics(tmp_path / "run")[1]["kl"] > 0


def test_pure_bf16_keeps_updates_that_plain_bf16_rounds_away(checkpoint, tmp_path):
    def drift(**flags):
        """How far a steady gradient moves the weights, as a share of how far it should."""
        trainer = make_trainer(checkpoint(), tmp_path, learning_rate=1e-5, beta=0, **flags)
        weight = trainer.model.get_input_embeddings().weight
        assert weight.dtype == torch.bfloat16
        before, optimizer = weight.detach().float(), trainer.create_optimizer()
        for _ in range(300):
            weight.grad = torch.ones_like(weight)
            optimizer.step()
        assert all(state.dtype == torch.bfloat16 for state in optimizer.state[weight].values() if state.dim())
        return (before - weight.float()).mean().item() / (300 * 1e-5)

    assert drift(model_init_kwargs={"dtype": "bfloat16"}) < 0.1 and 0.85 < drift(pure_bf16=True) < 1.15


@pytest.mark.parametrize("offload", [True, False])
def test_the_reference_returns_to_its_own_storage(checkpoint, tmp_path, offload):
    trainer = make_trainer(checkpoint(), tmp_path, offload_ref_model=offload)
    addresses = [parameter.data_ptr() for parameter in trainer.ref_model.parameters()]
    train(trainer)
    assert [parameter.data_ptr() for parameter in trainer.ref_model.parameters()] == addresses
    assert ("CPU between uses" in json.loads((tmp_path / "run.json").read_text())["summary"]["reference"]) == offload
    assert make_trainer(checkpoint(), tmp_path, beta=0).ref_model is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--use_peft --lora_target_modules q_proj v_prj", "has no layer v_prj. Did you mean v_proj?"),
        ("--use_peft --lora_target_modules lm_head", "--lora_modules_to_save"),
        ("--load_in_4bit", "--load_in_4bit needs --use_peft"),
        ("--use_peft --use_bnb_nested_quant", "no effect without --load_in_4bit"),
        ("--pure_bf16 --optim sgd", "--pure_bf16 cannot be honoured"),
        ("--use_peft --sync_ref_model", "--sync_ref_model needs a reference model"),
        ("--sync_ref_model --ref_model_mixup_alpha 2", "--ref_model_mixup_alpha is 2.0"),
        ("--fsdp_config local_scripts/fsdp2_offload.json", "--fsdp needs GPUs"),
        ("--fsdp true --deepspeed local_scripts/zero3.json", "two backends"),
    ],
)
def test_a_mistake_is_refused_before_weights_load(grpo, no_weights_load, capsys, flags, message):
    assert grpo(*flags.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("share_prompt", [True, False])
def test_each_step_says_where_its_time_went(checkpoint, tmp_path, share_prompt):
    train(make_trainer(checkpoint(), tmp_path, max_steps=2, share_prompt=share_prompt, peak_tflops=0.1))
    for log in metrics(tmp_path):
        phases = [log[f"seconds/{name}"] for name in ("loading", "sampling", "rewards", "reference", "update")]
        assert min(phases) > 0 and sum(phases) == pytest.approx(log["seconds/step"])
        own = [record for record in rollouts(tmp_path) if record["step"] == log["step"]]
        sampled = sum(len(record["completion_ids"]) for record in own)
        assert log["sampled_tokens_per_second"] * log["seconds/sampling"] == pytest.approx(sampled)
        assert log["tokens_per_second"] * log["seconds/step"] == pytest.approx(
            sampled + sum(r["prompt_tokens"] for r in own)
        )
        assert log["peak_memory_gb"] > 0.1 and log["mfu"] > 0
        # Twice, in place of three passes over four copies.
        assert log["prompt_work_saved"] == pytest.approx(1 - 2 / 12 if share_prompt else 0)
    train(make_trainer(checkpoint(), tmp_path, use_cpu=True))
    assert "mfu" not in metrics(tmp_path)[0]


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_the_flops_behind_mfu_are_those_that_torch_counts(checkpoint, family):
    model, row = load(checkpoint(family))[0], data.rows()[2]
    prepare_model(model, path := sharing_config(model.config))
    group = Group(encoder_for(checkpoint(family)).encode(row["prompt"], row["images"]), [[1, 2, 3], [4]])
    counter = FlopCounter(model)
    counter._kinds, counter._tower_attention = {}, lambda *_: 0  # torch does not count it on every device
    with FlopCounterMode(display=False) as counted, torch.no_grad():
        score(model, [group], path, HeadSettings())
    by_operation = counted.get_flop_counts()["Global"]
    linear = sum(flops for name, flops in by_operation.items() if str(name).endswith((".mm", "addmm", "convolution")))
    forward, both = (counter.prompt_flops(group.prompt, b) + counter.completion_flops(group, b) for b in (False, True))
    # InternVL's class token is left out. It is one of 17 in this tower, and one of 1,025 in a real one.
    assert forward == pytest.approx(linear, rel=0.02 if family == "internvl" else 0.01) and both == 3 * forward


@pytest.mark.parametrize("window", [None, 1, 4, 9, 100])
def test_attentions_flops_are_those_of_the_keys_that_each_token_sees(window):
    seen = sum(min(place + 1, window or 100) for place in range(6, 6 + 7))
    assert Attention(heads=3, key_heads=1, head_size=5, window=window).flops(7, earlier=6) == 2 * 2 * 3 * 5 * seen


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl", "idefics3", "qwen3_5", "gemma3", "glm4v"])
def test_the_towers_attention_is_counted_too(checkpoint, family):
    model, row = load(checkpoint(family), attn_implementation="eager")[0], data.rows()[2]
    prompt = encoder_for(checkpoint(family)).encode(row["prompt"], row["images"])
    with FlopCounterMode(display=False) as counted, torch.no_grad():
        model.model.get_image_features(**prompt.image_inputs)
    assert FlopCounter(model).vision_flops(prompt, False) == pytest.approx(counted.get_total_flops(), rel=0.01)
