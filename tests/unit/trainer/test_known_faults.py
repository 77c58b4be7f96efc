"""Faults that users of other GRPO trainers have reported. tests/README.md lists them."""

import json
import math
import shutil

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from datasets import Dataset

from open_r1.modeling.encoding import PromptEncoder
from open_r1.runs.saved_model import find_checkpoint
from open_r1.trainer import GRPOConfig
from open_r1.utils.errors import UsageError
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

both_paths = pytest.mark.parametrize("share", [True, False], ids=["shared", "unshared"])


def favour(model, token_ids, by):
    """Give the head a bias towards some tokens."""
    bias = torch.zeros(model.lm_head.out_features)
    bias[token_ids] = by
    model.lm_head.bias = torch.nn.Parameter(bias)


def loss_inputs(trainer):
    """A list that gains each micro-batch that reaches the loss."""
    batches, compute_loss = [], trainer._compute_loss
    trainer._compute_loss = lambda model, inputs: batches.append(inputs) or compute_loss(model, inputs)
    return batches


@both_paths
def test_the_checkpoints_generation_defaults_never_apply(checkpoint, tmp_path, share, capsys):
    train(make_trainer(checkpoint(), tmp_path / "clean", share_prompt=share))
    model, _ = load(checkpoint())
    defaults = {"top_k": 1, "top_p": 0.001, "temperature": 0.01, "repetition_penalty": 3.0, "no_repeat_ngram_size": 1}
    model.generation_config.update(do_sample=True, **defaults)
    train(make_trainer(model, tmp_path, share_prompt=share))
    assert completions(tmp_path) == completions(tmp_path / "clean")
    assert len(set(map(tuple, completions(tmp_path)))) > 4
    assert "temperature 1.0, top_k 0, top_p 1.0" in capsys.readouterr().err
    assert model.generation_config.top_k == 1


@both_paths
@pytest.mark.parametrize("family", ["qwen2_vl", "idefics3"])
def test_placeholders_cannot_be_sampled(checkpoint, tmp_path, family, share):
    model, _ = load(checkpoint(family))
    placeholders = [model.config.image_token_id, getattr(model.config, "video_token_id", model.config.image_token_id)]
    favour(model, placeholders, by=12)
    train(make_trainer(model, tmp_path, share_prompt=share, generation_kwargs={"suppress_tokens": [5]}))
    assert not {5, *placeholders} & {token for ids in completions(tmp_path) for token in ids}
    assert math.isfinite(metrics(tmp_path)[0]["loss"])


def test_the_policy_and_the_reference_both_see_the_image(checkpoint, tmp_path):
    rows = [{"prompt": data.chat("Same", 1), "images": [data.picture((56, 56), seed)]} for seed in (0, 1)]
    only_token_7 = {"suppress_tokens": [token for token in range(263) if token != 7]}
    trainer = make_trainer(
        checkpoint(), tmp_path, Dataset.from_list(rows), generation_kwargs=only_token_7, num_iterations=2
    )
    perturb(trainer.model, 0.1)
    batches = loss_inputs(trainer)
    (gradients,) = train(trainer)
    assert (batches[0]["completion_ids"] == 7).all()
    for key in ("old_per_token_logps", "ref_per_token_logps"):
        assert (batches[0][key][0] - batches[0][key][-1]).abs().max() > 0.01
    assert gradients["model.visual.patch_embed.proj.weight"].norm() > 1e-6


def test_each_completion_meets_its_own_solution_and_groups_do_not_mix(checkpoint, tmp_path):
    def the_rows_number(prompts, completions, completion_ids, solution, **_):
        assert len(prompts) == len(completions) == len(completion_ids) == len(solution) == 16
        assert [prompt[0]["content"][-1]["text"].rstrip("?") for prompt in prompts] == [f"Row {s}" for s in solution]
        return [float(s) for s in solution]

    train(make_trainer(checkpoint(), tmp_path, rewards=the_rows_number, gradient_accumulation_steps=2))
    assert sorted(record["row"] for record in rollouts(tmp_path)) == sorted([0, 1, 2, 3] * 4)
    assert all(r["rewards"] == {"the_rows_number": r["row"]} and r["advantage"] == 0 for r in rollouts(tmp_path))
    assert metrics(tmp_path)[0]["frac_reward_zero_std"] == 1


