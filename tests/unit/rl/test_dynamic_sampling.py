"""Replacing groups with no signal."""

import math

import pytest
import torch
from datasets import Dataset

from open_r1.rl.advantages import has_signal
from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.training import make_trainer, metrics, odd_rows_reward, rollouts, train

SIZES = data.MIXED_SIZES * 4
DYNAMIC = {"dynamic_sampling": True, "shuffle_dataset": False, "gradient_accumulation_steps": 2}
NAN = math.nan


@pytest.mark.parametrize(
    ("group", "when_summed_first", "when_normalised_first"),
    [
        ([[1, 0, 0], [1, 0, 0], [1, 0, 0]], False, False),
        ([[1, 0, 0], [0, 0, 0], [1, 0, 0]], True, True),
        ([[1, 0, 0], [0, 1, 0], [1, 0, 0]], False, True),
        ([[1, 0, 0], [1, 0, 5], [1, 0, 0]], False, False),  # the third reward has no weight
        ([[1, 1, 0], [NAN, NAN, NAN], [1, 1, 0]], False, False),
        ([[1, 1, 0], [1, NAN, 0], [1, 1, 0]], True, False),
        ([[NAN] * 3] * 3, False, False),
    ],
)
def test_a_group_has_signal_if_its_advantages_would_differ(group, when_summed_first, when_normalised_first):
    rewards, weights = torch.tensor(group, dtype=torch.float32), torch.tensor([1.0, 1.0, 0.0])
    assert has_signal(rewards, weights, 3, is_summed_first=True).tolist() == [when_summed_first] * 3
    assert has_signal(rewards, weights, 3, is_summed_first=False).tolist() == [when_normalised_first] * 3


@pytest.mark.parametrize("flags", [{"beta": 0.0}, {"beta": 0.04, "freeze_vision": True}], ids=str)
def test_the_step_trains_on_groups_with_signal_and_records_the_others(checkpoint, tmp_path, flags):
    graded = []

    def reward(completion_ids, solution, log_extra, **_):
        graded.extend(zip(solution, completion_ids, strict=True))
        log_extra("row", solution)
        return odd_rows_reward(completion_ids, solution)

    trainer = make_trainer(
        checkpoint(), tmp_path, data.dataset(SIZES), reward, dynamic_sampling_rounds=9, **DYNAMIC, **flags
    )
    (gradients,) = train(trainer)
    records, (log,) = rollouts(tmp_path), metrics(tmp_path)
    kept, left_out = ([r for r in records if r.get("left_out", False) == is_out] for is_out in (False, True))
    assert len(kept) == 16 and all(record["row"] % 2 for record in kept) and {1, 3} < {r["row"] for r in kept}
    assert {0, 2} <= {record["row"] for record in left_out} and not any(record["advantage"] for record in left_out)
    assert sorted(graded) == sorted((str(record["row"]), record["completion_ids"]) for record in records)
    assert len({record["row"] for record in records}) * 4 == len(records)
    assert list(trainer._logs["extra"]["row"]) == [str(record["row"]) for record in kept]

    first_draw = [record["rewards"]["reward"] for record in records if record["row"] < 4]
    assert log["dynamic_sampling/reward"] == pytest.approx(sum(first_draw) / 16)
    assert (log["dynamic_sampling/no_signal_ratio"], log["frac_reward_zero_std"]) == (0.5, 0)
    assert log["dynamic_sampling/groups_left_out"] * 4 == len(left_out)

    model, processor = load(checkpoint())
    plain.backpropagate_advantages(model, processor, data.rows(SIZES), kept)
    plain.assert_same_gradients(gradients, {name: plain.gradients(model)[name] for name in gradients})


@pytest.mark.parametrize(("rows", "sampled"), [(40, 4 + 3 * 4), (6, 6), (4, 4)])
def test_it_gives_up_after_its_rounds_or_when_no_row_is_left(checkpoint, tmp_path, rows, sampled):
    dataset = Dataset.from_dict({"prompt": ["a"] * rows, "solution": ["0"] * rows})
    train(make_trainer(checkpoint(), tmp_path, dataset, odd_rows_reward, **DYNAMIC))
    assert len({record["row"] for record in rollouts(tmp_path)}) == sampled
    assert {record["row"] for record in rollouts(tmp_path) if "left_out" not in record} == {0, 1, 2, 3}


def test_a_run_resumes_in_the_middle_of_replaced_rollouts(checkpoint, tmp_path):
    flags = DYNAMIC | {"num_iterations": 2, "max_steps": 3, "save_strategy": "steps", "save_steps": 1, "beta": 0.0}
    straight, resumed = (
        make_trainer(checkpoint(), tmp_path / name, data.dataset(SIZES), odd_rows_reward, freeze_vision=True, **flags)
        for name in ("straight", "resumed")
    )
    straight.train()
    resumed.train(str(tmp_path / "straight" / "checkpoint-1"))
    assert rollouts(tmp_path / "resumed") == rollouts(tmp_path / "straight")
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
