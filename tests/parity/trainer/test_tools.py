"""Training on several turns, against plain transformers and stock TRL's tool loop."""

import itertools
import json
from unittest import mock

import peft
import pytest
import torch
import trl
from trl.chat_template_utils import qwen3_vl_chat_template

from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from open_r1.sampling.sampler import Sampler
from open_r1.tools import zoom
from open_r1.trainer import PPOConfig, PPOTrainer, Qwen2VLGRPOTrainer
from open_r1.utils.errors import UsageError
from tests.support import data, plain, stock, turns
from tests.support.checkpoints import SHARED_FAMILIES, load, save_reward_model
from tests.support.training import (
    SMALL_RUN,
    make_trainer,
    metrics,
    perturb,
    record_calls,
    rollouts,
    token_reward,
    train,
    vision_tower,
)
from tests.support.turns import Pictures, call
from tests.unit.tools.test_episodes import Counter, add

LIMITS = {"max_turns": 3, "max_turn_length": 5, "max_completion_length": 400, "shuffle_dataset": False}
SPLIT = {"max_tokens_per_pass": 120, "gradient_checkpointing": True}


def with_pictures(folder, output_dir, options=(), **flags):
    options = {"environment": Pictures, **dict(options)}
    return make_trainer(folder, output_dir, trainer_options=options, **LIMITS | flags)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, SPLIT) for family in SHARED_FAMILIES),
        ("qwen2_vl", {"decoding": "graph", "beta": 0.0}),
        ("qwen3_vl", {"freeze_vision": True}),
        ("qwen2_5_vl", {"share_prompt": False}),
    ],
    ids=str,
)
def test_a_step_has_the_gradient_of_each_trajectory_alone(checkpoint, tmp_path, family, flags):
    (gradients,) = train(with_pictures(checkpoint(family), tmp_path, **flags))
    records = rollouts(tmp_path)
    assert len({len(record["completion_ids"]) for record in records}) > 2
    assert any(turn["images"] for record in records for turn in record["turns"])
    model, processor = load(checkpoint(family))
    turns.backpropagate_advantages(model, processor, data.rows(), records, tmp_path)
    expected = {n: g for n, g in plain.gradients(model).items() if not ("freeze_vision" in flags and "visual" in n)}
    # A split group's last pass gives a zero to the weights that nothing reads.
    plain.assert_same_gradients({n: g for n, g in gradients.items() if n in expected or g.any()}, expected)


def test_only_generated_tokens_count_in_the_kl_the_lengths_and_the_normalizer(checkpoint, tmp_path):
    model, processor = load(checkpoint())
    perturb(model, 0.1)
    policy = load(checkpoint())[0]
    policy.load_state_dict(model.state_dict())
    train(with_pictures(model, tmp_path, loss_type="dapo", beta=1.0))
    records, (log,) = rollouts(tmp_path), metrics(tmp_path)
    own, reference = (
        torch.cat([turns.recorded_log_probs(side, processor, data.rows(), record, tmp_path) for record in records])
        for side in (policy, load(checkpoint())[0])
    )
    kl = ((reference - own).exp() - (reference - own) - 1).mean().item()
    advantages = sum(record["advantage"] * sum(record["generated"]) for record in records) / len(own)
    assert (log["kl"], log["loss"]) == pytest.approx((kl, kl - advantages), rel=1e-3)
    assert log["completions/mean_length"] == len(own) / 8 < sum(len(one["completion_ids"]) for one in records) / 32


def test_a_frozen_tower_sees_each_image_once_in_a_step(checkpoint, tmp_path):
    trainer = with_pictures(checkpoint(), tmp_path, freeze_vision=True)
    towers = [vision_tower(model) for model in (trainer.model, trainer.ref_model)]
    calls = [record_calls(tower, lambda args, kwargs: len(args[0])) for tower in towers]
    train(trainer)
    results = {json.dumps(turn) for record in rollouts(tmp_path) for turn in record["turns"] if turn["images"]}
    assert calls[1] == [] and len(calls[0]) <= 1 + 2 * len(results)  # after a turn with its end token, and without


def shade(level: int) -> list:
    """Show a picture.

    Args:
        level: Which.
    """
    return [{"type": "image", "image": data.picture((64, 64), level)}, {"type": "text", "text": "Seen."}]


SCRIPTS = [
    [call("shade", level=1), call("add", a=1), "Two."],
    [call("shade", level=1), call("shade", level=2), "Three."],
    [f"Hm.\n{call('shade', level=2)}\n{call('nothing')}", "No."],
    ["At once."],
]


