"""PPO against its paper's formulas, worked out in tests/support/ppo.py."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.cli import main
from open_r1.rl import gae
from open_r1.sharing.layers.kv_cache import PAGE_SIZE, PagedCache
from open_r1.trainer import PPOConfig, PPOTrainer
from tests.support import data, plain, ppo
from tests.support.checkpoints import load
from tests.support.launching import SMALL_RUN
from tests.support.resuming import assert_same_run
from tests.support.training import SMALL_RUN as SMALL_CONFIG
from tests.support.training import metrics, rollouts, token_reward, train

SIZES = [[(84, 56)], [(56, 112), (60, 60)], [(90, 90)], [(56, 56)]]


@pytest.fixture
def command(checkpoint, tmp_path):
    def run(name, *flags, sizes=SIZES):
        rows = data.write_r1v_file(tmp_path / "data", sizes)
        given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / name}"]
        return main(["ppo", *given, *SMALL_RUN, *map(str, flags)])

    return run


def test_gae_by_hand():
    rewards, values = torch.tensor([[0.0, 0, 1], [2, 9, 9]]), torch.tensor([[0.5, 0.2, 0.4], [1, 9, 9]])
    mask = torch.tensor([[True, True, True], [True, False, False]])
    # The errors are -0.4, 0 and 0.6, and each reaches back at a quarter of its weight.
    expected = torch.tensor([[-0.4 + 0.6 / 16, 0.6 / 4, 0.6], [1, 0, 0]])
    torch.testing.assert_close(gae.generalised_advantages(rewards, values, mask, 0.5, 0.5), expected)


@given(st.lists(st.integers(0, 6), min_size=1, max_size=4), st.floats(0, 1), st.floats(0, 1))
def test_gae_is_the_papers_sum_and_padding_adds_nothing(lengths, gamma, lam):
    log_ratios, values = torch.randn(2, len(lengths), 6)
    paid, mask = torch.randn(len(lengths)), torch.arange(6) < torch.tensor(lengths).unsqueeze(1)
    rewards = gae.token_rewards(paid, log_ratios, mask, beta=0.1)
    estimates = gae.generalised_advantages(rewards, values, mask, gamma, lam)
    for row, length in enumerate(lengths):
        own = [-0.1 * log_ratios[row, t].item() + paid[row].item() * (t == length - 1) for t in range(length)]
        expected = ppo.advantages(own, values[row, :length].tolist(), gamma, lam) + [0] * (6 - length)
        assert estimates[row].tolist() == pytest.approx(expected, abs=1e-5)


def assert_is_plain_ppo(folder, run, sizes):
    twin, start = ppo.PlainPPO(folder, data.r1v_rows(sizes)), load(folder)[0].state_dict()
    logs = metrics(run)
    assert [log["step"] for log in logs] == [1, 2]
    for log in logs:
        records = [record for record in rollouts(run) if record["step"] == log["step"]]
        expected, means = twin.step(records)
        assert {name: log[name] for name in expected} == pytest.approx(expected, rel=2e-3, abs=2e-5)
        assert [record["advantage"] for record in records] == pytest.approx(means, abs=1e-3)
        share = ppo.share_of_rate(twin.updates - 1)
        assert log["learning_rate"] == pytest.approx(ppo.RATE * share)
        assert log["critic/learning_rate"] == pytest.approx(ppo.CRITIC_RATE * share)
    assert all(logs[1][name] > 0 for name in ("clip_ratio/region_mean", "critic/clip_ratio")) and logs[1]["kl"] != 0
    updates = [
        {name: p.detach() - start[name] for name, p in m.named_parameters()} for m in (load(run)[0], twin.policy)
    ]
    assert plain.overall_error(*updates) < 2e-3


@pytest.mark.parametrize(
    "flags",
    [
        "--per_device_train_batch_size=2 --gradient_checkpointing=false",
        "--gradient_accumulation_steps=2 --max_tokens_per_pass=4",
        "--per_device_train_batch_size=2 --share_prompt=false",
    ],
)
def test_two_steps_of_four_updates_are_plain_ppos(command, checkpoint, reward_model, tmp_path, flags):
    assert command("run", *ppo.FLAGS, f"--critic_model_name_or_path={reward_model()}", *flags.split()) == 0
    assert_is_plain_ppo(checkpoint(), tmp_path / "run", SIZES)


RESUMED = [*ppo.FLAGS, "--max_steps=3", "--warmup_steps=6", "--save_steps=1"]


def assert_same_critic(resumed, straight):
    logs = [[(log["value_loss"], log["critic/learning_rate"]) for log in metrics(run)] for run in (resumed, straight)]
    assert logs[0] == logs[1] and logs[0][0][1] == pytest.approx(ppo.CRITIC_RATE * 3 / 6)


@pytest.mark.parametrize("flags", ["", "--use_peft", "--use_peft --load_in_4bit --bf16", "--pure_bf16 --freeze_vision"])
def test_a_run_resumed_during_its_warm_up_is_a_straight_one(command, tmp_path, flags):
    if "4bit" in flags:
        pytest.importorskip("bitsandbytes")
    assert command("straight", *RESUMED, *flags.split()) == 0
    assert (
        command("resumed", *RESUMED, *flags.split(), "--resume_from_checkpoint", tmp_path / "straight/checkpoint-1")
        == 0
    )
    assert_same_run(tmp_path / "resumed", tmp_path / "straight")
    assert_same_critic(tmp_path / "resumed", tmp_path / "straight")


def low_tokens(completion_ids, **columns):
    return [sum(token < 60 for token in ids) / 4 for ids in completion_ids]


def test_ppo_learns_and_its_critic_comes_to_predict_the_reward(command, tmp_path):
    flags = "--max_steps=20 --per_device_train_batch_size=2 --num_generations=48 --max_completion_length=4 --beta=0"
    flags += " --learning_rate=6e-3 --critic_learning_rate=3e-3 --freeze_vision --gradient_checkpointing=false"
    flags += f" --reward_funcs {__name__}:low_tokens --save_strategy=no"
    flags += f" --do_eval --eval_dataset_name={tmp_path}/data/train.jsonl --held_out_overlap=keep"
    assert command("run", *flags.split()) == 0
    first, *_, last = metrics(tmp_path / "run")
    assert first["reward"] < 0.4 and last["reward"] > 0.8
    assert first["critic/value"] == 0 and last["critic/value"] == pytest.approx(last["reward"], abs=0.2)
    assert data.read_jsonl(tmp_path / "run" / "eval_metrics.jsonl")[0]["eval_reward"] > 0.8
    assert "frac_reward_zero_std" not in last and last["seconds/critic"] > 0


def make_trainer(model, folder, rewards=token_reward, **flags):
    settings = SMALL_CONFIG | {"num_generations": 1, "per_device_train_batch_size": 4} | flags
    return PPOTrainer(model, rewards, PPOConfig(str(folder), **settings), data.dataset(data.ONE_IMAGE_EACH))


def test_a_completion_that_no_reward_applies_to_teaches_nothing(checkpoint, tmp_path):
    def unless_first(completion_ids, solution, **columns):
        return [None if row == "0" else paid for row, paid in zip(solution, token_reward(completion_ids), strict=True)]

    trainer = make_trainer(checkpoint(), tmp_path, unless_first, num_ppo_epochs=1, whiten_advantages=False, lam=1)
    (gradients,) = train(trainer)
    model, processor = load(checkpoint())
    scored = [record for record in rollouts(tmp_path) if record["row"] != 0]
    count = sum(len(record["completion_ids"]) for record in scored)
    for record in scored:  # the critic starts at 0, so every token's advantage is the reward
        log_probs = plain.log_probs(
            model, processor, data.rows(data.ONE_IMAGE_EACH)[record["row"]], record["completion_ids"]
        )
        (-record["rewards"]["unless_first"] * log_probs[0].sum() / count).backward()
    plain.assert_same_gradients(gradients, plain.gradients(model))


@pytest.mark.parametrize("context", [10**6, 1000, None])
def test_the_cache_follows_the_tokens_and_no_maximum_is_needed(checkpoint, tmp_path, monkeypatch, context):
    model, touched = load(checkpoint())[0], []
    vars(model.config.text_config)["max_position_embeddings"] = context
    model.generation_config.max_length = None
    clear = PagedCache.clear_up_to
    monkeypatch.setattr(PagedCache, "clear_up_to", lambda cache, pages: (touched.append(pages), clear(cache, pages)))
    train(make_trainer(model, tmp_path, max_completion_length=None))
    longest = max(record["prompt_tokens"] for record in rollouts(tmp_path))
    limit = json.loads((tmp_path / "run.json").read_text())["summary"]["sampling"]["max_new_tokens"]
    assert limit == (1000 - longest if context == 1000 else 4096)
    lengths = [record["prompt_tokens"] + len(record["completion_ids"]) for record in rollouts(tmp_path)]
    assert 1 < max(touched) <= sum(length // PAGE_SIZE + 3 for length in lengths)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss_type=grpo", "--loss_type cannot be honoured: it belongs to GRPO"),
        ("--num_iterations=2", "PPO calls it --num_ppo_epochs"),
        ("--num_mini_batches=0", "--num_mini_batches must be at least 1"),
        ("--num_generations=0", "--num_generations is 0"),
        ("--lam=1.5", "--lam is 1.5"),
        ("--num_mini_batches=5", "one step needs 5"),
        ("--critic_model_name_or_path=./nowhere", "--critic_model_name_or_path ./nowhere is not a folder"),
        ("--critic_model_name_or_path=OTHER", "must have the policy's family"),
    ],
)
def test_what_cannot_work_is_refused_before_any_weights_load(
    command, checkpoint, no_weights_load, capsys, flags, message
):
    assert command("run", flags.replace("OTHER", checkpoint("idefics3"))) == 2
    assert message in capsys.readouterr().err
