"""Resuming with other settings, from a stranger's checkpoint and after Ctrl-C, under each engine."""

import os
import pickle
import signal
import subprocess
from dataclasses import replace

import pytest
import torch

from open_r1.runs.lock import locked
from tests.support import data
from tests.support.checkpoints import load
from tests.support.jobs import FOUR_STEPS, OTHER_OPTIMIZER, Creates, after_step, switch_optimizer
from tests.support.launching import case, environment_with, free_port, train_under
from tests.support.resuming import checkpoints
from tests.support.training import metrics

AUTO = "--resume_from_checkpoint=auto"


def train(engine, job, *flags, **options):
    flags = [*FOUR_STEPS, "--per_device_train_batch_size=1", "--shuffle_dataset=false", *flags]
    return train_under(engine, job.model, job.rows, job.folder, *flags, COMMAND=job.command, **options)[1]


@pytest.mark.parametrize("engine", [case(name) for name in ("ddp", "zero2", "zero3", "fsdp2_full_shard")])
def test_after_ctrl_c_other_optimizer_settings_apply_and_the_end_is_final(job, tmp_path, monkeypatch, engine):
    job.command = "sft"
    assert "Stopped by Ctrl-C after step 2" in train(engine, job, "--save_steps=9", FAULT="SIGINT:2:1", fails=True)
    train(engine, job, AUTO, *OTHER_OPTIMIZER)
    (job.folder / "model.safetensors").unlink()
    train(engine, job, AUTO, *OTHER_OPTIMIZER)
    assert checkpoints(job.folder) == [2, 4] and len(metrics(job.folder)) == 4
    after_step(monkeypatch, 2, switch_optimizer)
    assert replace(job, folder=tmp_path / "by_hand")("--shuffle_dataset=false") == 0
    resumed, by_hand = (load(folder)[0].state_dict() for folder in (job.folder, tmp_path / "by_hand"))
    torch.testing.assert_close(resumed, by_hand, rtol=0, atol=2e-5)


@pytest.mark.parametrize(
    ("engine", "command", "pattern"),
    [
        case("zero3", "sft", "global_step1/*rank_1*optim_states.pt"),
        case("zero2", "ppo", "critic/engine/*model_states.pt"),
        case("fsdp2_full_shard", "sft", "optimizer*/.metadata"),
    ],
)
def test_a_pickle_in_a_checkpoint_does_not_run(job, tmp_path, engine, command, pattern):
    job.command, saved = command, job.folder / "checkpoint-1"
    sharded = {"engine_settings": {"state_dict_type": "SHARDED_STATE_DICT"} if "metadata" in pattern else {}}
    train(engine, job, "--max_steps=1", "--hub_token=hf_secret", **sharded)
    train(engine, job, "--max_steps=2", AUTO, **sharded)
    assert not [file for file in job.folder.rglob("*") if file.is_file() and b"hf_secret" in file.read_bytes()]
    with next(saved.glob(pattern)).open("wb") as file:
        (pickle.dump if "metadata" in pattern else torch.save)(Creates(tmp_path / "ran"), file)
    (saved / "checkpoint.json").unlink()
    assert "could run code" in train(engine, job, f"--resume_from_checkpoint={saved}", fails=True, **sharded)
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_terminals_ctrl_c_reaches_the_ranks_through_torchrun(job):
    launcher = ["torchrun", "--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    command = [*launcher, "src/open_r1/grpo.py", *job.arguments("--max_steps=999", "--save_strategy=no")[1:]]
    options = {"cwd": data.ROOT, "env": environment_with(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options, start_new_session=True) as launched:
        assert any("step 2: " in line for line in launched.stderr)
        os.killpg(launched.pid, signal.SIGINT)
        assert "Stopped by Ctrl-C after step" in launched.stderr.read()
    assert checkpoints(job.folder) == [metrics(job.folder)[-1]["step"]]


@pytest.mark.slow
def test_every_rank_of_a_second_job_is_refused(job):
    with locked(job.folder, "sft"):
        assert "is in use by open-r1 sft" in train("ddp", job, AUTO, fails=True)
    assert not (job.folder / "run.json").exists()
