"""PPO, on real processes."""

import pytest

from tests.parity.trainer.test_ppo import RESUMED, SIZES, assert_is_plain_ppo, assert_same_critic
from tests.support import data, ppo
from tests.support.launching import case, train_under
from tests.support.resuming import assert_same_run


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("zero3", ""),
        case("ddp", "--max_tokens_per_pass=4 --gradient_accumulation_steps=2"),
        case("zero2", "--gradient_accumulation_steps=2"),
        case("zero3_offload", "--max_tokens_per_pass=4"),
        case("fsdp2_full_shard", "--max_tokens_per_pass=4 --gradient_accumulation_steps=2"),
    ],
)
def test_two_processes_are_plain_ppo_too(checkpoint, reward_model, tmp_path, engine, flags):
    """Rank 1 has only text in the first mini-batch."""
    sizes = [*SIZES, [], [], *SIZES[:2]] if "accumulation" in flags else [*SIZES[:2], [], SIZES[2]]
    rows, critic = data.write_r1v_file(tmp_path / "data", sizes), f"--critic_model_name_or_path={reward_model()}"
    given = [*ppo.FLAGS, critic, "--shuffle_dataset=false", "--save_strategy=no", *flags.split()]
    train_under(engine, checkpoint(), rows, tmp_path / "run", *given, COMMAND="ppo")
    assert_is_plain_ppo(checkpoint(), tmp_path / "run", sizes)


@pytest.mark.parametrize(
    ("engine", "flags"), [case("zero3", ""), case("zero3", "--use_peft --bf16"), case("fsdp2_full_shard", "")]
)
def test_a_sharded_critic_is_resumed(checkpoint, tmp_path, engine, flags):
    rows, given = data.write_r1v_file(tmp_path / "data", SIZES), [*RESUMED, *flags.split()]
    train_under(engine, checkpoint(), rows, tmp_path / "straight", *given, COMMAND="ppo")
    given.append(f"--resume_from_checkpoint={tmp_path / 'straight/checkpoint-1'}")
    train_under(engine, checkpoint(), rows, tmp_path / "resumed", *given, COMMAND="ppo")
    assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert_same_critic(tmp_path / "resumed", tmp_path / "straight")
