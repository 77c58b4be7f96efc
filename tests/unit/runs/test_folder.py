"""Who may write in a run's folder, and which files are the run's."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import transformers

from open_r1.cli import main
from open_r1.evaluation.answering import Answerer
from open_r1.runs.final_model import listed
from open_r1.runs.privacy import command_line_without_secrets
from open_r1.utils import files
from tests.support import data
from tests.support.jobs import TRAINERS, after_step, contents
from tests.support.launching import environment_with, run
from tests.support.resuming import assert_same_run, checkpoints
from tests.support.training import make_trainer, metrics

AUTO = "--resume_from_checkpoint=auto"
FULL = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
HOLDS_THE_LOCK = """
import sys
from open_r1.runs.lock import locked
with locked(sys.argv[1], "sft"):
    print(flush=True)
    input()
"""


def during_the_final_save(monkeypatch, action):
    """Call `action` between the weights and the processor."""
    save = transformers.ProcessorMixin.save_pretrained

    def saving(self, folder):
        if "checkpoint" not in Path(folder).name:
            action()
        return save(self, folder)

    monkeypatch.setattr(transformers.ProcessorMixin, "save_pretrained", saving)


def scores_in_report(folder):
    assert main(["report", str(folder)]) == 0
    return re.findall('<td class="name"><b>(.*?)</b> <span', (folder / "report.html").read_text())


def test_a_live_job_is_named_and_a_dead_one_does_not_block(job, capsys):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDS_THE_LOCK, job.folder], env=environment_with(), **pipes) as first:
        first.stdout.readline()
        assert job(AUTO) == job("--overwrite_output_dir") == job.evaluate(job.folder, job.model) == 2
        assert capsys.readouterr().err.count(f"in use by open-r1 sft (process {first.pid} on") == 3
        first.kill()
    assert job(AUTO, "--max_steps=1") == 0


def test_a_trainer_holds_its_folder_without_a_command(checkpoint, tmp_path, monkeypatch):
    def second_job(**others):
        errors.append(run(["python", "-c", HOLDS_THE_LOCK, tmp_path], fails=True)[1])

    errors = []
    after_step(monkeypatch, 1, second_job)
    make_trainer(checkpoint(), tmp_path).train()
    assert f"in use by open-r1 grpo (process {os.getpid()} on" in errors[0]


def test_a_second_evaluation_is_refused(job, monkeypatch, capsys):
    statuses, generate = [], Answerer.generate

    def generating(*inputs):
        statuses.append(job.evaluate(job.folder, job.model))
        return generate(*inputs)

    monkeypatch.setattr(Answerer, "generate", generating)
    assert job.evaluate(job.folder, job.model) == 0 and set(statuses) == {2}
    assert "in use by open-r1 eval" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_lets_the_final_save_finish(job, monkeypatch, number):
    during_the_final_save(monkeypatch, lambda: os.kill(os.getpid(), number))
    assert job("--max_steps=1", "--save_strategy=no") == 0
    assert job.read("final_model.json")["step"] == 1 and job.evaluate(job.folder / "eval") == 0


@pytest.mark.parametrize("command", ["grpo", "reward-model"])
def test_a_full_disk_in_the_final_save_leaves_the_earlier_model(job, monkeypatch, capsys, command):
    job.command = command
    assert job("--max_steps=2") == 0
    before = {file: file.read_bytes() for file in listed(job.folder)}
    with monkeypatch.context() as patch:
        during_the_final_save(patch, mock.Mock(side_effect=FULL))
        assert job(AUTO) == 2
    assert "Could not save the model" in capsys.readouterr().err and not (job.folder / ".saving").exists()
    assert {file: file.read_bytes() for file in listed(job.folder)} == before
    assert job(AUTO) == 0 and job.read("final_model.json")["step"] == len(metrics(job.folder)) == 4


def test_only_the_runs_own_files_go(job):
    assert job("--save_total_limit=2", "--log_completions") == 0
    names = (
        "checkpoint-2.tar.gz checkpoint-best/model.safetensors checkpoint-4/notes.txt checkpoint-2/eval/results.json"
    )
    names += " model_backup.safetensors README.md report.html rollouts/mine.jsonl validation/step-1/plot.png"
    for name in names.split():
        (job.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (job.folder / name).write_text("mine")
    assert job("--overwrite_output_dir", "--use_peft", "--save_steps=1", "--save_total_limit=1") == 0
    assert all((job.folder / name).read_text() == "mine" for name in names.split())
    assert not [*job.folder.glob("checkpoint-[24]/model.safetensors"), *job.folder.glob("completions/*")]
    assert not any((job.folder / name).exists() for name in ("model.safetensors", "config.json", "abandoned"))


def test_another_trainers_weights_and_a_users_config_are_set_aside(job, tmp_path):
    shutil.copytree(job.model, job.folder)
    assert job() == 2 and job("--overwrite_output_dir", "--max_steps=1") == 0
    (aside,) = job.folder.glob("abandoned/*/model.safetensors")
    assert aside.read_bytes() == (job.model / "model.safetensors").read_bytes()
    job.folder = tmp_path / "other"
    job.folder.mkdir()
    (job.folder / "config.json").write_text('{"beta": 0}')
    assert job("--max_steps=1", f"--config={job.folder}/config.json") == 0
    assert [file.read_text() for file in job.folder.glob("abandoned/*/config.json")] == ['{"beta": 0}']


def test_a_strangers_manifest_removes_nothing_outside(job, tmp_path):
    assert job("--max_steps=1") == 0
    for name in ("final_model.json", "checkpoint-1/checkpoint.json"):
        listing = job.read(name)
        listing["files"] |= {str(job.rows): 1, "../data/train.jsonl": 1, "../../data/train.jsonl": 1}
        files.write_json(job.folder / name, listing)
    assert job("--max_steps=1", "--overwrite_output_dir") == 0 and job.rows.exists()


@pytest.mark.parametrize("name", ["prompts/train.jsonl", "rollouts/train.jsonl", "metrics.jsonl"])
@pytest.mark.parametrize("is_read", [True, False])
def test_a_dataset_in_the_place_of_a_record_is_refused(job, capsys, name, is_read):
    (file := job.folder / name).parent.mkdir(parents=True, exist_ok=True)
    data.write_jsonl(file, [{"problem": f"{row}?", "solution": "1"} for row in range(4)])
    job.rows, before = file if is_read else job.rows, contents(job.folder)
    assert job() == job(AUTO) == job("--overwrite_output_dir") == 2 and contents(job.folder) == before
    assert f"{file} is not a run's" in capsys.readouterr().err


def test_a_run_json_that_an_editor_saved_again_is_still_the_runs(job):
    assert job("--max_steps=1") == 0
    (job.folder / "run.json").write_text(json.dumps(job.read(), sort_keys=True, indent=4), "utf-8-sig", newline="\r\n")
    assert job.resume("--max_steps=2") == 0 and len(metrics(job.folder)) == 2


def test_a_run_does_not_replace_the_prompts_that_it_trains_on(job, capsys):
    assert job() == 0
    job.rows = job.folder / "prompts/train.jsonl"
    assert job("--overwrite_output_dir") == 2 and "is this run's data" in capsys.readouterr().err


def test_a_caller_who_trains_anew_in_a_used_folder_loses_no_weights(checkpoint, tmp_path):
    for steps in (2, 1):
        trainer = make_trainer(checkpoint(), tmp_path, max_steps=steps, save_strategy="steps")
        trainer.train()
        trainer.save_model()
    (aside,) = tmp_path.glob("abandoned/*")
    assert (checkpoints(tmp_path), checkpoints(aside), len(metrics(aside))) == ([1], [2], 2)
    assert (aside / "model.safetensors").exists()


def test_a_caller_who_trains_anew_loses_no_records_of_a_run_without_weights(checkpoint, tmp_path):
    make_trainer(checkpoint(), tmp_path, max_steps=2).train()
    (tmp_path / "rollouts/tool_images").mkdir()
    (tmp_path / f"rollouts/tool_images/{'0' * 32}.png").write_text("a crop")
    earlier = {name: content for name, (content, _) in contents(tmp_path).items()}
    make_trainer(checkpoint(), tmp_path, max_steps=1).train()
    (aside,) = tmp_path.glob("abandoned/earlier-run-*")
    assert {name: content for name, (content, _) in contents(aside).items()} == earlier
    assert (len(metrics(aside)), len(metrics(tmp_path))) == (2, 1)


def test_a_version_1_run_takes_none_of_its_own_checkpoints_for_its_lost_reference(job, capsys):
    assert job("--max_steps=2") == 0
    saved = job.read("checkpoint-2/checkpoint.json") | {"origin": {}, "reference": "/gone/model"}
    files.write_json(job.folder / "checkpoint-2/checkpoint.json", saved)
    assert job.resume(f"--model_name_or_path={job.folder}/checkpoint-2") == 2
    assert "its reference model, /gone/model, is gone" in capsys.readouterr().err and job.resume() == 0


def test_a_score_is_shown_only_for_the_weights_that_earned_it(job, tmp_path):
    validating = [
        "--eval_strategy=steps",
        "--eval_steps=4",
        f"--eval_dataset_name={job.rows}",
        "--held_out_overlap=keep",
    ]
    assert job(*validating) == job.evaluate(job.folder / "eval") == job.evaluate(tmp_path / "beside") == 0
    assert job.evaluate(job.folder / "early", job.folder / "checkpoint-2") == 0
    assert job.evaluate(job.folder / "base", job.model) == 0
    everything = {"run/eval (step 4)", "beside (step 4)", "run/early (step 2)", "run/base", "run/validation/step-4"}
    assert job.resume("--max_steps=5", "--save_total_limit=1") == 0  # the weights are gone, but were this run's
    assert set(scores_in_report(job.folder)) == everything
    assert job("--overwrite_output_dir", "--seed=1") == 0 and scores_in_report(job.folder) == ["run/base"]
    assert "run/eval is left out: it scored other weights" in (job.folder / "report.html").read_text()


@pytest.mark.parametrize("command", TRAINERS)
def test_no_file_holds_a_token(job, command):
    job.command = command
    assert job("--max_steps=1", "--hub_token=hf_first", '--model_init_kwargs={"token": "hf_second"}') == 0
    assert {"training_args.bin", "checkpoint-1/training_args.bin"} < contents(job.folder).keys()
    assert not [name for name, (content, _) in contents(job.folder).items() if re.search(b"hf_(first|second)", content)]


def test_a_recorded_command_line_has_no_token(monkeypatch):
    given = ["x", "--hub_token", "a", "--hub_token=a", "--kwargs", '{"token": "a", "b": 1}', "--eos_token", "{q} token"]
    monkeypatch.setattr(sys, "argv", given)
    with command_line_without_secrets():
        assert sys.argv == ["x", "--hub_token", "…", "--hub_token=…", "--kwargs", '{"b": 1}', *given[-2:]]


@pytest.mark.parametrize("command", ["grpo", "sft"])
def test_the_first_ctrl_c_saves_and_the_second_does_not_wait(job, tmp_path, monkeypatch, capsys, command):
    def press(times):
        for _ in range(times):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.6)

    job.command = command
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        after_step(patch, 1, lambda **_: press(2))
        job(AUTO)
    sys.excepthook(KeyboardInterrupt, KeyboardInterrupt(), None)
    assert checkpoints(job.folder) == [] and capsys.readouterr().err.endswith("Stopped by Ctrl-C.\n")
    with monkeypatch.context() as patch:
        after_step(patch, 3, lambda **_: press(1))
        assert job(AUTO) == 130 and checkpoints(job.folder) == [2, 3]
    assert "Stopped by Ctrl-C after step 3, which is saved" in capsys.readouterr().err
    assert job(AUTO) == replace(job, folder=tmp_path / "straight")() == 0
    assert_same_run(job.folder, tmp_path / "straight")


@pytest.mark.parametrize("name", ["metrics.jsonl", "rollouts/train.jsonl", "prompts/train.jsonl", "weights.jsonl"])
def test_records_that_a_full_disk_refused_are_saved_with_the_step(job, tmp_path, monkeypatch, capsys, name):
    opening = Path.open

    def filling(path, mode="r", *others, **options):
        if mode == "a" and path == job.folder / name:
            with opening(path, "a") as file:
                file.write('{"step": 2, "half')
            raise FULL
        return opening(path, mode, *others, **options)

    with monkeypatch.context() as patch:
        after_step(patch, 1 + (name == "weights.jsonl"), lambda **_: patch.setattr(Path, "open", filling))
        assert job() == 2
    error = capsys.readouterr().err
    assert error.count("error:") == 1 and f"{name}: No space left on device.\nStep" in error
    assert job.resume() == job.resume(step=2) == replace(job, folder=tmp_path / "straight")() == 0
    assert_same_run(job.folder, tmp_path / "straight")
    assert (job.folder / "prompts/train.jsonl").read_text() == (tmp_path / "straight/prompts/train.jsonl").read_text()
    assert {2, 4} <= {record["step"] for record in data.read_jsonl(job.folder / "weights.jsonl")}


def test_a_full_disk_in_an_evaluation_is_one_message(job, monkeypatch, capsys):
    monkeypatch.setattr("open_r1.evaluation.results.write_records", mock.Mock(side_effect=FULL))
    assert job.evaluate(job.folder, job.model) == 2 and "error: No space left" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["grpo", "dpo"])
def test_a_validation_image_that_is_deleted_costs_no_step(job, tmp_path, monkeypatch, capsys, command):
    job.command, held_out = command, shutil.copytree(job.rows.parent, tmp_path / "held_out")
    flags = ["--eval_strategy=steps", "--eval_steps=3", f"--eval_dataset_name={held_out}/train.jsonl"]
    flags.append("--held_out_overlap=keep")
    with monkeypatch.context() as patch:
        after_step(patch, 1, lambda **_: (held_out / "4-0.png").unlink())
        assert job(*flags) == 2
    assert re.search("without row 4 of .*4-0.png does not exist.*\nStep 3 is saved", capsys.readouterr().err)
    assert job.resume(*flags) == replace(job, folder=tmp_path / "straight")() == 0
    assert_same_run(job.folder, tmp_path / "straight")
