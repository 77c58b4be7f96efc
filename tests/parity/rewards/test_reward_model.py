"""A reward model's folder, as a reward."""

import subprocess
import sys

import pytest
import torch

from open_r1.cli import main
from open_r1.rewards.model import RewardModel
from tests.support import data, plain, replies
from tests.support.checkpoints import load, load_with_random_head
from tests.support.launching import SMALL_RUN
from tests.support.training import record_calls, rollouts, vision_tower

REPLIES = ["one", "a longer one", "one", "", "<|image_pad|>"]


def plain_reward(model, processor, row, reply):
    tokenizer = processor.tokenizer
    tokens = [*tokenizer(reply.strip(), split_special_tokens=True)["input_ids"], tokenizer.eos_token_id]
    return plain.values(model, processor, row, tokens)[-1].item()


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen3_vl_moe", "idefics3", "llava"])
def test_each_reply_is_scored_as_if_alone_with_its_own_images(checkpoint, reward_model, family):
    rows = [row for row in data.rows() for _ in REPLIES]
    rewards = RewardModel(reward_model(family))(
        prompts=[row["prompt"] for row in rows], completions=REPLIES * 4, images=[row["images"] for row in rows]
    )
    twin = load_with_random_head(checkpoint(family))
    assert rewards == pytest.approx(
        [plain_reward(*twin, *own) for own in zip(rows, REPLIES * 4, strict=True)], abs=1e-4
    )


def test_it_sees_the_image_once_for_a_group(reward_model):
    reward = RewardModel(reward_model())
    patches = record_calls(vision_tower(reward.model), lambda args, kwargs: len(args[0]))
    chats = [
        [{"role": "user", "content": [{"type": "image", "image": data.picture((84, 56), seed)}]}] for seed in (0, 1)
    ]
    first, _, second, _ = reward(prompts=[chats[0], chats[0], chats[1], chats[1]], completions=["a", "b"] * 2)
    assert patches == [24, 24] and abs(first - second) > 1e-3


def assert_paid_by(twin, run, name):
    rows = data.r1v_rows(data.MIXED_SIZES)
    expected = [plain_reward(*twin, rows[record["row"]], record["completion"]) for record in rollouts(run)]
    assert [record["rewards"][name] for record in rollouts(run)] == pytest.approx(expected, abs=1e-4)
    assert len(set(expected)) > 2


@pytest.mark.parametrize(("command", "flags"), [("grpo", ""), ("ppo", "--use_peft")])
def test_a_trained_folder_works_in_reward_funcs(checkpoint, tmp_path, command, flags, capsys):
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={replies.write_rows(tmp_path / 'data')}"]
    judge, merged = tmp_path / "judge", tmp_path / "merged"
    training = ["--max_steps=2", "--learning_rate=0.01", *flags.split()]
    assert main(["reward-model", *given, f"--output_dir={judge}", *training]) == 0
    using = [*SMALL_RUN, "--max_steps=2", "--per_device_train_batch_size=2", "--reward_funcs", str(judge), "format"]
    assert main([command, *given, f"--output_dir={tmp_path / 'run'}", *using]) == 0
    if flags:
        assert main(["merge", f"--adapter={judge}", f"--output_dir={merged}"]) == 0
    model, processor = load_with_random_head(checkpoint())
    model.load_state_dict(RewardModel(merged if flags else judge).model.state_dict())
    assert not torch.equal(model.lm_head.weight, torch.zeros(1, 32))
    assert_paid_by((model, processor), tmp_path / "run", "judge")

    assert main([command, *given, *using, f"--output_dir={judge}", "--overwrite_output_dir"]) == 2
    assert "would delete --reward_funcs" in capsys.readouterr().err


def test_a_reward_model_and_a_policy_are_not_taken_for_each_other(checkpoint, reward_model, tmp_path, capsys):
    given = [f"--dataset_name={replies.write_rows(tmp_path / 'data')}", f"--output_dir={tmp_path / 'run'}"]
    for command in ("grpo", "sft", "eval"):
        assert main([command, *given, f"--model_name_or_path={reward_model()}"]) == 2
        assert "is a reward model, which writes no text" in capsys.readouterr().err
    assert main(["grpo", *given, f"--model_name_or_path={checkpoint()}", f"--reward_funcs={checkpoint()}"]) == 2
    assert "is not a reward model" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="mismatch"):
        load(reward_model())


def test_the_rewards_package_still_needs_no_torch():
    code = "import sys, open_r1.rewards.lookup, open_r1.cli.sft_data; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
