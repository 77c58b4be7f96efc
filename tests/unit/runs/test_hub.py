"""`--push_to_hub`, with the real client and a mock Hub on loopback."""

import json
import os
import signal
import socket
import threading
from dataclasses import replace

import huggingface_hub
import pytest
import torch
import torch.distributed.checkpoint
import transformers
from huggingface_hub import constants

from open_r1.runs import drafts
from open_r1.runs.hub import stage_checkpoint
from tests.support.jobs import TRAINERS, after_step, contents, write_rows
from tests.support.mock_hub import TOKEN, MockHub, Repository, serving
from tests.support.training import make_trainer

PUSH = ["--push_to_hub", f"--hub_token={TOKEN}"]
BESIDE_WEIGHTS = {"README.md", "chat_template.jinja", "processor_config.json", "prompt_settings.json"}
BESIDE_WEIGHTS |= {"tokenizer.json", "tokenizer_config.json"}
MODEL = BESIDE_WEIGHTS | {"config.json", "generation_config.json", "model.safetensors"}
ADAPTER = BESIDE_WEIGHTS | {"adapter_config.json", "adapter_model.safetensors"}
STATE = {"checkpoint.json", "optimizer.pt", "rng_state.pth", "scheduler.pt", "trainer_state.json"}
TOOL = '''
def add(a: int) -> str:
    """Add one.

    Args:
        a: A number.
    """
    return str(a + 1)
'''


@pytest.fixture
def hub(monkeypatch):
    hub = MockHub()
    with serving(hub.answer) as hub.address:
        monkeypatch.setenv("HF_ENDPOINT", hub.address)
        # The client has read the environment already.
        for name, value in {"ENDPOINT": hub.address, "HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_XET": True}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.address)
        monkeypatch.setattr(transformers.utils.hub, "_hf_api", None)
        yield hub


@pytest.fixture
def private_job(job, tmp_path):
    job.rows = write_rows(tmp_path / "clients", lambda row: {"task": "SECRET", "note": "SECRET", "problem": "SECRET?"})
    job.folder.mkdir()
    for name in ("notes.txt", "reward.py", "vocab.txt"):
        (job.folder / name).write_text("SECRET")
    return job


def leaks(hub, tmp_path):
    private = [word.encode() for word in ("SECRET", "clients", str(tmp_path.parent), TOKEN)]
    host = socket.gethostname()
    found = [(name, word) for name, content in hub.uploaded for word in private if word in content]
    return found + [name for name, _ in hub.uploaded if "tfevents" in name and host in name]


@pytest.mark.parametrize("command", [*TRAINERS, "distill"])
def test_only_the_models_own_files_go_and_to_a_private_repository(private_job, hub, tmp_path, teacher, command):
    job = replace(private_job, command=command)
    flags = ["--max_steps=2", "--save_steps=1", "--report_to=tensorboard", "--hub_strategy=checkpoint"]
    flags += ["--do_eval", f"--eval_dataset_name={job.held_out}"]
    flags += [f"--teacher_model_name_or_path={teacher()}"] if command == "distill" else []
    assert job(*PUSH, *flags) == 0
    repository = hub.repositories["someone/run"]
    model = MODEL | ({"reward_model.json"} if command == "reward-model" else set())
    checkpoint = model | STATE | ({"critic/rank0.pt"} if command == "ppo" else set())
    assert repository.files.keys() == model | {f"last-checkpoint/{name}" for name in checkpoint}
    assert repository.private and leaks(hub, tmp_path) == []
    assert repository.files["model.safetensors"] == (job.folder / "model.safetensors").read_bytes()
    card = repository.files["README.md"].decode()
    assert "name = 'someone/run'" in card and "| validation rows | during training, at step 2 |" in card
    assert not [name for name, (content, _) in contents(job.folder).items() if TOKEN.encode() in content]
    assert not (job.folder / ".pushing").exists() and not (job.folder / "abandoned").exists()


