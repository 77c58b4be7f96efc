"""The trainer in one process: what it computes once, and what its options do."""

import json
import re

import pytest
import torch
import transformers
from datasets import Dataset
from peft import LoraConfig
from PIL import Image

from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.training import (
    completions,
    make_trainer,
    metrics,
    perturb,
    record_calls,
    rollouts,
    token_reward,
    train,
    vision_tower,
)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_a_step_matches_grpo_written_out_by_hand(checkpoint, tmp_path, family):
    """Mixed rows, accumulation and checkpointing together, against the paper's formula on plain transformers."""
    policy, processor = load(checkpoint(family))
    perturb(policy, 0.1)
    flags = {"gradient_accumulation_steps": 2, "gradient_checkpointing": True, "beta": 0.5, "temperature": 0.7}
    (actual,) = train(make_trainer(policy, tmp_path, **flags))

    (policy, _), (reference, _) = load(checkpoint(family)), load(checkpoint(family))
    perturb(policy, 0.1)
    records, rows, loss = rollouts(tmp_path), data.rows(), 0
    for record in records:
        group = torch.tensor([other["rewards"]["token_reward"] for other in records if other["row"] == record["row"]])
        advantage = (record["rewards"]["token_reward"] - group.mean()) / (group.std() + 1e-4)
        assert record["advantage"] == pytest.approx(advantage.item(), abs=1e-5)
        own, theirs = (
            plain.log_probs(model, processor, rows[record["row"]], record["completion_ids"], 0.7)[0]
            for model in (policy, reference)
        )
        gap = theirs.detach() - own
        loss += (-(own - own.detach()).exp() * advantage + 0.5 * (gap.exp() - gap - 1)).mean() / len(records)
    loss.backward()
    plain.assert_same_gradients(actual, plain.gradients(policy))
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_each_image_and_prompt_is_computed_once_by_each_model(checkpoint, tmp_path, family, monkeypatch):
    trainer = make_trainer(checkpoint(family), tmp_path, per_device_train_batch_size=4, shuffle_dataset=False)
    alone = [plain.prompt_inputs(trainer.processing_class, row) for row in data.rows()]
    pixels = sum(inputs["pixel_values"].numel() for inputs in alone if "pixel_values" in inputs)
    prompt_tokens = sum(inputs["input_ids"].numel() for inputs in alone)

    preprocessed, image_processor = [], type(trainer.processing_class.image_processor)
    preprocess = image_processor.preprocess

    def counting(self, images, *args, **kwargs):
        preprocessed.extend(transformers.image_utils.make_flat_list_of_images(images))
        return preprocess(self, images, *args, **kwargs)

    monkeypatch.setattr(image_processor, "preprocess", counting)
    towers, layers = zip(
        *(
            (
                record_calls(vision_tower(model), lambda args, kwargs: (args or [kwargs["pixel_values"]])[0].numel()),
                record_calls(model.get_decoder().layers[0], lambda args, kwargs: args[0].shape[:2].numel()),
            )
            for model in (trainer.model, trainer.ref_model)
        ),
        strict=True,
    )
    train(trainer)

    assert len(preprocessed) == 4
    assert list(map(sum, towers)) == [pixels, pixels]
    sampled = [(record["row"], *record["completion_ids"]) for record in rollouts(tmp_path)]
    branches = sum(len(own) - 1 for own in set(sampled))
    unfinished = [sum(len(ids) > step for ids in completions(tmp_path)) for step in range(6)]
    prefills = [inputs["input_ids"].numel() for inputs in alone]
    assert unfinished[-1] < 16
    assert layers == ([*prefills, *unfinished, branches], [prompt_tokens - 4 + branches])


def test_without_sharing_a_run_is_the_same(checkpoint, tmp_path):
    dataset = data.dataset(data.ONE_IMAGE_EACH)
    shared, unshared = (
        train(make_trainer(checkpoint(), tmp_path / str(share), dataset, share_prompt=share)) for share in (True, False)
    )
    assert completions(tmp_path / "True") == completions(tmp_path / "False")
    plain.assert_same_gradients(shared[0], unshared[0])