@both_paths
def test_every_end_token_ends_a_completion_and_is_in_the_loss(checkpoint, tmp_path, share):
    model, processor = load(checkpoint())
    end_of_turn, end_of_text = processor.tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    processor.tokenizer.eos_token = "<|endoftext|>"  # so that only the chat template knows the end of a turn
    model.generation_config.eos_token_id = 9
    ends = {end_of_turn, end_of_text, 9}
    favour(model, list(ends), by=5)
    flags = {"share_prompt": share, "num_generations": 32, "max_completion_length": 60}
    trainer = make_trainer(model, tmp_path, trainer_options={"processing_class": processor}, **flags)
    batches = loss_inputs(trainer)
    train(trainer)
    assert {ids[-1] for ids in completions(tmp_path)} == ends
    assert not any(ends & set(ids[:-1]) for ids in completions(tmp_path))
    assert batches[0]["completion_mask"].sum(dim=1).tolist() == list(map(len, completions(tmp_path)))
    assert metrics(tmp_path)[0]["completions/clipped_ratio"] == 0


def test_one_seed_repeats_a_run_and_each_seed_has_an_effect(checkpoint, tmp_path):
    def run(**seeds):
        train(make_trainer(checkpoint(), tmp_path, data.dataset([[]] * 8), max_steps=2, **seeds))
        return [record["row"] for record in rollouts(tmp_path)], completions(tmp_path)

    order, samples = run(seed=1, data_seed=1)
    assert run(seed=1) == (order, samples)
    other_order, other_samples = run(seed=2, data_seed=1)
    assert other_order == order and other_samples != samples
    assert run(seed=1, data_seed=2)[0] != order


@both_paths
def test_checkpointing_leaves_sampling_alone(checkpoint, tmp_path, share):
    flags = {"share_prompt": share, "max_steps": 2, "per_device_train_batch_size": 1, "reuse_prefill": False}
    train(make_trainer(checkpoint(), tmp_path / "off", **flags))
    trainer = make_trainer(checkpoint(), tmp_path, gradient_checkpointing=True, **flags)
    layer = trainer.model.get_decoder().layers[0]
    calls = record_calls(
        layer.mlp, lambda args, _: (layer.training, layer.gradient_checkpointing, args[0].shape[:2].numel())
    )
    train(trainer)
    assert completions(tmp_path) == completions(tmp_path / "off")
    sampling = [tokens for training, _, tokens in calls if not training]
    assert len(sampling) > 4 and sum(tokens > 4 for tokens in sampling) == 2  # one prefill a step; the rest is cached
    assert [checkpointed for training, checkpointed, _ in calls if training] == [True] * 4  # forward and recomputed


def test_a_healthy_loss_starts_at_zero_and_the_log_shows_the_signal(checkpoint, tmp_path, capsys):
    def silent_on_row_0(solution, **columns):
        return [reward * (s != "0") for reward, s in zip(token_reward(**columns), solution, strict=True)]

    train(make_trainer(checkpoint(), tmp_path, rewards=silent_on_row_0, per_device_train_batch_size=4))
    (log,) = metrics(tmp_path)
    assert log["loss"] == pytest.approx(0, abs=1e-6) and log["grad_norm"] > 0.1
    assert "groups with no signal 0.25" in capsys.readouterr().err


def test_one_generation_is_refused_with_values_that_work():
    with pytest.raises(UsageError, match=r"--num_generations 1 .* compares .* 2 or more"):
        GRPOConfig(num_generations=1)


