"""Subclasses written for TRL: the same one on stock TRL and on our trainer, or an error that says what to use."""

import copy

import pytest
import torch
from datasets import Dataset
from PIL import ImageOps
from trl.extras.profiling import profiling_decorator
from trl.trainer.utils import RepeatSampler

from open_r1.trainer import GRPOConfig, PPOConfig, PPOTrainer, Qwen2VLGRPOTrainer, SFTConfig, SFTTrainer
from open_r1.trainer.trl_bridge import Bridge
from open_r1.utils.errors import UsageError
from tests.support import data, plain
from tests.support.stock import assert_same_steps
from tests.support.training import SMALL_RUN, make_trainer, odd_rows_reward, rollouts, token_reward, train


def scores(trainer, model, inputs, **options):
    ids, mask = (torch.cat([inputs[f"prompt_{kind}"], inputs[f"completion_{kind}"]], dim=1) for kind in ("ids", "mask"))
    width = inputs["completion_ids"].size(1)
    return trainer._get_per_token_logps_and_entropies(model, ids, mask, width, **{"images": inputs["images"]} | options)


class OwnAdvantages:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": batch["advantages"] + batch["completion_mask"].sum(dim=1) / 4}


class TokenAdvantages:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        return batch | {"advantages": batch["advantages"].unsqueeze(1) + batch["completion_ids"] % 3}


class Masks:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        batch["completion_mask"][::2, 3:] = 0
        return batch | {"tool_mask": batch["completion_ids"] % 3 != 0}


class ShapedRewards:
    def _calculate_rewards(self, inputs, prompts, completions, completion_ids_list):
        rewards = super()._calculate_rewards(
            [row | {"solution": "1"} for row in inputs[:4]] + inputs[4:], prompts, completions, completion_ids_list
        )
        return rewards + torch.tensor([[len(ids)] for ids in completion_ids_list])


class ExtraTerm:
    @profiling_decorator
    def _compute_loss(self, model, inputs):
        log_probs, entropies, _ = scores(self, model, inputs, compute_entropy=True)
        term = ((log_probs + entropies) * inputs["completion_mask"]).mean().square()
        return super()._compute_loss(model, inputs) + term + model.lm_head.weight.square().mean()


class SwappedInTeacher:
    def _compute_loss(self, model, inputs):
        with torch.no_grad():
            student, model.lm_head.weight.data = model.lm_head.weight.data, model.lm_head.weight.data / 2
            teacher = scores(self, model, inputs)[0]
            model.lm_head.weight.data = student
        gap = (scores(self, model, inputs)[0] - teacher) * inputs["completion_mask"]
        return super()._compute_loss(model, inputs) + gap.square().mean()


class EditedCompletions:
    def _generate_and_score_completions(self, inputs):
        batch = super()._generate_and_score_completions(inputs)
        lengths = batch["completion_mask"].sum(dim=1)
        self.before_edits = [
            ids[:length].tolist() for ids, length in zip(batch["completion_ids"], lengths, strict=True)
        ]
        batch["completion_ids"][::2, 0] = batch["completion_ids"][1, 0]
        return batch


class Doubled:
    def compute_loss(self, model, inputs, **options):
        return 2 * super().compute_loss(model, inputs, **options)


class ScaledByAnExtraKey:
    def _generate_and_score_completions(self, inputs):
        weights = torch.tensor([1.0 + int(row["solution"]) for row in inputs])
        return super()._generate_and_score_completions(inputs) | {"weight": weights}

    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) * inputs["weight"].mean()


class EditedImages:
    def _generate_and_score_completions(self, inputs):
        for row in inputs[::2]:
            row["images"] = [ImageOps.invert(image).resize((56, 56)) for image in row["images"]]
        return super()._generate_and_score_completions(inputs)


class EditedPrompts:
    def _prepare_inputs(self, inputs):
        inputs = copy.deepcopy(inputs)
        for row in inputs[1::2]:
            row["prompt"][0]["content"][-1]["text"] += " A hint."
        return super()._prepare_inputs(inputs)


class ScaledLogProbs:
    def _get_per_token_logps_and_entropies(self, *inputs, **options):
        log_probs, *others = super()._get_per_token_logps_and_entropies(*inputs, **options)
        return log_probs / 2, *others


