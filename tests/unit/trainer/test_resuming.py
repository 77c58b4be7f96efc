"""A resumed run applies what was changed, or refuses it."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from open_r1.cli import main
from tests.support import data
from tests.support.jobs import OTHER_OPTIMIZER, TRAINERS, Creates, after_step, contents, switch_optimizer, write_rows
from tests.support.resuming import assert_same_run, checkpoints
from tests.support.training import metrics, rollouts

AUTO = "--resume_from_checkpoint=auto"


def weights(folder):
    return load_file(folder / "model.safetensors")


def retrain(model):
    changed = weights(model)
    next(iter(changed.values())).view(-1)[7] += 1
    save_file(changed, model / "model.safetensors", {"format": "pt"})


@pytest.fixture
def refuses(request, capsys):
    def check(job, message, *flags):
        before = contents(job.folder)
        request.getfixturevalue("no_weights_load")
        assert job.resume(*flags) == 2
        assert message in capsys.readouterr().err and contents(job.folder) == before

    return check


@pytest.mark.parametrize("command", TRAINERS)
def test_other_optimizer_settings_apply_and_are_recorded(job, tmp_path, monkeypatch, command):
    job.command = command
    assert job("--max_steps=2") == job.resume(*OTHER_OPTIMIZER) == 0
    (change,) = job.read()["changes"]
    assert change["step"] == 2 and change["settings"]["learning_rate"] == {"was": 1e-2, "now": 3e-2}
    assert change["settings"].keys() == {"max_steps", *(flag[2:].partition("=")[0] for flag in OTHER_OPTIMIZER)}
    assert [log["learning_rate"] for log in metrics(job.folder)] == [1e-2, 1e-2, 3e-2, 3e-2]
    assert [job.read(f"checkpoint-{n}/checkpoint.json")["settings"]["adam_beta1"] for n in (2, 4)] == [0.9, 0.5]
    if command != "ppo":  # whose critic is out of a callback's reach
        after_step(monkeypatch, 2, switch_optimizer)
        assert replace(job, folder=tmp_path / "by_hand")() == 0
        torch.testing.assert_close(weights(job.folder), weights(tmp_path / "by_hand"), rtol=0, atol=0)


def test_the_critic_takes_its_new_learning_rate(job):
    job.command = "ppo"
    assert job("--max_steps=2") == job.resume("--critic_learning_rate=0") == 0
    before, after = (torch.load(job.folder / f"checkpoint-{n}/critic/rank0.pt")["weights"] for n in (2, 4))
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_another_schedule_and_other_intervals_apply_from_the_next_step(job):
    assert job("--max_steps=2", "--lr_scheduler_type=linear") == 0
    assert job.resume("--max_steps=5", "--lr_scheduler_type=linear", "--save_steps=3", "--logging_steps=3") == 0
    assert checkpoints(job.folder) == [2, 3, 5]
    assert [(log["step"], log["learning_rate"]) for log in metrics(job.folder)][2:] == [(3, pytest.approx(6e-3))]


def test_another_seed_draws_other_samples(job):
    assert job("--data_seed=1") == 0
    before = rollouts(job.folder)
    assert job.resume("--data_seed=1", "--seed=2", step=2) == 0
    assert [one["row"] for one in rollouts(job.folder)] == [one["row"] for one in before]
    assert rollouts(job.folder)[:16] == before[:16] and rollouts(job.folder)[16:24] != before[16:24]


def test_going_back_forgets_the_later_changes_and_keeps_their_weights(job):
    assert job("--max_steps=2") == job.resume("--learning_rate=0.5") == 0
    later = weights(job.folder)
    assert job.resume("--max_steps=3", step=2) == 0
    assert [change["settings"] for change in job.read()["changes"]] == [{"max_steps": {"was": 2, "now": 3}}]
    (aside,) = job.folder.glob("abandoned/*")
    torch.testing.assert_close(weights(aside), later)
    assert len(metrics(aside)) == 4 and json.loads((aside / "run.json").read_text())["learning_rate"] == 0.5


def test_the_same_settings_from_run_json_are_no_change(job):
    assert job("--use_peft", "--lora_target_modules", "all-linear") == 0
    assert main(["grpo", f"--config={job.folder}/run.json", f"--resume_from_checkpoint={job.folder}/checkpoint-2"]) == 0
    assert job.read()["changes"] == []


@pytest.mark.parametrize(("flag", "samples_again"), [("--learning_rate=0.1", False), ("--beta=0.1", True)])
def test_rollouts_in_use_are_sampled_again_under_other_settings(job, flag, samples_again):
    reusing = ["--num_iterations=3", "--beta=0"]
    assert job("--max_steps=2", *reusing) == job.resume(*reusing, flag) == 0
    assert sorted({record["step"] for record in rollouts(job.folder)}) == ([1, 3, 4] if samples_again else [1, 4])


@pytest.mark.parametrize("command", TRAINERS)
def test_a_finished_job_changes_nothing_and_writes_a_missing_model(job, command):
    job.command, flags = command, ["--max_steps=2", "--log_completions"][: 1 + (command == "grpo")]
    assert job(AUTO, *flags) == 0
    before = contents(job.folder)
    assert job(AUTO, *flags) == job.resume(*flags) == 0 and contents(job.folder) == before
    (job.folder / "model.safetensors").unlink()
    assert job(AUTO, *flags) == 0
    differing = {name for name, (content, _) in contents(job.folder).items() if content != before[name][0]}
    assert differing <= {"run.json", "final_model.json", "weights.jsonl", "training_args.bin"}
    assert contents(job.folder).keys() == before.keys()
    assert job.read()["changes"] == []


@pytest.mark.parametrize("flags", ["--save_strategy=no", "--save_only_model", "--max_steps=-1 --num_train_epochs=1"])
def test_a_job_is_known_to_be_finished_without_its_last_checkpoint(job, capsys, flags):
    assert job(AUTO, *flags.split()) == 0
    before = contents(job.folder)
    assert job(AUTO, *flags.split(), "--weight_decay=0.1") == 0 and contents(job.folder) == before
    assert "these change nothing: weight_decay 0.0 → 0.1" in capsys.readouterr().err
    write_rows(job.rows.parent, lambda row: {"problem": "Another?"})
    assert job(AUTO, *flags.split()) == 2


@pytest.mark.parametrize("command", ["grpo", "sft"])
@pytest.mark.parametrize("part", ["problem", "solution", "image"])
def test_other_rows_of_the_same_number_are_refused(job, refuses, command, part):
    job.command = command
    assert job("--max_steps=1") == 0
    if part == "image":
        data.picture((56, 56), seed=99).save(job.rows.with_name("3-0.png"))
    else:
        write_rows(job.rows.parent, lambda row: {part: "9"} if row == 3 else {})
    refuses(job, "the rows' content was")


def test_other_rows_on_request_are_not_mixed_with_the_earlier_ones(job):
    assert job("--max_steps=2") == 0
    write_rows(job.rows.parent, lambda row: {"problem": f"New {row}?"})
    assert job.resume("--ignore_data_skip") == 0
    assert all(row["question"].startswith("New") for row in data.read_jsonl(job.folder / "prompts/train.jsonl"))
    earlier = rollouts(*job.folder.glob("abandoned/rows-until-step-2-*"))
    assert [{record["step"] for record in part} for part in (earlier, rollouts(job.folder))] == [{1, 2}, {3, 4}]
    assert "the rows' content" in job.read()["changes"][0]["settings"]


@pytest.mark.parametrize("flags", [[], ["--use_peft"]])
def test_moved_data_and_a_moved_model_still_resume(job, tmp_path, flags):
    job.model = shutil.copytree(job.model, tmp_path / "start")
    assert job(*flags) == 0
    job.model = job.model.rename(tmp_path / "moved_start")
    job.rows = job.rows.parent.rename(tmp_path / "moved_data") / job.rows.name
    assert replace(job, folder=tmp_path / "again")(*flags, f"--resume_from_checkpoint={job.folder}/checkpoint-2") == 0
    assert_same_run(tmp_path / "again", job.folder)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("grpo", "", "its weights have changed since"),
        ("dpo", "", "its weights have changed since"),
        ("sft", "--use_peft", "its weights have changed since"),
        ("grpo", "--model_name_or_path={folder}/checkpoint-1", "is gone or has changed"),
    ],
)
def test_a_retrained_starting_model_is_refused(job, refuses, tmp_path, command, flags, message):
    job.command, job.model = command, shutil.copytree(job.model, tmp_path / "start")
    assert job("--max_steps=1", *["--use_peft"] * (flags == "--use_peft")) == 0
    retrain(job.model)
    refuses(job, message, *flags.format(folder=job.folder).split())


def test_a_retrained_critic_is_refused(job, refuses, tmp_path):
    job.command, critic = "ppo", shutil.copytree(job.model, tmp_path / "critic")
    assert job("--max_steps=1", f"--critic_model_name_or_path={critic}") == 0
    retrain(critic)
    refuses(job, "the critic's first weights was", f"--critic_model_name_or_path={critic}")


@pytest.mark.parametrize(
    ("command", "first", "then"),
    [
        ("grpo", "--use_peft", "--lora_target_modules=q_proj"),
        ("ppo", "--use_peft", "--lora_r=4"),
        ("reward-model", "--use_peft", "--lora_alpha=4"),
        ("sft", "--use_peft", "--use_dora"),
        ("dpo", "--bf16", "--freeze_vision"),
        ("sft", "--lr_scheduler_type=reduce_lr_on_plateau --eval_strategy=steps", "--learning_rate=0.5"),
        ("grpo", "--use_adaptive_entropy", "--entropy_coef=0.5"),
    ],
)
def test_what_the_checkpoint_would_override_or_not_fit_is_refused(job, refuses, command, first, then):
    job.command, first = command, [*first.split(), *[f"--eval_dataset_name={job.held_out}"] * ("eval" in first)]
    assert job("--max_steps=1", *first) == 0
    refuses(job, f"{then.partition('=')[0]} was", *first, then)


@pytest.mark.parametrize("file", ["optimizer.pt", "rng_state.pth", "rollouts_in_use_0.pt"])
def test_a_pickle_in_a_checkpoint_does_not_run(job, tmp_path, capsys, file):
    assert job("--max_steps=1", "--num_iterations=2") == 0
    torch.save(Creates(tmp_path / "ran"), job.folder / "checkpoint-1" / file)
    (job.folder / "checkpoint-1" / "checkpoint.json").unlink()
    assert job.resume("--num_iterations=2", step=1) == 2
    assert "could run code" in capsys.readouterr().err and not (tmp_path / "ran").exists()


def test_code_that_a_config_names_is_announced_before_it_runs(job, tmp_path, capsys):
    (tmp_path / "theirs.py").write_text("print('it runs')\ndef reward(completions, **columns): return [0] * 9\n")
    settings = {"format_version": 1, "dataset_name": str(job.rows), "reward_funcs": [f"{tmp_path}/theirs.py:reward"]}
    (tmp_path / "run.json").write_text(json.dumps(settings))
    assert main(["check", f"--config={tmp_path}/run.json"]) == 0
    assert "theirs.py, which runs its code.\nit runs" in capsys.readouterr().err
    (tmp_path / "c.yaml").write_text("trust_remote_code: true")
    assert job("--max_steps=1", f"--config={tmp_path}/c.yaml") == 2
    assert "sets trust_remote_code" in capsys.readouterr().err
    assert job("--max_steps=1", f"--config={tmp_path}/c.yaml", "--trust_remote_code") == 0
