"""Mixed tasks, on real processes."""

import pytest

from tests.support.launching import case, train_under
from tests.support.training import metrics
from tests.unit.trainer.test_tasks import TOKEN_REWARD, assert_weighted_by_task
from tests.unit.trainer.test_tasks import mix as mix


@pytest.mark.parametrize("engine", [case("ddp"), case("zero3")])
def test_ranks_with_different_tasks_stay_in_step(checkpoint, mix, tmp_path, engine):
    flags = ["--per_device_train_batch_size=4", "--max_steps=1", "--scale_rewards=none", "--shuffle_dataset=false"]
    train_under(engine, checkpoint(), mix, tmp_path / "run", *flags, "--reward_funcs", "accuracy", TOKEN_REWARD)
    assert_weighted_by_task(tmp_path / "run")
    assert metrics(tmp_path / "run")[0]["parity/called"] == 1