class OwnForwardPass:
    def _compute_loss(self, model, inputs):
        ids, mask = inputs["prompt_ids"], inputs["prompt_mask"]
        logits = model(input_ids=ids, attention_mask=mask, **self._get_image_inputs(inputs["images"], ids)).logits
        return super()._compute_loss(model, inputs) + logits[:, -1].square().mean()


class SeesWhatItSamples:
    def _generate_single_turn(self, prompt_ids, images, num_generations):
        assert num_generations == 4 and [len(own) for own in images] == [1] * len(prompt_ids)
        return super()._generate_single_turn(prompt_ids, images=images, num_generations=num_generations)


class OwnEntropyMask:
    def get_high_entropy_mask(self, entropies, mask, threshold):
        return entropies < entropies[mask.bool()].mean()


class OwnSampler:
    def _get_train_sampler(self, dataset=None):
        rows = sorted(range(4), key=list(self.train_dataset["solution"]).__getitem__, reverse=True)
        return [rows[index] for index in RepeatSampler(rows, 4, batch_size=4, repeat_count=2, shuffle=False)]


class OtherDataset:
    def train(self):
        self.train_dataset = Dataset.from_list(data.rows([[(56, 56)], [(84, 84)]] * 3)[2:])
        return super().train()


def mixed_in(mixin):
    return lambda base: type(mixin.__name__, (mixin, base), {})


NO_SIGNAL_IN_HALF = {"rewards": [odd_rows_reward], "beta": 0.0}