@pytest.mark.parametrize("loss_type", ["grpo", "dapo"])
def test_the_same_samples_give_stock_trls_gradient_and_metrics(checkpoint, tmp_path, loss_type):
    def build(kind, name):
        model, processor = load(checkpoint("qwen3_vl"))
        processor.chat_template = processor.tokenizer.chat_template = qwen3_vl_chat_template
        processor.tokenizer.padding_side = "left"
        perturb(model, 0.1)
        flags = SMALL_RUN | {"max_completion_length": 900, "per_device_train_batch_size": 8, "beta": 0.3}
        args = trl.GRPOConfig(str(tmp_path / name), use_cpu=True, bf16=False, loss_type=loss_type, **flags)
        rows = data.dataset(data.ONE_IMAGE_EACH[:2])
        return kind(model, [token_reward, counting], args, rows, processing_class=processor, tools=[shade, add])

    def counting(completions, **columns):
        return [float(sum(len(message.get("tool_calls", ())) for message in one) + len(one)) for one in completions]

    ours, theirs = build(Qwen2VLGRPOTrainer, "ours"), build(stock.Replaying, "stock")
    end = [ours._tokenizer.eos_token_id]
    scripts = [[ours._tokenizer.encode(text) + end for text in script] for script in SCRIPTS * 2]
    with mock.patch.object(
        Sampler, "play", lambda self, model, groups, **_: turns.replay([*itertools.chain(*groups)], scripts)
    ):
        (our_gradients,) = train(ours)
    theirs.replay = (turn for each in itertools.zip_longest(*scripts) for turn in each if turn)
    with stock.keeping_the_order():
        (their_gradients,) = train(theirs)
    plain.assert_same_gradients(our_gradients, their_gradients)
    expected = {name: value for name, value in theirs.state.log_history[0].items() if name != "step_time"}
    assert expected["tools/failure_frequency"] == pytest.approx(1 / 6)
    assert {name: metrics(tmp_path / "ours")[0][name] for name in expected} == pytest.approx(expected, 1e-3, 2e-6)


def test_ppos_advantages_pass_over_observations(checkpoint, tmp_path):
    """Without a discount, every token that the model wrote has its completion's reward as its return."""
    flags = SMALL_RUN | LIMITS | {"beta": 0.0, "gamma": 1.0, "lam": 1.0, "per_device_train_batch_size": 2}
    args = PPOConfig(str(tmp_path), **flags | {"num_ppo_epochs": 2, "whiten_advantages": False})
    trainer = PPOTrainer(checkpoint(), token_reward, args, data.dataset(), environment=Pictures)
    first = train(trainer)[0]
    model, processor = load(checkpoint())
    records, played = rollouts(tmp_path), trainer._own_step.buffer._batch.trajectories
    for record, trajectory in zip(records, played, strict=True):
        reward = torch.full((sum(record["generated"]),), record["rewards"]["token_reward"])
        torch.testing.assert_close(trajectory.returns, reward)
        own = turns.recorded_log_probs(model, processor, data.rows(), record, tmp_path)
        (-(own * (reward - trajectory.old_values)).sum() / sum(sum(one["generated"]) for one in records)).backward()
    plain.assert_same_gradients(first, plain.gradients(model))


def test_a_critic_with_its_own_tower_sees_the_observations_through_it(checkpoint, tmp_path):
    other, processor = load(checkpoint())
    perturb(other, 0.5)
    for part in (other, processor):
        part.save_pretrained(tmp_path / "other")
    critic = save_reward_model(tmp_path / "other", tmp_path / "critic")
    values = []
    for share in (True, False):  # only the shared path keeps a frozen tower's features
        flags = SMALL_RUN | LIMITS | {"freeze_vision": True, "share_prompt": share, "critic_model_name_or_path": critic}
        args = PPOConfig(str(tmp_path / str(share)), **flags)
        train(trainer := PPOTrainer(checkpoint(), token_reward, args, data.dataset([[]]), environment=Pictures))
        values.append(torch.cat([one.old_values for one in trainer._own_step.buffer._batch.trajectories]))
    assert any(turn["images"] for record in rollouts(tmp_path / "True") for turn in record["turns"])
    torch.testing.assert_close(*values, atol=1e-4, rtol=0)


