"""Kills, signals, full disks and errors, and resuming after them."""

import json
import shutil

import pytest
import torch

from open_r1.cli import main
from open_r1.trainer import Qwen2VLGRPOTrainer
from tests.support import data
from tests.support.checkpoints import load
from tests.support.launching import SMALL_RUN
from tests.support.resuming import assert_same_run, checkpoints
from tests.support.training import metrics

RUN = ["--max_steps=5", "--save_steps=2", "--learning_rate=1e-3", "--warmup_steps=1"]
SYNC = "--sync_ref_model --ref_model_sync_steps=1 --ref_model_mixup_alpha=0.3"


@pytest.fixture
def rows(tmp_path):
    return data.write_r1v_file(tmp_path / "data", [*data.MIXED_SIZES, [(60, 60)], [], [(70, 56)]])


@pytest.fixture
def grpo(checkpoint, rows, tmp_path):
    def train(name, *flags):
        given = [f"--model_name_or_path={checkpoint()}", f"--dataset_name={rows}", f"--output_dir={tmp_path / name}"]
        return main(["grpo", *given, *SMALL_RUN, *RUN, "--per_device_train_batch_size=2", *map(str, flags)])

    return train


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--num_iterations=3",
        "--steps_per_generation=3",
        "--steps_per_generation=3 --gradient_accumulation_steps=2",  # an epoch ends on a short step
        "--use_peft --lora_dropout=0.3",
        "--pure_bf16",
        SYNC,
    ],
)
def test_a_checkpoint_continues_exactly_in_another_folder(grpo, tmp_path, flags):
    assert grpo("straight", *flags.split()) == 0
    for step in (2, 4):
        checkpoint = tmp_path / "straight" / f"checkpoint-{step}"
        assert grpo(f"from{step}", *flags.split(), "--resume_from_checkpoint", checkpoint) == 0
        assert_same_run(tmp_path / f"from{step}", tmp_path / "straight")


def test_the_reference_stays_the_first_model_when_the_checkpoint_is_given_as_the_model(grpo, tmp_path):
    checkpoint = tmp_path / "straight" / "checkpoint-2"
    assert (
        grpo("straight") == grpo("run", "--resume_from_checkpoint", checkpoint, "--model_name_or_path", checkpoint) == 0
    )
    assert_same_run(tmp_path / "run", tmp_path / "straight")


def test_true_means_the_newest_complete_checkpoint(grpo, tmp_path, capsys):
    assert grpo("straight") == 0
    folder = shutil.copytree(tmp_path / "straight", tmp_path / "run")
    (folder / "checkpoint-5" / "optimizer.pt").unlink()
    (folder / "checkpoint-4" / "model.safetensors").write_bytes(b"cut off")
    (folder / "checkpoint-9").mkdir()
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"step": 6, "lo')
    assert grpo("run", "--resume_from_checkpoint", folder / "checkpoint-4") == 2
    assert "model.safetensors has 7 bytes" in capsys.readouterr().err
    assert grpo("run", "--resume_from_checkpoint=true") == 0
    assert capsys.readouterr().err.count("Passing over") == 3
    assert_same_run(folder, tmp_path / "straight")


def test_going_back_sets_later_checkpoints_aside(grpo, tmp_path):
    run = tmp_path / "run"
    assert grpo("run") == grpo("run", "--resume_from_checkpoint", run / "checkpoint-2", "--max_steps=3") == 0
    assert checkpoints(run) == [2, 3] and checkpoints(*run.glob("abandoned/*")) == [4, 5]
    assert grpo("run", "--resume_from_checkpoint=true", "--dataloader_num_workers=2") == 0
    assert [record["step"] for record in metrics(run)] == [1, 2, 3, 4, 5]


def test_auto_starts_afresh_or_continues(grpo, tmp_path):
    assert grpo("run", "--resume_from_checkpoint=true") == 2
    assert grpo("run", "--resume_from_checkpoint=auto", "--max_steps=2") == 0
    assert grpo("run", "--resume_from_checkpoint=auto", "--max_steps=3") == 0
    assert [record["step"] for record in metrics(tmp_path / "run")] == [1, 2, 3]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--per_device_train_batch_size=1", "the prompts sampled together was 2, and is now 1"),
        ("--seed=1", "--data_seed was 42, and is now 1"),
        ("--max_prompt_length=35", "the usable rows was 7"),
        ("--use_peft", "--use_peft was False"),
    ],
)
def test_a_resume_that_cannot_be_exact_is_refused_before_weights_load(grpo, request, capsys, flags, message):
    assert grpo("run", "--max_steps=1") == 0
    request.getfixturevalue("no_weights_load")
    assert grpo("run", "--resume_from_checkpoint=true", flags) == 2
    assert message in capsys.readouterr().err


