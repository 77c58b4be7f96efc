"""Whole optimizer steps against the unmodified `trl.GRPOTrainer`, on the same completions."""

import pytest
import trl

from open_r1.trainer import Qwen2VLGRPOTrainer
from tests.support import data, plain
from tests.support.checkpoints import SHARED_FAMILIES, load
from tests.support.training import SMALL_RUN, completions, metrics, perturb, token_reward, train

# Both sides get a plain TRL config, so batch sizes count completions.
TWO_MICRO_BATCHES = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
ONE_MICRO_BATCH = {"per_device_train_batch_size": 16, "gradient_accumulation_steps": 1}


class Replaying(trl.GRPOTrainer):
    """Stock TRL, given its completions."""

    def _generate_single_turn(self, prompt_ids, *args, **kwargs):
        return [next(self.replay) for _ in prompt_ids], None, None


def assert_same_steps(folder, tmp_path, sizes=data.ONE_IMAGE_EACH, **flags):
    flags = SMALL_RUN | TWO_MICRO_BATCHES | {"beta": 0.3, "temperature": 0.8, "optim": "sgd"} | flags
    gradients = {}
    for name, kind in (("ours", Qwen2VLGRPOTrainer), ("stock", Replaying)):
        model, processor = load(folder)
        if kind is Replaying:
            processor.tokenizer.padding_side = "left"  # stock TRL misplaces its modality markers otherwise
        perturb(model, 0.1)  # the reference is loaded from the folder, so it now differs
        args = trl.GRPOConfig(str(tmp_path / name), use_cpu=True, bf16=False, **flags)
        trainer = kind(model, [token_reward], args, data.dataset(sizes), processing_class=processor)
        trainer.replay = iter(completions(tmp_path / "ours"))
        gradients[name] = train(trainer)

    assert len({len(ids) for ids in completions(tmp_path / "ours")}) > 2
    assert len(gradients["ours"]) == flags["max_steps"]
    steps = zip(
        gradients["ours"], gradients["stock"], metrics(tmp_path / "ours"), trainer.state.log_history, strict=False
    )
    for ours, stock, our_log, stock_log in steps:
        plain.assert_same_gradients(ours, stock)
        keys = {"loss", "reward", "completions/clipped_ratio"}  # a step that reuses rollouts logs the loss alone
        ours_logged, stock_logged = ({key: log[key] for key in keys & log.keys()} for log in (our_log, stock_log))
        assert ours_logged == pytest.approx(stock_logged, rel=1e-4, abs=1e-6)
        assert stock_log["kl"] > 1e-3
    return metrics(tmp_path / "ours")


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"])
def test_each_loss_type(checkpoint, tmp_path, loss_type):
    assert_same_steps(checkpoint(), tmp_path, loss_type=loss_type)


@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", "bnpo"])
def test_each_loss_type_off_policy(checkpoint, tmp_path, loss_type):
    """The second step reuses the rollouts, so it needs the old policy's log-probs."""
    flags = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.003, "epsilon": 0.02} | ONE_MICRO_BATCH
    logs = assert_same_steps(checkpoint(), tmp_path, loss_type=loss_type, **flags)
    assert logs[1].get("clip_ratio/region_mean", 1) > 0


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
        {"importance_sampling_level": "sequence", "loss_type": "grpo"},
        {"mask_truncated_completions": True},
        {"scale_rewards": "batch", "use_bias_correction_kl": False},
        {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 8},  # groups span micro-batches
        {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2},  # and are cut unevenly
        # These are defined for each micro-batch, and TRL shuffles completions between micro-batches.
        {"loss_type": "bnpo"} | ONE_MICRO_BATCH,
        {"top_entropy_quantile": 0.5} | ONE_MICRO_BATCH,
        {"entropy_coef": 0.5} | ONE_MICRO_BATCH,
    ],
    ids=str,
)
def test_trls_options(checkpoint, tmp_path, flags):
    assert_same_steps(checkpoint(), tmp_path, **flags)