def test_an_adapter_gets_the_plain_gradient_through_zoom(caller, tmp_path):
    adapter = peft.LoraConfig(r=2, target_modules=DEFAULT_LORA_TARGETS, init_lora_weights=False)
    options = {"tools": [zoom], "peft_config": adapter}
    flags = LIMITS | {"beta": 0.0, "decoding": "graph", "learning_rate": 0.0}
    trainer = make_trainer(caller(), tmp_path, data.dataset(data.ONE_IMAGE_EACH), trainer_options=options, **flags)
    (gradients,) = train(trainer)
    trainer.save_model()
    model = peft.PeftModel.from_pretrained(load(caller())[0], tmp_path, is_trainable=True)
    described = trainer._run.setup.encoder.tools.described_in
    rows = [row | {"prompt": described(row["prompt"])[0]} for row in data.rows(data.ONE_IMAGE_EACH)]
    turns.backpropagate_advantages(model, load(caller())[1], rows, rollouts(tmp_path), tmp_path)
    plain.assert_same_gradients(gradients, plain.gradients(model))
    assert 0 < metrics(tmp_path)[0]["tools/use_ratio"] <= 1


@pytest.mark.parametrize(
    "flags", [{}, {"steps_per_generation": 2, "num_iterations": 2, "freeze_vision": True}], ids=str
)
def test_a_resumed_run_ends_as_a_straight_one(checkpoint, tmp_path, flags):
    flags = flags | {"max_steps": 4, "save_strategy": "steps", "save_steps": 1, "learning_rate": 1e-2}
    straight, resumed = (with_pictures(checkpoint(), tmp_path / name, **flags) for name in ("straight", "resumed"))
    straight.train()
    resumed.train(str(tmp_path / "straight" / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), atol=0, rtol=0)
    assert rollouts(tmp_path / "resumed") == rollouts(tmp_path / "straight")
    files = {file for record in rollouts(tmp_path / "resumed") for turn in record["turns"] for file in turn["images"]}
    assert files and all((tmp_path / "resumed" / "rollouts" / file).is_file() for file in files)


def test_rewards_see_the_turns_and_the_environments_in_training_and_validation(checkpoint, tmp_path):
    seen = []

    def looking(completions, completion_ids, turns, environments, **columns):
        seen.append(len(completions))
        for messages, own, environment in zip(completions, turns, environments, strict=True):
            assert [turn["text"] for turn in own if turn["role"] == "assistant"] == environment.steps
            assert [message["role"] for message in messages] == [turn["role"] for turn in own]
        return [float(sum(image.size == (56, 56) for turn in own for image in turn["images"])) for own in turns]

    options = {"eval_dataset": data.dataset()}
    train(with_pictures(checkpoint(), tmp_path, options, rewards=looking, eval_strategy="steps", log_completions=True))
    assert seen == [8, 4] and metrics(tmp_path)[0]["rewards/looking/mean"] > 0
    predictions = data.read_jsonl(tmp_path / "validation" / "step-1" / "predictions.jsonl")
    assert max(len(prediction["turns"]) for prediction in predictions) > 1


def test_an_answer_at_the_turns_limit_is_masked_and_an_environment_that_pays_nothing_adds_no_term(checkpoint, tmp_path):
    def weighted(rewards, rewards_per_func, reward_weights):
        return rewards_per_func @ reward_weights

    train(
        trainer := with_pictures(checkpoint(), tmp_path, {"advantage_func": weighted}, mask_truncated_completions=True)
    )
    played, records = trainer._own_step.buffer._batch.trajectories, rollouts(tmp_path)
    assert [not one.mask.any() for one in played] == [one["turns"][-1].get("cut_off", False) for one in records]
    assert not played[0].mask.any() and not any(one["cut_off"] or "environment" in one["rewards"] for one in records)


def test_a_factorys_own_reward_is_enough(checkpoint, tmp_path):
    train(
        make_trainer(checkpoint(), tmp_path, rewards=None, trainer_options={"environment_factory": Counter}, **LIMITS)
    )
    assert metrics(tmp_path)[0]["rewards/Counter/mean"] == 0 and all(one["altered"] for one in rollouts(tmp_path))


def test_a_subclass_that_wraps_the_loss_keeps_the_observations(checkpoint, tmp_path):
    class Doubling(Qwen2VLGRPOTrainer):
        def compute_loss(self, *arguments, **options):
            return 2 * super().compute_loss(*arguments, **options)

    plainly = with_pictures(checkpoint(), tmp_path / "plain")
    (expected,) = train(plainly)
    args = type(plainly.args)(**plainly.args._given | {"output_dir": str(tmp_path / "doubled")})
    (doubled,) = train(Doubling(checkpoint(), token_reward, args, data.dataset(), environment=Pictures))
    plain.assert_same_gradients(doubled, {name: 2 * gradient for name, gradient in expected.items()})

    Doubling._generate_single_turn = lambda *arguments: None
    with pytest.raises(UsageError, match="turns are sampled without it"):
        Doubling(checkpoint(), token_reward, args, data.dataset(), environment=Pictures)