def test_a_huge_drift_keeps_the_kl_finite_and_is_counted(checkpoint, tmp_path):
    trainer = make_trainer(checkpoint(), tmp_path, generation_kwargs={"suppress_tokens": list(range(20, 200))})
    # The policy stakes everything on tokens that cannot be sampled, so what is sampled has a log-prob near -200.
    favour(trainer.model, [50], by=200)
    (gradients,) = train(trainer)
    (log,) = metrics(tmp_path)
    assert len(set(map(len, completions(tmp_path)))) > 1
    assert all(gradient.isfinite().all() for gradient in gradients.values())
    assert log["kl/clipped_ratio"] == 1
    assert log["kl"] == pytest.approx(math.exp(20) - 21, rel=1e-3)
    assert log["loss"] == pytest.approx(0.04 * log["kl"], rel=1e-3)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_accumulation_does_not_change_the_gradient(checkpoint, tmp_path, loss_type):
    def gradients(prompts):
        flags = {"per_device_train_batch_size": prompts, "gradient_accumulation_steps": 4 // prompts}
        trainer = make_trainer(checkpoint(), tmp_path, loss_type=loss_type, **flags)
        perturb(trainer.model, 0.1)
        return train(trainer)[0]

    whole = gradients(4)
    plain.assert_same_gradients(gradients(2), whole)
    plain.assert_same_gradients(gradients(1), whole)


def test_a_long_prompt_is_skipped_whole_and_reported(checkpoint, tmp_path, caplog):
    sizes = [[(56, 56)], [(280, 280)], [(56, 84)]]
    lengths = [plain.prompt_inputs(load(checkpoint())[1], row)["input_ids"].numel() for row in data.rows(sizes)]
    train(
        make_trainer(checkpoint(), tmp_path, data.dataset(sizes), max_prompt_length=lengths[2], shuffle_dataset=False)
    )
    assert {r["row"]: r["prompt_tokens"] for r in rollouts(tmp_path)} == {0: lengths[0], 2: lengths[2]}
    assert f"row 1 of train_dataset: its prompt needs {lengths[1]}" in caplog.text
    (skipped,) = data.read_jsonl(tmp_path / "skipped_rows.jsonl")
    assert (skipped["row"], skipped["prompt_tokens"]) == (1, lengths[1])


@both_paths
@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_max_pixels_bounds_what_the_vision_tower_gets(checkpoint, tmp_path, family, share):
    dataset = data.dataset([[(400, 300)], [(900, 20)]])
    trainer = make_trainer(
        checkpoint(family),
        tmp_path,
        dataset,
        max_pixels=6000,
        share_prompt=share,
        max_steps=2,
        per_device_train_batch_size=1,
    )
    values_per_pixel = (6 if family.startswith(("qwen", "glm")) else 3) * (
        1 if share else 4
    )  # colours, two frames, copies
    areas = [
        record_calls(
            vision_tower(model), lambda args, kwargs: (args or [kwargs["pixel_values"]])[0].numel() / values_per_pixel
        )
        for model in (trainer.model, trainer.ref_model)
    ]
    train(trainer)
    assert [len(calls) for calls in areas] == [2 if share else 4, 2]
    assert all(1000 < area <= 6000 if family == "gemma3" else 2000 < area <= 6000 for calls in areas for area in calls)


def test_the_class_comes_from_the_config(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("idefics3"), tmp_path / "Qwen2-VL-llama-text")
    assert isinstance(make_trainer(str(folder), tmp_path).model, transformers.Idefics3ForConditionalGeneration)


@pytest.mark.parametrize("family", SHARED_FAMILIES)
def test_saved_models_load_whole_in_plain_transformers(checkpoint, tmp_path, family):
    limit = {"max_pixels": 300 if family in ("idefics3", "smolvlm") else 4000}
    limit = {"min_pixels": 4000} if family == "gemma4" else limit  # whose tiny checkpoint has the least budget
    trainer = make_trainer(checkpoint(family), tmp_path, save_strategy="steps", learning_rate=1e-2, **limit)
    train(trainer)
    trainer.save_model()
    (row,) = data.rows([[(400, 300)]])
    expected = plain.prompt_inputs(trainer.processing_class, row)
    unbounded = plain.prompt_inputs(load(checkpoint(family))[1], row)["input_ids"].numel()
    ours = len(find_checkpoint(str(tmp_path)).encoder().encode(row["prompt"], row["images"]))
    assert expected["input_ids"].numel() == ours or family == "llava_onevision"  # whose images we shrink ourselves
    assert {"gemma3": ours == unbounded, "gemma4": ours > unbounded}.get(family, ours < unbounded)
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        model, processor = load(folder)
        assert "shared_prompt" not in (folder / "config.json").read_text()
        config = json.loads((folder / "config.json").read_text())
        assert config.get("use_cache", True) is True and config["text_config"]["use_cache"] is True
        assert model.generation_config.use_cache is not False
        torch.testing.assert_close(plain.prompt_inputs(processor, row), expected)
        torch.testing.assert_close(model.state_dict(), trainer.model.state_dict(), rtol=0, atol=0)
        assert plain.greedy(model, processor, row, 8) == plain.greedy(trainer.model.eval(), processor, row, 8)


def test_what_trl_would_take_and_we_cannot_is_refused(checkpoint, tmp_path):
    with pytest.raises(UsageError, match="--parallelism_config cannot be honoured"):
        make_trainer(checkpoint(), tmp_path, parallelism_config=ParallelismConfig(tp_size=2))
    with pytest.raises(UsageError, match="`quantization_config` cannot change a model that is already loaded"):
        make_trainer(load(checkpoint())[0], tmp_path, trainer_options={"quantization_config": {"load_in_4bit": True}})


def test_a_prompt_that_was_rendered_beforehand_gets_one_start_token(checkpoint):
    tokenizer = load(checkpoint("llama"))[1]
    tokenizer.bos_token = tokenizer.eos_token
    tokenizer.add_bos_token = True
    encoder = PromptEncoder(tokenizer, load(checkpoint("llama"))[0].config)
    bare, rendered = (encoder.encode(text).token_ids.tolist() for text in ("Hi", f"{tokenizer.bos_token}Hi"))
    assert bare == rendered and bare.count(tokenizer.bos_token_id) == 1
