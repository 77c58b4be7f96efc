"""Groups are graded as they end, while the others decode."""

import threading

import pytest

from open_r1.rewards import accuracy_reward, format_reward
from open_r1.sampling.steps import EagerSteps
from open_r1.trainer import GRPOConfig, GRPOTrainer
from open_r1.utils.errors import RewardFailed
from tests.support import data
from tests.support.training import SMALL_RUN, make_trainer, metrics, rollouts, token_reward, train

ONE_GROUP_AT_A_TIME = {"per_device_train_batch_size": 3, "max_running_completions": 4, "decoding": "eager"}


def early(reward):
    reward.grades_early = True
    return reward


def test_a_group_is_graded_while_the_next_decodes_and_other_rewards_get_the_whole_batch(
    checkpoint, tmp_path, monkeypatch
):
    is_grading, has_decoded_since, calls = threading.Event(), threading.Event(), []

    @early
    def waiting(completion_ids, group_index, **columns):
        is_grading.set()
        assert has_decoded_since.wait(60) and group_index == [index // 4 for index in range(len(group_index))]
        return token_reward(completion_ids)

    def whole(completion_ids, **columns):
        calls.append((len(completion_ids), threading.current_thread() is threading.main_thread()))
        return token_reward(completion_ids)

    def take(self, entries, steps, right=EagerSteps.take):
        prefixes.add(entries[-1].completion.prefix)
        if len(prefixes) == 3 and len(entries[-1].completion.tokens) == 1:
            assert is_grading.wait(60)
            has_decoded_since.set()
        return right(self, entries, steps)

    prefixes = set()
    monkeypatch.setattr(EagerSteps, "take", take)
    flags = ONE_GROUP_AT_A_TIME | {"generation_kwargs": {"min_new_tokens": 6}}
    train(make_trainer(checkpoint(), tmp_path, rewards=[waiting, whole], **flags))
    assert calls == [(12, True)]
    assert all(record["rewards"]["waiting"] == record["rewards"]["whole"] for record in rollouts(tmp_path))


def test_rewards_and_what_they_log_are_those_of_one_call(checkpoint, tmp_path):
    def run(folder, mark):
        def logging(completion_ids, log_metric, log_extra, **columns):
            log_metric("first_token", sum(ids[0] for ids in completion_ids) / len(completion_ids))
            log_extra("last_token", [ids[-1] for ids in completion_ids])
            return token_reward(completion_ids)

        def bonus(deciding_reward, **columns):
            return [paid or 0.0 for paid in deciding_reward]

        rewards = [accuracy_reward, format_reward, mark(logging), bonus]
        trainer = make_trainer(checkpoint(), folder, rewards=rewards, **ONE_GROUP_AT_A_TIME)
        train(trainer)
        return (
            rollouts(folder),
            list(trainer._logs["extra"]["last_token"]),
            pytest.approx(metrics(folder)[0]["first_token"]),
        )

    assert run(tmp_path / "early", early) == run(tmp_path / "late", lambda reward: reward)


def test_a_failure_names_its_row_and_a_hang_is_stopped(checkpoint, tmp_path):
    @early
    def failing(solution, **columns):
        return [1 / int("1" not in text) for text in solution]

    @early
    def hanging(completions, **columns):
        is_over.wait(60)
        return [0.0] * len(completions)

    is_over = threading.Event()
    for reward, message in (
        (failing, "failing failed on row 1.*ZeroDivisionError"),
        (hanging, "hanging did not return"),
    ):
        with pytest.raises(RewardFailed, match=message):
            train(
                make_trainer(
                    checkpoint(), tmp_path / reward.__name__, rewards=reward, reward_timeout=1, shuffle_dataset=False
                )
            )
    is_over.set()


def test_a_subclass_that_edits_completions_has_its_edits_graded(checkpoint, tmp_path):
    class Editing(GRPOTrainer):
        def _calculate_rewards(self, inputs, prompts, completions, completion_ids):
            edited = [[{"role": "assistant", "content": "<think>a</think><answer>b</answer>"}] for _ in completions]
            return super()._calculate_rewards(inputs, prompts, edited, completion_ids)

    args = GRPOConfig(output_dir=str(tmp_path), per_device_train_batch_size=2, allow_unpaid_answers=True, **SMALL_RUN)
    train(Editing(checkpoint(), format_reward, args, data.dataset()))
    assert {record["rewards"]["format_reward"] for record in rollouts(tmp_path)} == {1}
