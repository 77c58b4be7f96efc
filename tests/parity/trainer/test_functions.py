"""The functions that change the algorithm, against plain transformers."""

import json

import pytest
import torch
from transformers import TrainerCallback

from open_r1.rl import losses
from tests.support import algorithms, data, plain
from tests.support.checkpoints import load
from tests.support.training import (
    completions,
    make_trainer,
    metrics,
    odd_rows_reward,
    perturb,
    record_calls,
    rollouts,
    train,
    vision_tower,
)

budgets = pytest.mark.parametrize("budget", [8192, 20], ids=["one pass", "split"])
# With these, the built-in step would skip half of the groups.
SKIPPING = {"rewards": odd_rows_reward, "beta": 0.0, "per_device_train_batch_size": 4}


def step(checkpoint, tmp_path, functions, **flags):
    (gradients,) = train(make_trainer(checkpoint(), tmp_path, trainer_options=functions, **SKIPPING | flags))
    return gradients, rollouts(tmp_path), *load(checkpoint())


@budgets
def test_an_advantage_func_trains_groups_whose_rewards_are_equal(checkpoint, tmp_path, budget):
    seen = {}

    def advantage(rewards, **context):
        seen.update(context, rewards=rewards.clone())
        return algorithms.shifted(rewards)

    gradients, records, model, processor = step(
        checkpoint, tmp_path, {"advantage_func": advantage}, max_tokens_per_pass=budget
    )
    assert seen["rewards"].flatten().tolist() == [record["rewards"]["odd_rows_reward"] for record in records]
    assert seen["lengths"].flatten().tolist() == list(map(len, completions(tmp_path)))
    assert [record["advantage"] for record in records] == algorithms.shifted(seen["rewards"]).flatten().tolist()
    plain.backpropagate_advantages(model, processor, data.rows(), records)
    plain.assert_same_gradients(gradients, plain.gradients(model))
    assert json.loads((tmp_path / "run.json").read_text())["advantage_func"].endswith(".advantage")


@pytest.mark.parametrize(
    "flags",
    [
        {},
        {"max_tokens_per_pass": 20},
        {"max_tokens_per_pass": 20, "gradient_checkpointing": True, "reuse_prefill": False},
        {"max_tokens_per_pass": 20, "share_prompt": False},
    ],
    ids=str,
)
def test_a_loss_func_that_couples_completions_is_exact(checkpoint, tmp_path, flags):
    gradients, records, model, processor = step(checkpoint, tmp_path, {"loss_func": algorithms.coupled_loss}, **flags)
    (loss := algorithms.plain_coupled_loss(model, processor, data.rows(), records)).backward()
    plain.assert_same_gradients(gradients, plain.gradients(model))
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_a_loss_func_that_is_grpos_obeys_every_flag_as_grpo_does(checkpoint, tmp_path):
    def grpo(log_probs, old_log_probs, ref_log_probs, advantages, settings, log_metric, mask):
        log_metric("mine", mask.sum())
        surrogate = losses.clipped((log_probs - old_log_probs).exp(), advantages, settings)
        return surrogate + settings.beta * losses.kl_estimate(log_probs, ref_log_probs)

    def run(name, **functions):
        perturb(policy := load(checkpoint())[0], 0.1)
        flags = {"num_iterations": 2, "max_steps": 2, "optim": "sgd", "learning_rate": 0.003, "epsilon": 0.02}
        flags |= {"loss_type": "dapo", "top_entropy_quantile": 0.5, "off_policy_mask_threshold": 0.001}
        return train(make_trainer(policy, tmp_path / name, trainer_options=functions, entropy_coef=0.1, **flags))

    for ours, built_in in zip(run("mine", loss_func=grpo), run("built-in"), strict=True):
        plain.assert_same_gradients(ours, built_in)
    assert metrics(tmp_path / "mine")[0]["mine"] == sum(map(len, completions(tmp_path / "mine")))


def test_a_split_loss_meets_the_dropout_that_it_is_trained_with(checkpoint, tmp_path):
    """The gradient of log_probs² / 2 is that of log_probs times a constant copy only if both runs agree."""
    policy = load(checkpoint())[0]
    for layer in policy.get_decoder().layers:
        layer.mlp.down_proj = torch.nn.Sequential(layer.mlp.down_proj, torch.nn.Dropout(0.5))
    options = {"loss_func": lambda log_probs: log_probs**2}
    trainer = make_trainer(policy, tmp_path, trainer_options=options, beta=0.0, max_tokens_per_pass=20)
    outputs = {True: [], False: []}
    policy.lm_head.register_forward_hook(
        lambda _, __, out: outputs[torch.is_grad_enabled()].append(out["log_probs"]) if isinstance(out, dict) else None
    )
    train(trainer)
    assert len(outputs[True]) > 1
    torch.testing.assert_close(outputs[True], outputs[False])