@pytest.mark.parametrize(
    ("strategy", "commits", "folders"),
    [("end", 1, []), ("every_save", 3, []), ("checkpoint", 3, ["last-checkpoint"]), ("all_checkpoints", 3, [2, 4])],
)
def test_each_strategy_pushes_no_rollouts_rows_or_paths(private_job, hub, tmp_path, strategy, commits, folders):
    job, folders = private_job, [f"checkpoint-{one}" if isinstance(one, int) else one for one in folders]
    (tmp_path / "tools.py").write_text(TOOL)
    flags = ["--use_peft", "--num_iterations=3", "--curriculum", "--log_completions", "--save_total_limit=1"]
    flags += ["--eval_strategy=steps", "--eval_steps=2", f"--eval_dataset_name={job.held_out}", "--hub_always_push"]
    flags += ["--load_best_model_at_end", "--metric_for_best_model=reward", f"--tools={tmp_path}/tools.py:add"]
    assert job(*PUSH, *flags, f"--hub_strategy={strategy}") == 0
    assert any(job.folder.glob("checkpoint-*/rollouts_in_use_0.pt")) and any(job.folder.glob("*/row_history.json"))
    repository = hub.repositories["someone/run"]
    expected = ADAPTER | {f"{folder}/{name}" for folder in folders for name in ADAPTER | STATE}
    assert {name for name, _ in hub.uploaded} == expected and leaks(hub, tmp_path) == []
    assert len(repository.messages) == commits
    assert json.loads(repository.files["prompt_settings.json"])["tools"] == ["tools.py:add"]
    assert json.loads(repository.files["adapter_config.json"])["base_model_name_or_path"] == f"./{job.model.name}"


def test_a_pushed_model_answers_and_a_pushed_checkpoint_resumes(job, hub, tmp_path, generate, capsys):
    assert job(*PUSH, "--hub_strategy=all_checkpoints", "--question_template=/no_think {question} </a>") == 0
    copy = hub.repositories["someone/run"].download(tmp_path / "copy")
    assert generate(copy, "--question=What?") == generate(job.folder, "--question=What?")
    assert json.loads((copy / "prompt_settings.json").read_text()) == job.read("prompt_settings.json")
    elsewhere = replace(job, folder=tmp_path / "elsewhere")
    flags = ["--question_template=/no_think {question} </a>", f"--resume_from_checkpoint={copy}/checkpoint-2"]
    assert elsewhere(*flags) == 0 and "was pushed" not in capsys.readouterr().err
    assert (elsewhere.folder / "model.safetensors").read_bytes() == (job.folder / "model.safetensors").read_bytes()
    assert elsewhere.read()["changes"][0]["settings"].keys() == {"push_to_hub", "hub_strategy"}


def test_resuming_says_what_a_pushed_checkpoint_lacks(job, hub, tmp_path, capsys):
    flags = ["--num_iterations=3", "--curriculum"]
    assert job(*PUSH, *flags, "--hub_strategy=checkpoint", "--max_steps=2") == 0
    copy = hub.repositories["someone/run"].download(tmp_path / "copy")
    assert replace(job, folder=tmp_path / "elsewhere")(*flags, f"--resume_from_checkpoint={copy}/last-checkpoint") == 0
    assert "without rollouts_in_use_0.pt, row_history.json" in capsys.readouterr().err


def test_waiting_records_and_the_path_in_sharded_state_stay_here(job, tmp_path):
    assert job("--max_steps=1") == 0
    folder = job.folder / "checkpoint-1"
    torch.distributed.checkpoint.save({"moment": torch.ones(2)}, checkpoint_id=folder / "optimizer_0", no_dist=True)
    saved = job.read("checkpoint-1/checkpoint.json") | {"unwritten": {"prompts/train.jsonl": [{"question": "SECRET"}]}}
    (folder / "checkpoint.json").unlink()
    drafts.seal(folder / "checkpoint.json", saved)
    stage_checkpoint(folder, tmp_path / "staged")
    for name, (content, _) in contents(tmp_path / "staged").items():
        assert b"SECRET" not in content and tmp_path.name.encode() not in content, name
    state = {"moment": torch.zeros(2)}
    torch.distributed.checkpoint.load(state, checkpoint_id=tmp_path / "staged/optimizer_0", no_dist=True)
    assert state["moment"].tolist() == [1, 1]


def test_a_public_repository_must_be_asked_for(job, hub):
    assert job(*PUSH, "--max_steps=1", "--hub_private_repo=false", "--hub_model_id=us/it", "--hub_revision=trial") == 0
    repository = hub.repositories["us/it"]
    assert not repository.private and repository.branches["trial"].keys() == MODEL and not repository.files


