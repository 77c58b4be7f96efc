"""Several processes sample what one does, and groups that move between them give the same gradient."""

import pytest

from tests.support import data, plain
from tests.support.checkpoints import load
from tests.support.launching import ONE_STEP, case, train_under
from tests.support.training import metrics, rollouts

# The first process gets the two large images.
SIZES = [[(448, 448)], [(420, 448), (56, 56)], [(56, 56)], []]
TURNS = "--environment=tests.support.turns:Pictures --max_turns=2 --max_turn_length=4 --max_completion_length=200"


@pytest.mark.parametrize(
    ("engine", "flags"),
    [
        case("ddp", "--max_running_completions=3", slow=False),
        case("ddp", "--freeze_vision --loss_type=dapo --beta=0"),
        case("zero3", "--loss_type=dr_grpo"),
        case("fsdp2_full_shard", ""),
        case("zero2", TURNS),
        case("ddp", "--loss_type=bnpo"),
    ],
)
def test_two_processes_take_the_step_of_one(checkpoint, tmp_path, engine, flags):
    rows, given = data.write_r1v_file(tmp_path / "data", SIZES), [*ONE_STEP, "--reuse_prefill=false", *flags.split()]
    train_under("single", checkpoint(), rows, one := tmp_path / "one", *given, "--gradient_accumulation_steps=4")
    train_under(engine, checkpoint(), rows, two := tmp_path / "two", *given, "--gradient_accumulation_steps=2")
    records = [sorted((r["row"], r["completion_ids"], r["advantage"]) for r in rollouts(run)) for run in (one, two)]
    assert records[0] == records[1] and len(records[0]) == 16
    assert metrics(two)[0].get("balancing/moved_groups") == (None if "bnpo" in flags else 2)
    before = dict(load(checkpoint())[0].named_parameters())
    updates = [
        {name: (before[name] - own).detach() for name, own in load(run)[0].named_parameters()} for run in (one, two)
    ]
    plain.assert_same_gradients(*updates, tolerance=1e-3)


@pytest.mark.slow
def test_ranks_in_lockstep_refill_their_slots(checkpoint, tmp_path):
    rows, given = data.write_r1v_file(tmp_path / "data", SIZES), [*ONE_STEP, "--max_completion_length=20"]
    train_under("single", checkpoint(), rows, one := tmp_path / "one", *given, "--gradient_accumulation_steps=4")
    given += ["--gradient_accumulation_steps=2", "--ds3_gather_for_generation=false", "--max_running_completions=3"]
    train_under("zero3", checkpoint(), rows, two := tmp_path / "two", *given, "--speculation=lookup")
    first, second = (sorted((r["row"], r["completion_ids"]) for r in rollouts(run)) for run in (one, two))
    assert first == second