@pytest.mark.parametrize("family", ["llava", "gemma2"])
def test_another_family_trains_unshared_and_says_so(checkpoint, tmp_path, family, caplog):
    dataset = (
        Dataset.from_dict({"prompt": [[{"role": "user", "content": q}] for q in "ab"]}) if family == "gemma2" else None
    )
    (gradients,) = train(make_trainer(checkpoint(family), tmp_path, dataset))
    assert f"model type {family} is not one of" in caplog.text
    assert "unshared" in json.loads((tmp_path / "run.json").read_text())["summary"]["attention"]
    assert all(gradient.isfinite().all() for gradient in gradients.values())


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_freeze_vision_trains_the_language_model_alone(checkpoint, tmp_path, family):
    flags = {"gradient_checkpointing": True, "per_device_train_batch_size": 4}
    (everything,) = train(make_trainer(checkpoint(family), tmp_path, **flags))
    trainer = make_trainer(checkpoint(family), tmp_path, freeze_vision=True, **flags)
    in_graph = []
    vision_tower(trainer.model).register_forward_hook(lambda _, __, out: in_graph.append(out[0].requires_grad))
    (frozen,) = train(trainer)
    language = {name: own for name, own in everything.items() if re.search("language_model|text_model|lm_head", name)}
    assert len(language) < len(everything)
    plain.assert_same_gradients(frozen, language)
    assert in_graph == [False] * 3  # once for each row with images


@pytest.mark.parametrize("loaded", [False, True], ids=["by name", "already loaded"])
def test_bf16_keeps_master_weights_that_a_tiny_learning_rate_moves(checkpoint, tmp_path, loaded):
    model = load(checkpoint(), dtype=torch.bfloat16)[0] if loaded else checkpoint()
    init = None if loaded else {"dtype": "bfloat16"}
    trainer = make_trainer(model, tmp_path, bf16=True, learning_rate=1e-6, model_init_kwargs=init)
    mlp = trainer.model.get_decoder().layers[0].mlp
    before, computed_in = mlp.down_proj.weight.detach().clone(), set()
    mlp.register_forward_hook(lambda _, __, output: computed_in.add(output.dtype))
    train(trainer)
    assert computed_in == {torch.bfloat16}
    assert (mlp.down_proj.weight != before).float().mean() > 0.99


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_bf16_gradients_are_as_close_to_fp32_as_plain_transformers_gets(checkpoint, tmp_path, family):
    # On some samples, the sharpest models' own 16 bits are further off than the caps below.
    trainer = make_trainer(checkpoint(family), tmp_path, bf16=True, per_device_train_batch_size=4, seed=3)
    (gradients,) = train(trainer)
    model, processor = load(checkpoint(family))
    plain.backpropagate_advantages(model, processor, data.rows(), rollouts(tmp_path))
    exact = plain.gradients(model)
    if family == "smolvlm" and transformers.__version__.startswith("5.17."):  # whose own forward fails under autocast
        return plain.assert_close_in_16_bits(gradients, exact, 0.3)
    model.zero_grad()
    model.forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    plain.backpropagate_advantages(model, processor, data.rows(), rollouts(tmp_path))
    cap = 0.4 if family == "glm4v" else 0.3
    assert plain.overall_error(gradients, exact) < min(2 * plain.overall_error(plain.gradients(model), exact), cap)
    plain.assert_close_in_16_bits(gradients, exact, 0.1, plain.gradients(model))


def test_flash_attention_falls_back_with_one_warning(checkpoint, tmp_path, caplog, capsys):
    options = {"attn_implementation": "flash_attention_2"}
    train(make_trainer(checkpoint(), tmp_path, trainer_options=options, use_cpu=True))
    assert caplog.text.count("flash_attention_2 cannot run") == 1
    assert "packed sequences on SDPA" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags", [{"cache_implementation": "static"}, {"generation_kwargs": {"no_repeat_ngram_size": 1}}]
)
def test_an_option_of_generate_falls_back_by_name(checkpoint, tmp_path, flags, caplog):
    train(make_trainer(checkpoint(), tmp_path, **flags))
    (name,) = flags.get("generation_kwargs", flags)
    assert f"which alone can honour {name}" in caplog.text
    assert len(completions(tmp_path)) == 8
    assert name != "no_repeat_ngram_size" or all(len(set(ids)) == len(ids) for ids in completions(tmp_path))


def test_the_head_can_project_in_fp32_under_bf16(checkpoint, tmp_path):
    def head_outputs(cast):
        trainer = make_trainer(checkpoint(), tmp_path, bf16=True, cast_lm_head_to_fp32=cast)
        dtypes = set()
        trainer.model.lm_head.register_forward_hook(
            lambda _, __, output: dtypes.add((output["log_probs"] if isinstance(output, dict) else output).dtype)
        )
        train(trainer)
        return dtypes

    assert head_outputs(True) == {torch.float32}
    assert torch.bfloat16 in head_outputs(False)


