"""A reward model beside the policy, on real processes."""

import pytest

from open_r1.rewards.model import RewardModel
from tests.parity.rewards.test_reward_model import assert_paid_by
from tests.support import data
from tests.support.checkpoints import load_with_random_head
from tests.support.launching import case, train_under


@pytest.mark.parametrize("engine", [case("zero3"), case("fsdp2_full_shard")])
def test_it_stays_whole_beside_a_sharded_policy(checkpoint, reward_model, tmp_path, engine):
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    train_under(engine, checkpoint(), rows, tmp_path / "run", "--max_steps=2", "--reward_funcs", reward_model())
    assert_paid_by(load_with_random_head(checkpoint()), tmp_path / "run", RewardModel(reward_model()).__name__)
