"""Whole optimizer steps against the unmodified `trl.GRPOTrainer`, on the same completions."""

import copy

import pytest
from peft import LoraConfig

from open_r1.modeling.adapters import DEFAULT_LORA_TARGETS
from tests.support import data
from tests.support.checkpoints import SHARED_FAMILIES
from tests.support.stock import ONE_MICRO_BATCH, assert_same_steps
from tests.support.training import make_trainer, metrics, odd_rows_reward, token_reward

# The second step reuses the rollouts, so it needs the old policy's log-probs.
OFF_POLICY = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.003, "epsilon": 0.02}
# For each loss type, a metric that is 0 while the ratio is 1. SAPO logs none.
SIGNS_OF_A_MOVED_POLICY = {
    **dict.fromkeys(["grpo", "dapo", "dr_grpo", "bnpo", "luspo"], lambda log: log["clip_ratio/region_mean"]),
    "cispo": lambda log: log["cispo_clip_ratio"],
    "vespo": lambda log: abs(log["vespo/phi_seq_mean"] - 1),
}


def sometimes_none(completion_ids, **_):
    return [None if sum(ids) % 3 == 0 else len(set(ids)) for ids in completion_ids]


def logging_reward(completion_ids, log_metric, log_extra, **_):
    log_metric("first_token", sum(ids[0] for ids in completion_ids) / len(completion_ids))
    log_extra("last_token", [ids[-1] for ids in completion_ids])
    return token_reward(completion_ids)


@pytest.mark.parametrize("loss_type", [*SIGNS_OF_A_MOVED_POLICY, "sapo"])
def test_each_loss_type_on_and_off_policy(checkpoint, tmp_path, loss_type):
    bound = {"epsilon_high": 1.02} if loss_type == "cispo" else {}
    on_policy, off_policy = assert_same_steps(checkpoint(), tmp_path, loss_type=loss_type, **OFF_POLICY | bound)
    assert off_policy["loss"] != pytest.approx(on_policy["loss"], rel=0.01)
    if sign := SIGNS_OF_A_MOVED_POLICY.get(loss_type):
        assert sign(on_policy) < 1e-4 < 1e-3 < sign(off_policy)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo"])
def test_trls_shuffling_of_completions_changes_no_gradient(checkpoint, tmp_path, loss_type):
    assert_same_steps(checkpoint(), tmp_path, shuffles=True, loss_type=loss_type)


@pytest.mark.parametrize("family", SHARED_FAMILIES[:3])
def test_each_qwen_family_with_mixed_rows_and_checkpointing(checkpoint, tmp_path, family):
    sizes = [[(84, 56)], [(60, 60), (56, 90)], [(56, 112), (140, 60)], [(150, 90)]]
    assert_same_steps(checkpoint(family), tmp_path, sizes, loss_type="grpo", gradient_checkpointing=True)


@pytest.mark.parametrize("family", ["idefics3", "smolvlm", "internvl", "llava"])
def test_the_other_families(checkpoint, tmp_path, family):
    """Stock TRL fails on LLaVA-OneVision's inputs."""
    assert_same_steps(checkpoint(family), tmp_path, loss_type="grpo", gradient_checkpointing=True)


@pytest.mark.parametrize(
    "flags",
    [
        {"importance_sampling_level": "sequence", "loss_type": "grpo", "mask_truncated_completions": True} | OFF_POLICY,
        {"importance_sampling_level": "sequence", "loss_type": "luspo"} | OFF_POLICY,
        {"epsilon_high": 0.05, "delta": 1.1, "use_bias_correction_kl": False} | OFF_POLICY,
        {"off_policy_mask_threshold": 0.001, "use_bias_correction_kl": True} | OFF_POLICY,
        {"loss_type": "sapo", "sapo_temperature_pos": 3.0, "sapo_temperature_neg": 9.0} | OFF_POLICY,
        {"loss_type": "vespo", "vespo_k_pos": 1.0, "vespo_k_neg": 4.0, "vespo_lambda_pos": 2.5} | OFF_POLICY,
        {"mask_truncated_completions": True, "scale_rewards": "none"},
        # At the median, several completions share one entropy, and rounding would decide which of them are kept.
        {"scale_rewards": "batch", "top_entropy_quantile": 0.3, "entropy_coef": 0.5},
        {"entropy_coef": 0.5, "use_adaptive_entropy": True, "entropy_target": 9.0} | OFF_POLICY,
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},  # groups span micro-batches
        {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2},  # and are cut unevenly
        {"gradient_accumulation_steps": 1, "steps_per_generation": 2, "max_steps": 2, "learning_rate": 0.003},
        {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2, "shuffle_dataset": False},
    ],
    ids=str,
)
def test_trls_options(checkpoint, tmp_path, flags):
    assert_same_steps(checkpoint(), tmp_path, **flags)


@pytest.mark.parametrize(
    ("rewards", "flags"),
    [
        ([sometimes_none], {}),
        ([sometimes_none, token_reward], {"reward_weights": [0.3, 2.0]}),
        ([sometimes_none, token_reward], {"multi_objective_aggregation": "normalize_then_sum"}),
        ([odd_rows_reward], {"beta": 0.0}),  # we skip the groups that have no signal
        ([logging_reward], {"log_completions": True}),
    ],
    ids=["unscored", "weighted", "normalised first", "no signal", "logging"],
)
def test_trls_ways_with_rewards(checkpoint, tmp_path, rewards, flags):
    assert_same_steps(checkpoint(), tmp_path, rewards=rewards, **flags)


def test_an_adapter_that_changes_the_weights_beneath_it_is_its_own_reference(checkpoint, tmp_path):
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights="pissa")
    flags = {"max_steps": 2, "learning_rate": 0.01, "save_strategy": "steps", "save_steps": 1}

    def trained(folder, resume=None):
        trainer = make_trainer(checkpoint(), folder, trainer_options={"peft_config": copy.deepcopy(adapter)}, **flags)
        trainer.train(resume)
        return [log["kl"] for log in metrics(folder)]

    first, second = trained(tmp_path / "straight")
    assert first < 1e-8 and second > 1e-5
    assert trained(tmp_path / "resumed", str(tmp_path / "straight" / "checkpoint-1"))[1] == pytest.approx(second, 1e-3)


def test_an_adapter_with_the_model_beneath_it_as_the_reference(checkpoint, tmp_path):
    adapter = LoraConfig(target_modules=DEFAULT_LORA_TARGETS, init_lora_weights=False)
    assert_same_steps(checkpoint(), tmp_path, peft_config=adapter, **ONE_MICRO_BATCH)


def test_each_of_several_validation_sets_has_its_own_sampled_metrics(checkpoint, tmp_path):
    trainer = make_trainer(checkpoint(), tmp_path, num_generations_eval=2)
    logs = trainer.evaluate({"a": data.dataset(), "b": data.dataset()})
    assert {"eval_a_entropy", "eval_b_entropy", "eval_a_loss"} <= logs.keys() and "eval_entropy" not in logs
