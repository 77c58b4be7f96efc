"""`--curriculum`."""

import math
import random
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from open_r1.rl.curriculum import MIN_CHANCE, Curriculum
from tests.support import data
from tests.support.resuming import assert_same_run
from tests.support.training import metrics, rollouts

ODD_ROWS = "--reward_funcs=tests.support.training:odd_rows_reward"


def test_a_rows_chance_falls_with_each_group_without_signal_and_comes_back():
    curriculum, chances = Curriculum(0.25), []
    for rewards in ([1, 1], [0, math.nan], [math.nan] * 2, [0, 0], [0, 1]):
        curriculum.observe(7, rewards)
        chances.append(curriculum.chance(7))
    assert chances == [0.25, 0.0625, MIN_CHANCE, MIN_CHANCE, 1] and curriculum.chance(8) == 1


def test_a_row_that_never_has_signal_is_still_tried():
    curriculum, rng = Curriculum(0.25), random.Random(0)
    for _ in range(50):
        curriculum.observe(0, [0, 0])
    chosen = Counter(row for _ in range(5000) for row in curriculum.choose([0], range(10), rng))
    assert chosen[0] / 5000 == pytest.approx(MIN_CHANCE, rel=0.3) and len(chosen) == 10


@given(st.lists(st.integers(0, 5), min_size=1, max_size=12), st.randoms(use_true_random=True))
def test_a_batch_keeps_its_size_and_its_rows_with_signal_and_has_no_row_twice(streaks, rng):
    curriculum, rows = Curriculum(0.25), [3 * place for place in range(len(streaks))]
    for row, streak in zip(rows, streaks, strict=True):
        for _ in range(streak):
            curriculum.observe(row, [1, 1])
    scheduled = rng.sample(rows, rng.randint(1, len(rows)))
    chosen = curriculum.choose(scheduled, rows, rng)
    assert len(set(chosen)) == len(scheduled) and set(chosen) <= set(rows)
    assert all(new == row for row, new in zip(scheduled, chosen, strict=True) if curriculum.chance(row) == 1)


def test_training_samples_the_rows_with_signal_and_resumes_exactly(job, tmp_path):
    flags = ["--curriculum", ODD_ROWS, "--max_steps=12", "--save_steps=5", "--beta=0"]
    job.rows = data.write_r1v_file(tmp_path / "text", [[]] * 6)
    assert job(*flags) == 0
    first_epoch, later = ([r["row"] for r in rollouts(job.folder) if (r["step"] > 3) == late] for late in (0, 1))
    assert set(first_epoch) == set(range(6)) and sum(row % 2 for row in later) / len(later) > 0.75
    skipped = [line["curriculum/skipped_ratio"] for line in metrics(job.folder)]
    assert not any(skipped[:3]) and any(skipped[5:])

    straight, job.folder = job.folder, tmp_path / "resumed"
    assert job(*flags, f"--resume_from_checkpoint={straight / 'checkpoint-5'}") == 0
    assert_same_run(job.folder, straight)

    job.folder, job.rows = tmp_path / "other rows", data.write_r1v_file(tmp_path / "images", [[(56, 56)]] * 6)
    assert job(*flags, f"--resume_from_checkpoint={straight / 'checkpoint-10'}", "--ignore_data_skip") == 0
    assert [line["curriculum/skipped_ratio"] for line in metrics(job.folder)[10:]] == [0, 0]


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("grpo", "--curriculum --curriculum_exploration=1", "between 0 and 1"),
        ("grpo", "--curriculum_exploration=0.5", "no effect without --curriculum"),
        ("grpo", "--curriculum --next_rows_func=builtins:sorted", "both choose"),
        ("ppo", "--curriculum", "belongs to GRPO"),
    ],
)
def test_mistakes_are_refused(job, no_weights_load, capsys, command, flags, message):
    job.command = command
    assert job(*flags.split()) == 2 and message in capsys.readouterr().err
