"""A reward that fails, on real processes."""

import pytest

from tests.support.launching import case, train_under
from tests.support.resuming import assert_same_run, checkpoints
from tests.unit.trainer.test_failing_rewards import RUN
from tests.unit.trainer.test_failing_rewards import rows as rows


@pytest.mark.parametrize("engine", [case("ddp"), case("zero2"), case("zero3"), case("fsdp2_full_shard")])
def test_a_failure_on_one_rank_is_saved_by_all(checkpoint, rows, tmp_path, engine):
    def train(name, *more, **options):
        return train_under(
            engine, checkpoint(), rows, tmp_path / name, *RUN, "--steps_per_generation=5", *more, **options
        )

    _, err = train("run", fails=True, REWARD_FAULT="raise")
    assert "ConnectionError: 429" in err and checkpoints(tmp_path / "run") == [2]
    train("run", "--resume_from_checkpoint=true")
    train("straight")
    assert_same_run(tmp_path / "run", tmp_path / "straight")
