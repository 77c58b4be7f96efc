"""A mixture of experts, on real processes."""

import pytest
import torch

from tests.parity.sharing.test_experts import MOE
from tests.support import data
from tests.support.checkpoints import load
from tests.support.launching import case, train_under
from tests.support.training import metrics


@pytest.mark.parametrize("engine", [case("zero3"), case("fsdp2_full_shard")])
def test_sharded_experts_load_train_and_save(checkpoint, tmp_path, engine):
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    given = ["--max_steps=1", "--learning_rate=0", "--router_aux_loss_coef=0.1"]
    train_under(engine, checkpoint(MOE), rows, tmp_path / "run", *given)
    assert all(log["aux_loss"] > 1 and log["grad_norm"] > 0 for log in metrics(tmp_path / "run"))
    # One stack of experts is square here, and would be transposed without a word.
    torch.testing.assert_close(*(load(folder)[0].state_dict() for folder in (tmp_path / "run", checkpoint(MOE))))


@pytest.mark.parametrize("engine", [case("zero3")])
def test_ranks_with_unequal_passes_stay_in_step_under_the_routers_loss(checkpoint, tmp_path, engine):
    """ZeRO-3 compares the ranks' traces only in the second step."""
    rows = data.write_r1v_file(tmp_path / "data", data.MIXED_SIZES)
    given = ["--max_steps=2", "--router_aux_loss_coef=0.1", "--max_tokens_per_pass=12", "--shuffle_dataset=false"]
    train_under(engine, checkpoint(MOE), rows, tmp_path / "run", *given, FAULT="ends_at_once:1:0")
    assert [log["aux_loss"] > 1 for log in metrics(tmp_path / "run")] == [True, True]