def test_a_full_disk_leaves_the_last_checkpoint_usable(grpo, tmp_path, monkeypatch, capsys):
    assert grpo("straight") == 0
    save = torch.save

    def filling(content, file):
        if "checkpoint-4/optimizer" in str(file):
            save(content, "/dev/full")
        save(content, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", filling)
        assert grpo("run", "--save_total_limit=1") == 2
    assert "Could not save checkpoint-4" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == [2] and not (tmp_path / "run" / ".saving").exists()
    assert grpo("run", "--save_total_limit=1", "--resume_from_checkpoint=true") == 0
    assert_same_run(tmp_path / "run", tmp_path / "straight")
    assert checkpoints(tmp_path / "run") == [5]


def test_rotation_keeps_the_best_checkpoint(grpo, rows, tmp_path):
    flags = [
        "--eval_strategy=steps",
        "--eval_steps=1",
        "--save_steps=1",
        "--eval_dataset_name",
        rows,
        "--held_out_overlap=keep",
    ]
    assert grpo("run", *flags, "--save_total_limit=2", "--metric_for_best_model=accuracy") == 0  # a tie: the first
    state = json.loads((tmp_path / "run" / "checkpoint-5" / "trainer_state.json").read_text())
    assert checkpoints(tmp_path / "run") == [1, 5] and state["best_model_checkpoint"] == str(
        tmp_path / "run/checkpoint-1"
    )


def test_sigterm_saves_and_exits(grpo, tmp_path, capsys):
    (tmp_path / "mine.py").write_text(
        "import os, signal\n"
        "def reward(completion_ids, trainer_state, **columns):\n"
        "    if trainer_state.global_step == 2: os.kill(os.getpid(), signal.SIGTERM)\n"
        "    return [len(ids) for ids in completion_ids]\n"
    )
    flags = ["--reward_funcs", f"{tmp_path}/mine.py:reward", "--save_strategy=no"]
    assert grpo("run", *flags) == 143
    assert "Continue with --resume_from_checkpoint true" in capsys.readouterr().err
    assert checkpoints(tmp_path / "run") == [3] and not (tmp_path / "run" / "model.safetensors").exists()
    assert grpo("run", *flags, "--resume_from_checkpoint=true") == 0
    assert [record["step"] for record in metrics(tmp_path / "run")] == [1, 2, 3, 4, 5]


def test_non_finite_gradients_never_reach_the_weights_and_end_the_run(checkpoint, grpo, tmp_path, monkeypatch, capsys):
    loss = Qwen2VLGRPOTrainer._compute_loss
    monkeypatch.setattr(Qwen2VLGRPOTrainer, "_compute_loss", lambda *inputs: loss(*inputs) * torch.inf)
    assert grpo("run", "--max_steps=20", "--save_steps=9", "--weight_decay=0.5") == 2
    assert "10 steps in a row had a non-finite gradient" in capsys.readouterr().err
    saved, first = load(tmp_path / "run" / "checkpoint-9")[0], load(checkpoint())[0]
    torch.testing.assert_close(saved.state_dict(), first.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("where", "helps", "does_not"),
    [
        (
            "open_r1.rl.objective.Objective.__call__",
            "--per_device_train_batch_size 1 --gradient_accumulation_steps 4",
            "--steps_per_generation",
        ),
        ("open_r1.rl.local_sampler.LocalSampler.weights", "--max_completion_length", "--per_device_train_batch_size"),
        ("open_r1.trainer.base.make_trainable", "--deepspeed zero3", "--max_pixels"),
    ],
)
def test_running_out_of_memory_names_the_flags_that_would_help(grpo, monkeypatch, capsys, where, helps, does_not):
    monkeypatch.setattr(where, lambda *inputs, **options: torch.empty(2**58))
    assert grpo("run", "--gradient_accumulation_steps=2") == 2
    advice = capsys.readouterr().err.partition("error: Ran out of memory")[2]
    assert helps in advice and does_not not in advice and "--gradient_checkpointing" not in advice