def test_a_public_repository_and_a_bad_token_are_refused_at_once(job, hub, no_weights_load, capsys):
    hub.repositories["someone/run"] = Repository(private=False)
    assert job(*PUSH) == 2 and "someone/run is public. To publish" in capsys.readouterr().err
    assert job("--push_to_hub", "--hub_token=hf_wrong") == 2 and "--hub_token" in capsys.readouterr().err


def test_a_caller_pushes_with_their_edits_and_never_their_own_readme(checkpoint, hub, tmp_path):
    trainer, card = make_trainer(checkpoint(), tmp_path / "run"), tmp_path / "run/README.md"
    trainer.train()
    trainer.save_model()
    card.write_text(card.read_text().replace("## Scores", "My own words.\n\n## Scores"))
    trainer.push_to_hub(token=TOKEN, license="mit", tags="mine", dataset_name="us/rows")
    repository = hub.repositories["someone/run"]
    pushed = huggingface_hub.ModelCard(repository.files["README.md"].decode())
    assert repository.private and repository.files.keys() == MODEL and "My own words." in pushed.text
    assert (pushed.data.license, pushed.data.tags[-1], pushed.data.datasets) == ("mit", "mine", ["us/rows"])
    card.write_text("SECRET notes")
    assert trainer.push_to_hub("Again", blocking=False).result().commit_message == "Again"
    assert card.read_text() == "SECRET notes" and leaks(hub, tmp_path) == []


def test_an_outage_costs_no_training_and_the_finished_run_is_pushed_later(job, hub, capsys):
    hub.before_commit = lambda message: 403
    assert job(*PUSH) == 2 and job.read("final_model.json")["step"] == 4
    error = capsys.readouterr().err
    assert 'checkpoint-2" did not reach' in error and "repeat the command with --resume_from_checkpoint auto" in error
    hub.before_commit = lambda message: None
    assert job(*PUSH, "--resume_from_checkpoint=auto") == 0 and hub.repositories["someone/run"].files.keys() == MODEL


@pytest.mark.parametrize(("strategy", "steps"), [("checkpoint", [1, 3]), ("all_checkpoints", [1, 2, 3])])
def test_a_slow_upload_outlasts_its_checkpoint_and_a_stop_waits_for_it(job, hub, monkeypatch, strategy, steps):
    saved_the_third = threading.Event()
    hub.before_commit = lambda message: None if saved_the_third.wait(60) else 408
    after_step(monkeypatch, 3, lambda **_: os.kill(os.getpid(), signal.SIGTERM))
    waiting = "open_r1.runs.hub.wait"
    monkeypatch.setattr(waiting, lambda pushes: (saved_the_third.set(), [push.result() for push in pushes]))
    assert job(*PUSH, f"--hub_strategy={strategy}", "--save_steps=1", "--save_total_limit=1") == 143
    assert hub.repositories["someone/run"].messages == [f"Training in progress, checkpoint-{step}" for step in steps]
    assert not (job.folder / ".pushing").exists()


def test_another_models_weights_leave_the_repository_and_other_files_stay(job, hub):
    before = ("model.safetensors", "config.json", "LICENSE", "last-checkpoint/rollouts_in_use_0.pt", "images/a.png")
    hub.repositories["someone/run"] = repository = Repository(True, {"main": dict.fromkeys(before, b"")})
    assert job(*PUSH, "--use_peft", "--max_steps=1", "--hub_strategy=checkpoint") == 0
    assert repository.files.keys() & set(before) == {"LICENSE", "images/a.png"}


def test_a_tracker_that_saves_the_model_pushes_nothing(private_job, hub, tmp_path, monkeypatch):
    def as_wandb_does(args, model, **others):
        transformers.Trainer(model, args).save_model(tmp_path / "artifact")

    after_step(monkeypatch, 1, as_wandb_does)
    assert private_job(*PUSH, "--max_steps=1") == 0 and {name for name, _ in hub.uploaded} == MODEL


def test_the_repository_of_completions_is_private_too(job, hub, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr("trl.trainer.grpo_trainer.CommitScheduler", lambda **_: None)  # it would outlive the test
    monkeypatch.setattr("huggingface_hub.RepoCard.validate", lambda *_, **__: None)  # some releases ask the real Hub
    assert job("--max_steps=1", "--log_completions", "--log_completions_hub_repo=us/completions") == 0
    assert hub.repositories["us/completions"].private