@pytest.mark.parametrize(
    ("mixin", "flags"),
    [
        (OwnAdvantages, NO_SIGNAL_IN_HALF | {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.003}),
        (TokenAdvantages, {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 16}),
        (Masks, {}),
        (ShapedRewards, NO_SIGNAL_IN_HALF),
        (ExtraTerm, NO_SIGNAL_IN_HALF),
        (ExtraTerm, {"max_tokens_per_pass": 8192}),
        (SwappedInTeacher, {}),
        (EditedCompletions, {}),
        (Doubled, {}),
        (ScaledByAnExtraKey, {}),
        (EditedImages, {}),
        (EditedPrompts, {}),
        (ScaledLogProbs, {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.003}),
        (OwnForwardPass, {}),
        (SeesWhatItSamples, {}),
        (OwnEntropyMask, {"top_entropy_quantile": 0.5}),
        (OwnSampler, {}),
        (OtherDataset, {}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_subclass_gets_trls_result_though_its_batch_is_split(checkpoint, tmp_path, mixin, flags):
    assert_same_steps(checkpoint(), tmp_path, subclass=mixed_in(mixin), **{"max_tokens_per_pass": 8} | flags)


def test_the_bridge_is_off_the_path_of_those_who_do_not_use_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(Bridge, "next_micro_batch", lambda *_: pytest.fail("the bridge was used"))
    args = GRPOConfig(str(tmp_path), **SMALL_RUN)
    trainer = mixed_in(ShapedRewards)(Qwen2VLGRPOTrainer)(checkpoint(), token_reward, args, data.dataset())
    assert len(train(trainer)) == 1


@pytest.mark.parametrize("kind", [Qwen2VLGRPOTrainer, PPOTrainer, SFTTrainer])
def test_every_trainer_scales_with_a_wrapped_loss(checkpoint, tmp_path, kind):
    def gradients(factor):
        flags = {"max_tokens_per_pass": 8, "per_device_train_batch_size": 4, "max_grad_norm": 0.0, "max_steps": 1}
        if kind is SFTTrainer:
            trainer = kind(checkpoint(), SFTConfig(str(tmp_path), save_strategy="no", **flags), data.dataset())
        else:
            args = (PPOConfig if kind is PPOTrainer else GRPOConfig)(str(tmp_path), **SMALL_RUN | flags)
            trainer = kind(checkpoint(), token_reward, args, data.dataset())
        if factor is not None:
            inner = trainer.compute_loss
            trainer.compute_loss = lambda *inputs, **options: factor * inner(*inputs, **options)
        return train(trainer)[0]

    plain.assert_same_gradients(gradients(2), {name: 2 * gradient for name, gradient in gradients(None).items()})
    assert not any(gradient.any() for gradient in gradients(0).values())


def test_trls_own_training_step_can_drive_the_trainer(checkpoint, tmp_path):
    expected = train(make_trainer(checkpoint(), tmp_path, max_tokens_per_pass=8))[0]
    trainer = make_trainer(checkpoint(), tmp_path, max_tokens_per_pass=8)
    trainer.training_step = lambda *inputs: type(trainer).__mro__[2].training_step(trainer, *inputs)
    plain.assert_same_gradients(train(trainer)[0], expected)


def test_a_prompt_of_plain_text_is_edited_as_such_and_a_selection_of_rows_trains(checkpoint, tmp_path):
    class Hinting(Qwen2VLGRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            inputs[0]["prompt"][0]["content"] += "!!"
            inputs[1]["image"].paste(0, (0, 0, 28, 28))
            return super()._generate_and_score_completions(inputs)

    rows = [{"prompt": [{"role": "user", "content": "?" * n}], "image": data.picture((56, 56))} for n in (1, 5)]
    trainer = Hinting(checkpoint(), token_reward, GRPOConfig(str(tmp_path), **SMALL_RUN), Dataset.from_list(rows))
    trainer.train_dataset = trainer.train_dataset.select([1])
    train(trainer)
    first, *others = records = rollouts(tmp_path)
    assert [record.get("altered", False) for record in records] == [True, True, False, False]
    assert {first["prompt_tokens"] - record["prompt_tokens"] for record in others} == {2}


def sampling_without_images(self, prompt_ids, images, num_generations):
    return Qwen2VLGRPOTrainer._generate_single_turn(self, prompt_ids, None, num_generations)


def editing_the_batch(edit):
    def method(self, inputs):
        return edit(Qwen2VLGRPOTrainer._generate_and_score_completions(self, inputs))

    return {"_generate_and_score_completions": method}


@pytest.mark.parametrize(
    ("methods", "advice"),
    [
        (editing_the_batch(lambda b: b | {"completion_mask": b["completion_ids"] % 2}), "--token_weight_func"),
        (editing_the_batch(lambda b: b | {"completion_mask": b["completion_mask"] / 2}), "--token_weight_func"),
        (editing_the_batch(lambda b: b | {"images": [[data.picture((56, 56), 9)]] * 4}), "--images_func"),
        (editing_the_batch(lambda b: b["images"][0][0].paste(0, (0, 0, 9, 9)) or b), "--images_func"),
        (editing_the_batch(lambda b: b | {"prompt_ids": b["prompt_ids"] + 1}), "`inputs` of"),
        (editing_the_batch(lambda b: b | {"advantages": b["advantages"][:3]}), "--advantage_func"),
        (editing_the_batch(lambda b: {k: v for k, v in b.items() if "open_r1" not in k}), "must keep"),
        ({"_compute_loss": lambda self, model, b: scores(self, model, b, images=None)}, "--images_func"),
        ({"_compute_loss": lambda self, model, b: scores(self, copy.deepcopy(model), b)}, "--token_advantage_func"),
        ({"_compute_loss": lambda s, model, b: scores(s, model, b, sampling_mask=b["completion_ids"])}, "--loss_func"),
        ({"_generate_single_turn": sampling_without_images}, "other prompts or images"),
        ({"_get_image_inputs": lambda self, images, input_ids: {}}, "--images_func"),
        ({"_tokenize_prompts": lambda self, prompts: None}, "_generate_and_score_completions"),
        ({"training_step": lambda self, model, rows, count: rows[0]["prompt"]}, "_generate_and_score_completions"),
    ],
)
def test_what_cannot_be_honoured_is_refused_before_the_first_update(checkpoint, tmp_path, methods, advice):
    kind, args = type("Mine", (Qwen2VLGRPOTrainer,), methods), GRPOConfig(str(tmp_path), **SMALL_RUN)
    with pytest.raises(UsageError, match=advice):
        kind(checkpoint(), token_reward, args, data.dataset(data.ONE_IMAGE_EACH)).train()


def test_a_base_that_ours_would_hide_is_refused(checkpoint, tmp_path):
    theirs = type("Theirs", (Qwen2VLGRPOTrainer.__mro__[2],), {"_compute_loss": lambda *inputs: 0})
    with pytest.raises(UsageError, match="Put Theirs first"):
        type("Mine", (Qwen2VLGRPOTrainer, theirs), {})(
            checkpoint(), token_reward, GRPOConfig(str(tmp_path), **SMALL_RUN), data.dataset()
        )
