"""`--max_staleness` on two processes."""

import pytest

from tests.support import data
from tests.support.launching import case, train_under
from tests.support.staleness import essentials
from tests.support.training import metrics, rollouts

SIZES = [[(280, 280)], [(252, 280), (56, 56)], [(56, 56)], [], [(84, 56)]] * 2
RUN = ["--max_steps=4", "--max_completion_length=16", "--save_strategy=no"]
TURNS = "--environment=tests.support.games:Maze --max_turns=3 --max_turn_length=4 --max_completion_length=400"


@pytest.mark.parametrize(
    ("engine", "flags"),
    [case("ddp", ""), case("zero3", "--freeze_vision"), case("fsdp2_full_shard", ""), case("zero3", TURNS)],
)
def test_with_no_learning_two_processes_have_one_plain_runs_rows_and_tokens(checkpoint, tmp_path, engine, flags):
    rows, given = data.write_r1v_file(tmp_path / "data", SIZES), [*RUN, "--learning_rate=0", *flags.split()]
    train_under("single", checkpoint(), rows, one := tmp_path / "one", *given, "--gradient_accumulation_steps=4")
    given += ["--gradient_accumulation_steps=2", "--max_staleness=2"]
    train_under(engine, checkpoint(), rows, two := tmp_path / "two", *given)
    assert sorted(essentials(rollouts(one)), key=str) == sorted(essentials(rollouts(two)), key=str)
    assert max(record["staleness"] for record in rollouts(two)) == 2
    assert all(log["staleness/logprob_gap"] < 1e-4 for log in metrics(two))


@pytest.mark.slow
def test_a_run_resumes_on_another_number_of_processes_with_every_row(checkpoint, tmp_path):
    rows, given = data.write_r1v_file(tmp_path / "data", SIZES), [*RUN, "--max_staleness=3", "--learning_rate=1e-3"]
    given += ["--save_strategy=steps", "--save_steps=1"]
    train_under("ddp", checkpoint(), rows, run := tmp_path / "run", *given, "--gradient_accumulation_steps=2")
    straight = sorted((record["step"], record["row"]) for record in rollouts(run))
    assert metrics(run)[2]["staleness/logprob_gap"] > 1e-2
    given += ["--gradient_accumulation_steps=4", f"--resume_from_checkpoint={run / 'checkpoint-1'}"]
    train_under("single", checkpoint(), rows, run, *given)
    assert sorted((record["step"], record["row"]) for record in rollouts(run)) == straight