@budgets
def test_advantages_and_weights_for_each_token(checkpoint, tmp_path, budget):
    def by_token(advantages, old_log_probs, **context):
        return advantages - old_log_probs

    def weights(advantages, completion_ids, **context):
        return (completion_ids % 3).float()

    functions = {"token_advantage_func": by_token, "token_weight_func": weights}
    gradients, records, model, processor = step(checkpoint, tmp_path, functions, max_tokens_per_pass=budget)
    for record in records:
        group = torch.tensor(
            [other["rewards"]["odd_rows_reward"] for other in records if other["row"] == record["row"]]
        )
        advantage = (record["rewards"]["odd_rows_reward"] - group.mean()) / (group.std() + 1e-4)
        log_probs, _ = plain.log_probs(model, processor, data.rows()[record["row"]], record["completion_ids"])
        token_advantages = advantage - log_probs.detach()
        assert record["advantage"] == pytest.approx(token_advantages.mean().item(), abs=1e-4)
        (
            (-token_advantages * log_probs * (torch.tensor(record["completion_ids"]) % 3)).mean() / len(records)
        ).backward()
    plain.assert_same_gradients(gradients, plain.gradients(model))


@pytest.mark.parametrize(
    "flags", [{}, {"max_tokens_per_pass": 6}, {"freeze_vision": True}, {"score_original_images": True}], ids=str
)
def test_some_completions_see_other_images(checkpoint, tmp_path, flags):
    functions = {"images_func": algorithms.inverted_odd_ones}
    trainer = make_trainer(checkpoint(), tmp_path, trainer_options=functions, per_device_train_batch_size=4, **flags)
    patches = record_calls(vision_tower(trainer.model), lambda args, _: len(args[0]))
    (gradients,) = train(trainer)
    records, (model, processor) = rollouts(tmp_path), load(checkpoint())
    assert [r.get("altered", False) for r in records] == [i % 2 and r["row"] != 1 for i, r in enumerate(records)]
    if not flags:  # each of the two kinds of image once
        alone = [plain.prompt_inputs(processor, row).get("pixel_values", ()) for row in data.rows()]
        assert sum(patches) == 2 * sum(map(len, alone))
    seen = (
        (data.rows(), records)
        if "score_original_images" in flags
        else algorithms.with_inverted_images(data.rows(), records)
    )
    plain.backpropagate_advantages(model, processor, *seen)
    plain.assert_same_gradients(gradients, {name: plain.gradients(model)[name] for name in gradients})


@pytest.mark.parametrize("flags", [{}, {"score_original_images": True}], ids=str)
def test_completions_are_sampled_from_the_images_that_they_were_given(checkpoint, tmp_path, flags):
    options, flags = {"images_func": algorithms.inverted_odd_ones}, flags | {"per_device_train_batch_size": 4}
    train(
        make_trainer(
            checkpoint(), tmp_path, data.dataset(data.ONE_IMAGE_EACH), trainer_options=options, top_k=1, **flags
        )
    )
    model, processor = load(checkpoint())
    rows, records = algorithms.with_inverted_images(data.rows(data.ONE_IMAGE_EACH), rollouts(tmp_path))
    placeholders = [model.config.image_token_id, model.config.video_token_id]
    for record in records[::4] + records[1::4]:
        expected = plain.greedy(model, processor, rows[record["row"]], 6, suppress_tokens=placeholders)
        assert record["completion_ids"] == expected[: len(record["completion_ids"])]
    assert completions(tmp_path)[::4] != completions(tmp_path)[1::4]


def test_a_function_chooses_rows_from_their_history_and_all_of_it_resumes(checkpoint, tmp_path):
    asked = []

    def best_and_another(scheduled, history, usable_rows, examples, rng):
        asked.append(history)
        assert examples[scheduled[0]].solution == str(scheduled[0])
        best = max(history, key=lambda visit: sum(visit.rewards)).row if history else 3
        return [best, rng.choice(usable_rows)]

    def trainer(name):
        functions = {
            "next_rows_func": best_and_another,
            "images_func": "examples/algorithms/noisy_images.py:noisy_half",
        }
        functions["images_func"] = str(data.ROOT / functions["images_func"])
        flags = {"num_iterations": 2, "max_steps": 5, "save_strategy": "steps", "save_steps": 3, "learning_rate": 1e-3}
        return make_trainer(checkpoint(), tmp_path / name, trainer_options=functions, **flags)

    (straight := trainer("straight")).train()
    records = rollouts(tmp_path / "straight")
    groups = [records[start : start + 4] for start in range(0, 16, 4)]
    assert records[0]["row"] == 3 and list(asked[-1]) == [
        (group[0]["step"], group[0]["row"], [record["rewards"]["token_reward"] for record in group]) for group in groups
    ]
    (resumed := trainer("resumed")).train(str(tmp_path / "straight" / "checkpoint-3"))
    assert rollouts(tmp_path / "resumed") == records and asked[-1] == asked[-2]
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)


def test_a_callback_can_put_a_setting_on_a_schedule(checkpoint, tmp_path):
    def run(first_beta):
        perturb(policy := load(checkpoint())[0], 0.1)
        trainer = make_trainer(policy, tmp_path, beta=first_beta)

        class Schedule(TrainerCallback):
            def on_step_begin(self, *args, **kwargs):
                trainer.beta = 2.0

        trainer.add_callback(Schedule())
        return train(trainer)[0]

    plain.assert_same_gradients(run(0.01), run(2.0))
