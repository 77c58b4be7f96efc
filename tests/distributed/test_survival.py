"""Kills, signals and errors, on real processes."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.launching import SCRIPT, SMALL_RUN, case, engine_flags, free_port, needs_deepspeed, run, train_under
from tests.support.resuming import assert_same_run, checkpoints
from tests.unit.trainer.test_survival import RUN, SYNC
from tests.unit.trainer.test_survival import rows as rows


@pytest.mark.parametrize(
    ("engine", "fault", "flags"),
    [
        case("single", "SIGKILL:4:0", SYNC),
        case("single", "killed_while_saving:4:0", "--save_total_limit=1"),
        case("zero3", "SIGKILL:4:1", SYNC),
        case("zero3", "killed_while_saving:4:1", "--use_peft --save_total_limit=1"),
        case("zero2", "SIGKILL:4:0", "--bf16"),
        case("fsdp2_full_shard", "SIGKILL:4:1", SYNC),
        case("ddp", "SIGTERM:3:1", "--num_iterations=2 --save_only_model"),
    ],
)
def test_a_run_that_is_killed_and_resumed_equals_a_straight_one(checkpoint, rows, tmp_path, engine, fault, flags):
    def train(name, *more, **options):
        return train_under(engine, checkpoint(), rows, tmp_path / name, *RUN, *flags.split(), *more, **options)

    train("straight")
    _, err = train("run", FAULT=fault, fails=True)
    assert checkpoints(tmp_path / "run") == ([2, 3] if "SIGTERM" in fault else [2])
    assert ("Stopped by SIGTERM after step 3" in err) == ("SIGTERM" in fault)
    train("run", "--resume_from_checkpoint=true")
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    assert not (tmp_path / "run" / ".saving").exists()


@pytest.mark.slow
@needs_deepspeed
def test_an_error_on_one_node_ends_the_other_with_that_error(checkpoint, rows, tmp_path):
    launcher = [
        "torchrun",
        "--nnodes=2",
        "--nproc_per_node=1",
        "--master_addr=127.0.0.1",
        f"--master_port={free_port()}",
    ]
    given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / 'run'}"]
    given += [*SMALL_RUN, *RUN, *engine_flags("zero3", tmp_path)]

    def node(rank):
        return run([*launcher, f"--node_rank={rank}", SCRIPT, *given], fails=True, FAULT="raises:2:1")[1]

    with ThreadPoolExecutor() as pool:
        waiting, failing = pool.map(node, range(2))
    assert "error on rank 1: KeyError: 'the first cause'" in waiting and "Connection closed" not in waiting
    assert 'raise KeyError("the first cause")' in failing