@pytest.mark.parametrize("family", ["qwen2_5_vl", "idefics3"])
def test_lora_has_the_same_gradient_on_both_paths(checkpoint, tmp_path, family):
    def gradients(share):
        options = {"peft_config": LoraConfig(target_modules=DEFAULT_LORA_TARGETS, init_lora_weights=False)}
        dataset = data.dataset([[(56, 56)]] * 2)
        flags = {"share_prompt": share, "gradient_checkpointing": share}
        return train(make_trainer(checkpoint(family), tmp_path, dataset, trainer_options=options, **flags))[0]

    shared = gradients(True)
    assert len(shared) == 2 * 7 * 2  # layers, linear maps, A and B
    assert metrics(tmp_path)[0]["kl"] > 0
    plain.assert_same_gradients(shared, gradients(False))


def test_reward_functions_get_every_column_and_the_images(checkpoint, tmp_path):
    seen = {}

    def reward(**columns):
        seen.update(columns)
        return token_reward(**columns)

    rows = data.rows()
    dataset = data.dataset().add_column("level", list("abcd"))
    train(make_trainer(checkpoint(), tmp_path, dataset, reward, per_device_train_batch_size=4))
    assert seen["trainer_state"].max_steps == 1
    for index, record in enumerate(rollouts(tmp_path)):
        images = seen["images"][index]
        assert seen["level"][index] == "abcd"[record["row"]]
        assert seen["completions"][index] == [{"role": "assistant", "content": record["completion"]}]
        assert [image.tobytes() for image in images] == [image.tobytes() for image in rows[record["row"]]["images"]]
        assert [part["image"] for part in seen["prompts"][index][0]["content"][:-1]] == images


def test_r1vs_columns_and_plain_text_prompts_both_train(checkpoint, tmp_path):
    r1v = {"image": [Image.new("RGB", (56, 56))] * 2, "problem": ["a", "b"], "solution": ["1", "2"]}
    train(make_trainer(checkpoint(), tmp_path / "r1v", Dataset.from_dict(r1v)))
    assert len(rollouts(tmp_path / "r1v")) == 8
    train(make_trainer(checkpoint(), tmp_path / "text", Dataset.from_dict({"prompt": ["x", "abc"]})))
    assert {record["prompt_tokens"] for record in rollouts(tmp_path / "text")} == {1, 3}


def test_evaluation_is_logged_apart_from_training(checkpoint, tmp_path):
    flags = {"eval_strategy": "steps", "eval_steps": 1, "num_generations_eval": 2, "per_device_eval_batch_size": 3}
    trainer = make_trainer(
        checkpoint(), tmp_path, trainer_options={"eval_dataset": data.dataset()}, max_steps=2, **flags
    )
    train(trainer)
    assert [record["step"] for record in metrics(tmp_path)] == [1, 2]
    assert [record["step"] for record in data.read_jsonl(tmp_path / "eval_metrics.jsonl")] == [1, 2]
    assert len(rollouts(tmp_path)) == 16
    assert 0 < trainer.evaluate(data.dataset([[], [(56, 56)]]))["eval_reward"] < 1


def test_rollouts_are_filed_under_the_step_that_they_first_feed(checkpoint, tmp_path):
    flags = {"per_device_train_batch_size": 1, "steps_per_generation": 2, "num_iterations": 2, "max_steps": 6}
    train(make_trainer(checkpoint(), tmp_path, shuffle_dataset=False, **flags))
    assert [(r["step"], r["row"]) for r in rollouts(tmp_path)[::4]] == [(1, 0), (2, 1), (5, 2), (6, 3)]


def test_two_rewards_of_one_name_stay_apart_and_none_is_null(checkpoint, tmp_path):
    rewards = [lambda completions, **_: [1.0] * len(completions), lambda completions, **_: [None] * len(completions)]
    train(make_trainer(checkpoint(), tmp_path, rewards=rewards, log_completions=True))
    assert rollouts(tmp_path)[0]["rewards"] == {"<lambda>": 1.0, "<lambda>_2": None}


def test_a_tiny_model_learns_to_tell_two_images_apart(checkpoint, tmp_path):
    def says_the_colour(completion_ids, solution, **_):
        return [float(ids[0] % 2 == int(wanted)) for ids, wanted in zip(completion_ids, solution, strict=True)]

    images = [Image.new("RGB", (56, 56), colour) for colour in ("red", "blue")]
    dataset = Dataset.from_dict({"image": images, "problem": ["Colour?"] * 2, "solution": ["0", "1"]})
    flags = {"max_steps": 60, "learning_rate": 3e-3, "num_generations": 16, "max_completion_length": 1}
    train(make_trainer(checkpoint(), tmp_path, dataset, says_the_colour, **flags))
    rewards = [record["reward"] for record in metrics(tmp_path)]
    assert rewards[0] < 0.7 < 0.9 < sum(rewards[-5:]) / 5  # a blind model cannot pass one half
