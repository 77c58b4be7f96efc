"""Boxes, the length penalty, users' own functions, and how rewards reach the advantages."""

import functools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from open_r1.rewards import accuracy_reward, format_reward, iou_1000_reward, iou_reward, iou_unscaled_reward
from open_r1.rewards.calling import guarded
from open_r1.rewards.lookup import find_rewards
from open_r1.utils.errors import UsageError
from tests.support import data
from tests.support.training import make_trainer, metrics, rollouts, token_reward, train


@pytest.mark.parametrize(
    ("completion", "solution", "reward"),
    [
        ("<answer>[0, 0, 10, 10]</answer>", [0, 0, 10, 10], 1),
        ('<answer>```json\n[{"bbox_2d": [0, 0, 10, 5], "label": "a"}]\n```</answer>', "[0, 0, 10, 10]", 0.5),
        ("<answer>(5,5),(15,15)</answer>", "<answer> [0.0, 0.0, 10.0, 10.0] </answer>", 25 / 175),
        ("<think>[0, 0, 1, 1]</think> It is at [0, 0, 10, 10].", {"bbox": [0, 0, 10, 10]}, 1),
        ("<think>[0, 0, 10, 10]</think>", [0, 0, 10, 10], 0),
        ("<answer>[0, 0, 10, 10] or [5, 5, 9, 9]</answer>", [0, 0, 10, 10], 0),
        ("<answer>[10, 10, 0, 0]</answer>", [0, 0, 10, 10], 0),
        ("<answer>[20, 20, 30, 30]</answer>", [0, 0, 10, 10], 0),
        ("<answer>[0, 0, 10, 10]</answer>", "3", None),
    ],
)
def test_iou(completion, solution, reward):
    assert iou_reward(completions=[completion], solution=[solution]) == [reward]


spans = st.lists(st.integers(0, 12), min_size=2, max_size=2, unique=True).map(sorted)
boxes = st.builds(lambda across, down: [across[0], down[0], across[1], down[1]], spans, spans)


@given(boxes, boxes)
def test_iou_is_a_ratio_of_pixel_counts(one, other):
    a, b = ({(x, y) for x in range(box[0], box[2]) for y in range(box[1], box[3])} for box in (one, other))
    assert iou_reward([f"<answer>{one}</answer>"], [other]) == [pytest.approx(len(a & b) / len(a | b))]


def test_each_iou_reads_the_answer_in_its_own_coordinates():
    row = {"solution": [[0, 0, 200, 50]], "original_image_sizes": [[(400, 200)]], "seen_image_sizes": [[(56, 28)]]}
    assert iou_reward(["[0, 0, 28, 7]"], **row) == [pytest.approx(1)]
    assert iou_1000_reward(["[0, 0, 500, 250]"], **row) == iou_unscaled_reward(["[0, 0, 200, 50]"], **row) == [1]


def test_the_length_penalty_falls_from_its_free_length_to_the_limit():
    default, early = find_rewards(["length", "length:0"], max_completion_length=10)
    ids = [[0] * length for length in (1, 8, 9, 10)]
    assert default(completion_ids=ids) == [0, 0, -0.5, -1]
    assert early(completion_ids=ids) == [-0.1, -0.8, -0.9, -1]


def test_rewards_load_by_name_from_a_file_and_from_a_module(tmp_path):
    (tmp_path / "my_constants.py").write_text("SEVEN = 7\n")
    (tmp_path / "mine.py").write_text("from my_constants import SEVEN\ndef seven(**columns):\n    return [SEVEN]\n")
    built_in, from_file, from_module = find_rewards(
        ["format", f"{tmp_path}/mine.py:seven", "open_r1.rewards:accuracy_reward"]
    )
    assert (built_in, from_file(), from_module) == (format_reward, [7], accuracy_reward)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("acuracy", "Did you mean accuracy"),
        ("absent.py:reward", "absent.py does not exist"),
        ("absent.module:reward", "cannot import absent.module"),
        ("open_r1.rewards:formatreward", "Did you mean format_reward"),
        ("length:10", "needs a --max_completion_length above 10"),
        ("broken.py:reward", r"ZeroDivisionError.*broken.py, line 2"),
    ],
)
def test_a_reward_that_cannot_be_loaded_is_named(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.py").write_text("\n1 / 0\n")
    with pytest.raises(UsageError, match=message):
        find_rewards([name], max_completion_length=10)


def raises(solution, **columns):
    return [1 / (int(row) - 2) for row in solution]


async def raises_later(solution, **columns):
    return raises(solution)


def returns(value, solution, **columns):
    return [value if row == "2" else 0 for row in solution]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (raises, r"raises failed on row 2 of train_dataset: ZeroDivisionError.*test_rewards.py, line \d+"),
        (raises_later, "raises_later failed on row 2 of train_dataset: ZeroDivisionError"),
        (functools.partial(returns, math.nan), "returns returned nan for row 2 of train_dataset"),
        (functools.partial(returns, -math.inf), "returned -inf for row 2"),
        (functools.partial(returns, "1"), "returned '1' for row 2"),
        (lambda **columns: [1], "<lambda> returned 1 values for 16 completions .*row 0 of"),
        (lambda **columns: None, "returned None for 16 completions"),
    ],
)
def test_a_faulty_function_ends_the_run_with_its_name_and_the_row(checkpoint, tmp_path, reward, message):
    trainer = make_trainer(checkpoint(), tmp_path, rewards=[token_reward, reward], per_device_train_batch_size=4)
    with pytest.raises(UsageError, match=message):
        trainer.train()


@pytest.mark.parametrize("kind", [np.array, torch.tensor, lambda values: (np.float32(v) for v in values), tuple])
def test_any_sequence_of_numbers_will_do(kind):
    assert guarded(lambda: kind([True, False]), "reward", ["a", "b"])() == [1.0, 0.0]


def test_unscored_completions_stay_out_of_the_baseline_and_are_counted(checkpoint, tmp_path):
    def some(solution, **columns):
        return [None if row == "1" else value for row, value in zip(solution, [1, 3, None, 2] * 2, strict=True)]

    def never(completions, **columns):
        return [None] * len(completions)

    flags = {"shuffle_dataset": False, "scale_rewards": "none", "reward_weights": [2, 5]}
    (gradients,) = train(make_trainer(checkpoint(), tmp_path, rewards=[some, never], **flags))
    assert [record["advantage"] for record in rollouts(tmp_path)] == [-2, 2, 0, 0, 0, 0, 0, 0]
    assert rollouts(tmp_path)[2]["rewards"] == {"some": None, "never": None}
    assert metrics(tmp_path)[0]["rewards/unscored_ratio"] == 5 / 8
    assert all(gradient.isfinite().all() for gradient in gradients.values())


def test_rewards_get_extra_columns_and_the_sizes_that_the_model_saw(checkpoint, tmp_path):
    seen = {}

    def spy(**columns):
        seen.update(columns)
        return token_reward(**columns)

    rows = data.dataset([[(300, 200)], []]).add_column("level", ["hard", "easy"])
    train(make_trainer(checkpoint(), tmp_path, rows, [spy, accuracy_reward], shuffle_dataset=False, max_pixels=6000))
    assert (seen["level"][::4], seen["original_image_sizes"][::4]) == (["hard", "easy"], [[(300, 200)], []])
    assert seen["seen_image_sizes"][::4] == [[(84, 56)], []]
    assert metrics(tmp_path)[0]["rewards/stopped_ratio"] == 0
